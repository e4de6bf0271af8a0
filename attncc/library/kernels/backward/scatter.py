"""Add a tile's share to the gradients of captured tensors.

A term is one element that the mod reads for each score: the start of its gradient, its offset there (negative where
it is out of range), and the derivative of the new score by it. The offset's shape shows what it varies with.
"""

import triton
import triton.language as tl

from attncc.library.kernels.arguments import Constant, Value, helper, unrolled


@triton.constexpr_function
def _varies(shape: list[int], axis: int) -> bool:
    return len(shape) > 0 and shape[axis] > 1


@helper
def _add(gradient: Value, offset: Value, value: Value) -> None:
    tl.atomic_add(gradient + offset, value, (offset >= 0) & (value != 0.0), sem="relaxed")


@helper
def start(terms: Value, ROWS: Constant) -> Value:
    """A sum for each row and term. Only the terms that are the same for all keys use theirs."""
    sums = ()
    for _ in unrolled(len(terms)):
        sums += (tl.full([ROWS], 0.0, tl.float32),)
    return sums


@helper
def _add_term(gradient: Value, offset: Value, share: Value, total: Value) -> Value:
    if not _varies(offset.shape, 1):
        total += tl.sum(share, 1)
    elif not _varies(offset.shape, 0):
        _add(gradient, tl.max(offset, 0), tl.sum(share, 0))
    else:  # far from the diagonal, a table of relative positions has one entry for a whole row
        common = tl.max(offset, 1)
        _add(gradient, common, tl.sum(tl.where(offset == common[:, None], share, 0.0), 1))
        _add(gradient, offset, tl.where(offset == common[:, None], 0.0, share))
    return total


@helper
def add(terms: Value, ds: Value, sums: Value) -> Value:
    """`ds` is the gradient of the new scores. Where it is 0, as under a mask, a derivative need not be finite."""
    updated = ()
    for index in unrolled(len(terms)):
        share = tl.where(ds == 0.0, 0.0, ds * terms[index][2])
        updated += (_add_term(terms[index][0], terms[index][1], share, sums[index]),)
    return updated


@helper
def finish(terms: Value, sums: Value) -> None:
    for index in unrolled(len(terms)):
        if not _varies(terms[index][1].shape, 1):
            offset = tl.broadcast_to(terms[index][1], [sums[index].shape[0], 1])
            _add(terms[index][0], tl.max(offset, 1), sums[index])
