"""Upper bounds that are polynomials in the magnitudes of a launch's integers, so that the host can check them."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from attncc.abi import Source

_TYPICAL = 1024
"""Stands in for each of a launch's integers, where one of two bounds must be chosen."""

Monomial = tuple[Source, ...]


@dataclass(frozen=True)
class Magnitude:
    """A sum of products of absolute values, each with a positive coefficient."""

    terms: Mapping[Monomial, float]

    @classmethod
    def of(cls, number: float) -> "Magnitude":
        """A constant, or 0 if it is negative."""
        return cls({(): number} if number > 0 else {})

    @classmethod
    def given(cls, source: Source) -> "Magnitude":
        return cls({(source,): 1})

    @property
    def constant(self) -> float:
        return self.terms.get((), 0)

    @property
    def coefficients(self) -> list[float]:
        """Of the terms that depend on the launch."""
        return [coefficient for monomial, coefficient in self.terms.items() if monomial]

    @property
    def typical(self) -> float:
        return sum(coefficient * _TYPICAL ** len(monomial) for monomial, coefficient in self.terms.items())

    def __add__(self, other: "Magnitude") -> "Magnitude":
        return Magnitude({x: self.terms.get(x, 0) + other.terms.get(x, 0) for x in {**self.terms, **other.terms}})

    def __or__(self, other: "Magnitude") -> "Magnitude":
        """A bound for whatever either bounds."""
        return Magnitude({x: max(self.terms.get(x, 0), other.terms.get(x, 0)) for x in {**self.terms, **other.terms}})

    def __mul__(self, other: "Magnitude") -> "Magnitude":
        total = Magnitude({})
        for ours, factor in self.terms.items():
            total += Magnitude({tuple(sorted(ours + theirs)): factor * x for theirs, x in other.terms.items()})
        return total

    def covers(self, other: "Magnitude") -> bool:
        return all(self.terms.get(monomial, 0) >= coefficient for monomial, coefficient in other.terms.items())

    def source(self) -> Source:
        """How the host computes it."""

        def product(monomial: Monomial, coefficient: float) -> Source:
            factors = [("abs", factor) for factor in monomial]
            factors += [("constant", math.ceil(coefficient))] if coefficient > 1 or not factors else []
            return functools.reduce(lambda a, b: ("mul", a, b), factors)

        return functools.reduce(lambda a, b: ("add", a, b), (product(*term) for term in self.terms.items()))


def smaller(first: Magnitude, second: Magnitude) -> Magnitude:
    """Of two bounds that both hold, the one that is likely to be tighter."""
    return min(first, second, key=lambda bound: bound.typical)
