"""The vectors that are worth prefetching, such as gates and row statistics. They travel as matrices of one row."""

from itertools import takewhile

from xdsl.dialects import scf

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Loop, ancestors, find, replace
from attncc.dialects.types import element_of, is_float, shape_of, tensor
from attncc.passes.analysis.memory import Load, in_loop, is_program_loop
from attncc.passes.analysis.slices import needed_by

_SHORTEST = 16
"""A consumer's threads each hold pairs of columns, 8 apart, so a shorter vector costs them only one load."""


def steering_loads(kernel: tile.KernelOp) -> set[Load]:
    """Those on which it depends where other loads read, or whether they run. The producer needs them for itself."""
    loads = [op for op in kernel.walk() if isinstance(op, Load)]
    return needed_by(x for load in loads for x in (*load.operands, *ancestors(load)))[0].intersection(loads)


def is_awaited_vector(load: tile.LoadOp, kernel: tile.KernelOp) -> bool:
    """Whether a consumer would wait for this vector in every step, or else in a program that has only one."""
    if len(shape_of(load.result)) != 1 or shape_of(load.result)[0] < _SHORTEST or not is_float(load.result):
        return False
    around = takewhile(lambda op: not isinstance(op, Loop), ancestors(load))
    if any(isinstance(op, scf.IfOp) and in_loop(op) for op in around):  # most steps may do without it
        return False
    return in_loop(load) or all(map(is_program_loop, find(kernel, scf.ForOp)))


def as_row(load: tile.LoadOp) -> tile.LoadOp:
    """A load of the same elements as one row, which nothing uses yet."""
    b, type_ = Builder.before(load), tensor(element_of(load.result), (1, *shape_of(load.result)))
    return b.like(load, [b.expand(operand, 0) for operand in load.operands], [type_])


def take_from_row(load: tile.LoadOp, row: tile.LoadOp) -> None:
    vector = Builder.after(row).reshape(row.result, shape_of(load.result))
    replace(load, [named(vector, load.result.name_hint)])
