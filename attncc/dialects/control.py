"""One view of `scf.for`, `scf.while` and `scf.if`: values flow through variables, and scalars steer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

from xdsl.dialects import scf
from xdsl.ir import Attribute, Block, BlockArgument, Operation, OpResult, SSAValue, Use

from attncc.dialects.internals import operands_of, parent_of, retype, set_results, walk

OpT = TypeVar("OpT", bound=Operation)
Loop = scf.ForOp | scf.WhileOp
Control = scf.ForOp | scf.WhileOp | scf.IfOp

_STEERING_OPERANDS: dict[type[Operation], int] = {scf.ForOp: 3, scf.IfOp: 1, scf.ConditionOp: 1}
"""How many of an op's operands come before those that go to variables."""


def terminator(block: Block) -> Operation:
    assert block.last_op is not None
    return block.last_op


def defining_op(value: SSAValue) -> Operation:
    """The op that has `value` as a result, or as an argument of its block."""
    owner = value.owner
    return cast(Operation, owner.parent_op() if type(owner) is Block else owner)  # `isinstance` is slow on xDSL's IR


def ancestors(op: Operation) -> Iterator[Operation]:
    """The ops around `op`, innermost first."""
    while (parent := parent_of(op)) is not None:
        yield parent
        op = parent


def ops_before(op: Operation) -> Iterator[Operation]:
    """The earlier ops of its block, nearest first."""
    while op.prev_op is not None:
        op = op.prev_op
        yield op


def ops_after(op: Operation) -> Iterator[Operation]:
    """The later ops of its block, nearest first."""
    while op.next_op is not None:
        op = op.next_op
        yield op


def defined_in(value: SSAValue, op: Operation) -> bool:
    return op.is_ancestor(value.owner) and value.owner is not op


def find(root: Operation, cls: type[OpT]) -> list[OpT]:
    """The ops of a class under `root`, in program order. The list is safe to rewrite from."""
    ops = walk(root)
    classes = {each for each in set(map(type, ops)) if issubclass(each, cls)}
    return cast(list[OpT], [op for op in ops if type(op) in classes])


def is_innermost(loop: scf.ForOp) -> bool:
    """Whether no other `for` lies in it."""
    return find(loop, scf.ForOp) == [loop]


def users(value: SSAValue) -> list[Operation]:
    return [use.operation for use in value.uses]


def inputs_of(op: Operation) -> list[SSAValue]:
    """The operands of `op`, and the values that its regions use from outside it."""
    if not op.regions:
        return list(operands_of(op))
    inside = walk(op)
    owners = {*inside[1:], *(block for inner in inside for region in inner.regions for block in region.blocks)}
    return [value for inner in inside for value in operands_of(inner) if value.owner not in owners]


def steering(op: Operation) -> Sequence[SSAValue]:
    """The scalars that decide whether and how often the regions of `op` run."""
    match op:
        case scf.ForOp():
            return op.operands[:3]
        case scf.IfOp():
            return op.operands[:1]
        case scf.WhileOp():
            return terminator(op.before_region.block).operands[:1]
    return ()


def remove_operand(op: Operation, index: int) -> None:
    op.operands = [operand for position, operand in enumerate(op.operands) if position != index]


class Port(NamedTuple):
    """An operand of an op, through which a value goes to a variable."""

    op: Operation
    position: int


@dataclass(frozen=True)
class Variable:
    """A variable of a loop or a branch: whichever port is reached gives its operand to the targets.

    A `for` has two ports, the initial value and the yield, and two targets, the argument and the result.
    """

    ports: tuple[Port, ...]
    targets: tuple[SSAValue, ...]

    @property
    def sources(self) -> list[SSAValue]:
        return [operands_of(op)[index] for op, index in self.ports]

    @property
    def value(self) -> SSAValue:
        """What stands for the variable: the argument of a loop's body, or the result of a branch."""
        return self.targets[0]

    @property
    def op(self) -> Operation:
        """The loop or the branch."""
        return defining_op(self.value)

    @property
    def initial(self) -> SSAValue:
        """In a loop, what the variable starts as."""
        return self.sources[0]

    @property
    def argument(self) -> SSAValue:
        """In a loop, what the variable is when a step starts."""
        assert isinstance(self.value, BlockArgument)
        return self.value

    @property
    def yielded(self) -> SSAValue:
        """In a loop, what the variable is when a step ends."""
        return self.sources[-1]

    @property
    def result(self) -> SSAValue:
        """What the variable is after the loop or the branch."""
        return self.targets[-1]

    def set_yielded(self, value: SSAValue) -> None:
        self.set_sources([self.initial, value])

    def set_sources(self, values: Sequence[SSAValue]) -> None:
        for (op, index), value in zip(self.ports, values, strict=True):
            op.operands[index] = value

    def retype(self, type_: Attribute) -> None:
        for target in self.targets:
            retype(target, type_)

    def remove(self) -> None:
        """Only dead code may still use the targets. Later variables of the same op move down one place."""
        for op, index in self.ports:
            remove_operand(op, index)
        for target in self.targets:
            if isinstance(target, BlockArgument):
                target.block.erase_arg(target, safe_erase=False)
            else:
                owner = defining_op(target)
                set_results(owner, [result for result in owner.results if result is not target])


