"""Choose the tiles of the backward kernels, and which gradients a kernel can hold at once."""

import math
from dataclasses import dataclass, replace

from attncc.library.kernels import pieces
from attncc.library.kernels.backward.arguments import BackwardScalars, BackwardTiling, SumsForm
from attncc.library.mods.helpers import Helpers
from attncc.library.planning.forward_tiles import step_on_other_gpus
from attncc.library.planning.request import BLOCK, AttentionOptions, Inputs
from attncc.library.planning.specs import cdiv
from attncc.target import Target

_MOST_COLUMNS, _MOST_COLUMNS_IN_SHORT_STEPS = 256, 320
"""Of dK and dV together, beyond which their accumulators do not fit. Short steps have 32 queries."""

_WIDEST_SCALE = 2.0**40
"""Within this, an LSE that is not coarse can be divided by the scale."""

_MOST_PADDING = 1.125
"""The most by which a choice that speeds up a step may multiply the rows."""

_FEWEST_DIRECT_ROWS = 2**15
"""Of all heads together. With fewer, dQ's sums stay in L2, and to do without them is not worth another compilation."""


@dataclass(frozen=True)
class BackwardTiles:
    of_keys: dict[tuple[str, ...], BackwardTiling]
    """For each launch of the programs that hold keys: the gradients that it gives, and its tiles."""
    of_queries: BackwardTiling
    seeded: bool
    """Whether the products `q . k` start from the LSE."""

    @property
    def first(self) -> BackwardTiling:
        """The tiles of the first launch, which is the one that adds to dQ if any does."""
        return next(iter(self.of_keys.values()))

    @property
    def adds(self) -> bool:
        """Whether the programs that hold keys add to dQ."""
        return any("dq" in gradients for gradients in self.of_keys)


def choose_tiles(
    inputs: Inputs,
    options: AttentionOptions,
    n: BackwardScalars,
    target: Target,
    helpers: Helpers,
    may_add: bool,
    ctas: int,
) -> BackwardTiles:
    """`may_add` tells whether dQ may be added up in any order, and `ctas` how many CTAs should share the additions."""
    if not target.is_scheduled:
        return _for_other_gpus(inputs, options, may_add)
    dims, in_registers = (inputs.q.shape[3], inputs.v.shape[3]), not target.tensor_columns
    is_linear = helpers.score_mod is None and options.softcap is None
    seeded = options.softmax and in_registers and is_linear and 1 / _WIDEST_SCALE < abs(n.scale) < _WIDEST_SCALE
    step = 32 if min(dims) > 128 else 64
    if in_registers:
        has_room_for_block = max(dims) <= 64 and seeded and not inputs.seed and _wastes_little(inputs, n)
    else:  # with narrow heads and no dQ, a mod's slopes of a whole block would cost the step its overlap
        has_room_for_block = max(dims) <= 128 and (max(dims) > 64 or may_add or is_linear)
    rows = BLOCK if has_room_for_block else step

    listed = options.list_rows, options.list_keys
    of_queries = BackwardTiling(*dims, BLOCK, step, *listed, cut=in_registers, softmax=options.softmax)
    stacked, descending = _order_of_steps(inputs, n, helpers)
    usual = replace(of_queries, rows=rows, keys=BLOCK, stacked=stacked, descending=descending, chained=not in_registers)
    if max(dims) > pieces.WIDEST:
        return _for_wide_heads(of_queries, usual, seeded)
    columns = sum(pieces.columns(dim, in_registers) for dim in dims)
    form = _form_of_sums(inputs, n, in_registers)
    of_keys: dict[tuple[str, ...], BackwardTiling]
    if may_add and sum(map(pieces.padded, dims)) <= _MOST_COLUMNS:
        if ctas > 1 and not in_registers and _can_pair(inputs, n, form):
            usual = replace(usual, stacked=1, descending=False, paired=True)
        of_keys = {("dq", "dk", "dv"): replace(usual, sums=form)}
    elif columns <= _MOST_COLUMNS:
        of_keys = {("dk", "dv"): usual}
    elif columns <= _MOST_COLUMNS_IN_SHORT_STEPS and in_registers:
        has_room = is_linear and n.lists is None and _can_transpose(dims[0])
        if may_add and has_room and form == "registers":
            of_keys = {("dq", "dk", "dv"): replace(usual, rows=32, sums="transposed")}
        else:
            of_keys = {("dk", "dv"): replace(usual, rows=32)}
    elif columns == 2 * _MOST_COLUMNS and in_registers:
        # Each consumer takes half the columns, which pays only if they are this wide. With half the keys, dQ would take
        # twice the additions, and L2 is too slow for those.
        of_keys = {("dk", "dv"): replace(usual, rows=64, keys=64)}
        seeded = False  # shared memory has no room for the statistics that go with seeds
    else:  # dV needs no V, which leaves shared memory for longer steps
        of_keys = {("dk",): usual, ("dv",): replace(usual, rows=64) if in_registers else usual}
    return BackwardTiles(of_keys, of_queries, seeded)


