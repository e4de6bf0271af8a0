"""The backward kernel for `kv_indices`. A program holds heads of one query, and adds to the gradients of its keys.

Those additions bound its speed, so it is left to Triton's own schedule. It takes the forward pass's tensors and LSE.
"""

from typing import NamedTuple

import triton.language as tl

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import dropout, pieces, stacks, tiles
from attncc.library.kernels.arguments import Constant, Scalars, Tensors, Value, Work, helper, unrolled
from attncc.library.kernels.attention import NEVER, UNSPECIALISED
from attncc.library.kernels.backward import scatter, weights


class Gradients(NamedTuple):
    """Tensors, or the `Strides` of the first four."""

    do: Value
    dq: Value
    dk: Value
    """It is float32 and starts as zeros, as `dv` does."""
    dv: Value
    dlse: Value = None
    dsinks: Value = None
    """Each row's share. It lies as the LSE does."""
    dcaptured: tuple[Value, ...] = ()


class _Rows(NamedTuple):
    """What a program holds. All but the tiles `q` and `do` are columns."""

    q: Value
    do: Value
    h: Value
    q_idx: Value
    present: Value
    lse: Value
    residue: Value


@helper
def _step(
    rows: _Rows,
    first: Value,
    work: Work,
    t: Tensors,
    n: Scalars,
    captured: Value,
    score_mod: Value,
    mask_mod: Value,
    T: Value,
) -> Value:
    """For the keys from entry `first` on: K, P, dP, the slope of the cap and the mod, and what a mod is given.

    Last come the weights that the values had, which are P after any dropout.
    """
    kv_head = tiles.program(n.grid, 1)
    k = tiles.load_keys(t.k, n.k, T.head_dim, t, n, work, kv_head, first, T)
    v = tiles.load_keys(t.v, n.v, T.value_dim, t, n, work, kv_head, first, T)
    kv_idx = tiles.chosen_keys(t, n, work, kv_head, first, T.keys)[None, :]
    place = work.b, rows.h, rows.q_idx, kv_idx, captured
    s, dp = pieces.inner_products(rows.q, k), pieces.inner_products(rows.do, v)
    keep = rows.present & tiles.in_band(n, work, rows.q_idx, kv_idx)
    if mask_mod is not None:
        keep &= mask_mod(*place)
    if T.softmax:
        p, slope, score = weights.from_lse(s, rows.lse, rows.residue, n, place, score_mod)
    else:
        p, slope, score = weights.without_softmax(s, n, place, score_mod)
    p = tl.where(keep, p, 0.0)
    used = p
    if t.seed is not None:
        factors = dropout.factors(dropout.streams(t.seed, work.b), n.dropout, rows.h, rows.q_idx, kv_idx)
        used, dp = p * factors, dp * factors * n.dropout.gain
    return k, p, tl.where(keep, dp, 0.0), tl.where(keep, slope, 0.0), score, place, used


@helper
def _add_to_keys(
    starts: Value, present: Value, factors: Value, tile: Value, scale: Value, DIM: Constant, T: Value
) -> None:
    """Add `factors.T @ tile * scale` to the rows at `starts`."""
    products = ()
    for i in unrolled(len(tile)):
        products += (tl.dot(factors.T, tile[i]) * scale,)
    pieces.scatter(starts, present, products, DIM, T.cut, True)


@unscheduled(warps=8, stages=1, do_not_specialize=[*UNSPECIALISED, "strides"])
def by_chosen_keys(
    t: Tensors,
    d: Gradients,
    numbers: Value,
    layouts: Value,
    n: Scalars,
    strides: Gradients,
    score_mod: Constant,
    mask_mod: Constant,
    terms: Constant,
    T: Constant,
) -> None:
    """The grid is (tiles, heads of keys, batch)."""
    work, first_row, _ = stacks.locate(t, n, tiles.program(n.grid, 0), T)
    _, h, q_idx, present = stacks.rows_of(t, n, work, first_row, T)
    kv_head, captured = tiles.program(n.grid, 1), (t.captured, layouts, numbers)
    q = pieces.gather(tiles.address(t.q, n.q, work.b, h, q_idx), present, T.head_dim, T.cut)
    do = pieces.gather(tiles.address(d.do, strides.do, work.b, h, q_idx), present, T.value_dim, T.cut)
    own = work.b.to(tl.int64) * n.lse.batch + h.to(tl.int64) * n.lse.head + q_idx
    lse, residue, delta = (tl.full([T.rows], 0.0, tl.float32),) * 3
    if T.softmax:
        lse, residue = tl.load(t.lse + own), tl.load(t.residue + own)
    has_keys = present & (lse != NEVER)
    rows = _Rows(q, do, h[:, None], q_idx[:, None], has_keys[:, None], lse[:, None], residue[:, None])

    if T.softmax and terms is not None:  # the rounding of the output would swamp the gradient of a slope
        for first in range(0, n.count, T.keys):
            step = _step(rows, first, work, t, n, captured, score_mod, mask_mod, T)
            delta += tl.sum(step[1] * step[2], 1)
    elif T.softmax:
        out = pieces.gather(tiles.address(t.out, n.out, work.b, h, q_idx), present, T.value_dim, T.cut)
        for i in unrolled(len(out)):
            delta += tl.sum(out[i].to(tl.float32) * do[i].to(tl.float32), 1)
    if d.dlse is not None:
        delta -= tl.load(d.dlse + own)
    delta = tl.where(has_keys, delta, 0.0)
    if d.dsinks is not None:
        weight = tl.where(has_keys, tl.exp((tl.load(t.sinks + h).to(tl.float32) - lse) - residue), 0.0)
        tl.store(d.dsinks + own, -weight * delta, present)

    gain = 1.0 if t.seed is None else n.dropout.gain
    dq, layout, by_row = pieces.zeros(T.rows, T.head_dim, T.cut), (), ()
    if terms is not None:
        anywhere = tl.full([T.rows, T.keys], 0.0, tl.float32), work.b, rows.h, rows.q_idx, tl.arange(0, T.keys)[None, :]
        layout = terms(d.dcaptured, *anywhere, captured)
        by_row = scatter.start(layout, T.rows)
    for first in range(0, n.count, T.keys):
        k, p, dp, slope, score, place, used = _step(rows, first, work, t, n, captured, score_mod, mask_mod, T)
        dscore = p * (dp - delta[:, None]) if T.softmax else dp
        ds = (dscore * slope).to(q[0].dtype)
        keys = tiles.chosen_keys(t, n, work, kv_head, first, T.keys)
        dq, exists = pieces.add_weighted(dq, ds, k), keys < work.kv_len
        starts = tiles.address_of_keys(d.dk, strides.dk, t, n, work, kv_head, keys, T)
        _add_to_keys(starts, exists, ds, q, n.scale, T.head_dim, T)
        starts = tiles.address_of_keys(d.dv, strides.dv, t, n, work, kv_head, keys, T)
        _add_to_keys(starts, exists, used.to(q[0].dtype), do, gain, T.value_dim, T)
        if terms is not None:
            by_row = scatter.add(terms(d.dcaptured, score, *place), dscore, by_row)
    starts = tiles.address(d.dq, strides.dq, work.b, h, q_idx)
    pieces.scatter(starts, present, pieces.times(dq, n.scale), T.head_dim, T.cut)
    scatter.finish(layout, by_row)
