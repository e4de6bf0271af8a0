"""Whether the addresses of an access through pointers run on contiguously, so that it can be copied in vectors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, SSAValue

from attncc.dialects import tile
from attncc.dialects.control import Variable, defining_op, variable_of
from attncc.dialects.functions import unwrapped
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import (
    PointerType,
    element_bytes,
    element_of,
    is_float,
    is_integer,
    is_tile,
    pointee_of,
    shape_of,
)
from attncc.passes.analysis.match import kind_of, number
from attncc.passes.analysis.signs import Signs


class Run(NamedTuple):
    axis: int
    length: int


def contiguous_run(access: tile.LoadOp | tile.StoreOp) -> Run | None:
    """The longest run of 4 to 16 bytes in which the access is contiguous, aligned and masked as one."""
    size = element_bytes(access.result if isinstance(access, tile.LoadOp) else access.value)
    for length in (width // size for width in (16, 8, 4) if width >= size):
        patterns = _Patterns(length)
        for axis, extent in reversed(list(enumerate(shape_of(access.pointers)))):
            pointers = patterns.along(access.pointers, axis)
            mask = patterns.along(access.mask, axis) if access.mask else _Pattern(0, 1)
            contiguous = pointers and pointers.step == 1 and pointers.divisor % length == 0 and extent >= length
            if contiguous and (length == 1 or (mask and mask.step == 0)):
                return Run(axis, length)
    return None


def signed_divisions(load: tile.LoadOp) -> list[tile.MapOp]:
    """The quotients and remainders that keep the load's run together only because their dividends are not negative."""
    if (run := contiguous_run(load)) is None:
        return []
    patterns = _Patterns(run.length)
    for value in (load.pointers, load.mask):
        patterns.along(value, run.axis)
    return list(dict.fromkeys(patterns.signed))


def is_consecutive(value: SSAValue) -> bool:
    """Whether it is a vector in which each element is one more than the last, or a scalar."""
    if len(shape := shape_of(value)) != 1:
        return not shape
    return (pattern := _Patterns(shape[0]).along(value, 0)) is not None and pattern.step == 1


def is_multiple(value: SSAValue, divisor: int) -> bool:
    pattern = _Patterns(1).along(value, None)
    return pattern is not None and pattern.divisor % divisor == 0


class _Pattern(NamedTuple):
    """Each aligned run along an axis starts at a multiple of `divisor` and grows by `step`, which is 0 or 1."""

    step: int
    divisor: int


def _power_of_two_in(divisor: int) -> int:
    """All of a divisor that is sure to survive wrapping, or an operation on bits. 0 stands for any number."""
    return divisor & -divisor


