"""Causal attention with ALiBi, as mods: `attncc explain examples/mods/alibi.py`."""

import torch

HEADS = 32


def score_mod(score, b, h, q_idx, kv_idx):
    return score + torch.exp2(-8.0 * (h + 1) / HEADS) * (kv_idx - q_idx)


def mask_mod(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx
