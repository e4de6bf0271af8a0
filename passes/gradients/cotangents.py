"""A value's cotangent, which is the gradient of the loss by it, with its masks and factors kept apart.

Putting them off is what makes the backward step short. A scale moves out of the loop, and a factor for each row
cancels or goes into the weights. It also makes it safe: a slope that is infinite where a mask hides it has no say.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32, f64
from xdsl.ir import Attribute, SSAValue

from attncc.dialects import grad
from attncc.dialects.builder import Builder
from attncc.dialects.control import ancestors
from attncc.dialects.tile import DotOp, PermuteOp
from attncc.dialects.types import Shape, element_of, is_tile, shape_of
from attncc.passes.analysis.match import number, operands, per_row, unbroadcast


def wide(value: SSAValue) -> Attribute:
    """The type in which a value's cotangent is computed."""
    return f64 if element_of(value) == f64 else f32


def loop_around(b: Builder) -> scf.ForOp | None:
    owner = b.block.parent_op()
    return next((op for op in ((owner, *ancestors(owner)) if owner else ()) if isinstance(op, scf.ForOp)), None)


def unreduced(b: Builder, reduced: SSAValue, axis: int) -> SSAValue:
    """The result of a reduction, with a dimension of size 1 in place of the one that it lost."""
    return b.expand(reduced, axis) if is_tile(reduced) else b.broadcast(reduced, (1,))


@dataclass(frozen=True)
class Scale:
    """A constant times powers of scalars, and of vectors that have a factor for each row of a matrix."""

    constant: float = 1.0
    powers: tuple[tuple[SSAValue, int], ...] = ()

    @classmethod
    def of(cls, value: SSAValue) -> "Scale":
        value = unbroadcast(value)
        if isinstance(value.owner, grad.StandInOp):
            return cls.of(value.owner.value)
        if (constant := number(value)) is not None:
            return cls(constant)
        if pair := operands(value, "mul"):
            return cls.of(pair[0]) * cls.of(pair[1])
        if (pair := operands(value, "div", "div_rn")) and cls.of(pair[1]).constant:
            return cls.of(pair[0]) * cls.of(pair[1]).inverse()
        return cls(1.0, ((value, 1),))

    @classmethod
    def of_thin(cls, value: SSAValue) -> "Scale | None":
        """If the value is a scalar, or a column of a matrix."""
        value = unbroadcast(value)
        if is_tile(value) and (len(shape_of(value)) != 2 or per_row(value) is value):
            return None
        return cls.of(per_row(value))

    def __mul__(self, other: "Scale") -> "Scale":
        powers = dict(self.powers)
        for atom, power in other.powers:
            powers[atom] = powers.get(atom, 0) + power
        constant = self.constant * other.constant
        if math.isclose(abs(constant), 1, rel_tol=1e-7):  # as ln(2) times a float32 log2(e) is
            constant = math.copysign(1, constant)
        return Scale(constant, tuple(item for item in powers.items() if item[1]))

    def inverse(self) -> "Scale":
        return Scale(1 / self.constant, tuple((atom, -power) for atom, power in self.powers))

    def split(self, is_first: Callable[[SSAValue], bool]) -> tuple["Scale", "Scale"]:
        """Two factors of it. The second has the constant."""
        first = tuple(item for item in self.powers if is_first(item[0]))
        return Scale(1.0, first), Scale(self.constant, tuple(item for item in self.powers if item not in first))

    def apply(self, b: Builder, value: SSAValue) -> SSAValue:
        """Multiply a value by it. A row's factor of 0 prevails over an infinite one."""
        if self == Scale():
            return value
        factor = b.constant(self.constant, element_of(value))
        atoms = [(b.cast(atom, element_of(value)), power) for atom, power in self.powers]
        for atom, power in sorted(atoms, key=lambda item: is_tile(item[0])):
            for _ in range(abs(power)):
                factor = b.map("mul" if power > 0 else "div", factor, atom)
        if any(is_tile(atom) and power < 0 for atom, power in atoms):
            for atom in (atom for atom, power in atoms if is_tile(atom) and power > 0):
                factor = b.select(b.map("ne", atom, 0.0), factor, 0.0)
        return _product(b, "mul", value, b.expand(factor, 1) if is_tile(factor) else factor)


def _product(b: Builder, kind: str, cotangent: SSAValue, factor: SSAValue) -> SSAValue:
    """Outside loops, where it costs nothing, 0 times NaN is 0. Rows past a tensor's end have often computed 0 / 0."""
    product = b.map(kind, cotangent, factor)
    if loop_around(b) or not is_tile(factor):
        return product
    return b.select(b.map("ne", cotangent, 0.0), product, 0.0)


