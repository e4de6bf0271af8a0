"""Whether a write through a descriptor never reaches an element twice, and how much it is sure to reach."""

from collections.abc import Collection

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.abi import Source
from attncc.dialects import tile
from attncc.dialects.control import ancestors
from attncc.dialects.types import shape_of
from attncc.passes.analysis.host import on_host
from attncc.passes.analysis.linear import Linear, linear
from attncc.passes.gradients.buffers import grid_of
from attncc.passes.grid.align_programs import program_ids


def is_exclusive(kernel: tile.KernelOp, op: Operation, axes: Collection[int]) -> bool:
    """Each of these axes of the grid, and each loop around the op, must move one coordinate by whole boxes."""
    if not isinstance(op, tile.StoreBoxOp) or op.descriptor not in kernel.body.block.args:
        return False
    loops = [outer for outer in ancestors(op) if isinstance(outer, scf.ForOp | scf.WhileOp)]
    counters = [program_ids(kernel, axis) for axis in axes] + [loop.regions[0].block.args[:1] for loop in loops]

    def moves(counter: Collection[SSAValue], form: Linear, size: int) -> bool:
        varying = [(atom, factor) for atom, factor in form.terms.items() if on_host(kernel, atom) is None]
        return len(varying) == 1 and varying[0][0] in counter and abs(varying[0][1]) >= size

    dimensions = list(zip(map(linear, op.coordinates), shape_of(op.descriptor), strict=True))
    is_counted = all(isinstance(loop, scf.ForOp) for loop in loops)
    return is_counted and all(any(moves(counter, *dimension) for dimension in dimensions) for counter in counters)


def reach_of(kernel: tile.KernelOp, op: tile.StoreBoxOp) -> tuple[Source, ...]:
    """For each dimension, a size up to which an exclusive write reaches every element. Nothing if that is not known."""
    sizes: list[Source] = []
    for form, size in zip(map(linear, op.coordinates), shape_of(op.descriptor), strict=True):
        ids = [atom.owner for atom in form.terms if isinstance(atom.owner, tile.ProgramIdOp)]
        if form == Linear({}):
            sizes.append(("constant", size))
        elif ids and form == Linear({ids[0].result: size}):
            sizes.append(("mul", grid_of(kernel)[ids[0].axis.value.data], ("constant", size)))
    used = [atom for coordinate in op.coordinates for atom in linear(coordinate).terms]
    is_sure = op.parent_op() is kernel and len(sizes) == len(op.coordinates) and len(set(used)) == len(used)
    return tuple(sizes) if is_sure else ()
