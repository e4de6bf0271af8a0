"""vLLM's Triton attention, with Llama 3's heads, sequences of uneven lengths, and a cache of shuffled pages."""

import enum
import functools
import importlib
import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from swap import h100
from swap.cases import Case, Grid, Inputs, options
from swap.modules import bare_packages, stand_in

FOLDER, REPOSITORY, VERSION = "vllm", "vllm-project/vllm", "v0.20.2"

_DIM, _PAGE, _GROUP = 128, 16, 4
_SCALE = _DIM**-0.5


@functools.cache
def _stand_ins(root: Path) -> None:
    """The rest of vLLM needs its compiled extensions, and the kernels need little of it."""
    bare_packages(root, "vllm", "vllm.utils", "vllm.v1", "vllm.v1.attention", "vllm.v1.attention.ops")
    platform = SimpleNamespace(
        is_rocm=lambda: False,
        is_cuda_alike=lambda: True,
        get_device_capability=lambda: h100.CAPABILITY,
        has_device_capability=lambda least: divmod(least, 10) <= h100.CAPABILITY,
        fp8_dtype=lambda: torch.float8_e4m3fn,
    )
    modes = enum.IntEnum("KVQuantMode", "NONE FP8_PER_TENSOR INT8_PER_TOKEN_HEAD FP8_PER_TOKEN_HEAD", start=0)
    stand_in("vllm.platforms", current_platform=platform)
    stand_in("vllm.triton_utils", triton=triton, tl=tl)
    stand_in("vllm.envs", VLLM_BATCH_INVARIANT=False)
    stand_in("vllm.logger", init_logger=logging.getLogger)
    stand_in("vllm.utils.math_utils", RCP_LN2=1 / math.log(2))
    stand_in("vllm.v1.kv_cache_interface", KVQuantMode=modes)


def _module(root: Path, name: str) -> Any:
    _stand_ins(root)
    return importlib.import_module(f"vllm.v1.attention.ops.{name}")


