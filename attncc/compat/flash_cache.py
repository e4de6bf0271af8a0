"""FlashAttention's call for a KV cache: rotate the new tokens, write them into the cache, and attend to it."""

from typing import Any, NamedTuple

import torch

from attncc.compat import flash_calls
from attncc.compat.flash_calls import DENSE, PACKED, Batch, Options, check_integers, offsets_of
from attncc.errors import LaunchError
from attncc.library.checks import check_ranks, whole
from attncc.library.planning.request import require


class Cache(NamedTuple):
    """It is [rows or pages, length, heads, dim]. The names are FlashAttention's."""

    k_cache: torch.Tensor
    v_cache: torch.Tensor
    cache_seqlens: Any
    """Where each sequence's keys end."""
    cache_leftpad: torch.Tensor | None
    """Where they start."""
    cache_batch_idx: torch.Tensor | None
    table: torch.Tensor | None


class Rotary(NamedTuple):
    cos: Any
    sin: Any
    interleaved: bool
    """Whether a pair is of neighbouring columns. Otherwise its columns are from the two halves."""
    starts: torch.Tensor | None = None
    """The position of each sequence's first new token, if that is not where it goes in the cache."""


class Tokens(NamedTuple):
    """Queries, or new keys and values. With `offsets` they are packed."""

    tensors: tuple[Any, ...]
    offsets: torch.Tensor | None = None

    def places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's sequence, and its number there."""
        x = self.tensors[0]
        first = torch.arange(x.shape[0], device=x.device)
        if self.offsets is None:
            return first[:, None], torch.arange(x.shape[1], device=x.device)
        sequences = torch.searchsorted(self.offsets[1:].long(), first, right=True)
        return sequences, first - self.offsets[sequences]


def _rotated(x: torch.Tensor, rotary: Rotary, positions: torch.Tensor) -> torch.Tensor:
    cos, sin = [table[positions][..., None, :].float() for table in (rotary.cos, rotary.sin)]
    turned, axis = 2 * cos.shape[-1], -1 if rotary.interleaved else -2
    first, second = x[..., :turned].float().unflatten(-1, (-1, 2) if rotary.interleaved else (2, -1)).unbind(axis)
    pairs = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return torch.cat([pairs.flatten(-2).to(x.dtype), x[..., turned:]], -1)


def _check_rotary(rotary: Rotary, dim: int, size: int) -> None:
    check_ranks("[positions, half of the rotated columns]", rotary_cos=rotary.cos, rotary_sin=rotary.sin)
    shapes = f"{list(rotary.cos.shape)} and {list(rotary.sin.shape)}"
    fit = rotary.cos.shape == rotary.sin.shape and 0 < 2 * rotary.cos.shape[1] <= dim
    require(fit, f"`rotary_cos` and `rotary_sin` must have one shape, with 1 to {dim // 2} columns, not {shapes}")
    check_integers(size, rotary_seqlens=rotary.starts)


def _checked(cache: Cache, size: int, device: torch.device) -> Cache:
    """With a tensor for any lengths, and a table of one page for a sequence that has a row of its own choice."""
    k, v, lengths, leftpad, rows, table = cache
    check_ranks(DENSE, k_cache=k, v_cache=v)
    require(rows is None or table is None, "pass either `cache_batch_idx` or a table of pages, not both")
    if lengths is not None and not isinstance(lengths, torch.Tensor):
        lengths = torch.full((size,), whole("cache_seqlens", lengths, 0), dtype=torch.int32, device=device)
    check_integers(size, cache_seqlens=lengths, cache_leftpad=leftpad, cache_batch_idx=rows)
    if table is not None:
        check_ranks("[batch, pages]", table=table)
        require(table.shape[0] == size, f"the table of pages must have {size} rows, not {table.shape[0]}")
    elif rows is not None:
        table = rows[:, None]
    else:
        require(k.shape[0] >= size, f"the caches have {k.shape[0]} rows, for a batch of {size}")
        k, v = k[:size], v[:size]
    return Cache(k, v, lengths, leftpad, None, table)


def _capacity(cache: Cache) -> int:
    return cache.k_cache.shape[1] * (1 if cache.table is None else cache.table.shape[1])