def _for_other_gpus(inputs: Inputs, options: AttentionOptions, may_add: bool) -> BackwardTiles:
    """Stock Triton compiles these, for as little as 99 KiB of shared memory."""
    dims, listed = (inputs.q.shape[3], inputs.v.shape[3]), (options.list_rows, options.list_keys)
    step, is_wide = step_on_other_gpus(max(dims)), max(dims) > pieces.WIDEST
    held = 16 if is_wide else 64
    of_keys = BackwardTiling(*dims, step, held, *listed, cut=is_wide, softmax=options.softmax)
    together = ("dq", "dk", "dv") if may_add else ("dk", "dv")
    groups = [together] if max(dims) <= 128 else [("dk",), ("dv",)]
    return BackwardTiles(dict.fromkeys(groups, of_keys), replace(of_keys, rows=held, keys=step), seeded=False)


def _for_wide_heads(of_queries: BackwardTiling, of_keys: BackwardTiling, seeded: bool) -> BackwardTiles:
    """One gradient of 64 rows takes half the registers, so each has a launch. dV needs no V, and has longer steps."""
    cut = of_keys.head_dim > 2 * pieces.WIDEST
    step = 16 if cut and of_keys.chained else 32  # sm100 also keeps a part of the streamed tile in shared memory
    of_keys = replace(of_keys, rows=step, keys=64, cut=cut, chained=False)
    of_values = of_keys if cut else replace(of_keys, rows=64)
    return BackwardTiles(
        {("dk",): of_keys, ("dv",): of_values}, replace(of_queries, rows=64, keys=step, cut=cut), seeded
    )


def _form_of_sums(inputs: Inputs, n: BackwardScalars, in_registers: bool) -> SumsForm:
    if n.kv_len <= BLOCK and math.prod(inputs.q.shape[:3]) >= _FEWEST_DIRECT_ROWS:
        return "direct"
    pads_little = not inputs.q_offsets or n.padded_len <= _MOST_PADDING * n.q_len + 4 * BLOCK
    return "registers" if in_registers and inputs.q.shape[3] > 16 and pads_little else "rows"


def _can_pair(inputs: Inputs, n: BackwardScalars, form: SumsForm) -> bool:
    """Whether programs that hold neighbouring keys can stream the same queries, and add to the same rows of dQ."""
    return form == "rows" and inputs.q_offsets is None and n.lists is None


def _can_transpose(head_dim: int) -> bool:
    """Whether each piece of it has enough columns to be the rows of a matmul."""
    return pieces.columns(head_dim, True) % 64 == 0


def packed_sequences(inputs: Inputs) -> int:
    """Between how many sequences the lengths of q and k are shared."""
    return max(inputs.q_offsets.shape[0] - 1, 1) if inputs.q_offsets else 1


def _order_of_steps(inputs: Inputs, n: BackwardScalars, helpers: Helpers) -> tuple[int, bool]:
    """`stacked` and `descending`, such that neighbouring programs reach the same queries while those are in L2.

    If all end at the last query, they keep in step by starting there, and by taking each tile for all their heads.
    Under a window they lie two steps apart, or that times the heads if they stacked those. The program that is ahead
    should then start later, and programs are queued from the last, unless the first are known to be longer.
    """
    is_one_band = n.before is None and n.lists is None and helpers.mask_mod is None
    stacked = n.group if n.group and is_one_band else 1
    descending = stacked > 1 or n.before is not None or n.lists is not None or inputs.q_offsets is not None
    return stacked, descending


def _wastes_little(inputs: Inputs, n: BackwardScalars) -> bool:
    """Whether steps of a whole block of queries would waste little more than those of half a block."""
    length = cdiv(n.q_len, packed_sequences(inputs))
    if n.before is not None and n.after is not None and n.before + n.after < 4 * BLOCK:
        return False
    return 2 * cdiv(length, BLOCK) <= _MOST_PADDING * cdiv(length, BLOCK // 2)