def _lengths(count: int, mean: int) -> list[int]:
    """Spread evenly from half the mean to one and a half times it, and not in order."""
    spread = [mean // 2 + (2 * i + 1) * mean // (2 * count) + i % 7 + 1 for i in range(count)]
    return spread[::2] + spread[1::2]


def _starts(inputs: Inputs, lengths: Sequence[int]) -> torch.Tensor:
    return inputs.integers([0, *itertools.accumulate(lengths)])


def _page_table(inputs: Inputs, lengths: Sequence[int]) -> torch.Tensor:
    """Its elements are the numbers of all the cache's pages. Its width is a multiple of 16, as a server's is."""
    width = 16 * math.ceil(max(lengths) / (16 * _PAGE))
    return inputs.rand(len(lengths) * width).argsort().to(torch.int32).view(len(lengths), width)


def _tokens(inputs: Inputs, count: int, heads: int) -> tuple[torch.Tensor, ...]:
    """Queries, keys, values and the output."""
    queries, keys = (count, heads * _GROUP, _DIM), (count, heads, _DIM)
    return inputs.randn(*queries), inputs.randn(*keys), inputs.randn(*keys), inputs.zeros(*queries)


def _one(inputs: Inputs) -> torch.Tensor:
    return torch.ones((), device=inputs.device)


def _prefill(root: Path, inputs: Inputs) -> None:
    lengths, heads = inputs.size((_lengths(8, 2048), 8), (_lengths(2, 200), 1))
    tensors = *_tokens(inputs, sum(lengths), heads), _starts(inputs, lengths), inputs.integers(lengths)
    _module(root, "triton_prefill_attention").context_attention_fwd(*tensors, max(lengths))


def _prefix_prefill(root: Path, inputs: Inputs) -> None:
    count, new, cached, heads = inputs.size((8, 512, 2048, 8), (2, 120, 150, 1))
    fresh = _lengths(count, new)
    lengths = [a + b for a, b in zip(fresh, reversed(_lengths(count, cached)), strict=True)]
    table = _page_table(inputs, lengths)
    keys = inputs.randn(table.numel(), heads, _DIM // 8, _PAGE, 8)
    values = inputs.randn(table.numel(), heads, _DIM, _PAGE)
    cache = "auto", keys, values, table
    sizes = _starts(inputs, fresh), inputs.integers(lengths), max(lengths), max(fresh)
    attend = _module(root, "prefix_prefill").context_attention_fwd
    attend(*_tokens(inputs, sum(fresh), heads), *cache, *sizes, _one(inputs), _one(inputs))


def _unified(root: Path, inputs: Inputs, fresh: list[int], lengths: list[int], heads: int, **extra: Any) -> None:
    table = _page_table(inputs, lengths)
    q, _, _, out = _tokens(inputs, sum(fresh), heads)
    k, v = inputs.randn(table.numel(), 2, _PAGE, heads, _DIM).unbind(1)
    sizes = _starts(inputs, fresh), max(fresh), inputs.integers(lengths), max(lengths)
    attend = _module(root, "triton_unified_attention").unified_attention
    attend(q, k, v, out, *sizes, _SCALE, True, (-1, -1), table, 0, None, _one(inputs), _one(inputs), **extra)


def _unified_prefill(root: Path, inputs: Inputs) -> None:
    count, new, cached, heads = inputs.size((4, 1024, 1024, 8), (2, 40, 100, 1))
    fresh = _lengths(count, new)
    _unified(root, inputs, fresh, [a + b for a, b in zip(fresh, _lengths(count, cached), strict=True)], heads)


def _unified_decode(root: Path, inputs: Inputs) -> None:
    """With so few sequences, vLLM cuts each one's keys into segments."""
    count, length, heads, segments = inputs.size((16, 8192, 8, 16), (2, 400, 2, 2))
    shape = count, heads * _GROUP, segments
    parts = {
        "softmax_segm_output": inputs.zeros(*shape, _DIM, dtype=torch.float32),
        "softmax_segm_max": inputs.zeros(*shape, dtype=torch.float32),
        "softmax_segm_expsum": inputs.zeros(*shape, dtype=torch.float32),
    }
    whole = 64 * segments  # just under a multiple of this, both sizes of tile give the same segments
    lengths = [whole * math.ceil(n / whole) - n % 29 for n in _lengths(count, length)]
    _unified(
        root, inputs, [1] * count, lengths, heads, seq_threshold_3D=count, num_par_softmax_segments=segments, **parts
    )


def _decode(root: Path, inputs: Inputs) -> None:
    count, length, heads, splits = inputs.size((64, 2048, 8, 4), (2, 400, 2, 2))
    table = _page_table(inputs, lengths := _lengths(count, length))
    q, _, _, out = _tokens(inputs, count, heads)
    k, v = (inputs.randn(table.numel(), _PAGE, heads, _DIM) for _ in range(2))
    lse = inputs.zeros(count, heads * _GROUP)
    parts = inputs.zeros(count, heads * _GROUP, splits, _DIM + 1, dtype=torch.float32)
    attend = _module(root, "triton_decode_attention").decode_attention_fwd
    attend(q, k, v, out, lse, table, inputs.integers(lengths), parts, splits, _SCALE, _PAGE)


def _refit_unified(arguments: dict[str, Any], grid: Grid) -> Grid:
    tokens = arguments["BLOCK_Q"] = arguments["BLOCK_M"] // _GROUP
    return len(arguments["query_ptr"]) // tokens + arguments["num_seqs"], *grid[1:]


def cases(root: Path) -> list[Case]:
    prefill = [{}, options(8, 3), options(8, 3, BLOCK_N=64), options(8, 2)]
    prefix = [{}, options(8, 1, num_unroll_cache=1), options(8, 3, num_unroll_cache=1)]
    unified = [{}, options(8, 3, BLOCK_M=128, TILE_SIZE=64), options(4, 2, BLOCK_M=64, TILE_SIZE=64)]
    unified += [options(8, 2, BLOCK_M=128, TILE_SIZE=64), options(4, 3, BLOCK_M=64, TILE_SIZE=64)]
    unified_decode = [{}, options(4, 2, TILE_SIZE=64), options(4, 3, TILE_SIZE=64)]
    decode = [{}, options(4, 3), options(4, 3, BLOCK_N=64)]
    on, both = functools.partial, "kernel_unified_attention"
    return [
        Case("vllm-prefix-prefill", on(_prefix_prefill, root), "_fwd_kernel", prefix),
        Case("vllm-prefill", on(_prefill, root), "_fwd_kernel", prefill),
        Case("vllm-unified-prefill", on(_unified_prefill, root), both, unified, _refit_unified),
        Case("vllm-unified-decode", on(_unified_decode, root), both, unified_decode),
        Case("vllm-decode", on(_decode, root), "_fwd_grouped_kernel_stage1", decode),
    ]
