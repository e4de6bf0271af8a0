"""How Gluon spells a cluster.

A Gluon program is the whole cluster, whereas the IR is one CTA's. So a CTA's tiles are declared as copies that both
hold, which Triton keeps apart and never compares. Where that would matter, they are reinterpreted as the halves of a
tile of twice the size: in matmuls, and in accesses to global memory, which one of two copies would skip.
"""

from collections.abc import Sequence

from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import cluster, hw, tile, tmem
from attncc.dialects.control import users
from attncc.dialects.layout import BlockedLayout, MmaLayout
from attncc.dialects.types import ViewType, element_bytes, is_tile, shape_of
from attncc.emitter import spelling
from attncc.emitter.spelling import dtype
from attncc.emitter.writer import Function, Module
from attncc.triton_versions import BOX_ADD, BOX_LOAD, BOX_STORE, REINTERPRET

_RANK = 'ptx("mov.u32 $0, %cluster_ctarank;")'

_STACKED = '''
@gluon.constexpr_function
def @name_layout(layout, shape):
    steps = [[[0, *step] for step in part] for part in (layout.reg_bases, layout.lane_bases, layout.warp_bases)]
    return gl.DistributedLinearLayout(*steps, [[1] + [0] * len(shape)], [2, *shape])


@gluon.jit
def @name(x):
    """Both CTAs' tiles along a new first axis. No element moves."""
    layout: gl.constexpr = @name_layout(gl.to_linear_layout(x.type.layout, x.shape), x.shape)
    x = gl.convert_layout(x, gl.SliceLayout(0, layout), assert_trivial=True)
    return gl.broadcast(gl.expand_dims(x, 0), gl.full(layout.shape, 0, gl.int32, layout))[0]
'''


class ClusterModule(Module):
    def layout(self, layout: Attribute | None) -> str:
        if not isinstance(layout, BlockedLayout | MmaLayout):
            return super().layout(layout)
        hint, text = spelling.register_layout(layout, "")
        return self.constant(hint, _spread(text, len(layout.threads_along())))


def _spread(layout: str, rank: int, axis: int | None = None) -> str:
    """A layout in which the CTAs hold the halves of `axis`, or else copies."""
    return f"{layout[:-1]}, cga_layout=[{[int(index == axis) for index in range(rank)]}])"


def _doubled(shape: Sequence[int], axis: int | None) -> list[int]:
    return [size * cluster.CTAS if index == axis else size for index, size in enumerate(shape)]


def box_and_layout(descriptor: SSAValue) -> tuple[list[int], str]:
    """Each CTA's box is half of the descriptor's, along its first dimension."""
    box = shape_of(descriptor)
    return _doubled(box, 0), _spread(spelling.shared_layout(descriptor), len(box), 0)


def _columns(f: Function, op: tmem.ViewOp) -> str:
    """Tensor memory takes its type whole and is then sliced, the one order that every version of Triton allows."""
    view, memory = op.result, op.memory.owner
    shared = any(isinstance(user, tmem.MmaOp) for user in users(view))
    assert isinstance(memory, tmem.AllocateOp)
    (rows, columns), packing = shape_of(view), 4 // element_bytes(view)
    if op.stacked:
        rows, columns, packing = rows // 2, 2 * columns, 2 * packing
    layout = _spread(f"blackwell.TensorMemoryLayout({(rows, columns)}, 1, two_ctas={shared})", 2, 0 if shared else None)
    shape = _doubled((rows, packing * memory.columns.value.data), 0 if shared else None)
    whole = f"{f[op.memory]}.{REINTERPRET}({dtype(view)}, {shape}, {layout})"
    return f"{whole}.slice({packing * op.column.value.data}, {columns})"


def _both(f: Function, slot: SSAValue, axis: int) -> str:
    """A slot of each CTA, side by side along `axis`."""
    layout = _spread(spelling.shared_layout(slot), 2, axis)
    return f"{f[slot]}.{REINTERPRET}({dtype(slot)}, {_doubled(shape_of(slot), axis)}, gl.{layout})"