def _slots(cache: Cache, sequences: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The first two indices of the caches."""
    if cache.table is None:
        return sequences, positions
    page_size = cache.k_cache.shape[1]
    return cache.table[sequences, positions // page_size], positions % page_size


def _check_new(cache: Cache, new: Tokens, size: int) -> None:
    (k, v), is_packed = new.tensors, new.offsets is not None
    if k is None or v is None or cache.cache_seqlens is None:
        raise LaunchError("to append to the caches, pass all of `k`, `v` and `cache_seqlens`")
    check_ranks(PACKED if is_packed else DENSE, k=k, v=v)
    check_integers(size + 1, cu_seqlens_k_new=new.offsets)
    for x, own in ((k, cache.k_cache), (v, cache.v_cache)):
        has_batch = x.shape[:-2] == k.shape[:-2] and (is_packed or x.shape[0] == size)
        if not has_batch or x.shape[-2:] != own.shape[2:] or x.dtype != own.dtype:
            message = f"new keys or values of {x.dtype} {list(x.shape)} do not fit the batch of {size}"
            raise LaunchError(f"{message}, or the cache of {own.dtype} {list(own.shape)}")


def _appended(cache: Cache, new: Tokens, rotary: Rotary | None) -> Cache:
    (k, v), lengths = new.tensors, cache.cache_seqlens
    added = k.shape[1] if new.offsets is None else new.offsets.diff()
    if lengths.is_cpu and not torch.compiler.is_compiling() and (lengths + added > _capacity(cache)).any():
        more = added if new.offsets is None else new.offsets.diff().tolist()
        raise LaunchError(
            f"a cache of {_capacity(cache)} keys that holds {lengths.tolist()} has no room for {more} more"
        )
    sequences, numbers = new.places()
    if rotary is not None:
        k = _rotated(k, rotary, rotary.starts[sequences] + numbers)  # pyright: ignore[reportOptionalSubscript]
    slots = _slots(cache, sequences, lengths[sequences] + numbers)
    cache.k_cache[slots], cache.v_cache[slots] = k, v
    return cache._replace(cache_seqlens=lengths + added)


def _without_left_padding(cache: Cache) -> Cache:
    """Each key becomes a page of its own, so that the padding is never read, whatever it holds."""
    k, v, lengths, leftpad, _, _ = cache
    assert leftpad is not None
    capacity, sequences = _capacity(cache), torch.arange(leftpad.shape[0], device=k.device)[:, None]
    positions = (leftpad[:, None] + torch.arange(capacity, device=k.device)).clamp(max=capacity - 1)
    rows, columns = _slots(cache, sequences, positions)
    pools = [x.flatten(0, 1)[:, None] for x in (k, v)]
    lengths = (capacity if lengths is None else lengths) - leftpad
    return Cache(pools[0], pools[1], lengths, None, None, rows.long() * k.shape[1] + columns)


def update(cache: Cache, queries: Tokens, new: Tokens, rotary: Rotary, options: Options) -> tuple[Any, Cache]:
    """Returns the queries as they are to attend, and the cache with no left padding."""
    (q,), offsets = queries
    check_ranks(DENSE if offsets is None else PACKED, q=q)
    if offsets is not None:
        check_ranks("[sequences + 1]", cu_seqlens_q=offsets)
    size = q.shape[0] if offsets is None else offsets.shape[0] - 1
    cache, rotates = _checked(cache, size, q.device), rotary.cos is not None or rotary.sin is not None
    if new.tensors[0] is not None or new.tensors[1] is not None:
        _check_new(cache, new, size)
        if rotates:
            _check_rotary(rotary, q.shape[-1], size)
            rotary = rotary._replace(starts=cache.cache_seqlens if rotary.starts is None else rotary.starts)
            sequences, numbers = queries.places()
            are_in_order = options.band != (None, None) or options.attention_chunk != 0
            q = _rotated(q, rotary, rotary.starts[sequences] + numbers * are_in_order)  # pyright: ignore[reportOptionalSubscript]
        cache = _appended(cache, new, rotary if rotates else None)
    elif rotates:
        raise LaunchError("rotary embedding is for a call that appends `k` and `v`", way_out="rotate q beforehand")
    return q, cache if cache.cache_leftpad is None else _without_left_padding(cache)


def as_batch(q: torch.Tensor, offsets: torch.Tensor | None, cache: Cache) -> Batch:
    k, v, lengths, _, _, table = cache
    if offsets is None:
        return Batch(flash_calls.dense(q, k, v).inputs._replace(kv_lengths=lengths, page_table=table))
    size = offsets.shape[0] - 1
    table = torch.arange(size, device=q.device)[:, None] if table is None else table
    lengths = offsets.new_full((size,), _capacity(cache)) if lengths is None else lengths
    return flash_calls.packed(q, k, v, offsets, offsets_of(lengths), table)
