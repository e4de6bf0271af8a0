"""The two backward kernels. Each recomputes the weights P from the LSE, and forms dS = P * (dP - delta).
Without a softmax, P is the scores themselves and dS = dP, so a row needs neither an LSE nor a delta.
Dropout applies to dP, and to the P that gives dV.

`by_keys` alone can give all three gradients in five matmuls a step, but its programs add to dQ in any order.
`by_queries` gives dQ without that, and the gradients of captured tensors. Or it gives the rows' sums of dS.

They take the same arguments as the forward kernels, with `Derivatives` in place of the `score_mod`.
"""

import triton.language as tl

from attncc.driver.kernel import jit
from attncc.library.kernels import dropout, pieces, tiles
from attncc.library.kernels.arguments import LONGEST, Constant, Value, Work, helper
from attncc.library.kernels.attention import FAR, NEVER, UNSPECIALISED
from attncc.library.kernels.backward import places, scatter, sums, weights
from attncc.library.kernels.backward.arguments import BackwardScalars, BackwardTensors


@helper
def _kept(keep: Value, work: Work, whole: Value, place: Value, score_mod: Value, mask_mod: Value) -> Value:
    """What is left of the band `keep`. `place` is what a `mask_mod` is given."""
    if score_mod is not None:  # rows past the end are zeros, which only a mod can turn into NaN
        keep &= place[2] < work.q_len
    if mask_mod is not None:
        keep &= whole | mask_mod(*place)
    return keep


