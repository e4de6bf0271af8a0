"""Integer scalars as linear forms, and proofs of inequalities between them. What may wrap around is an atom."""

import functools
import math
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

Ratio = int | Fraction

_DEPTH = 12
"""How many ops a linear form looks through."""

_MOST_STEPS = 200
"""How many atoms a proof may replace before it gives up."""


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

    def in_lowest_terms(self) -> "Linear":
        """A form with the same sign. Its factors, which must be whole, have no common divisor."""
        divisor = math.gcd(*map(int, self.terms.values())) or 1
        return Linear({atom: factor // divisor for atom, factor in self.terms.items()}, self.constant // divisor)

    def build(self, b: Builder, like: SSAValue) -> SSAValue:
        """Compute the form, whose factors are whole, in the type of `like`."""
        total = b.constant(int(self.constant), like.type)
        for atom, factor in self.terms.items():
            total = b.add(b.mul(b.cast(atom, like.type), int(factor)), total)
        return total


def is_index(value: SSAValue) -> bool:
    return value.type in (i32, i64)


class Prover:
    """Remembers what it learns of each value, so it serves only while nothing that it has seen is rewritten."""

    def __init__(self) -> None:
        self.linear = functools.cache(self._linear)
        self._bounds = functools.cache(lambda atom, lower: list(self._ways_to_bound(atom, lower)))
        self._below = functools.cache(self._find_below)
        self._has_floor = functools.cache(lambda terms: self._search(Linear(dict(terms), 2**128)))

    def _linear(self, value: SSAValue, depth: int = _DEPTH) -> Linear:
        if (constant := number(value)) is not None:
            return Linear({}, int(constant))
        if isinstance(value.owner, tile.AssumeOp):
            return self.linear(value.owner.source, depth)
        args = operands(value, "add", "sub", "mul", "cast")
        if args and depth and is_index(args[0]):
            left, right = self.linear(args[0], depth - 1), self.linear(args[-1], depth - 1)
            match kind_of(value):
                case "add":
                    return left + right
                case "sub":
                    return left - right
                case "mul" if not right.terms:
                    return left * right.constant
                case "cast" if is_index(value):
                    return left
        return Linear({value: 1})

    def _ways_to_bound(self, atom: SSAValue, lower: bool) -> Iterator[list[Linear]]:
        """In each way, at least one of the forms is a bound."""
        op, kind, linear = defining_op(atom), kind_of(atom), self.linear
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
        elif kind == "div" and (size := int(number(op.operands[1]) or 0)) > 0:
            dividend = linear(op.operands[0])
            if self.never_negative(dividend):
                yield [(dividend - (size - 1 if lower else 0)) * Fraction(1, size)]
                yield from [[Linear({})]] if lower else ()

    def _find_below(self, atom: SSAValue) -> frozenset[SSAValue]:
        """The atoms that bound this one, directly or not."""
        forms = (form for lower in (True, False) for way in self._bounds(atom, lower) for form in way)
        return frozenset(below for form in forms for term in form.terms for below in (term, *self._below(term)))

    def _is_hopeless(self, form: Linear) -> bool:
        """Whether the form has an atom that nothing bounds, and that no other could cancel."""
        unbounded = (atom for atom, factor in form.terms.items() if not self._bounds(atom, factor > 0))
        return any(not any(atom in self._below(other) for other in form.terms) for atom in unbounded)

    def never_negative(self, form: Linear) -> bool:
        """Try to prove `form >= 0`. A mask's comparisons often differ only in constants, and fail for any constant."""
        form = form.in_lowest_terms()
        return self._has_floor(tuple(form.terms.items())) and self._search(form)

    def _search(self, form: Linear) -> bool:
        """Put its worst case in place of one atom after another."""
        budget = iter(range(_MOST_STEPS))

        def prove(form: Linear) -> bool:
            if not form.terms:
                return form.constant > -1  # the form that we began with is a whole number
            if next(budget, None) is None or self._is_hopeless(form):
                return False
            atom = max(form.terms, key=lambda atom: len(self._below(atom)))
            factor = form.terms[atom]
            rest = Linear({other: f for other, f in form.terms.items() if other is not atom}, form.constant)
            return any(all(prove(rest + bound * factor) for bound in way) for way in self._bounds(atom, factor > 0))

        return prove(form)

    def compare(self, kind: str, a: SSAValue, b: SSAValue) -> bool | None:
        """The outcome of a signed comparison, if it is the same whenever it runs."""
        difference = self.linear(a) - self.linear(b)
        if kind in ("eq", "ne"):
            if difference == Linear({}):
                return kind == "eq"
            differ = self.never_negative(difference - 1) or self.never_negative(difference * -1 - 1)
            return kind == "ne" if differ else None
        slack = (difference if kind in ("gt", "ge") else difference * -1) - (kind in ("gt", "lt"))
        if self.never_negative(slack):
            return True
        return False if self.never_negative(slack * -1 - 1) else None


def linear(value: SSAValue, depth: int = _DEPTH) -> Linear:
    return Prover().linear(value, depth)