def _outgoing(op: Control, index: int) -> Variable:
    """The variable that gives result `index`."""
    result = op.results[index]
    if isinstance(op, scf.ForOp):
        body = op.regions[0].block
        return Variable((Port(op, 3 + index), Port(terminator(body), index)), (body.args[1 + index], result))
    if isinstance(op, scf.IfOp):
        return Variable(tuple(Port(terminator(region.block), index) for region in op.regions), (result,))
    port = Port(terminator(op.before_region.block), 1 + index)
    return Variable((port,), (op.after_region.block.args[index], result))


def _incoming(op: scf.WhileOp, index: int) -> Variable:
    ports = Port(op, index), Port(terminator(op.after_region.block), index)
    return Variable(ports, (op.before_region.block.args[index],))


def variables_of(op: Operation) -> list[Variable]:
    if not op.regions or not isinstance(op, Control):
        return []
    incoming = [_incoming(op, i) for i in range(len(op.operands))] if isinstance(op, scf.WhileOp) else []
    return incoming + [_outgoing(op, index) for index in range(len(op.results))]


def variable_of(value: SSAValue) -> Variable | None:
    """The variable that has `value` as a target."""
    op = defining_op(value)
    if not op.regions or not isinstance(op, Control):
        return None
    assert isinstance(value, OpResult | BlockArgument)
    if isinstance(value, BlockArgument):
        if isinstance(op, scf.ForOp):
            return _outgoing(op, value.index - 1) if value.index else None
        if isinstance(op, scf.WhileOp) and value.block is op.before_region.block:
            return _incoming(op, value.index)
    return _outgoing(op, value.index)


def receiver(user: Operation) -> Operation | None:
    """The op that gets the operands of `user`. What ends a block hands them to its loop or its branch."""
    return parent_of(user) if type(user) in (scf.YieldOp, scf.ConditionOp) else user


def variable_fed_by(use: Use) -> Variable | None:
    """The variable that has `use` as a port."""
    op = use.operation
    owner = receiver(op)
    if owner is None or not owner.regions or not isinstance(owner, Control):
        return None
    if (index := use.index - _STEERING_OPERANDS.get(type(op), 0)) < 0:
        return None
    if isinstance(owner, scf.WhileOp) and not isinstance(op, scf.ConditionOp):
        return _incoming(owner, index)
    return _outgoing(owner, index)


def add_variable(op: Control, value: SSAValue, name: str | None = None) -> Variable:
    """Carry one more value through `op`, unchanged until the caller sets the sources. Returns the result's variable."""

    def append(user: Operation, operand: SSAValue) -> None:
        user.operands = [*user.operands, operand]

    if isinstance(op, scf.IfOp):
        if not op.false_region.blocks:
            op.false_region.add_block(Block([scf.YieldOp()]))
        for region in op.regions:
            append(terminator(region.block), value)
    else:
        append(op, value)
        for region in op.regions:
            argument = region.block.insert_arg(value.type, len(region.block.args))
            argument.name_hint = name
            append(terminator(region.block), argument)
    set_results(op, [*op.results, OpResult(value.type, op, len(op.results))])
    op.results[-1].name_hint = name
    return _outgoing(op, len(op.results) - 1)


def wrap_uses(value: SSAValue, wrap: Callable[[SSAValue], SSAValue]) -> SSAValue:
    """Give `wrap(value)` to all that now uses `value`, and return it."""
    uses = set(value.uses)
    wrapped = wrap(value)
    value.replace_uses_with_if(wrapped, uses.__contains__)
    return wrapped


def erase(op: Operation) -> None:
    op.detach()
    op.drop_all_references()
    for result in op.results:
        if result.first_use is not None:
            result.erase(safe_erase=False)


def replace(op: Operation, values: Sequence[SSAValue]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    erase(op)