@helper
def _over_queries(
    held: Value,
    dk: Value,
    dv: Value,
    first_head: Value,
    split: Value,
    work: Work,
    t: BackwardTensors,
    n: BackwardScalars,
    captured: Value,
    score_mod: Value,
    mask_mod: Value,
    T: Value,
) -> Value:
    """Add what a stack of heads gives to a tile of keys, or a `split`'s share of that. A row of scores is a key.

    Where it can, a hidden score starts from a seed of -inf. The mask is then worked out while a consumer has both
    time and registers to spare. But a `mask_mod` without lists must zero P, which shows the compiler the empty tiles.
    """
    k, v, whole_k = held
    MASKS_SEEDS: Constant = t.residue is not None and (mask_mod is None or t.lists is not None)
    first, end = places.band_of_keys(n, work, T.rows, T.keys)
    row, whole_count = 0, 0
    if t.lists is not None:
        first = 0
        row, whole_count, end = tiles.listed_range(t, n, work, first_head, T.list_keys, T.list_rows)
    if t.kv_lengths is not None:
        end = tl.where(work.first_row < work.kv_len, end, 0)
    kv_idx, count = work.first_row + tl.arange(0, T.keys)[:, None], tl.cdiv(tl.maximum(end - first, 0), T.rows)
    steps = count * T.stacked if split is None else tl.cdiv(tl.maximum(count * T.stacked - split, 0), n.splits)
    streams = dropout.streams(t.seed, work.b)

    for own in range(steps):
        step = own if split is None else tl.maximum(own * n.splits + split, 0)
        h, tile = first_head + step % T.stacked, step // T.stacked
        if T.descending:
            tile = tl.maximum(count - 1 - tile, 0)
        if not T.paired:
            tile = tl.minimum(tile, LONGEST // T.rows)
        start, whole = first + tile * T.rows, False
        if t.lists is not None:
            start, whole = tiles.listed_start(t, n, row, whole_count, start, T.list_rows, T.rows)
        q_idx = start + tl.arange(0, T.rows)[None, :]
        head, column = places.statistics_of(t, n, work, h)
        q = places.load_queries(t.q, n.q, work, h, start, T.head_dim, T)
        do = places.load_queries(t.do, n.do, work, h, start, T.value_dim, T)
        lse, minus_delta = None, None
        if T.softmax:
            lse = places.load_statistic(t.lse + head, n, column + start, T.rows)
            minus_delta = places.load_statistic(t.minus_delta + head, n, column + start, T.rows)
        coarse = places.is_coarse(t, work, head, column, start)
        place = work.b, h, q_idx, kv_idx, captured

        seeds = None if t.residue is None else tl.broadcast_to(lse, T.keys, T.rows)
        if MASKS_SEEDS:
            is_cut = places.is_cut(n, work, start, T)
            if mask_mod is not None:
                is_cut |= ~whole
            if is_cut:
                keep = _kept(places.sees(n, work, q_idx, kv_idx), work, whole, place, score_mod, mask_mod)
                seeds = tl.where(keep, seeds, NEVER * n.scale)
        s, dp = pieces.inner_products(k, q, seeds), pieces.inner_products(v, do)

        near = work.b, h, q_idx, tl.minimum(kv_idx, start + FAR), captured
        if not T.softmax:
            p, slope, _ = weights.without_softmax(s, n, near, score_mod)
            if T.chained:
                p, slope = weights.tied_to(s, p), weights.tied_to(s, slope)
        elif t.residue is None:
            p, slope, _ = weights.from_products(s, lse, coarse, t.shift + head + column + q_idx, n, near, score_mod)
        else:
            shift = places.load_statistic(t.shift + head, n, column + start, T.rows)
            residue = places.load_statistic(t.residue + head, n, column + start, T.rows)
            p, slope = weights.from_seeded(s, coarse, shift, residue, n), 1.0
        whole_p = p
        if t.seed is not None:
            factors = dropout.factors(streams, n.dropout, h, q_idx, kv_idx)
            p, dp = p * factors, dp * factors * n.dropout.gain
        ds = whole_p * slope * (dp + minus_delta) if T.softmax else slope * dp

        if not MASKS_SEEDS:
            if t.lists is not None:  # the mask reads tensors, which need the registers that rounding frees
                p, ds = p.to(q[0].dtype), ds.to(q[0].dtype)
            keep = _kept(places.sees(n, work, q_idx, kv_idx), work, whole, place, score_mod, mask_mod)
            p, ds = tl.where(keep, p, 0.0), tl.where(keep, ds, 0.0)
        elif is_cut:  # a hidden value may be so large that dP overflows
            ds = tl.where(whole_p != 0.0, ds, 0.0)
        ds, p = ds.to(q[0].dtype), p.to(q[0].dtype)  # dS first: packed P then takes the registers that this frees
        dv, dk = pieces.add_weighted(dv, p, do), pieces.add_weighted(dk, ds, q)
        if t.dq is not None:
            sums.add(ds, k, whole_k, t, n, work, (h, start), T)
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

    dQ is added to its `sums`. A gradient that is None is not computed. With splits, each
    head of keys has several places in the grid, and dK and dV are float32. The splits add to them if they add to dQ.
    Otherwise each has a head of its own there.
    """
    work, place = places.locate_keys(t, n, tl.program_id(0) * T.keys), tl.program_id(1)
    kv_head = place if n.splits is None else place // n.splits
    split = None if n.splits is None else place % n.splits
    k = places.load_keys(t.k, n.k, work, kv_head, work.first_row, T.head_dim, T.cut, T)
    v = places.load_keys(t.v, n.v, work, kv_head, work.first_row, T.value_dim, T.cut, T)
    # The consumers share dQ by columns, and narrow pieces would have them wait for shared memory.
    whole_k = k if len(k) == 1 else places.load_keys(t.k, n.k, work, kv_head, work.first_row, T.head_dim, False, T)
    held, captured = (k, v, whole_k[0]), (t.captured, layouts, numbers)
    dk, dv = pieces.zeros(T.keys, T.head_dim, T.cut), pieces.zeros(T.keys, T.value_dim, T.cut)
    if n.group is None or T.stacked > 1:
        dk, dv = _over_queries(held, dk, dv, kv_head * T.stacked, split, work, t, n, captured, score_mod, mask_mod, T)
    else:
        first = kv_head * n.group + (0 if split is None else split)
        for h in range(first, (kv_head + 1) * n.group, 1 if n.splits is None else n.splits):
            dk, dv = _over_queries(held, dk, dv, h, None, work, t, n, captured, score_mod, mask_mod, T)

    length = work.kv_len if t.kv_lengths is None else n.kv_len  # a cache's unused slots get zeros
    ADDS: Constant = n.splits is not None and t.dq is not None
    if t.dv is not None:
        if t.seed is not None:
            dv = pieces.times(dv, n.dropout.gain)
        start = tiles.address(t.dv, n.dv, work.b, kv_head if ADDS else place, work.kv_start)
        pieces.store(start, n.dv, length, work.first_row, dv, T.value_dim, ADDS)
    if t.dk is not None:
        start = tiles.address(t.dk, n.dk, work.b, kv_head if ADDS else place, work.kv_start)
        pieces.store(start, n.dk, length, work.first_row, pieces.times(dk, n.scale), T.head_dim, ADDS)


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
    """A program holds a tile of queries. The grid is that of `prefill`. What is None in `t` is not computed."""
    work, h = places.locate_queries(t, n, T.rows), tl.program_id(1)
    captured = t.captured, layouts, numbers
    rows, kv_head = work.first_row + tl.arange(0, T.rows), h if n.group is None else h // n.group
    q = places.load_queries(t.q, n.q, work, h, work.first_row, T.head_dim, T)
    do = places.load_queries(t.do, n.do, work, h, work.first_row, T.value_dim, T)
    lse, minus_delta, coarse, shifts = None, None, None, None
    if T.softmax:
        head, column = places.statistics_of(t, n, work, h)
        lse = tl.load(t.lse + head + column + rows)[:, None]
        minus_delta = tl.load(t.minus_delta + head + column + rows)[:, None]
        coarse, shifts = (
            places.is_coarse(t, work, head, column, work.first_row),
            t.shift + head + column + rows[:, None],
        )
        if t.residue is not None:  # a thread has only two rows, so seeds would save nothing here
            lse = (tl.load(t.residue + head + column + rows, coarse, 0.0)[:, None] - lse * n.scale) * weights.LOG2_E

    first, end = tiles.band_of_tile(n, work, T.rows, T.keys)
    row, whole_count = 0, 0
    if t.lists is not None:
        first = 0
        row, whole_count, end = tiles.listed_range(t, n, work, h, T.list_rows, T.list_keys)
    dq, row_sums = pieces.zeros(T.rows, T.head_dim, T.cut), tl.full([T.rows], 0.0, tl.float32)
    layout, by_row, streams = (), (), dropout.streams(t.seed, work.b)
    if terms is not None:
        anywhere = tl.full([T.rows, T.keys], 0.0, tl.float32), work.b, h, rows[:, None], tl.arange(0, T.keys)[None, :]
        layout = terms(t.dcaptured, *anywhere, captured)
        by_row = scatter.start(layout, T.rows)
    for count in range(first, end, T.keys):
        start, whole = count, False
        if t.lists is not None:
            start, whole = tiles.listed_start(t, n, row, whole_count, count, T.list_keys, T.keys)
        kv_idx = start + tl.arange(0, T.keys)[None, :]
        k = places.load_keys(t.k, n.k, work, kv_head, start, T.head_dim, T.cut, T)
        s = pieces.inner_products(q, k)
        dp = pieces.inner_products(do, places.load_keys(t.v, n.v, work, kv_head, start, T.value_dim, T.cut, T))
        if t.seed is not None:
            dp *= dropout.factors(streams, n.dropout, h, rows[:, None], kv_idx) * n.dropout.gain
        keep = tiles.in_band(n, work, rows[:, None], kv_idx)
        keep = _kept(keep, work, whole, (work.b, h, rows[:, None], kv_idx, captured), score_mod, mask_mod)
        place = work.b, h, tl.minimum(rows[:, None], start + FAR), kv_idx, captured
        if T.softmax:
            p, slope, score = weights.from_products(s, lse, coarse, shifts, n, place, score_mod)
            ds = p * (dp + minus_delta)
        else:
            _, slope, score = weights.without_softmax(s, n, place, score_mod)
            ds = dp
        if t.dq is not None:
            dq = pieces.add_weighted(dq, tl.where(keep, ds * slope, 0.0).to(k[0].dtype), k)
        if t.row_sums is not None:
            row_sums += tl.sum(tl.where(keep, ds, 0.0), 1)
        if terms is not None:
            by_row = scatter.add(terms(t.dcaptured, score, *place), tl.where(keep, ds, 0.0), by_row)

    if t.dq is not None:
        sequence = tiles.address(t.dq, n.dq, work.b, h, work.q_start)
        pieces.store(sequence, n.dq, work.q_len, work.first_row, pieces.times(dq, n.scale), T.head_dim)
    if t.row_sums is not None:
        pointers, present = places.of_row_sums(t, n, work, h, rows)
        tl.atomic_add(pointers, row_sums, present, sem="relaxed")
    scatter.finish(layout, by_row)
