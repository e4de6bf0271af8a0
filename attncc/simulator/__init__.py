"""Runs the IR on NumPy, at any stage of the pipeline, and reports races and deadlocks."""
