"""The two attention kernels. They share a loop, and differ in what the rows of a tile are.

Both take the tensors `t`, the numbers that the mods use, the sizes and strides of the tensors that the mods have
captured, the other scalars `n`, the mods themselves and a `Tiling`.
"""

import triton.language as tl

from attncc.driver.kernel import jit
from attncc.library.kernels import bits, dropout, pieces, stacks, tiles
from attncc.library.kernels.arguments import Constant, Scalars, Tensors, Value, Work, helper

NEVER = tl.constexpr(float("-inf"))

FAR = tl.constexpr(2**30)
"""Beyond any position, which LLVM cannot know."""

UNSPECIALISED = ["numbers", "n"]
"""No length or stride causes a compilation, except that those of captured tensors fall into alignment classes."""


@helper
def tanh(x: Value) -> Value:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@helper
def _range_of_keys(
    queries: Value, first_head: Value, split: Value, work: Work, t: Tensors, n: Scalars, T: Value
) -> Value:
    """The range that a tile of so many `queries` loops over, and its row of any lists.

    It counts keys, or the keys of the listed blocks, or `kv_indices`. A `split` is a number, and how many there are.
    """
    first, end = tiles.band_of_tile(n, work, queries, T.keys)
    if t.kv_indices is not None:
        first, end = 0, n.count
    row = 0
    if t.lists is not None:
        row, _, listed = tiles.listed_range(t, n, work, first_head, T.list_rows, T.list_keys)
        if split is None or T.splits_lists:
            first, end = 0, listed
    if split is not None:
        share = tl.minimum(tl.cdiv(end - first, T.keys * split[1]) * T.keys, end)
        first = tl.maximum(first + split[0] * share, 0)
        end = tl.minimum(first + share, end)
        # To split by position keeps a row's bits from depending on what other rows list.
        if t.lists is not None and not T.splits_lists:
            first = tiles.listed_before(t, n, row, listed, first, T.list_keys, T.keys)  # pyright: ignore[reportPossiblyUnboundVariable]
            end = tiles.listed_before(t, n, row, listed, end, T.list_keys, T.keys)  # pyright: ignore[reportPossiblyUnboundVariable]
    return first, end, row


@helper
def _attend(
    query: Value,
    h: Value,
    q_idx: Value,
    first_head: Value,
    keys: Value,
    work: Work,
    t: Tensors,
    n: Scalars,
    captured: Value,
    score_mod: Value,
    mask_mod: Value,
    T: Value,
) -> Value:
    """The online softmax of a tile of queries over a range of `keys`. `h` and `q_idx` are those of its rows.

    Returns the rows' maxima, their sums of weights, and the weighted values. Without a softmax only the last count.
    """
    first, end, row = keys
    scale = -tl.abs(n.scale) if T.negative else tl.abs(n.scale)  # a known sign spares the softmax a tenth of its code
    if t.scales is not None:
        row_of_scale = work.first_row if n.stacked is None else q_idx  # a tile of one head lies within one block
        has_scale = tiles.has_own_block(t, work)
        scale *= tiles.scale_of(t.scales.q, n.scales.q, work.b, h, work.q_start + row_of_scale, has_scale)
    kv_head, m = first_head // n.group, tl.full([T.rows], NEVER, tl.float32)
    l, acc = tl.full([T.rows], 0.0, tl.float32), pieces.zeros(T.rows, T.value_dim, T.cut)
    streams = dropout.streams(t.seed, work.b)
    for count in range(first, end, T.keys):
        start, whole = count, False
        if t.lists is not None:
            start, whole = tiles.listed_start(t, n, row, 0, count, T.list_keys, T.keys)
        kv_idx = start + tl.arange(0, T.keys)[None, :]
        if t.kv_indices is not None:
            kv_idx = tiles.chosen_keys(t, n, work, kv_head, start, T.keys)[None, :]
        gain = scale
        if t.scales is not None:
            present = True if t.lists is None else start < work.kv_len  # a list may name a block past the end
            gain = scale * tiles.scale_of(t.scales.k, n.scales.k, work.b, kv_head, work.kv_start + start, present)
            v_scale = tiles.scale_of(t.scales.v, n.scales.v, work.b, kv_head, work.kv_start + start, present)
        k = tiles.load_keys(t.k, n.k, T.head_dim, t, n, work, kv_head, start, T)
        s = pieces.inner_products(query, k) * gain
        if n.softcap is not None:
            s = tl.abs(n.softcap) * tanh(s / n.softcap)
        if score_mod is not None:
            s = tl.broadcast_to(score_mod(s, work.b, h, q_idx, kv_idx, captured), s.shape)
        keep = tiles.in_band(n, work, q_idx, kv_idx)
        if mask_mod is not None:
            # FP8 has no registers for a block's bits, and the rows of a stack are not a block's.
            if t.lists is not None and isinstance(t.lists.bits, tl.tensor) and t.scales is None and n.stacked is None:
                has_bits, kept = bits.of_step(t, n, row, count, end, T.keys)
                # The mask is seldom needed. If it knew `q_idx` before a step, it would hold registers in all of them.
                keep &= whole | has_bits | mask_mod(work.b, h, q_idx | (count & FAR.value), kv_idx, captured)
                keep &= whole | ~has_bits | kept
            else:
                keep &= whole | mask_mod(work.b, h, q_idx, kv_idx, captured)

        if T.softmax:
            s = tl.where(keep, s, NEVER)
            m_new = tl.maximum(m, tl.max(s, 1))
            m_safe = tl.where(m_new == NEVER, 0.0, m_new)
            p, alpha = tl.exp(s - m_safe[:, None]), tl.exp(m - m_safe)
            l, m = l * alpha + tl.sum(p, 1), m_new
        else:  # no maximum moves, so nothing is rescaled
            p, alpha = tl.where(keep, s, 0.0), tl.full([T.rows], 1.0, tl.float32)
        if t.seed is not None:
            p *= dropout.factors(streams, n.dropout, h, q_idx, kv_idx)
        if T.laid_out:
            v = tiles.load_laid_out(t, n, work, kv_head, start, T)
        elif T.values_in_keys:
            v = k[: len(acc)]
        else:
            v = tiles.load_keys(t.v, n.v, T.value_dim, t, n, work, kv_head, start, T)
        if t.scales is None:
            acc = pieces.add_weighted(pieces.times(acc, alpha[:, None]), p.to(v[0].dtype), v)
        else:
            acc = (acc[0] * alpha[:, None] + tl.dot(p.to(v[0].dtype), v[0]) * v_scale,)  # pyright: ignore[reportPossiblyUnboundVariable]
    return m, l, acc if t.seed is None else pieces.times(acc, n.dropout.gain)


