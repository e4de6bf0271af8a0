"""Writing IR: infers result types, makes constants of Python numbers, and gives every op the user's location."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

from xdsl.dialects import scf
from xdsl.dialects.builtin import LocationAttr, f32, i1, i32
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.functions import COMPARISONS
from attncc.dialects.syntax import to_properties
from attncc.dialects.types import Shape, element_of, shape_of, shaped

Operand = SSAValue | float
OpT = TypeVar("OpT", bound=Operation)
Values = Sequence[SSAValue]
Record = TypeVar("Record", bound=NamedTuple)


class Builder:
    """Inserts ops into `block`, before `anchor` or else at the end."""

    def __init__(self, block: Block, anchor: Operation | None, location: LocationAttr):
        self.block, self.anchor, self.location = block, anchor, location

    @classmethod
    def before(cls, op: Operation) -> Self:
        assert op.parent is not None
        return cls(op.parent, op, op.location)

    @classmethod
    def after(cls, op: Operation) -> Self:
        assert op.parent is not None
        return cls(op.parent, op.next_op, op.location)

    @classmethod
    def at_start(cls, block: Block) -> Self:
        owner = block.parent_op()
        assert owner is not None
        return cls(block, block.first_op, owner.location)

    @classmethod
    def at_end(cls, block: Block) -> Self:
        return cls(block, None, cls.at_start(block).location)

    @classmethod
    def after_definition(cls, value: SSAValue) -> Self:
        return cls.after(value.owner) if isinstance(value.owner, Operation) else cls.at_start(value.owner)

    def inside(self, *argument_types: Attribute) -> "Builder":
        """A builder for a new block."""
        return Builder(Block(arg_types=argument_types), None, self.location)

    def insert(self, op: OpT) -> OpT:
        """Insert an op, or move it here."""
        if op is self.anchor:
            self.anchor = op.next_op
            return op
        if op.parent is not None:
            op.detach()
        if self.anchor is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self.anchor)
        return op

    def create(
        self,
        cls: type[OpT],
        *operands: SSAValue,
        types: Sequence[Attribute] = (),
        blocks: Sequence[Block] = (),
        **properties: object,
    ) -> OpT:
        op = cls.create(
            operands=operands,
            result_types=types,
            properties=to_properties(properties),
            regions=[Region(block) for block in blocks],
            location=self.location,
        )
        return self.insert(op)

    def value(self, cls: type[Operation], type_: Attribute, *operands: SSAValue, **properties: object) -> SSAValue:
        """Create an op that has one result."""
        return self.create(cls, *operands, types=[type_], blocks=(), **properties).results[0]

    def like(self, op: OpT, operands: Values, types: Sequence[Attribute] | None = None) -> OpT:
        """A copy of `op` with other operands, and perhaps other result types."""
        copy = type(op).create(
            operands=operands,
            result_types=op.result_types if types is None else types,
            properties=dict(op.properties),
            attributes=dict(op.attributes),
            regions=[region.clone() for region in op.regions],
            location=op.location,
        )
        for old, new in zip(op.results, copy.results, strict=True):
            new.name_hint = old.name_hint
        return self.insert(copy)

    def constant(self, number: float, type_: Attribute = i32) -> SSAValue:
        """A scalar, or a tile filled with one."""
        op = tile.ConstantOp.of(number, element_of(type_))
        op.location = self.location
        return self.broadcast(self.insert(op).result, shape_of(type_))

    def _values(self, operands: Sequence[Operand]) -> list[SSAValue]:
        """Numbers take the element type of the operands beside them."""
        known = [element_of(operand) for operand in operands if isinstance(operand, SSAValue)]
        element = known[0] if known else f32 if any(isinstance(operand, float) for operand in operands) else i32
        return [x if isinstance(x, SSAValue) else self.constant(x, element) for x in operands]

    def map(self, kind: str, *operands: Operand, to: Attribute | None = None) -> SSAValue:
        """Apply an elementwise function. `to` is the element type that a conversion gives."""
        if kind == "select":
            assert isinstance(operands[0], SSAValue)
            args = [operands[0], *self._values(operands[1:])]
        else:
            args = self._values(operands)
        element = to or (i1 if kind in COMPARISONS else element_of(args[1 if kind == "select" else 0]))
        shape = tile.broadcast_shape([shape_of(arg) for arg in args])
        assert shape is not None
        return self.value(tile.MapOp, shaped(element, shape), *args, kind=kind)

    def add(self, a: Operand, b: Operand) -> SSAValue:
        return self.map("add", a, b)

    def sub(self, a: Operand, b: Operand) -> SSAValue:
        return self.map("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> SSAValue:
        return self.map("mul", a, b)

    def select(self, condition: SSAValue, a: Operand, b: Operand) -> SSAValue:
        return self.map("select", condition, a, b)

    def negate(self, condition: SSAValue) -> SSAValue:
        return self.map("xor", condition, True)

    def any_of(self, condition: SSAValue, *others: SSAValue | bool) -> SSAValue:
        for other in others:
            condition = self.map("or", condition, other)
        return condition

    def cast(self, value: SSAValue, element: Attribute) -> SSAValue:
        return value if element_of(value) == element else self.map("cast", value, to=element)

    def broadcast(self, value: SSAValue, shape: Shape) -> SSAValue:
        return self._rearrange(tile.BroadcastOp, value, shape)

    def reshape(self, value: SSAValue, shape: Shape) -> SSAValue:
        return self._rearrange(tile.ReshapeOp, value, shape)

    def _rearrange(self, cls: type[Operation], value: SSAValue, shape: Shape) -> SSAValue:
        return value if shape_of(value) == shape else self.value(cls, shaped(element_of(value), shape), value)

    def expand(self, value: SSAValue, axis: int) -> SSAValue:
        shape = shape_of(value)
        return self.value(tile.ExpandOp, shaped(element_of(value), (*shape[:axis], 1, *shape[axis:])), value, axis=axis)

    def permute(self, value: SSAValue, order: Sequence[int]) -> SSAValue:
        shape = [shape_of(value)[axis] for axis in order]
        return self.value(tile.PermuteOp, shaped(element_of(value), shape), value, order=tuple(order))

    def piece(self, value: SSAValue, index: int, width: int) -> SSAValue:
        type_ = shaped(element_of(value), (*shape_of(value)[:-1], width))
        return value if width == shape_of(value)[-1] else self.value(tile.PieceOp, type_, value, index=index)

    def when(self, condition: SSAValue, then: Callable[["Builder"], object]) -> None:
        """A branch with one arm and no results."""
        self.if_(condition, lambda b: (then(b), ())[1], lambda _: ())

    def reduce(self, kind: str, value: SSAValue, axis: int) -> SSAValue:
        shape = shape_of(value)
        type_ = shaped(element_of(value), shape[:axis] + shape[axis + 1 :])
        return self.value(tile.ReduceOp, type_, value, kind=kind, axis=axis)

    def dot(self, a: SSAValue, b: SSAValue, element: Attribute = f32, precise: bool = False) -> SSAValue:
        zeros = self.constant(0, shaped(element, (*shape_of(a)[:-1], shape_of(b)[-1])))
        return self.value(tile.DotOp, zeros.type, a, b, zeros, precise=precise)

    def transpose(self, value: SSAValue) -> SSAValue:
        """Swap the last two dimensions."""
        rank = len(shape_of(value))
        return self.permute(value, (*range(rank - 2), rank - 1, rank - 2))

    def range(self, size: int) -> SSAValue:
        return self.value(tile.RangeOp, shaped(i32, (size,)))

    def fold(self, kind: str, value: SSAValue) -> SSAValue:
        type_ = shaped(element_of(value), (shape_of(value)[0], attn.FOLDED_COLUMNS))
        return self.value(attn.FoldOp, type_, value, kind=kind)

    def if_(
        self, condition: SSAValue, then: Callable[["Builder"], Values], otherwise: Callable[["Builder"], Values]
    ) -> Values:
        arms = [self.inside(), self.inside()]
        yields = [arm.create(scf.YieldOp, *fill(arm)) for arm, fill in zip(arms, (then, otherwise), strict=True)]
        blocks = [arm.block for arm in arms]
        return self.create(scf.IfOp, condition, types=yields[0].operand_types, blocks=blocks).results

    def choose(self, condition: SSAValue, then: Callable[["Builder"], Record], otherwise: Record) -> Record:
        """A branch between two named tuples, whose fields are values or sequences of values."""

        def flat(record: Record) -> Values:
            return [value for field in record for value in ([field] if isinstance(field, SSAValue) else field)]

        results = iter(self.if_(condition, lambda b: flat(then(b)), lambda _: flat(otherwise)))
        return otherwise._make(
            next(results) if isinstance(field, SSAValue) else [next(results) for _ in field] for field in otherwise
        )

    def for_(
        self, start: Operand, stop: Operand, inits: Values, body: Callable[["Builder", SSAValue, Values], Values]
    ) -> scf.ForOp:
        """A loop in steps of 1."""
        bounds = self._values([start, stop, 1])
        types = [init.type for init in inits]
        inner = self.inside(bounds[0].type, *types)
        index, *carried = inner.block.args
        for argument, init in zip(carried, inits, strict=True):
            argument.name_hint = init.name_hint
        inner.create(scf.YieldOp, *body(inner, index, carried))
        return self.create(scf.ForOp, *bounds, *inits, types=types, blocks=[inner.block])

    def while_(
        self,
        inits: Values,
        condition: Callable[["Builder", Values], SSAValue],
        body: Callable[["Builder", Values], Values],
    ) -> Values:
        types = [init.type for init in inits]
        test, inner = self.inside(*types), self.inside(*types)
        test.create(scf.ConditionOp, condition(test, test.block.args), *test.block.args)
        inner.create(scf.YieldOp, *body(inner, inner.block.args))
        return self.create(scf.WhileOp, *inits, types=types, blocks=[test.block, inner.block]).results


def named(value: SSAValue, name: str | None) -> SSAValue:
    """Suggest a name for a value, to make the IR and the Gluon source readable."""
    value.name_hint = name
    return value
