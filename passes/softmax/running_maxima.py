"""Find all that is meant as a softmax's running maximum, so that none is passed over without a reason."""

from collections.abc import Iterable

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.attn import FOLDED_COLUMNS
from attncc.dialects.control import Loop, Variable, ancestors, defining_op, variables_of
from attncc.dialects.types import element_of, is_float
from attncc.passes.analysis.match import kind_of
from attncc.passes.analysis.slices import dependents
from attncc.passes.base import DeclinedError
from attncc.passes.softmax.online_softmax import OnlineSoftmax, recognise, row_reduction

_EXTREMES = ("max", "max_nan")


def running_maxima(root: Operation) -> list[Variable]:
    """The variables of loops that a step compares with the largest element of a tile, and that reach an exponent."""
    found: list[Variable] = []
    for loop in root.walk():
        if isinstance(loop, Loop) and (peaks := _peaks(loop)):
            raised = _without_exponentials(peaks, loop)
            for variable in variables_of(loop):
                if is_float(variable.value) and variable.yielded in raised:
                    own = dependents([variable.argument], within=loop)
                    if variable.yielded in own and any(map(_is_exponential, own)):
                        found.append(variable)
    return found


def softmax_of(maximum: Variable) -> OnlineSoftmax:
    """The softmax that has this running maximum. Raises `DeclinedError` with what is in the way."""
    loop = maximum.op
    if isinstance(loop, scf.ForOp) and (softmax := recognise(loop, maximum)):
        return softmax
    peak = next(peak for peak in _peaks(loop) if maximum.yielded in _without_exponentials([peak], loop))
    at, last = defining_op(peak), defining_op(maximum.yielded)
    if not isinstance(loop, scf.ForOp):
        raise DeclinedError(at, "this softmax is in a `while` loop whose steps cannot be counted")
    if at.parent_op() is not loop or last.regions:
        raise DeclinedError(last, "this softmax is in a branch, so some steps of its loop may not take it")
    if element_of(maximum.value) != f32 or element_of(peak) != f32:
        raise DeclinedError(at, "this softmax does not keep its scores and their maximum in float32")
    if not row_reduction(peak, *_EXTREMES):
        raise DeclinedError(at, f"this softmax is not along the rows of a matrix of {FOLDED_COLUMNS} columns or more")
    raise DeclinedError(last, "the running maximum is not just the larger of itself and the largest score of each row")


def _peaks(loop: Operation) -> list[SSAValue]:
    """The largest elements of tiles that this loop takes itself, and not in an inner one."""
    reductions = (op for op in loop.walk() if isinstance(op, tile.ReduceOp) and op.kind.data in _EXTREMES)
    own = (op for op in reductions if next(x for x in ancestors(op) if isinstance(x, Loop)) is loop)
    return [op.result for op in own if is_float(op.result)]


def _is_exponential(value: SSAValue) -> bool:
    op = value.owner
    return kind_of(value) in ("exp", "exp2") or (isinstance(op, tile.LibdeviceOp) and "exp" in op.kind.data)


def _without_exponentials(seeds: Iterable[SSAValue], loop: Operation) -> set[SSAValue]:
    """What a step computes from the seeds, short of the weights."""
    return dependents(seeds, within=loop, only=lambda value: not _is_exponential(value))
