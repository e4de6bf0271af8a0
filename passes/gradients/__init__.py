"""Make the kernels of the backward pass from a forward kernel. They are then scheduled like any other."""
