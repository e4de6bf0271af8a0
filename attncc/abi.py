"""How a launch's arguments become a compiled kernel's parameters. The compiler and the runtime share only this."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

Source = tuple[Any, ...]
"""How the host computes a parameter. Arguments are numbered in order, with tuples flattened and constants counted.

    ("arg", i)                   argument i
    ("size" | "stride", i, d)    of dimension d of the descriptor that is argument i
    ("base", i)                  the tensor that this descriptor describes, or argument i itself if it is a tensor
    ("pads_with_nan", i)         whether it does
    ("grid", axis)               the size of the user's grid
    ("queue",)                   a 32-bit counter in global memory, which is 0 before and after the launch
    ("constant", n)
    ("add" | "sub" | "mul" | "div" | "shr" | "min" | "max", a, b)
    ("abs", a)
    ("describe", i, sizes, strides, padding)    a descriptor of the tensor that is argument i
    ("granules", i)              the number of 16-byte steps from that tensor's start to the end of its storage,
                                 which bundles of format 1 use
"""

INTEGERS = {"bool": range(2)}
"""The values of each integer type."""
INTEGERS |= {f"int{bits}": range(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 16, 32, 64)}
INTEGERS |= {f"uint{bits}": range(2**bits) for bits in (8, 16, 32, 64)}

_OPERATORS = {"add": "({} + {})", "sub": "({} - {})", "mul": "({} * {})", "div": "int({} / {})"}
_OPERATORS |= {"shr": "({} >> {})", "min": "min({}, {})", "max": "max({}, {})"}

HOST_HELPERS = """
def unpack(descriptor):
    return descriptor.base, tuple(descriptor.shape), tuple(descriptor.strides), descriptor.padding
"""
"""The functions that `expression` calls."""


def expression(source: Source, is_descriptor: bool = False) -> str:
    """Python for a source, over `args`, `grid` and `queue`. A descriptor is (base, sizes, strides, padding).

    Sources are also read from bundles. So only integers and the words matched here may reach the result.
    """
    match source:
        case "arg", int(index):
            return f"unpack(args[{index}])" if is_descriptor else f"args[{index}]"
        case "size" | "stride" as field, int(index), int(axis):
            return f"args[{index}].{'shape' if field == 'size' else 'strides'}[{axis}]"
        case "base", int(index):
            return f"getattr(args[{index}], 'base', args[{index}])"
        case "pads_with_nan", int(index):
            return f"(args[{index}].padding == 'nan')"
        case "grid", int(axis):
            return f"grid[{axis}]"
        case ("queue",):
            return "queue"
        case "constant", int(number):
            return str(number)
        case "abs", operand:
            return f"abs({expression(operand)})"
        case "granules", int(index):
            x = f"args[{index}]"
            return f"(({x}.untyped_storage().nbytes() - {x}.storage_offset() * {x}.element_size() + 15) // 16)"
        case "describe", int(index), sizes, strides, "zero" | "nan" as padding:
            sizes, strides = ("".join(f"{expression(item)}, " for item in items) for items in (sizes, strides))
            return f"(args[{index}], ({sizes}), ({strides}), {padding!r})"
        case operator, left, right if operator in _OPERATORS:
            return _OPERATORS[operator].format(expression(left), expression(right))
    raise ValueError(f"unknown source of a parameter: {source!r}")


def integers_in(source: Source) -> Iterator[Source]:
    """The arguments and sizes of the grid that a source is computed from."""
    if source[0] in ("arg", "size", "stride", "grid"):
        yield source
    elif source[0] != "constant":
        for operand in source[1:]:
            yield from integers_in(operand)


def evaluator(expressions: Iterable[str], **scope: Any) -> Callable[[Sequence[Any], Sequence[int], Any], Sequence[Any]]:
    """One function of `args`, `grid` and `queue` that evaluates all the expressions, which may use `scope`."""
    values = "".join(f"{text}, " for text in expressions)
    exec(f"{HOST_HELPERS}\ndef evaluate(args, grid, queue):\n    return ({values})", scope)
    return scope["evaluate"]


class Limits:
    """What a kernel's index arithmetic relies on, so as not to wrap around: that none of some sources is negative."""

    def __init__(self, sources: Sequence[Source]):
        self.sources, self._evaluate = sources, evaluator(map(expression, sources))

    def exceeded_by(self, args: Sequence[Any], grid: Sequence[int]) -> list[Source]:
        """The integers in the limits that a launch does not meet."""
        margins = self._evaluate(args, grid, None)
        if not margins or min(margins) >= 0:
            return []
        failed = (source for source, margin in zip(self.sources, margins, strict=True) if margin < 0)
        return sorted({integer for source in failed for integer in integers_in(source)})


@dataclass(frozen=True)
class TensorMapFormat:
    """The compiler's part of a tensor map. The codes are the CUDA driver's."""

    box: tuple[int, ...]
    element_type: int
    element_bytes: int
    swizzle: int
    l2_fetch: Literal[128, 256] = 128
    """The bytes that L2 fetches at a time."""


@dataclass(frozen=True)
class Parameter:
    source: Source
    kind: str
    """"pointer", "descriptor", or the NumPy name of a scalar type."""
    tensor_map: TensorMapFormat | None = None


@dataclass(frozen=True)
class Binary:
    """All that it takes to launch a kernel."""

    name: str
    capability: int
    threads: int
    shared_bytes: int
    parameters: tuple[Parameter, ...]
    cluster: int = 1
    """CTAs in a cluster. Without a `cluster_axis` they run one program together."""
    cluster_axis: int | None = None
    """The axis of the grid along which neighbouring programs share a cluster, with a CTA each."""
    cooperative: bool = False
    scratch_bytes: int = 0
    """Global memory that each CTA needs. Stock Triton keeps there the descriptors that a kernel makes."""
    limits: tuple[Source, ...] = ()
    """See `Limits`."""
    residents: int = 1
    """The CTAs of a persistent kernel that each SM gets."""
    starts_early: bool = False
    """Whether it may start while the kernel before it in the stream still runs. It then waits for that itself."""

    @property
    def persistent(self) -> bool:
        return any(parameter.source == ("queue",) for parameter in self.parameters)

    def clusters(self, grid: Sequence[int]) -> Sequence[int]:
        """The grid of clusters that covers a grid of programs."""
        if self.cluster_axis is None:
            return grid
        return [-(-size // self.cluster) if axis == self.cluster_axis else size for axis, size in enumerate(grid)]