def _multiply(f: Function, op: tmem.MmaOp) -> str:
    flip_a, flip_b, flipped = int(op.transpose_a is not None), int(op.transpose_b is not None), ".permute((1, 0))"
    a = f[op.a] if isinstance(op.a.type, ViewType) else _both(f, op.a, flip_a)
    b = _both(f, op.b, 1 - flip_b)
    if op.depth != shape_of(op.b)[flip_b]:
        b += f".slice({op.offset.value.data}, {op.depth}, {flip_b})"
    operands = f"{a}{flipped * flip_a}, {b}{flipped * flip_b}, {f[op.target]}"
    return f"blackwell.tcgen05_mma({operands}, use_acc={f[op.accumulate]})"


def _copy(f: Function, op: hw.CopyInOp | hw.CopyOutOp) -> tuple[str, str]:
    """The descriptor and coordinates, and the slot. Triton moves the follower's box, so that is undone."""
    box, (first, *rest), descriptor = shape_of(op.descriptor), op.coordinates, f[op.descriptor]
    coordinates = ", ".join([f"{f.bare(first)} - {box[0]} * {_RANK}", *map(f.bare, rest)])
    shape, index = _doubled(box, 0), ""
    if isinstance(op, hw.CopyOutOp) and op.part is not None:
        shape, index = (
            [shape_of(op.slot)[0] // tile.box_as_matrix(op.descriptor)[0], *shape],
            f".index({op.part.value.data})",
        )
    slot = f"{f[op.slot]}.{REINTERPRET}({dtype(op.slot)}, {shape}, {descriptor}.layout){index}"
    return f"{descriptor}, [{coordinates}]", slot


def in_each(f: Function, layout: str, rank: int) -> str:
    """The layout of a buffer that each CTA has."""
    return _spread(layout, rank) if isinstance(f.module, ClusterModule) else layout


def stacked(f: Function, value: SSAValue) -> str:
    """An operand of a write to global memory."""
    if not isinstance(f.module, ClusterModule):
        return f[value]
    vector = "gl.BlockedLayout([1], [32], [gl.num_warps()], [0], [[0]])"
    text = f[value] if is_tile(value) else f"gl.full([1], {f[value]}, {dtype(value)}, {vector})"
    return f"{f.module.function('stacked', _STACKED)}({text})"


def spell(f: Function, op: Operation) -> str | None:
    """The statement for an op that is spelled differently in a cluster."""
    if not isinstance(f.module, ClusterModule):
        return None
    match op:
        case cluster.RankOp():
            return _RANK
        case cluster.ScatterOp():
            return f"{_both(f, op.slot, 1)}.store({stacked(f, op.value)}.reshape({_doubled(shape_of(op.value), 0)}))"
        case cluster.FenceOp():
            return 'ptx("fence.acq_rel.cluster; fence.proxy.async.shared::cluster;")'
        case hw.PinOp() if isinstance(grid := op.source.owner, tile.ProgramIdOp):
            return f'ptx("mov.u32 $0, %clusterid.{"xyz"[grid.axis.value.data]};")'
        case hw.BarriersOp():
            return f"mbarrier.allocate_mbarrier({op.slots.value.data}, two_ctas={op.leader is not None})"
        case hw.CopyInOp():
            source, slot = _copy(f, op)
            return f"{BOX_LOAD}({source}, {f[op.barriers]}.index({f.bare(op.index)}), {slot})"
        case hw.CopyOutOp():
            return f"{BOX_STORE if op.kind is None else BOX_ADD}({', '.join(_copy(f, op))})"
        case tmem.AllocateOp():
            shape = (tmem.LANES, op.columns.value.data)
            layout = _spread(f"blackwell.TensorMemoryLayout({shape}, 1)", 2)
            return f"blackwell.allocate_tensor_memory(gl.float32, {list(shape)}, {layout})"
        case tmem.ViewOp():
            return _columns(f, op)
        case tmem.MmaOp():
            return _multiply(f, op)
    return None
