"""Float arithmetic as sums of scaled atoms, so that different spellings of one expression compare equal."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from xdsl.ir import SSAValue

from attncc.dialects.builder import Builder
from attncc.dialects.types import is_tile
from attncc.passes.analysis.match import kind_of, number, operands, per_row


@dataclass(frozen=True)
class Factor:
    """A constant times powers of run-time scalars."""

    constant: float = 1.0
    powers: frozenset[tuple[SSAValue, int]] = frozenset()

    @classmethod
    def of(cls, scalar: SSAValue) -> "Factor":
        if (constant := number(scalar)) is not None:
            return cls(constant)
        if pair := operands(scalar, "mul"):
            return cls.of(pair[0]) * cls.of(pair[1])
        if (pair := operands(scalar, "div", "div_rn")) and cls.of(pair[1]).constant:
            return cls.of(pair[0]) * cls.of(pair[1]).inverse()
        return cls(1.0, frozenset({(scalar, 1)}))

    def __mul__(self, other: "Factor | float") -> "Factor":
        if not isinstance(other, Factor):
            return Factor(self.constant * other, self.powers)
        powers = Counter(dict(self.powers))
        powers.update(dict(other.powers))
        return Factor(self.constant * other.constant, frozenset(item for item in powers.items() if item[1]))

    def inverse(self) -> "Factor":
        return Factor(1 / self.constant, frozenset((scalar, -power) for scalar, power in self.powers))

    def close_to(self, other: "Factor") -> bool:
        """Constants that were rounded to float32, as log2(e) is, still match."""
        return self.powers == other.powers and math.isclose(self.constant, other.constant, rel_tol=1e-6)

    def build(self, b: Builder) -> SSAValue:
        product = b.mul(self.constant, 1.0)
        for scalar, power in sorted(self.powers, key=lambda item: item[0].name_hint or ""):
            for _ in range(abs(power)):
                product = b.map("mul" if power > 0 else "div_rn", product, scalar)
        return product


Terms = list[tuple[SSAValue | None, Factor]]
"""A sum of atoms, each times a factor. None stands for 1."""

ONE = Factor()


def terms_of(value: SSAValue, see_through: Callable[[SSAValue], SSAValue], factor: Factor = ONE) -> Terms:
    """Expand sums and products with scalars. A vector stands for itself in every column."""
    value = see_through(per_row(value))
    if not is_tile(value):
        return [(None, factor * Factor.of(value))]
    if pair := operands(value, "add", "sub"):
        sign = 1.0 if kind_of(value) == "add" else -1.0
        return terms_of(pair[0], see_through, factor) + terms_of(pair[1], see_through, factor * sign)
    if (pair := operands(value, "mul")) and not is_tile(pair[1]):
        return terms_of(pair[0], see_through, factor * Factor.of(pair[1]))
    return [(value, factor)]


def same_terms(first: Terms, second: Terms) -> bool:
    """Whether two sums have the same terms, in any order."""
    rest = list(second)
    for atom, factor in first:
        twins = [(other, its_factor) for other, its_factor in rest if other is atom and its_factor.close_to(factor)]
        if not twins:
            return False
        rest.remove(twins[0])
    return not rest
