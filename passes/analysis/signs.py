"""Which integers, and tiles of them, are never negative."""

import functools

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32, i64
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.control import defining_op, variable_of
from attncc.dialects.functions import unwrapped
from attncc.dialects.types import element_bytes, element_of, shape_of
from attncc.passes.analysis.linear import Prover, is_index
from attncc.passes.analysis.match import number


class Signs:
    """Remembers what it learns of each value, so it serves only while nothing that it has seen is rewritten."""

    def __init__(self) -> None:
        self._prover = Prover()
        self._largest = functools.cache(self._find)

    def is_natural(self, value: SSAValue) -> bool:
        return self._largest(value) is not None

    def _find(self, value: SSAValue) -> int | None:
        """A bound on the elements of a value, if none is negative."""
        if element_of(value) not in (i32, i64):
            return None
        op, most = defining_op(value), 2 ** (8 * element_bytes(value) - 1) - 1
        if (constant := number(value)) is not None:
            return int(constant) if constant >= 0 else None
        if isinstance(op, tile.RangeOp):
            return shape_of(value)[0] - 1
        if isinstance(op, tile.RearrangeOp | tile.AssumeOp):
            return self._largest(op.source)
        if isinstance(op, scf.ForOp) and variable_of(value) is None and self.is_natural(op.lb):
            return most
        if isinstance(op, tile.MapOp) and (bound := self._arithmetic(op, most)) is not None:
            may_wrap = bound > most and (op.kind.data != unwrapped(op.kind.data) or op.kind.data == "shl")
            return None if may_wrap else min(bound, most)
        return most if is_index(value) and self._prover.never_negative(self._prover.linear(value)) else None

    def _arithmetic(self, op: tile.MapOp, most: int) -> int | None:
        """A bound on the result as it would be without wrapping."""
        kind = unwrapped(op.kind.data)
        bounds = [self._largest(arg) for arg in op.args[kind == "select" :]]
        match kind, *bounds:
            case "add", int(x), int(y):
                return x + y
            case "mul", int(x), int(y):
                return x * y
            case "shl", int(x), int(y) if y < most.bit_length():
                return x << y
            case "select" | "max", int(x), int(y):
                return max(x, y)
            case "min" | "and" | "rem" | "remu", int(x), int(y):
                return min(x, y)
            case ("div" | "divu" | "shr" | "shru", int(x), int()) | ("cast" | "castu", int(x)) | ("rem", int(x), None):
                return x
            case ("and", int(x), None) | ("and" | "remu", None, int(x)):
                return x
            case ("max", int(), None) | ("max", None, int()):
                return most
        return None
