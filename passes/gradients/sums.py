"""The sums that a program's loop carried. Once the loop is exchanged, each step adds its term to memory."""

from xdsl.dialects import scf

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Variable, ancestors, terminator
from attncc.dialects.types import element_bytes, shape_of
from attncc.passes.gradients import slots
from attncc.passes.gradients.buffers import Buffers, grid_of, program_number

_ROWS, _FOLD = 64, 4
"""A matmul's instruction has 64 rows. A line of the sums holds 4 of them, which are those of eight threads."""

_TO_THREAD_ORDER = (0, 1, 3, 5, 4, 6, 2, 7)
"""[block, warp, half, line, row, chunk, lane, pair] becomes [block, warp, line, chunk, row, lane, half, pair]."""


def move_to_memory(adder: Variable, reader: Variable, in_thread_order: bool) -> None:
    """`adder` and `reader` are the same sum in two kernels: one adds its terms, and the other takes the total.

    In thread order, a product is kept as sm90's threads hold it, so each stages four floats at a time.
    """
    kernel, loop, shape = _kernel_of(adder), adder.op, shape_of(adder.value)
    assert isinstance(loop, scf.ForOp)
    b, is_matrix = Builder.before(terminator(loop.body.block)), len(shape) == 2 and slots.fits_a_box(adder.value.type)
    is_product = isinstance(adder.yielded.owner, tile.DotOp) and element_bytes(adder.value) == 4
    is_flat = in_thread_order and is_matrix and is_product and shape[0] % _ROWS == 0 and shape[1] >= 32
    adder.argument.replace_all_uses_with(Builder.before(loop).constant(0, adder.value.type))
    term = adder.yielded
    if is_flat:
        split = (shape[0] // _ROWS, 4, 2, 4, 2, shape[1] // 8, 4, 2)
        term = b.reshape(b.permute(b.reshape(term, split), _TO_THREAD_ORDER), (shape[0] // _FOLD, shape[1] * _FOLD))
    number = Buffers(kernel).add("sums", slots.dtype_of(term.type), shape_of(term), grid_of(kernel))
    slots.add(b, kernel, number, term, program_number(kernel), boxed=is_matrix)

    kernel, b = _kernel_of(reader), Builder.after(reader.op)
    total = slots.read(b, kernel, number, term.type, program_number(kernel))
    if is_flat:
        ordered = b.reshape(total, (shape[0] // _ROWS, 4, 4, shape[1] // 8, 2, 4, 2, 2))
        total = b.reshape(b.permute(ordered, sorted(range(8), key=_TO_THREAD_ORDER.__getitem__)), shape)
    reader.result.replace_all_uses_with(named(b.add(total, reader.initial), reader.result.name_hint))


def _kernel_of(variable: Variable) -> tile.KernelOp:
    return next(op for op in ancestors(variable.op) if isinstance(op, tile.KernelOp))
