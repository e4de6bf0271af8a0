"""What a swap of `triton.jit` for `attncc.jit` does to kernels that were written without attncc in mind."""
