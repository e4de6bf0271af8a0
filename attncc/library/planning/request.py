"""One call of attention as plain data, and the checks that it must pass."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from attncc.driver.call import machine_of
from attncc.errors import LaunchError
from attncc.library.kernels import arguments
from attncc.library.mods.tape import Tape
from attncc.library.planning.specs import Spec, SpecFields, as_specs

BLOCK = 128
"""The side of the blocks in which live tiles are found, and the rows of a `prefill` tile."""

LONGEST: int = arguments.LONGEST.value


_WIDEST_KEYS, _WIDEST_VALUES = 576, 512
"""Shared memory holds 64 queries and two tiles of such keys, and the registers 64 rows of such values."""


class Inputs(NamedTuple):
    """Tensors, or their specs. A packed batch is one batch entry, of shape [1, heads, tokens, dim]."""

    q: Any
    k: Any
    v: Any
    sinks: Any = None
    kv_lengths: Any = None
    page_table: Any = None
    q_offsets: Any = None
    kv_offsets: Any = None
    kv_indices: Any = None
    seed: Any = None
    """Two int32, if there is dropout."""


class AttentionOptions(NamedTuple):
    tape: str = ""
    scale: float | None = None
    softcap: float | None = None
    before: int | None = None
    after: int | None = None
    splits: int | None = None
    list_rows: int = BLOCK
    list_keys: int = BLOCK
    searched: bool = False
    """Whether the lists come from a search of the mask, and so must follow the tensors that it reads."""
    softmax: bool = True
    dropout: float = 0.0


class Setting(NamedTuple):
    """What a forward plan depends on beside its options and its tensors' specs."""

    sms: int
    in_registers: bool
    """Whether the chip keeps accumulators there, as sm90 does."""
    is_scheduled: bool
    """Whether attncc compiles for it, and not stock Triton."""
    same_start: bool
    """Whether k and v begin at one address."""
    fp8: bool = False
    probing: bool = False
    """Whether the mods make way for their probes. The kernel is then run as it is written."""

    @classmethod
    def of(cls, inputs: Inputs, fp8: bool = False, probing: bool = False) -> "Setting":
        target, sms = machine_of(inputs.q.device)
        same_start = inputs.k.data_ptr() == inputs.v.data_ptr()
        return cls(sms, not target.tensor_columns, target.is_scheduled, same_start, fp8, probing)

    @property
    def is_tuned(self) -> bool:
        """Tiles and schedules are fitted to the shape only in 16 bits on sm90."""
        return self.is_scheduled and self.in_registers and not self.fp8


class Recorded(NamedTuple):
    """Mods as they were when they ran."""

    tape: str
    captured: Sequence[torch.Tensor]
    integers: Sequence[int]
    floats: Sequence[float]

    @staticmethod
    def of(tape: Tape) -> "Recorded":
        return Recorded(tape.text, tape.tensors, tape.integers, tape.floats)


class Request(NamedTuple):
    inputs: Inputs
    options: AttentionOptions
    lists: Sequence[torch.Tensor]
    """The tensors of the `TileLists`, or nothing."""
    captured: Sequence[torch.Tensor]
    integers: Sequence[int]
    floats: Sequence[float]

    @property
    def tensors(self) -> tuple[torch.Tensor | None, ...]:
        return *self.inputs, *self.lists, *self.captured

    @property
    def numbers(self) -> str:
        return spelt(self.integers, self.floats)


def spelt(integers: Sequence[int], floats: Sequence[float]) -> str:
    """The numbers of a mod are compared as text, since 0.0 and -0.0 are equal."""
    return f"{integers} {floats}" if integers or floats else ""


class Outputs(NamedTuple):
    """Without a softmax, `lse` and `residue` have no elements. An op of PyTorch's cannot return None."""

    out: torch.Tensor
    lse: torch.Tensor
    residue: torch.Tensor
    """What rounding to float32 has taken off each LSE."""


def split_specs(lists: int, fields: Sequence[SpecFields | None]) -> tuple[Inputs, list[Spec], list[Spec]]:
    """Those of the `Inputs`, then of as many tile lists as `lists` says, then of the captured tensors."""
    specs, count = as_specs(fields), len(Inputs._fields)
    return Inputs(*specs[:count]), specs[count : count + lists], specs[count + lists :]


