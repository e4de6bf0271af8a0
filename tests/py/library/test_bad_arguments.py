"""Whatever is passed in place of one argument, a call either works or raises one of attncc's errors."""

import inspect

import pytest
import torch
from support.attention import integers
from support.common import randn

import attncc
from attncc import compat
from attncc.compat import flash_attn_interface

ODD_VALUES = {
    "None": None,
    "a string": "a",
    "a negative number": -3,
    "a fraction": 2.5,
    "a list": [1, 2, 3],
    "an object": object(),
    "a vector": torch.ones(5),
    "a matrix of integers": torch.zeros(3, 5, dtype=torch.int32),
    "an empty tensor": torch.ones(0, 0, 0, 0, dtype=torch.bfloat16),
    "a tensor of another shape": torch.ones(3, 5, 7, 8, dtype=torch.bfloat16),
}


def calls():
    x, tokens, offsets = randn(2, 2, 2, 16), randn(4, 2, 16), integers(0, 1, 4, device="cpu")
    dense, packed = (x, x, x), (tokens, tokens, tokens, offsets, offsets, 3, 3)
    cache = x, randn(2, 8, 2, 16), randn(2, 8, 2, 16), x, x
    return {
        attncc.attention: dense,
        attncc.packed_attention: packed[:4],
        attncc.live_tiles: (lambda b, h, i, j: i >= j, 1, 1, 4, 4, "cpu"),
        attncc.LiveTiles.from_blocks: (integers(0, device="cpu").view(1, 1, 1, 1), 4, 4),
        compat.flex_attention: dense,
        compat.scaled_dot_product_attention: dense,
        compat.varlen_attn: packed,
        compat.flash_attn_func: dense,
        compat.flash_attn_qkvpacked_func: (torch.stack(dense, 2),),
        compat.flash_attn_varlen_func: packed,
        compat.flash_attn_with_kvcache: cache,
        flash_attn_interface.flash_attn_func: dense,
        flash_attn_interface.flash_attn_varlen_func: packed,
        flash_attn_interface.flash_attn_with_kvcache: cache,
        flash_attn_interface.flash_attn_combine: (x[None].float(), x[None, ..., 0].float()),
    }


@pytest.mark.filterwarnings("ignore:attncc has schedules for")
@pytest.mark.parametrize("function", calls(), ids=lambda x: f"{x.__module__.rpartition('.')[2]}.{x.__name__}")
def test_no_bad_argument_gives_a_raw_error(function):
    names = list(inspect.signature(function).parameters)
    good, raw = dict(zip(names, calls()[function], strict=False)), []
    good |= dict(cache_seqlens=3) if "cache_seqlens" in names else {}
    with attncc.simulation(arch="sm80"):  # which runs no passes
        function(**good)
        for name in names:
            for kind, value in ODD_VALUES.items():
                try:
                    function(**good | {name: value})
                except attncc.AttnccError:
                    pass
                except Exception as error:
                    raw.append(f"{name} as {kind}: {error!r:.100}")
    assert not raw, "\n".join(raw)
