"""The two backward kernels. Each recomputes the weights P from the LSE, and forms dS = P * (dP - delta).

`by_keys` alone can give all three gradients in five matmuls a step, but its programs add to dQ in any order.
`by_queries` gives dQ without that, and the gradients of captured tensors.

They take the same arguments as the forward kernels, with `Derivatives` in place of the `score_mod`.
"""

import math

import triton.language as tl

from attncc.driver.kernel import jit
from attncc.library.kernels import tiles
from attncc.library.kernels.arguments import Constant, Value, Work, helper
from attncc.library.kernels.attention import FAR, UNSPECIALISED, tanh
from attncc.library.kernels.backward import places, scatter
from attncc.library.kernels.backward.arguments import BackwardScalars, BackwardTensors

LOG2_E = tl.constexpr(math.log2(math.e))


@helper
def _kept(keep: Value, work: Work, whole: Value, place: Value, score_mod: Value, mask_mod: Value) -> Value:
    """What is left of the band `keep`. `place` is what a `mask_mod` is given."""
    if score_mod is not None:  # rows past the end are zeros, which only a mod can turn into NaN
        keep &= place[2] < work.q_len
    if mask_mod is not None:
        keep &= whole | mask_mod(*place)
    return keep


@helper
def _less_shift(score: Value, shifts: Value, coarse: Value) -> Value:
    """The score is rounded first, as in the forward pass, so that the largest of a row can cancel exactly."""
    shift = tl.load(shifts, coarse, 0.0)
    exact = tl.inline_asm_elementwise("sub.rn.f32 $0, $1, $2;", "=f,f,f", [score, shift], tl.float32, True, 1)
    return tl.minimum(exact, tl.where(coarse, 0.0, float("inf")))


@helper
def _weights(
    s: Value, lse: Value, coarse: Value, shifts: Value, n: BackwardScalars, place: Value, score_mod: Value
) -> Value:
    """From the products `q . k`: P, the slope of the cap and the mod, and the score that the mod is given.

    `shifts` point at those of the queries, and are read only if the block is `coarse`.
    Masks come afterwards, since neither P nor the slope need be finite where a score is hidden.
    """
    unit, slope = n.scale, 1.0
    if n.softcap is not None:
        s, unit = tanh(s * (n.scale / n.softcap)), n.softcap
        slope = 1.0 - s * s
    score = s * unit
    if score_mod is not None:
        modded, factor = score_mod(score, *place)
        s, unit, slope = tl.broadcast_to(modded, s.shape), 1.0, slope * factor
    slope *= tl.full([], 1.0, tl.float32)  # a tensor, even if it is constant
    # Across a branch, a whole tile of slopes would have to stay in registers beside the scores.
    if score_mod is not None and slope.numel == s.numel:
        s, unit = _less_shift(s * unit, shifts, coarse), 1.0
    else:
        if coarse:
            s = _less_shift(s * unit, shifts, True)
        unit = tl.where(coarse, 1.0, unit)
    return tl.exp2(s * (unit * LOG2_E) - lse), slope, score


@helper
def _over_queries(
    k: Value,
    v: Value,
    dk: Value,
    dv: Value,
    h: Value,
    work: Work,
    t: BackwardTensors,
    n: BackwardScalars,
    captured: Value,
    score_mod: Value,
    mask_mod: Value,
    T: Value,
) -> Value:
    """Add what the queries of one head give to a tile of keys. Scores are transposed: a row is a key."""
    first, end = places.band_of_keys(n, work, T.rows, T.keys)
    row, whole_count = 0, 0
    if t.lists is not None:
        first = 0
        row, whole_count, end = tiles.listed_range(t, n, work, h, T.list_keys, T.list_rows)
    if t.kv_lengths is not None:
        end = tl.where(work.first_row < work.kv_len, end, 0)
    queries = places.of_queries(t.q, n.q, work, h, T.rows, T.head_dim)
    upstream = places.of_queries(t.do, n.do, work, h, T.rows, T.value_dim)
    head, column = places.statistics_of(t, n, work, h)
    kv_idx = work.first_row + tl.arange(0, T.keys)[:, None]

    for count in range(first, end, T.rows):
        start, whole = count, False
        if t.lists is not None:
            start, whole = tiles.listed_start(t, n, row, whole_count, count, T.list_rows, T.rows)
        q_idx = start + tl.arange(0, T.rows)[None, :]
        q, lse = queries.load([start, 0]), places.describe_statistic(t.lse + head, n, T.rows).load([column + start])
        do, delta = (
            upstream.load([start, 0]),
            places.describe_statistic(t.delta + head, n, T.rows).load([column + start]),
        )
        coarse = places.is_coarse(t, work, head, column, start)
        s, dp = tl.dot(k, q.T), tl.dot(v, do.T)
        keep = places.sees(n, work, q_idx, kv_idx)
        keep = _kept(keep, work, whole, (work.b, h, q_idx, kv_idx, captured), score_mod, mask_mod)
        place = work.b, h, q_idx, tl.minimum(kv_idx, start + FAR), captured
        p, slope, _ = _weights(s, lse[None, :], coarse, t.shift + head + column + q_idx, n, place, score_mod)
        ds = p * slope * (dp - delta[None, :])
        p, ds = tl.where(keep, p, 0.0), tl.where(keep, ds, 0.0)
        p, ds = p.to(q.dtype), ds.to(q.dtype)
        dv, dk = tl.dot(p, do, dv), tl.dot(ds, q, dk)
        if t.dq is not None:
            places.of_queries(t.dq, n.dq, work, h, T.rows, T.head_dim).atomic_add([start, 0], tl.dot(ds.T, k))
    return dk, dv