class _Patterns:
    """Finds the pattern that a value has in runs of `length`. Pointers count in elements."""

    def __init__(self, length: int):
        self.length = length
        self.memo: dict[tuple[SSAValue, int | None], _Pattern | None] = {}
        self.signs = Signs()
        self.signed: list[tile.MapOp] = []
        """The divisions whose patterns rest on the sign of the dividend."""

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
        if variable := variable_of(value):
            return self._carried(variable, axis) if not is_float(value) else None
        match op:
            case tile.KernelOp() if isinstance(value, BlockArgument):
                return self._aligned_to(value, op.divisor(value))
            case scf.ForOp():
                return _Pattern(0, math.gcd(*(x.divisor for y in (op.lb, op.step) if (x := self.along(y, None)))))
            case tile.AssumeOp():
                return self._aligned_to(value, op.divisor.value.data)
            case tile.RangeOp() if axis is not None:
                return _Pattern(1, self.length)
            case tile.BroadcastOp():
                return self.along(op.source, axis)
            case tile.ExpandOp():
                return self.along(op.source, None if axis is None else axis - (axis > op.axis.value.data))
            case tile.PermuteOp():
                return self.along(op.source, None if axis is None else from_attribute(op.order)[axis])
            case tile.MapOp() | tile.LoadOp():
                args = [arg for operand in op.operands if (arg := self.along(operand, axis))]
                if len(args) < len(op.operands):
                    return None
                return self._moving(op, args) if any(arg.step for arg in args) else _Pattern(0, _divisor(op, args))
        return None

    def _carried(self, variable: Variable, axis: int | None) -> _Pattern | None:
        """Suppose that a variable keeps the pattern of its first source, and weaken that until all sources have it."""
        supposed = self.along(variable.initial, axis)
        while supposed is not None:
            before = dict(self.memo)
            self.memo.update({(target, axis): supposed for target in variable.targets})
            found = _either([supposed, *(self.along(source, axis) for source in variable.sources)])
            if found == supposed:
                break
            self.memo, supposed = before, found
        return supposed

    def _moving(self, op: tile.MapOp | tile.LoadOp, args: list[_Pattern]) -> _Pattern | None:
        """The pattern of a result, given that an operand grows within its runs."""
        kind, steps = unwrapped(kind_of(op.result) or ""), [arg.step for arg in args]
        common, constant = math.gcd(*(arg.divisor for arg in args)), number(op.operands[-1])
        if (kind in ("add", "offset") and sum(steps) == 1) or (kind in ("cast", "castu", "sub") and not any(steps[1:])):
            return _Pattern(1, common)
        if kind == "select":
            return None if steps[0] else _either(args[1:])
        if steps == [1, 0] and args[0].divisor % self.length == 0 and constant is not None:
            if kind in ("shr", "shru") and self.length.bit_length() - 1 <= constant < 8 * element_bytes(op.result):
                return _Pattern(0, 1)
            if kind == "and" and (constant + 1) % self.length == 0:  # the bits that count within a run stay
                return _Pattern(1, _power_of_two_in(args[0].divisor))
        if common % self.length or not isinstance(op, tile.MapOp) or sum(steps) > 1:
            return None
        # Neither a bound nor a multiple of the other operand falls within a run, and that has none of a run's bits.
        if (kind in ("lt", "ge") and steps[0]) or (kind in ("gt", "le") and steps[1]):
            return _Pattern(0, 1)
        if kind in ("and", "or", "xor"):
            return _Pattern(int(kind != "and"), _power_of_two_in(common))
        if kind in ("div", "rem") and steps[0] and self.signs.is_natural(op.args[0]):
            self.signed.append(op)  # They round toward 0, so -8 to -1 has two quotients by 8.
        elif kind not in ("divu", "remu") or not steps[0]:
            return None
        return _Pattern(0, 1) if kind in ("div", "divu") else _Pattern(1, _power_of_two_in(common))


def _either(patterns: Sequence[_Pattern | None]) -> _Pattern | None:
    """That of a value which has one of these in each run."""
    known = [pattern for pattern in patterns if pattern]
    if len(known) < len(patterns) or len({pattern.step for pattern in known}) > 1:
        return None
    return _Pattern(known[0].step, math.gcd(*(pattern.divisor for pattern in known)))


def _divisor(op: tile.MapOp | tile.LoadOp, args: list[_Pattern]) -> int:
    """What divides a result, given what divides the operands."""
    kind, divisors = unwrapped(kind_of(op.result) or ""), [arg.divisor for arg in args]
    twos, constant = _power_of_two_in(divisors[0]), int(number(op.operands[-1]) or 0) if is_integer(op.result) else 0
    match kind:
        case "add" | "sub" | "offset" | "cast" | "castu" | "min" | "max" | "abs" | "rem":
            return math.gcd(*divisors)
        case "select":
            return math.gcd(*divisors[1:])
        case "mul":
            return math.prod(divisors)
        case "or" | "xor" | "remu":
            return _power_of_two_in(math.gcd(*divisors))
        case "and":
            return _power_of_two_in(math.lcm(*divisors))
        case "shl" if 0 <= constant < 32:
            return twos << constant
        case "shr" | "shru" if 0 < constant < 32:
            return max(twos >> constant, 1)
        case "div" | "divu" if constant > 0 and twos % constant == 0:
            return twos // constant
    return 1
