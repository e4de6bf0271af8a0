"""What the backward kernels are given. As in the forward pass, a field that is None compiles its feature out."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from attncc.library.kernels.arguments import Dropout, ListLayout, Strides, TileLists, Value

SumsForm = Literal["rows", "registers", "transposed", "direct"]


class BackwardTensors(NamedTuple):
    q: Value = None
    k: Value = None
    v: Value = None
    do: Value = None
    lse: Value = None
    """In base 2, and +inf for a row that has no key. Each sequence is padded to whole blocks."""
    coarse: Value = None
    """For each block, whether it has an LSE so large that a multiply-add with it would spoil the weights."""
    shift: Value = None
    """In such a block, each row's LSE as the forward pass gave it. `lse` then has only the residue."""
    residue: Value = None
    """If given, it has those residues, and `lse` has seeds for the products `q . k`: `-LSE / scale`, or there 0."""
    minus_delta: Value = None
    """For each row, the gradient of its LSE less `out . do`. It is padded likewise."""
    row_sums: Value = None
    """If given, each row's sum of dS is added to it. It lies as the forward pass's LSE does."""
    dq: Value = None
    dk: Value = None
    dv: Value = None
    kv_lengths: Value = None
    work: Value = None
    """For a packed batch, a `Work` for each program. For programs that hold keys, its queries and keys swap places."""
    lists: TileLists | Any = None
    captured: tuple[Value, ...] = ()
    dcaptured: tuple[Value, ...] = ()
    """Contiguous float32 gradients, for the captured tensors that need one."""
    seed: Value = None


class BackwardScalars(NamedTuple):
    q_len: Value
    kv_len: Value
    before: Value = None
    after: Value = None
    lists: ListLayout | Any = None
    scale: Value = None
    softcap: Value = None
    group: Value = None
    """Query heads for each head of keys, if there are several."""
    splits: Value = None
    """Programs that share a tile of keys, if there are several."""
    heads: Value = None
    padded_len: Value = None
    """Of a head's `lse` and `minus_delta`."""
    q: Strides | Any = None
    k: Strides | Any = None
    v: Strides | Any = None
    do: Strides | Any = None
    dq: Strides | Any = None
    dk: Strides | Any = None
    dv: Strides | Any = None
    grid: Value = None
    dropout: Dropout | Any = None


@dataclass(frozen=True)
class BackwardTiling:
    """The constants of a compilation."""

    head_dim: int
    value_dim: int
    rows: int
    """Queries in a tile."""
    keys: int
    list_rows: int
    list_keys: int
    cut: bool = False
    """Whether a head dim may lie in two `pieces`."""
    sums: SumsForm = "rows"
    """How dQ is added up, as the module `sums` describes."""
    stacked: int = 1
    """How many query heads a tile of keys takes for each tile of queries: its whole group, or else one at a time."""
    descending: bool = False
    """Whether it takes the last queries first."""
    paired: bool = False
    """Whether two CTAs are to share their steps. Each step's queries must then plainly follow those before."""
    softmax: bool = True
    """If not, the scores themselves are the weights, and the tensors from `lse` to `minus_delta` are None."""
    chained: bool = False
    """Whether a step's matmuls must form chains, which share tensor memory, as on sm100."""
