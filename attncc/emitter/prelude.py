"""The few Gluon helpers that emitted code calls. A module gets those that it mentions."""

IMPORTS = """\
import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor"""

DECLARE_VOTE = 'ptx(".reg .pred above;")'
"""Gluon cannot reduce within a warp alone, so `any_above` gathers its answer in a PTX register."""

HELPERS = {
    "ptx": """
@gluon.jit
def ptx(text: gl.constexpr):
    return gl.inline_asm_elementwise(text, "=r", [], dtype=gl.int32, is_pure=False, pack=1)
""",
    "any_above": '''
@gluon.jit
def any_above(x, limit, vote: gl.constexpr = gl.constexpr("vote.sync.any.pred any, above, -1;")):
    """Whether an element that this warp holds is above the limit, or NaN."""
    ptx("mov.pred above, 0;")
    gl.inline_asm_elementwise("setp.gtu.or.f32 above, $1, $2, above;", "=r,f,f", [x, limit], gl.int32, False, 1)
    return ptx("{ .reg .pred any; " + vote + " selp.u32 $0, 1, 0, any; }") != 0
''',
    "split_block": '''
@gluon.jit
def split_block():
    """A branch that is never taken, though ptxas cannot tell."""
    ptx("{ .reg .pred p; mov.u32 $0, %dynamic_smem_size; setp.eq.u32 p, $0, 0; L: @p pmevent 0; @p bra L; }")
''',
    "claim": """
@gluon.jit
def claim(counter, total):
    ticket = gl.atomic_add(counter, 1, sem="relaxed")
    gl.store(counter, 0, mask=ticket == total - 1)
    return ticket
""",
    "await_writes": '''
@gluon.jit
def await_writes():
    """`store_wait` waits only until shared memory has been read, but brings the barrier that other warps need."""
    ptx("cp.async.bulk.wait_group 0;")
    tma.store_wait(0)
''',
    "reduce_add": '''
@gl._core.builtin
def reduce_add(descriptor, coordinates, source, _semantic=None):
    """Gluon has the op, but no function for it."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    kind = tl.core.ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, coordinates, source.handle)
''',
    "packed": """
@gluon.jit
def packed(text: gl.constexpr, constraints: gl.constexpr, args):
    return gl.inline_asm_elementwise(text, constraints, args, gl.float32, True, 2)
""",
    "repeated": '''
@gluon.jit
def repeated(x, SHAPE: gl.constexpr, STACKED: gl.constexpr, AXIS: gl.constexpr):
    """Copies of `x` end to end, in its layout. No element moves, since that layout wraps around a shorter tile."""
    stack = gl.full(SHAPE, 0, gl.int32, x.type.layout).reshape(STACKED)
    one = gl.convert_layout(x, gl.SliceLayout(AXIS, stack.type.layout))
    return gl.expand_dims(one, AXIS).broadcast_to(STACKED).reshape(SHAPE)
''',
    "halves": """
@gluon.jit
def halves(x, SHAPE: gl.constexpr, ORDER: gl.constexpr):
    return gl.split(x.reshape(SHAPE).permute(ORDER))
""",
}