@dataclass(frozen=True)
class Cotangent:
    """`tile * scale` where all the masks hold, and 0 elsewhere. That of a scalar may be a vector, to be added up."""

    tile: SSAValue
    scale: Scale = Scale()
    masks: tuple[SSAValue, ...] = ()

    def scaled(self, scale: Scale) -> "Cotangent":
        return replace(self, scale=self.scale * scale)

    def times(self, b: Builder, factor: SSAValue, divides: bool = False) -> "Cotangent":
        scale = Scale.of_thin(factor)
        if scale and scale.constant and math.isfinite(scale.constant):
            return self.scaled(scale.inverse() if divides else scale)
        return replace(self, tile=_product(b, "div" if divides else "mul", self.tile, b.cast(factor, wide(self.tile))))

    def where(self, mask: SSAValue) -> "Cotangent":
        return self if mask in self.masks else replace(self, masks=(*self.masks, mask))

    def keeping(self, b: Builder, scale: Scale, masks: Sequence[SSAValue] = ()) -> "Cotangent":
        """The same, with all but this scale and these masks applied to the tile."""
        tile = (self.scale * scale.inverse()).apply(b, self.tile)
        if applied := [mask for mask in self.masks if mask not in masks]:
            tile = b.select(functools.reduce(functools.partial(b.map, "and"), applied), tile, 0.0)
        return Cotangent(tile, scale, tuple(masks))

    def settled(self, b: Builder) -> "Cotangent":
        """With only scalars kept apart, so that the elements can be moved or summed."""
        return self.keeping(b, self.scale.split(is_tile)[1])

    def value(self, b: Builder) -> SSAValue:
        return self.keeping(b, Scale()).tile

    def moved(self, b: Builder, move: Callable[[SSAValue], SSAValue]) -> "Cotangent":
        """After a linear map of its elements."""
        settled = self.settled(b)
        return replace(settled, tile=move(settled.tile))

    def summed_to(self, b: Builder, shape: Shape) -> "Cotangent":
        """That of a value which has been stretched from this shape."""
        if shape_of(self.tile) == shape:
            return self

        def add_up(tile: SSAValue) -> SSAValue:
            for axis, size in enumerate(shape):
                if size < shape_of(tile)[axis]:
                    tile = unreduced(b, b.reduce("add", tile, axis), axis)
            while not shape and len(shape_of(tile)) > 1:  # a whole sum would make every warp wait for all the others
                tile = b.reduce("add", tile, 0)
            return tile

        return self.moved(b, add_up)

    def as_scalar(self, b: Builder) -> "Cotangent":
        return self.moved(b, lambda tile: b.reduce("add", tile, 0)) if is_tile(self.tile) else self


def total(b: Builder, terms: Sequence[Cotangent]) -> Cotangent:
    """The sum, which keeps apart the masks and the factors that all its terms have."""
    if len({shape_of(term.tile) for term in terms}) > 1:
        terms = [term.as_scalar(b) for term in terms]
    first = max(terms, key=lambda term: unbroadcast(term.tile) is term.tile)  # the others are cheaper to rescale
    shared = [item for item in first.scale.powers if all(item in term.scale.powers for term in terms)]
    scale = Scale(first.scale.constant, tuple(shared))
    masks = [mask for mask in first.masks if all(mask in term.masks for term in terms)]
    if len(terms) > 1 and (product := _as_chain(b, terms, scale)):
        return Cotangent(product, scale)
    tiles = [term.keeping(b, scale, masks).tile for term in terms]
    return Cotangent(functools.reduce(b.add, tiles), scale, tuple(masks))


def _as_chain(b: Builder, terms: Sequence[Cotangent], scale: Scale) -> SSAValue | None:
    """A sum of products `x^T z` as matmuls that add to one another, if each `x` has yet to be rounded.

    The factors go into the `x`, and those that meet the same `z` are added first. That serves a tile that is both keys
    and values, or the values of two softmaxes, with one accumulator.
    """
    lefts: dict[SSAValue, list[tuple[Scale, SSAValue]]] = {}
    for term in terms:
        dot = term.tile.owner
        if term.masks or not isinstance(dot, DotOp) or not isinstance(dot.a.owner, PermuteOp):
            return None
        source, is_by_row = operands(dot.a.owner.source, "cast"), term.scale.split(is_tile)[0].powers
        if not source or element_of(source[0]) != f32 or number(dot.accumulator) != 0 or is_by_row:
            return None
        lefts.setdefault(dot.b, []).append((term.scale * scale.inverse(), source[0]))
    chain = b.constant(0, terms[0].tile.type)
    for right, parts in lefts.items():
        left = functools.reduce(b.add, [factor.apply(b, part) for factor, part in parts])
        chain = b.value(DotOp, chain.type, b.transpose(b.cast(left, element_of(right))), right, chain)
    return chain
