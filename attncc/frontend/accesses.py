"""Which arguments a kernel reads and writes. It works on Triton's IR, so as to serve kernels that step down too."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects.types import DescriptorType, PointerType, element_of
from attncc.frontend.importer import functions_of, name_of, sources_of
from attncc.frontend.trace import Trace

_READS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
_ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas")
_WRITES = ("tt.store", "tt.descriptor_store", "tt.descriptor_reduce", "tt.descriptor_scatter", *_ATOMICS)


class Accesses(NamedTuple):
    """Numbers of a launch's arguments."""

    read: frozenset[int]
    written: frozenset[int]


def accesses_of(trace: Trace) -> Accesses:
    name, functions = functions_of(trace)
    ops = [op for function in functions.values() for op in function.walk()]
    calls = [op for op in ops if name_of(op) == "tt.call"]
    parameters = dict(zip(functions[name].regions[0].blocks[0].args, sources_of(trace.argument_types), strict=True))

    def behind(accesses: Iterable[Operation]) -> frozenset[int]:
        seen, work = set[SSAValue](), [op.operands[0] for op in accesses]
        while work:
            if (value := work.pop()) not in seen:
                seen.add(value)
                work += () if value in parameters else _made_from(value, calls)
        return frozenset(
            source[1] for parameter, source in parameters.items() if parameter in seen and _is_address(parameter)
        )

    reads = [op for op in ops if name_of(op) in _READS or (name_of(op) in _ATOMICS and op.results[0].first_use)]
    return Accesses(behind(reads), behind(op for op in ops if name_of(op) in _WRITES))


def _is_address(value: SSAValue) -> bool:
    return isinstance(value.type, DescriptorType) or isinstance(element_of(value), PointerType)


def _made_from(value: SSAValue, calls: Sequence[Operation]) -> Sequence[SSAValue]:
    """The values that an address may come from. That includes integers, if it is cast from one."""
    owner = value.owner
    op = owner.parent_op() if isinstance(owner, Block) else owner
    assert op is not None
    if name_of(op) in _READS:
        return ()
    if name_of(op) in ("scf.for", "scf.if") and value in op.results:
        return _given_to(op, op.results.index(value))  # pyright: ignore[reportArgumentType]
    if name_of(op) == "scf.for" and isinstance(owner, Block):
        return _given_to(op, index - 1) if (index := owner.args.index(value)) else ()  # pyright: ignore[reportArgumentType]
    if op.regions:  # rarer forms of control: whatever of this type is passed around in it, or to any function
        passing = [op, *calls, *(inner for inner in op.walk() if inner.next_op is None)]
        return [operand for inner in passing for operand in inner.operands if operand.type == value.type]
    return [operand for operand in op.operands if _is_address(operand)] or op.operands


def _given_to(op: Operation, index: int) -> list[SSAValue]:
    """The sources of one variable of a `for` or an `if`."""
    yields = [region.block.last_op for region in op.regions]
    return [*op.operands[3 + index : 4 + index], *(last.operands[index] for last in yields if last)]