@jit(strict=True, do_not_specialize=UNSPECIALISED)
def by_keys(
    t: BackwardTensors,
    numbers: Value,
    layouts: Value,
    n: BackwardScalars,
    score_mod: Constant,
    mask_mod: Constant,
    T: Constant,
) -> None:
    """A program holds a tile of keys. The grid is (tiles, heads of keys, batch), or (work, heads of keys).

    dQ is float32, starts at 0 and still lacks the scale. A gradient that is None is not computed.
    """
    work, kv_head = places.locate_keys(t, n, tl.program_id(0) * T.keys), tl.program_id(1)
    captured, corner = (t.captured, layouts, numbers), [work.first_row, 0]
    k = places.of_keys(t.k, n.k, work, kv_head, work.kv_len, T.keys, T.head_dim).load(corner)
    v = places.of_keys(t.v, n.v, work, kv_head, work.kv_len, T.keys, T.value_dim).load(corner)
    dk, dv = tl.full(k.shape, 0.0, tl.float32), tl.full(v.shape, 0.0, tl.float32)
    if n.group is None:
        dk, dv = _over_queries(k, v, dk, dv, kv_head, work, t, n, captured, score_mod, mask_mod, T)
    else:
        for h in range(kv_head * n.group, (kv_head + 1) * n.group):
            dk, dv = _over_queries(k, v, dk, dv, h, work, t, n, captured, score_mod, mask_mod, T)

    length = work.kv_len if t.kv_lengths is None else n.kv_len  # a cache's unused slots get zeros
    if t.dv is not None:
        places.of_keys(t.dv, n.dv, work, kv_head, length, T.keys, T.value_dim).store(corner, dv.to(v.dtype))
    if t.dk is not None:
        places.of_keys(t.dk, n.dk, work, kv_head, length, T.keys, T.head_dim).store(corner, (dk * n.scale).to(k.dtype))


@jit(strict=True, do_not_specialize=UNSPECIALISED)
def by_queries(
    t: BackwardTensors,
    numbers: Value,
    layouts: Value,
    n: BackwardScalars,
    score_mod: Constant,
    mask_mod: Constant,
    terms: Constant,
    T: Constant,
) -> None:
    """A program holds a tile of queries. The grid is that of `prefill`."""
    work, h = tiles.locate(t, n, tl.program_id(0) * T.rows), tl.program_id(1)
    captured, corner = (t.captured, layouts, numbers), [work.first_row, 0]
    rows, kv_head = work.first_row + tl.arange(0, T.rows), h if n.group is None else h // n.group
    q = places.of_queries(t.q, n.q, work, h, T.rows, T.head_dim).load(corner)
    do = places.of_queries(t.do, n.do, work, h, T.rows, T.value_dim).load(corner)
    head, column = places.statistics_of(t, n, work, h)
    lse, delta = tl.load(t.lse + head + column + rows)[:, None], tl.load(t.delta + head + column + rows)[:, None]
    coarse, shifts = places.is_coarse(t, work, head, column, work.first_row), t.shift + head + column + rows[:, None]
    keys = places.of_keys(t.k, n.k, work, kv_head, work.kv_len, T.keys, T.head_dim)
    values = places.of_keys(t.v, n.v, work, kv_head, work.kv_len, T.keys, T.value_dim)

    first, end = tiles.band_of_tile(n, work, T.rows, T.keys)
    row, whole_count = 0, 0
    if t.lists is not None:
        first = 0
        row, whole_count, end = tiles.listed_range(t, n, work, h, T.list_rows, T.list_keys)
    dq, layout, sums = tl.full(q.shape, 0.0, tl.float32), (), ()
    if terms is not None:
        anywhere = tl.full([T.rows, T.keys], 0.0, tl.float32), work.b, h, rows[:, None], tl.arange(0, T.keys)[None, :]
        layout = terms(t.dcaptured, *anywhere, captured)
        sums = scatter.start(layout, T.rows)
    for count in range(first, end, T.keys):
        start, whole = count, False
        if t.lists is not None:
            start, whole = tiles.listed_start(t, n, row, whole_count, count, T.list_keys, T.keys)
        kv_idx = start + tl.arange(0, T.keys)[None, :]
        k = keys.load([start, 0])
        s, dp = tl.dot(q, k.T), tl.dot(do, values.load([start, 0]).T)
        keep = tiles.in_band(n, work, rows[:, None], kv_idx)
        keep = _kept(keep, work, whole, (work.b, h, rows[:, None], kv_idx, captured), score_mod, mask_mod)
        place = work.b, h, tl.minimum(rows[:, None], start + FAR), kv_idx, captured
        p, slope, score = _weights(s, lse, coarse, shifts, n, place, score_mod)
        ds = p * (dp - delta)
        dq = tl.dot(tl.where(keep, ds * slope, 0.0).to(k.dtype), k, dq)
        if terms is not None:
            sums = scatter.add(terms(t.dcaptured, score, *place), tl.where(keep, ds, 0.0), sums)

    places.of_queries(t.dq, n.dq, work, h, T.rows, T.head_dim).store(corner, (dq * n.scale).to(q.dtype))
    scatter.finish(layout, sums)