@helper
def logarithm(m: Value, l: Value) -> Value:
    """The LSE of a row whose weights, relative to `m`, add up to `l`. Then what rounding has taken off it."""
    lse = m + tl.log(l)
    return lse, tl.where(lse == NEVER, 0.0, (m - lse) + tl.log(l))


@helper
def _normalise(state: Value, sink: Value) -> Value:
    """The output, the LSE and its residue. A sink is one more score, whose value is 0."""
    m, l, acc = state
    if sink is None:
        factor = 1.0 / tl.where(l == 0.0, 1.0, l)
    else:
        top = tl.maximum(m, sink)
        safe = tl.where(top == NEVER, 0.0, top)
        alpha = tl.exp(m - safe)
        m, l = top, l * alpha + tl.exp(sink - safe)
        factor = alpha / tl.where(top == NEVER, 1.0, l)
    lse, residue = logarithm(m, l)
    return pieces.times(acc, factor[:, None]), lse, residue


@jit(strict=True, do_not_specialize=UNSPECIALISED)
def prefill(
    t: Tensors,
    numbers: Value,
    layouts: Value,
    n: Scalars,
    score_mod: Constant,
    mask_mod: Constant,
    T: Constant,
) -> None:
    """A tile's rows are consecutive queries of one head. The grid is (tiles, heads, batch), or (work, heads)."""
    work, h = tiles.locate(t, n, tl.program_id(0) * T.rows), tl.program_id(1)
    rows, captured = work.first_row + tl.arange(0, T.rows), (t.captured, layouts, numbers)
    read = tiles.as_read(t, n, work)
    queries = tiles.address(t.q, n.q, work.b, h, read.q_start)
    query = pieces.load(queries, n.q, work.q_len, work.first_row, T.rows, T.head_dim, T.cut)
    keys = _range_of_keys(T.rows, h, None, read, t, n, T)
    state = _attend(query, h, rows[:, None], h, keys, read, t, n, captured, score_mod, mask_mod, T)
    out, lse, residue = state[2], None, None
    if T.softmax:
        out, lse, residue = _normalise(state, None if t.sinks is None else tl.load(t.sinks + h).to(tl.float32))

    outputs = tiles.address(t.out, n.out, work.b, h, work.q_start)
    pieces.store(outputs, n.out, work.q_len, work.first_row, out, T.value_dim)
    if t.lse is not None and T.softmax:
        offset = work.b.to(tl.int64) * n.lse.batch + h.to(tl.int64) * n.lse.head + work.q_start
        tl.store(t.lse + offset + rows, lse, rows < work.q_len)
        tl.store(t.residue + offset + rows, residue, rows < work.q_len)


@jit(strict=True, do_not_specialize=UNSPECIALISED)
def stacked(
    t: Tensors,
    numbers: Value,
    layouts: Value,
    n: Scalars,
    score_mod: Constant,
    mask_mod: Constant,
    T: Constant,
) -> None:
    """A tile's rows are the heads that share keys, query after query, so that the keys are read once.

    The grid is (tiles * splits, stacks of heads, batch), and each split of the keys writes a batch of its own. Or it is
    (work, stacks of heads), and the splits write `t.shares`.
    """
    tile, split, splits, first_share = tl.program_id(0), 0, 1, 0
    if t.shares is not None:
        split, splits, first_share = stacks.share_of(t.shares, tile)
    elif n.splits is not None:
        tile, split, splits = tile // n.splits, tile % n.splits, n.splits
    work, first_row, queries = stacks.locate(t, n, tile, T)
    first_head, h, q_idx, _ = stacks.rows_of(t, n, work, first_row, T)
    query, captured = stacks.load_queries(t, n, work, first_row, T), (t.captured, layouts, numbers)
    own = None if t.shares is None and n.splits is None else (split, splits)
    keys = _range_of_keys(queries, first_head, own, work, t, n, T)
    state = _attend(query, h[:, None], q_idx[:, None], first_head, keys, work, t, n, captured, score_mod, mask_mod, T)
    results = (state[2],)
    if T.softmax:
        sink = None if t.sinks is None else tl.where(split == 0, tl.load(t.sinks + h).to(tl.float32), NEVER)
        results = _normalise(state, sink)
    if t.shares is not None and splits > 1:
        stacks.store_share(results, t, n, work, first_row, first_share + split, T)
    else:
        stacks.store(results, t, n, work, first_row, work.b if n.splits is None else split * n.batch + work.b, T)
