"""The causal example at head dimension 256."""

from variants import causal_at

globals().update(causal_at(head_dim=256, block_n=64))
