"""`LiveTiles`: a mask together with the tiles in which it keeps anything."""

from dataclasses import dataclass

import torch

from attncc.errors import LaunchError, ModError
from attncc.library.checks import check_ranks, whole
from attncc.library.mods.record import explain_error, mask_facts, record
from attncc.library.mods.tape import MaskMod
from attncc.library.planning.request import BLOCK
from attncc.library.planning.specs import cdiv
from attncc.library.running.blocks import lists_of
from attncc.library.torch_ops import ops


@dataclass(frozen=True, eq=False)
class LiveTiles:
    """A mask, with the tiles in which it keeps anything. Pass it as `mask_mod` to as many layers as share the mask."""

    mask_mod: MaskMod | None
    sizes: tuple[int | None, int | None, int, int]
    """The batch, the heads and the two lengths that it holds for. None stands for any number."""
    lists: list[torch.Tensor]
    block: tuple[int, int] = (BLOCK, BLOCK)
    searched: bool = True
    """False if the lists are given, and say more than the mask does."""
    serves_groups: bool = False
    """Whether a head of the lists may stand for several neighbouring heads."""

    @staticmethod
    def from_blocks(
        blocks: torch.Tensor,
        q_len: int,
        kv_len: int,
        block_size: int | tuple[int, int] = BLOCK,
        mask_mod: MaskMod | None = None,
    ) -> "LiveTiles":
        """Keep the blocks of keys that are listed for each block of queries, and in them what any `mask_mod` keeps.

        `blocks` is [batch, heads, blocks of queries, count], with -1 for no block. Its batch may be 1, and its heads
        any divisor of those of q. `block_size` is a multiple of 128, or a pair for the queries and the keys.
        """
        check_ranks("[batch, heads, blocks of queries, count]", blocks=blocks)
        sides = block_size if isinstance(block_size, tuple) else (block_size, block_size)
        if len(sides) != 2 or any([whole("block_size", side, 1) % BLOCK for side in sides]):  # noqa: C419
            way_out = "list the keys of smaller blocks in `kv_indices`"
            raise LaunchError(f"`block_size` must be a multiple of {BLOCK}, or two, not {block_size}", way_out=way_out)
        if blocks.dtype not in (torch.int32, torch.int64):
            raise LaunchError(f"`blocks` must hold int32 or int64, not {blocks.dtype}")
        (rows, keys), (batch, heads, listed, _) = sides, blocks.shape
        if listed != (wanted := cdiv(whole("q_len", q_len, 0), rows)):
            raise LaunchError(f"{q_len} queries make {wanted} block(s) of {rows}, but `blocks` has lists for {listed}")
        lists = lists_of(blocks, cdiv(whole("kv_len", kv_len, 0), keys), are_whole=mask_mod is None)
        sizes = None if batch == 1 else batch, heads, q_len, kv_len
        return LiveTiles(mask_mod, sizes, list(lists[:4]), (rows, keys), searched=False, serves_groups=True)

    def check(self, sizes: tuple[int, ...]) -> None:
        for axis, (own, size) in enumerate(zip(self.sizes, sizes, strict=True)):
            divides = self.serves_groups and axis == 1 and own and size % own == 0
            if own is not None and own != size and not divides:
                raise LaunchError(f"the mask is for a batch, heads and lengths of {self.sizes}, not {sizes}")


def live_tiles(
    mask_mod: MaskMod, batch: int, heads: int, q_len: int, kv_len: int, device: torch.device | str
) -> LiveTiles:
    """Search a mask once. A call that finds the mask or its tensors changed searches again."""
    for name, size in dict(batch=batch, heads=heads, q_len=q_len, kv_len=kv_len).items():
        whole(name, size, 0)
    try:
        device = torch.empty(0, device=device).device
    except (RuntimeError, TypeError) as error:
        raise LaunchError(f"`device` cannot be {device!r}", way_out="pass `q.device`") from error
    try:
        tape = record(None, mask_mod, device)
        by_batch, by_head, _ = mask_facts(tape)
    except ModError as error:
        raise explain_error(error, None, mask_mod, device) from None
    batch_size, head_count = batch if by_batch else None, heads if by_head else None
    sizes = [batch if by_batch else 1, heads if by_head else 1, q_len, kv_len]
    lists = ops.live_tiles(tape.tensors, tape.integers, tape.floats, tape.text, sizes, device)
    return LiveTiles(mask_mod, (batch_size, head_count, q_len, kv_len), lists)
