"""Attention in FP8: a pre-pass that quantises the inputs, in front of the usual kernels."""