def beside(captured: Sequence[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, ...]:
    """As everywhere in PyTorch, a CPU tensor of no dimensions may meet tensors on a GPU."""
    return tuple([x if x.ndim or x.device == device else _moved(x, device) for x in captured])


def _moved(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy would make the host wait."""
    if not x.is_cpu:
        return x
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        message = "a CUDA graph cannot read a CPU tensor, so its replays would keep the value that it has now"
        raise LaunchError(message, way_out="move the tensor to the GPU, or use a Python number if it is constant")
    return torch.full((), x.item(), dtype=x.dtype, device=device)


def require(condition: object, message: str, way_out: str | None = None) -> None:
    if not condition:
        raise LaunchError(message, way_out=way_out)


def check_devices(named: dict[str, Spec], captured: Sequence[Spec]) -> None:
    named = named | {f"captured tensor {index}": spec for index, spec in enumerate(captured)}
    places = {spec.device for spec in named.values()}
    listed = ", ".join(f"{name} on {spec.device}" for name, spec in named.items())
    usable = len(places) == 1 and places.pop().type in ("cuda", "cpu")
    require(usable, f"the tensors must all be on one CUDA device, or all on the CPU: {listed}")


def check(inputs: Inputs, options: AttentionOptions) -> None:
    q, k, v = inputs[:3]
    dtypes = f"q, k and v must all be bfloat16 or all float16, not {q.dtype}, {k.dtype} and {v.dtype}"
    half = q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16)
    require(half, dtypes, "convert them, or call attention under torch.autocast")
    shapes = f"[batch, heads, length, dim] is {list(q.shape)} for q, {list(k.shape)} for k and {list(v.shape)} for v"
    require(q.shape[3] == k.shape[3], f"q and k must have the same head dim: {shapes}")
    require(k.shape[:3] == v.shape[:3], f"k and v may differ only in their head dim: {shapes}")
    _check_head_dims(q.shape[3], v.shape[3])
    require(k.shape[1] and q.shape[1] % k.shape[1] == 0, f"the heads of k must divide those of q: {shapes}")
    require(inputs.page_table or q.shape[0] == k.shape[0], f"q and k must have the same batch size: {shapes}")
    require(max(q.shape[2], k.shape[2]) < LONGEST, f"lengths must be under 2^29: {shapes}")
    _check_small_tensors(inputs)
    if inputs.kv_indices:
        _check_indices(inputs)

    scale, softcap, splits = options.scale, options.softcap, options.splits
    require(scale is None or math.isfinite(scale), f"`scale` must be finite, not {scale}")
    require(softcap is None or 0 < softcap < math.inf, f"`softcap` must be positive and finite, not {softcap}")
    most = arguments.MOST_SPLITS.value
    require(splits is None or 1 <= splits <= most, f"`splits` must be from 1 to {most}, not {splits}")


def _check_head_dims(of_keys: int, of_values: int) -> None:
    way_out = "add the products of the other columns in a `score_mod`, or use PyTorch's attention"
    require(of_keys <= _WIDEST_KEYS, f"the head dim of q and k must be at most {_WIDEST_KEYS}, not {of_keys}", way_out)
    way_out = f"attend to each {_WIDEST_VALUES} columns of v in a call of its own, and join the outputs"
    message = f"the head dim of v must be at most {_WIDEST_VALUES}, not {of_values}"
    require(of_values <= _WIDEST_VALUES, message, way_out)
    for dim in (of_keys, of_values):  # `attention` and `packed_attention` have padded them
        way_out = "pad it with zeros, and pass the `scale` of the true head dim"
        require(dim and dim % 8 == 0, f"a head dim must be a multiple of 8, not {dim}", way_out)


def _check_indices(inputs: Inputs) -> None:
    (batch, heads, queries, _), indices = inputs.q.shape, inputs.kv_indices
    require(indices.dtype in (torch.int32, torch.int64), f"`kv_indices` must hold int32 or int64, not {indices.dtype}")
    wanted = [batch, inputs.k.shape[1], queries]
    fits = len(indices.shape) == 4 and indices.shape[2] == queries
    require(
        fits and all(size in (1, full) for size, full in zip(indices.shape[:2], wanted, strict=False)),
        f"`kv_indices` must be [batch, key heads, queries, count] with {wanted} first, not {list(indices.shape)}",
        "give each query a row of keys for each head of k. A size of 1 serves the whole batch, or all heads",
    )
    is_short = queries * (heads // inputs.k.shape[1] + BLOCK) < LONGEST and indices.shape[3] < LONGEST
    require(
        is_short, f"`kv_indices` of shape {list(indices.shape)} is too long", "split the queries over several calls"
    )


def _check_small_tensors(inputs: Inputs) -> None:
    batch, heads = inputs.q.shape[:2]
    if inputs.q_offsets:
        require(inputs.q_offsets.shape[:1] > (0,), "`q_offsets` must have an entry for each sequence, and one more")
        batch = inputs.q_offsets.shape[0] - 1
    width = inputs.page_table.shape[-1:] if inputs.page_table else ()
    shapes = dict(sinks=[heads], kv_lengths=[batch], page_table=[batch, *width], q_offsets=[batch + 1])
    for name, shape in (*shapes.items(), ("kv_offsets", [batch + 1])):
        if spec := getattr(inputs, name):
            require(list(spec.shape) == shape, f"`{name}` must have the shape {shape}, not {list(spec.shape)}")
            suits = spec.dtype.is_floating_point if name == "sinks" else spec.dtype in (torch.int32, torch.int64)
            require(suits, f"`{name}` must hold {'floats' if name == 'sinks' else 'int32 or int64'}, not {spec.dtype}")


def refuse(**given: bool) -> None:
    """Raise for an argument of another library's that is given, and that the kernels have no way to honour."""
    for name, is_given in given.items():
        if is_given:
            raise LaunchError(f"attncc does not support `{name}`", way_out="leave it at its default")
