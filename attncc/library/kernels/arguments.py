"""What the library's kernels are given. A field that is None compiles its feature out."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

# In a kernel: a scalar, a tile or a pointer. On the host: the number or the tensor that becomes one.
if TYPE_CHECKING:
    Value: TypeAlias = Any
    Constant: TypeAlias = Any
    helper: Callable[[Callable[..., Any]], Any]  # Triton's own annotation says that a helper never returns
    unrolled: Callable[..., range]  # that its ranges cannot be iterated
    in_python: Callable[[Callable[..., Any]], Callable[..., int]]  # and that these give no plain number on the host
else:
    Value = tl.tensor  # Triton evaluates annotations, and accepts only its own types
    Constant, helper, unrolled, in_python = tl.constexpr, triton.jit, tl.static_range, triton.constexpr_function


SCALED_ROWS = tl.constexpr(128)
"""In FP8, how many rows of a head share a scale."""

WHOLE = tl.constexpr(2**30)
"""See `TileLists`."""

LONGEST = tl.constexpr(2**29)
"""Positions, lengths and windows are added in 32 bits."""


MOST_SPLITS = tl.constexpr(64)
"""Of the keys of a row."""


class Numbers(NamedTuple):
    """The Python numbers in the mods that are passed at run time."""

    integers: tuple[Value, ...] = ()
    floats: tuple[Value, ...] = ()
    words: tuple[Value, ...] = ()
    """The low and the high 32 bits of each float, since Triton rounds the floats themselves to float32."""

    @classmethod
    def of(cls, integers: Sequence[int], floats: Sequence[float]) -> "Numbers":
        words = struct.unpack(f"<{2 * len(floats)}i", struct.pack(f"<{len(floats)}d", *floats)) if floats else ()
        return cls(tuple(integers), tuple(floats), words)


class Dropout(NamedTuple):
    threshold: Value
    """A weight is dropped unless its random int32 is above this."""
    gain: Value
    """What the others are multiplied by."""

    @classmethod
    def of(cls, rate: float) -> "Dropout":
        return cls(min(round(rate * 2**32), 2**32 - 1) - 2**31, 1 / (1 - rate) if rate < 1 else 0.0)


class Trio(NamedTuple):
    """Something for each input."""

    q: Any
    k: Any
    v: Any


class TileLists(NamedTuple):
    """For each block of queries, the blocks of keys that a mask cuts and those that it leaves whole.

    This is the layout of FlexAttention's `BlockMask`, with two additions. The list of cut blocks may be shorter than
    its count, and its last entry then starts a run of consecutive blocks. And it may hold whole blocks too, marked
    with `WHOLE`. The forward pass takes all blocks there, sorted, so that a row meets its keys in a fixed order.

    A search also leaves the `bits` of cut blocks, so that the forward pass need not evaluate the mask for each head.
    """

    cut_counts: Value
    cut: Value
    whole_counts: Value
    whole: Value
    bits: Value = ()
    """Empty if there are none, since Triton cannot compare a tuple that holds None."""
    starts: Value = ()
    """Empty, or else where each list of `cut` begins. Those then lie end to end."""

    @property
    def tensors(self) -> list[Any]:
        return [x for x in self if not isinstance(x, tuple)]


class Shares(NamedTuple):
    """In a packed batch, the programs that share the keys of a long sequence with few queries, and their results."""

    of_work: Value
    """For each program: its split, how many its sequence has, and the sequence's first share."""
    slots: Value
    """For each share: 1 more than the number of a program that writes it, or 0 if none does."""
    out: Value = ()
    lse: Value = ()
    residue: Value = ()


class Tensors(NamedTuple):
    q: Value = None
    k: Value = None
    v: Value = None
    out: Value = None
    lse: Value = None
    residue: Value = None
    """What rounding to float32 has taken off each LSE. A huge LSE may have lost all of its logarithm."""
    sinks: Value = None
    kv_lengths: Value = None
    page_table: Value = None
    work: Value = None
    """For a packed batch, the fields of a `Work` for each program."""
    lists: TileLists | Any = None
    captured: tuple[Value, ...] = ()
    scales: Trio | Any = None
    """In FP8, the factors by which the blocks of the inputs are to be multiplied."""
    kv_indices: Value = None
    shares: Shares | Any = None
    seed: Value = None
    """Of dropout."""


class Strides(NamedTuple):
    batch: Value
    head: Value
    row: Value


class ListLayout(NamedTuple):
    batch_stride: Value
    head_stride: Value
    cut_width: Value
    whole_width: Value
    bits_width: Value = 0
    """How many blocks of a list have room for their bits."""
    group: Value = 1
    """How many neighbouring heads have the same lists."""


class Scalars(NamedTuple):
    q_len: Value
    kv_len: Value
    """The most keys that a sequence can have."""
    before: Value = None
    """How many keys a query sees before its own position."""
    after: Value = None
    lists: ListLayout | Any = None
    scale: Value = None
    softcap: Value = None
    batch: Value = None
    group: Value = None
    """Query heads for each head of keys."""
    stacked: Value = None
    """The rows that a query has in a stack: one for each head that shares its keys. With `kv_indices`, whole tiles."""
    splits: Value = None
    pages: Value = None
    table_stride: Value = None
    q: Strides | Any = None
    k: Strides | Any = None
    v: Strides | Any = None
    out: Strides | Any = None
    lse: Strides | Any = None
    scales: Trio | Any = None
    """Their `Strides`, in which a row is a block."""
    blocks: Value = None
    """How many a head has of a V that is laid out."""
    grid: Value = None
    """For a kernel that is launched on one axis: the three that it stands for."""
    kv_indices: Strides | Any = None
    count: Value = None
    """How many `kv_indices` a query has."""
    shares: Strides | Any = None
    """Those of the shares' LSEs, in which a share is a batch entry."""
    dropout: Dropout | Any = None


class Work(NamedTuple):
    """A tile of queries, and where its sequence lies."""

    b: Value
    first_row: Value
    q_start: Value
    q_len: Value
    kv_start: Value
    kv_len: Value


@dataclass(frozen=True)
class Tiling:
    """The constants of a compilation."""

    head_dim: int
    value_dim: int
    rows: int
    keys: int
    page_size: int | None
    list_rows: int
    list_keys: int
    """The size of the blocks that `TileLists` speak of."""
    cut: bool = False
    """Whether a head dim may lie in two `pieces`."""
    laid_out: bool = False
    """Whether V is stored as FP8 matmuls take it."""
    softmax: bool = True
    """If not, the scores themselves are the weights, and there is no LSE."""
    negative: bool = False
    """Whether the scale is."""
    values_in_keys: bool = False
    """Whether V is the first pieces of K, so that it need not be loaded."""
    splits_lists: bool = False
    """Whether splits share a list's blocks evenly. Otherwise they share the positions."""
    stacked: int | None = None
    """`Scalars.stacked`, where stacks of queries and outputs are boxes for the copy engine. It is a power of 2."""
