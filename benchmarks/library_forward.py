"""The forward kernel of causal `attncc.attention`, shaped like an example, so that its backward pass is generated."""

import torch

from attncc.cli import mods
from attncc.library.kernels.attention import prefill
from attncc.library.reference import reference as attention

kernel = prefill


def make_inputs(batch, heads, length, dtype, device):
    generator = torch.Generator(device).manual_seed(0)
    return {
        name: torch.randn(batch, heads, length, 128, generator=generator, dtype=dtype, device=device) for name in "qkv"
    }


def launch(inputs):
    return mods.launch(inputs | dict(causal=True, score_mod=None, mask_mod=None))


def reference(inputs):
    return attention(**inputs, causal=True)


def flops(inputs):
    batch, heads, length, d = inputs["q"].shape
    return 4 * d * batch * heads * (length * (length + 1) // 2)
