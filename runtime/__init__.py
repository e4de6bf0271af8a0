"""Checks a launch, keeps compiled kernels, and launches them from PyTorch through cuda-bindings."""
