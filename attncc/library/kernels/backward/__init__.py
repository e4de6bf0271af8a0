"""The kernels of the backward pass."""
