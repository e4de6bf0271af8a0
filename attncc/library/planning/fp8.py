"""Adapt the plan of a 16-bit call: which inputs the pre-pass rewrites, and how the attention kernel then finds them."""

import functools
from dataclasses import dataclass, replace

import torch

from attncc.library.kernels import attention, pieces
from attncc.library.kernels.arguments import SCALED_ROWS, Scalars, Strides, Tiling, Trio
from attncc.library.kernels.prepass import PrepassTiling, Share, quantise
from attncc.library.mods.helpers import helpers_for
from attncc.library.planning.forward_plan import ForwardPlan
from attncc.library.planning.launch import Launch
from attncc.library.planning.request import LONGEST, require
from attncc.library.planning.specs import Shape, Spec, SpecFields, as_specs, cdiv, types_of

E4M3 = torch.float8_e4m3fn

_LEAST_DEPTH = 32
"""Of an FP8 matmul."""

_ENOUGH_PROGRAMS, _MOST_BLOCKS = 1024, 8
"""A program of the pre-pass takes several blocks if there are many, since it must first make the rotation."""


@dataclass(frozen=True)
class Fp8Plan:
    plan: ForwardPlan
    prepass: Launch
    targets: Trio
    """The shape of what the pre-pass writes for each input, or None if it is read where it lies."""
    scales: Trio
    """The shape of the scales that it writes, or None if they are given."""
    writes_lse: bool
    """An LSE takes a second sum of the weights, so a prefill leaves out one that is not asked for."""


def _is_ready(spec: Spec) -> bool:
    """Whether it is FP8, and the copy engine can read it."""
    steps = [stride for size, stride in zip(spec.shape[:3], spec.strides, strict=False) if size > 1]
    return spec.dtype == E4M3 and spec.shape[3] >= _LEAST_DEPTH and not any(x % 16 for x in (spec.shape[3], *steps))


def _scale_strides(name: str, spec: Spec | None, shape: Shape, sequences: int | None) -> Strides:
    """Of a given scale, or else of those that the pre-pass writes. Packed sequences are given none by block."""
    if spec is None:
        return _strides(shape, 1)
    shape = shape if sequences is None else (sequences, shape[1], 1)
    sizes = (1, 1, 1) if spec.shape.numel() == 1 else (*spec.shape, 1)[:3]  # pyright: ignore[reportAttributeAccessIssue]
    ranked = len(spec.shape) in (2, 3) or sizes == (1, 1, 1)
    require(
        ranked and all(size in (1, full) for size, full in zip(sizes, shape, strict=True)),
        f"`{name}_scale` must be a number, or of shape {list(shape[:2])} or {list(shape)}, not {list(spec.shape)}",
        f"give a scale for each head of each batch entry, or for each {SCALED_ROWS.value} rows of it",
    )
    strides = Strides(*(spec.strides[axis] if size > 1 else 0 for axis, size in enumerate(sizes)))
    reach = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    require(reach < 2**31, f"`{name}_scale` spans 2^31 elements or more", "pass a contiguous copy")
    return strides


def _strides(shape: Shape, row: int) -> Strides:
    """Of a contiguous tensor with the batch and the heads outermost. Packed sequences all lie in one entry."""
    head = torch.Size(shape[2:]).numel()
    return Strides(shape[1] * head if shape[0] > 1 else 0, head, row)


def _blocks(plan: ForwardPlan, n: Scalars, is_paged: bool) -> Trio:
    """For each input: the batch, the heads, and the blocks of rows that a head has once it is written."""
    (batch, heads, *_), rows = plan.out, SCALED_ROWS.value
    queries, keys = cdiv(n.q_len, rows), cdiv(n.kv_len, rows)
    if plan.order:  # as `tiles.first_block` has it, with room for the queries after the last sequence
        sequences = plan.order.sequences
        queries, keys = queries + sequences + 1, keys * sequences if is_paged else keys + sequences
        message = f"in FP8 each packed sequence begins a block, and together they would take over {LONGEST} rows"
        require(max(queries, keys) * rows < LONGEST, message, "split the batch, or pass a narrower page table")
    of_keys = batch, heads // max(n.group, 1), keys
    return Trio((batch, heads, queries), of_keys, of_keys)


@functools.lru_cache(maxsize=256)
def fp8_plan_for(plan: ForwardPlan, tape: str, with_lse: bool, *specs: SpecFields | None) -> Fp8Plan:
    """`specs` are those of q, k and v, then of their scales or None, then of the captured tensors."""
    known = as_specs(specs)
    inputs, given, captured = Trio(*known[:3]), Trio(*known[3:6]), known[6:]
    n: Scalars
    tiling: Tiling
    layouts, n, score_mod, mask_mod, tiling = plan.attend.fixed
    batch, rows, decodes = plan.out[0], SCALED_ROWS.value, plan.attend.kernel is attention.stacked
    blocks, sequences = _blocks(plan, n, tiling.page_size is not None), plan.order and plan.order.sequences

    # A few queries read V once, so they leave its repacking to the attention kernel.
    k_ready = _is_ready(inputs.k) and n.kv_len > 0
    ready = Trio(_is_ready(inputs.q), k_ready, k_ready and decodes and _is_ready(inputs.v))
    ready = Trio(False, False, False) if plan.order else ready
    depth, rotated = max(int(pieces.padded(tiling.head_dim)), _LEAST_DEPTH), not (given.q or given.k)
    tile = Trio((rows, depth), (rows, depth), (pieces.padded(tiling.value_dim), rows))
    targets = Trio(*(None if x else (*y[:2], max(y[2], 1), *z) for x, y, z in zip(ready, blocks, tile, strict=True)))
    totals = [0 if x else shape[1] * shape[2] for x, shape in zip(ready, blocks, strict=True)]
    counts = [cdiv(total, min(batch * sum(totals) // _ENOUGH_PROGRAMS + 1, _MOST_BLOCKS)) for total in totals]
    shares = Trio(*(Share(sum(counts[:index]), counts[index], *shape[1:]) for index, shape in enumerate(blocks)))
    widths = PrepassTiling(tiling.head_dim, tiling.value_dim, depth, rotated, tiling.page_size)
    sources = Scalars(n.q_len, n.kv_len, batch=sequences, pages=n.pages, table_stride=n.table_stride)
    sources = sources._replace(q=n.q, k=n.k, v=n.v)
    prepass = Launch.on_one_axis(quantise, (sum(counts), 1, batch), sources, shares, widths)

    moved = {name: _strides(shape, shape[4]) for name, shape in targets._asdict().items() if shape}
    places = zip(Trio._fields, given, blocks, strict=True)
    scales = Trio(*(_scale_strides(*place, sequences) for place in places))
    page_size = tiling.page_size if ready.k else None
    plain = not helpers_for(tape, types_of(captured)).reads_tiles
    tiling = replace(
        tiling,
        head_dim=tiling.head_dim if ready.q or ready.k else depth,
        keys=rows if plain and not decodes and (page_size or rows) % rows == 0 else tiling.keys,
        page_size=page_size,
        laid_out=not ready.v,
    )
    n = n._replace(scales=scales, blocks=None if ready.v else blocks.v[2], **moved)
    fixed = layouts, n, score_mod, mask_mod, tiling
    attend = Launch(plan.attend.kernel, plan.attend.grid, *fixed, schedule=plan.attend.schedule)
    written = Trio(*(None if spec else shape for spec, shape in zip(given, blocks, strict=True)))
    return Fp8Plan(replace(plan, attend=attend), prepass, targets, written, writes_lse=with_lse or decodes)
