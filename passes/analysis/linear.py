"""Integer scalars as linear forms, and proofs of inequalities between them. Index arithmetic is taken not to wrap."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32, i64
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import defining_op
from attncc.passes.analysis.match import kind_of, number, operands

_LARGEST_STRIDE = 1 << 20
"""A larger factor is more likely a hash, which is meant to wrap."""


Ratio = int | Fraction


@dataclass(frozen=True)
class Linear:
    terms: Mapping[SSAValue, Ratio]
    constant: Ratio = 0

    def __add__(self, other: "Linear | int") -> "Linear":
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        sums = {**self.terms, **{atom: self.terms.get(atom, 0) + factor for atom, factor in other.terms.items()}}
        return Linear({atom: factor for atom, factor in sums.items() if factor}, self.constant + other.constant)

    def __mul__(self, factor: Ratio) -> "Linear":
        return Linear({atom: f * factor for atom, f in self.terms.items() if factor}, self.constant * factor)

    def __sub__(self, other: "Linear | int") -> "Linear":
        return self + other * -1

    def build(self, b: Builder, like: SSAValue) -> SSAValue:
        """Compute the form, whose factors are whole, in the type of `like`."""
        total = b.constant(int(self.constant), like.type)
        for atom, factor in self.terms.items():
            total = b.add(b.mul(b.cast(atom, like.type), int(factor)), total)
        return total


def is_index(value: SSAValue) -> bool:
    return value.type in (i32, i64)


def _atom(value: SSAValue) -> Linear:
    return Linear({value: 1})


def linear(value: SSAValue, depth: int = 12) -> Linear:
    if (constant := number(value)) is not None:
        return Linear({}, int(constant))
    if isinstance(value.owner, tile.AssumeOp):
        return linear(value.owner.source, depth)
    args = operands(value, "add", "sub", "mul", "cast")
    if not args or not depth or not is_index(args[0]):
        return _atom(value)
    left, right = linear(args[0], depth - 1), linear(args[-1], depth - 1)
    match kind_of(value):
        case "add":
            return left + right
        case "sub":
            return left - right
        case "mul" if not right.terms and abs(right.constant) <= _LARGEST_STRIDE:
            return left * right.constant
        case "cast" if value.type == i64:
            return left
    return _atom(value)


def _bounds(atom: SSAValue, lower: bool) -> Iterator[list[Linear]]:
    """Ways to bound an atom. In each, at least one of the forms is a bound."""
    op, kind = defining_op(atom), kind_of(atom)
    if isinstance(op, scf.ForOp) and atom is op.body.block.args[0]:
        yield [linear(op.lb) if lower else linear(op.ub) - 1]
    elif isinstance(op, tile.GridOp) and lower:
        yield [Linear({}, int(isinstance(op, tile.NumProgramsOp)))]
    elif kind in ("min", "max"):
        forms = [linear(arg) for arg in op.operands]
        yield from ([form] for form in forms) if lower == (kind == "max") else [forms]
    elif kind == "select":
        yield [linear(arg) for arg in op.operands[1:]]
    elif kind == "shr" and (bits := number(op.operands[1])) is not None and 0 <= bits < 31:
        size = 1 << int(bits)
        yield [(linear(op.operands[0]) - (size - 1 if lower else 0)) * Fraction(1, size)]
    elif kind == "div" and (size := int(number(op.operands[1]) or 0)) > 0 and never_negative(linear(op.operands[0])):
        yield [(linear(op.operands[0]) - (size - 1 if lower else 0)) * Fraction(1, size)]
        yield from [[Linear({})]] if lower else ()


def _height(atom: SSAValue, memo: dict[SSAValue, int]) -> int:
    """Greater than the height of any atom that bounds this one."""
    if atom not in memo:
        forms = (form for lower in (True, False) for way in _bounds(atom, lower) for form in way)
        memo[atom] = 1 + max((_height(below, memo) for form in forms for below in form.terms), default=0)
    return memo[atom]


def never_negative(form: Linear) -> bool:
    """Try to prove `form >= 0`, by putting its worst case in place of one atom after another."""
    heights: dict[SSAValue, int] = {}
    budget = iter(range(200))

    def prove(form: Linear) -> bool:
        if not form.terms:
            return form.constant > -1  # the form that we began with is a whole number
        if next(budget, None) is None:
            return False
        atom = max(form.terms, key=lambda value: len(form.terms) > 1 and _height(value, heights))
        factor = form.terms[atom]
        rest = form - _atom(atom) * factor
        return any(all(prove(rest + bound * factor) for bound in way) for way in _bounds(atom, lower=factor > 0))

    return prove(form)


def compare(kind: str, a: SSAValue, b: SSAValue) -> bool | None:
    """The outcome of a signed comparison, if it is the same whenever it runs."""
    difference = linear(a) - linear(b)
    if kind in ("eq", "ne"):
        if difference == Linear({}):
            return kind == "eq"
        return kind == "ne" if never_negative(difference - 1) or never_negative(difference * -1 - 1) else None
    slack = (difference if kind in ("gt", "ge") else difference * -1) - (kind in ("gt", "lt"))
    return True if never_negative(slack) else False if never_negative(slack * -1 - 1) else None
