"""The causal example at head dimension 64."""

from variants import causal_at

globals().update(causal_at(head_dim=64, block_n=128))
