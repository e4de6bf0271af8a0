"""Carry out a plan: allocate, and launch."""
