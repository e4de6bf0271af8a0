"""Let the first consumer lead: it alone computes the products that are not cut, and hands on what follows from them.

So in attention the leader takes the softmax, and a follower only adds the weighted values to its own columns.
"""

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32, i1
from xdsl.ir import SSAValue

from attncc.dialects import attn, pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import (
    ancestors,
    defining_op,
    erase,
    find,
    is_innermost,
    receiver,
    replace,
    steering,
    users,
    variable_of,
)
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import element_bytes, element_of, is_float, is_tile, shape_of
from attncc.passes.analysis.accumulators import scaled
from attncc.passes.analysis.dependences import Reordering
from attncc.passes.analysis.match import is_matmul_operand, per_row
from attncc.passes.analysis.memory import Load, in_loop
from attncc.passes.analysis.slices import dependents, first_effect
from attncc.passes.canonical.tidy import tidy


def prepare_to_lead(kernel: tile.KernelOp, part: SSAValue) -> list[SSAValue]:
    """For a kernel that has been cut, and still has one program for both consumers. Returns the tiles to hand on."""
    _skip_idle_rescaling(kernel)
    _put_brief_tiles_first(kernel)
    return _values_to_hand_on(kernel, part)


def appoint_leader(kernel: tile.KernelOp) -> None:
    """Once the roles are apart."""
    pipe.roles_of(kernel)[0].set_flags(leads=True)
    tidy(kernel)
    _drop_unread_tiles(kernel)


def _values_to_hand_on(kernel: tile.KernelOp, part: SSAValue) -> list[SSAValue]:
    """The tiles that follow from the whole products, where they meet those of a consumer's `part`.

    A follower computes for itself whatever is not among them, so the kernel is right with any choice.
    """
    dots = find(kernel, tile.DotOp)
    if any(element_bytes(dot.a) != 2 for dot in dots):  # other operands must lie in orders of their own
        return []
    own = dependents([part, *(dot.result for dot in dots if dot.part is not None)])
    whole = dependents(dot.result for dot in dots if dot.result not in own) - own

    def is_certain(value: SSAValue) -> bool:
        """Whether a follower can tell that it is computed. After a vote, not even the leader's warps agree."""
        op = defining_op(value)
        around = ancestors(op) if value in op.results else (op, *ancestors(op))
        return whole.isdisjoint(x for control in around for x in steering(control))

    handed: dict[SSAValue, None] = {}
    steps = (op for op in kernel.walk() if not op.regions and receiver(op) is op)  # a loop's variables stay apart
    takers = [op for op in steps if not own.isdisjoint([*op.operands, *op.results])]
    for op in takers:
        for value in (x for x in op.operands if x in whole and is_tile(x)):
            if _suits_a_channel(value) and is_certain(value):
                handed[value] = None
            elif not variable_of(value) and defining_op(value) not in takers:
                takers.append(defining_op(value))
    return list(handed)


def _suits_a_channel(value: SSAValue) -> bool:
    """A matmul's operand does, or a vector of floats. What is made of those is less work to compute again."""
    return any(map(is_matmul_operand, value.uses)) or (len(shape_of(value)) == 1 and is_float(value))


def _skip_idle_rescaling(kernel: tile.KernelOp) -> None:
    """Multiply a sum by its rows' factors only if one is not 1. A follower cannot see the softmax's own branch."""
    for dot in filter(in_loop, find(kernel, tile.DotOp)):
        total, factor = scaled(dot)
        if factor is None or len(shape_of(factors := per_row(factor))) != 1 or element_of(factors) != f32:
            continue
        b, product = Builder.before(dot), defining_op(dot.accumulator)
        moved = b.value(attn.AnyAboveOp, i1, b.map("abs", b.sub(factors, 1.0)), b.constant(0.0, f32))
        (rescaled,) = b.if_(
            named(moved, "moved"),
            lambda b, product=product: b.like(product, product.operands).results,
            lambda _, total=total: [total],
        )
        replace(product, [named(rescaled, total.name_hint)])


def _put_brief_tiles_first(kernel: tile.KernelOp) -> None:
    """Start a step with the products whose loaded tiles no other matmul reads.

    There may be just one slot for each. Theirs come free first, so they run while the others' tiles are loaded.
    """
    for loop in filter(is_innermost, find(kernel, scf.ForOp)):
        if not first_effect(loop):
            order = Reordering(loop.body.block)
            for dot in (op for op in order.ops if isinstance(op, tile.DotOp)):
                loaded = [x for x in (dot.a, dot.b) if isinstance(x.owner, Load) and x.owner.parent is dot.parent]
                is_first = not any(isinstance(op, tile.DotOp) for op in order.before([dot]) - {dot} - order.placed)
                if is_first and loaded and all(x.has_one_use() for x in loaded):
                    order.place([dot])
            order.place(order.ops)


def _drop_unread_tiles(kernel: tile.KernelOp) -> None:
    """Stop sending a consumer the tiles that only another multiplies."""
    for channel in find(kernel, pipe.ChannelOp):
        for role in channel.roles_with(pipe.GetOp):
            gets = [op for op in users(channel.result) if isinstance(op, pipe.GetOp) and pipe.role_around(op) is role]
            uses = [op for get in gets for op in users(get.result)]
            if all(isinstance(op, pipe.ReleaseOp) for op in uses):
                for op in (*uses, *gets):
                    erase(op)
        channel.properties["readers"] = to_attribute(readers := len(channel.roles_with(pipe.GetOp)))
        for put in users(channel.result) if not readers else ():
            erase(put)
