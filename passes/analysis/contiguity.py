"""Whether the addresses of a load through pointers run on contiguously, so that it can be copied in vectors."""

import math
from typing import NamedTuple

from xdsl.ir import BlockArgument, SSAValue

from attncc.dialects import tile
from attncc.dialects.control import defining_op
from attncc.dialects.functions import unwrapped
from attncc.dialects.types import PointerType, element_bytes, element_of, is_float, is_tile, pointee_of, shape_of
from attncc.passes.analysis.match import kind_of, number


class Run(NamedTuple):
    axis: int
    length: int


def contiguous_run(load: tile.LoadOp) -> Run | None:
    """The longest run of 4 to 16 bytes in which the load is contiguous, aligned and masked as one."""
    size = element_bytes(load.result)
    for length in (width // size for width in (16, 8, 4) if width >= size):
        patterns = _Patterns(length)
        for axis, extent in reversed(list(enumerate(shape_of(load.result)))):
            pointers, mask = patterns.along(load.pointers, axis), patterns.along(load.mask, axis)
            contiguous = pointers and pointers.step == 1 and pointers.divisor % length == 0 and extent >= length
            if contiguous and (length == 1 or (mask and mask.step == 0)):
                return Run(axis, length)
    return None


def is_multiple(value: SSAValue, divisor: int) -> bool:
    pattern = _Patterns(1).along(value, None)
    return pattern is not None and pattern.divisor % divisor == 0


class _Pattern(NamedTuple):
    """Each aligned run along an axis starts at a multiple of `divisor` and grows by `step`, which is 0 or 1."""

    step: int
    divisor: int


class _Patterns:
    """Finds the pattern that a value has in runs of `length`. Pointers count in elements."""

    def __init__(self, length: int):
        self.length = length
        self.memo: dict[tuple[SSAValue, int | None], _Pattern | None] = {}

    def along(self, value: SSAValue, axis: int | None) -> _Pattern | None:
        """With no axis, what divides every element."""
        if axis is not None and (not is_tile(value) or shape_of(value)[axis] == 1):
            axis = None
        if (value, axis) not in self.memo:
            self.memo[value, axis] = self._find(value, axis) or (_Pattern(0, 1) if axis is None else None)
        return self.memo[value, axis]

    def _aligned_to(self, value: SSAValue, bytes_: int) -> _Pattern:
        unit = element_bytes(pointee_of(value)) if isinstance(element_of(value), PointerType) else 1
        return _Pattern(0, max(bytes_ // unit, 1))

    def _find(self, value: SSAValue, axis: int | None) -> _Pattern | None:
        op = defining_op(value)
        if (constant := number(value)) is not None:
            return _Pattern(0, 1 if is_float(value) else abs(int(constant)))
        match op:
            case tile.KernelOp() if isinstance(value, BlockArgument):
                return self._aligned_to(value, op.divisor(value))
            case tile.AssumeOp():
                return self._aligned_to(value, op.divisor.value.data)
            case tile.RangeOp() if axis is not None:
                return _Pattern(1, self.length)
            case tile.BroadcastOp():
                return self.along(op.source, axis)
            case tile.ExpandOp():
                return self.along(op.source, None if axis is None else axis - (axis > op.axis.value.data))
            case tile.MapOp() | tile.LoadOp():
                args = [arg for operand in op.operands if (arg := self.along(operand, axis))]
                return self._combine(unwrapped(kind_of(value) or ""), args) if len(args) == len(op.operands) else None
        return None

    def _combine(self, kind: str, args: list[_Pattern]) -> _Pattern | None:
        steps = [arg.step for arg in args]
        common = math.gcd(*(arg.divisor for arg in (args[1:] if kind == "select" else args)))
        if kind in ("add", "offset") and sum(steps) <= 1:
            return _Pattern(sum(steps), common)
        if kind in ("cast", "castu", "sub") and not any(steps[1:]):
            return _Pattern(steps[0], common)
        if not any(steps):
            product = math.prod(arg.divisor for arg in args)
            return _Pattern(0, product if kind == "mul" else common if kind in ("min", "max", "select", "rem") else 1)
        if common % self.length == 0:  # A bound or a modulus then never falls within a run.
            if (kind in ("lt", "ge") and steps == [1, 0]) or (kind in ("gt", "le") and steps == [0, 1]):
                return _Pattern(0, 1)
            if kind == "rem" and steps == [1, 0]:
                return _Pattern(1, common)
        return None
