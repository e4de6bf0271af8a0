"""Causal attention within documents. The mask reads a tensor, so it is made for the size and the device."""

import torch

HEAD_DIM = 64


def mods(batch, heads, length, device):
    document = torch.arange(length, dtype=torch.int32, device=device) // 200

    def same_document(b, h, q_idx, kv_idx):
        return document[q_idx] == document[kv_idx]

    return dict(mask_mod=same_document, causal=True)
