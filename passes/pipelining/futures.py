"""Turn the matmuls that a consumer issues itself into an issue, which gives a future, and a wait for that."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from attncc.dialects import attn, hw, pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defining_op, replace, terminator, variables_of
from attncc.dialects.types import FutureType, element_of, is_fp8, is_tile, shape_of, tensor
from attncc.passes.analysis.slices import is_pure


def issue(b: Builder, dot: tile.DotOp) -> hw.MmaOp:
    """Replace a matmul by its issue. Its users see a future until `wait` is called."""
    future = FutureType(tensor(element_of(dot.result), shape_of(dot.result)))
    mma = b.create(hw.MmaOp, *dot.operands, types=[future], blocks=(), **dot.properties)
    mma.location, mma.result.name_hint = dot.location, dot.result.name_hint
    replace(dot, mma.results)
    return mma


def wait(b: Builder, futures: Sequence[SSAValue], pending: int) -> None:
    """Wait for the futures, and give their tiles to every user but a matmul that already adds to one."""
    mmas = [future.owner for future in futures if isinstance(future.owner, hw.MmaOp)]
    finished = [future for future in futures if not any(mma.accumulator is future for mma in mmas)]
    uses = {use for future in finished for use in future.uses}
    types = [tensor(element_of(future), shape_of(future)) for future in finished]
    # Triton's wait cannot hold 8-bit operands. ptxas guards their registers all the same.
    kept = list(dict.fromkeys(mma.a for mma in mmas if is_tile(mma.a) and not is_fp8(mma.a)))
    op = b.create(hw.MmaWaitOp, *finished, *kept, types=[*types, *(value.type for value in kept)], pending=pending)
    op.location = defining_op(finished[0]).location
    for future, result in zip(finished, op.results, strict=False):
        result.name_hint = future.name_hint
        future.replace_uses_with_if(result, uses.__contains__)


def issue_alone(dot: tile.DotOp) -> None:
    """Issue a matmul where it stands, and wait for it once the arithmetic that follows needs it.

    Row sums take less time than a wait, so they share that of the next matmul.
    """
    mma = issue(Builder.before(dot), dot)
    blocked, following, anchor = {mma.result}, mma.next_op, None
    shares_wait = shape_of(mma.result)[1] <= attn.FOLDED_COLUMNS and is_tile(mma.a)
    while following is not None and (shares_wait or not isinstance(following, tile.DotOp)):
        op, following = following, following.next_op
        if shares_wait and isinstance(op, pipe.GetOp | tile.DotOp):
            independent = blocked.isdisjoint(op.operands)
            shares_wait = independent and isinstance(op, pipe.GetOp)
        elif isinstance(op, pipe.ReleaseOp):
            independent = op.slot not in mma.operands
        elif is_pure(op):
            independent = blocked.isdisjoint(op.operands)
        else:
            following = op
            break
        if not independent:
            blocked.update(op.results)
            anchor = anchor or op
        elif anchor is not None:
            Builder.before(anchor).insert(op)
    assert mma.parent is not None
    wait(Builder(mma.parent, anchor or following, mma.location), [mma.result], pending=0)


def issue_overhanging(loop: scf.ForOp) -> None:
    """Carry the sums of an expanded loop as futures, and release a step's slots once the next has been issued."""
    sums = [variable for variable in variables_of(loop) if isinstance(variable.yielded.owner, tile.DotOp)]
    for variable in sums:
        for dot in (source.owner for source in variable.sources):
            if isinstance(dot, tile.DotOp):
                issue(Builder.before(dot), dot)
        variable.retype(variable.yielded.type)
    b, futures = Builder.before(terminator(loop.body.block)), [variable.yielded for variable in sums]
    passed = b.create(hw.MmaWaitOp, *futures, types=[future.type for future in futures], pending=len(futures))
    for variable, future in zip(sums, passed.results, strict=True):
        variable.set_yielded(named(future, variable.argument.name_hint))
    for op in list(loop.body.block.ops):
        if isinstance(op, pipe.ReleaseOp) and op.slot in loop.body.block.args:
            b.insert(op)
    wait(Builder.after(loop), [variable.result for variable in sums], pending=0)
