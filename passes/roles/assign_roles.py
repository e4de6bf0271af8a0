from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import bf16, f16, f32, i8, i32
from xdsl.ir import Operation

from attncc.dialects import pipe, tile
from attncc.dialects.control import find
from attncc.dialects.syntax import source_line, to_attribute
from attncc.dialects.tmem import LANES
from attncc.dialects.types import element_bytes, element_of, is_fp8, shape_of, size_in_bytes
from attncc.errors import UnsupportedError
from attncc.passes.analysis.axes import COLUMNS
from attncc.passes.analysis.memory import may_see_write
from attncc.passes.analysis.pressure import WARPGROUP, registers_for, room_for_tiles
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.canonical.tidy import tidy
from attncc.passes.roles.choose_cuts import Cuts, choose_cuts
from attncc.passes.roles.cut_matmuls import cut_matmuls, stand_in_for_part
from attncc.passes.roles.delegate_matmuls import delegate_matmuls
from attncc.passes.roles.leading import appoint_leader, prepare_to_lead
from attncc.passes.roles.route_tiles import Router
from attncc.passes.roles.separate_roles import separate_roles
from attncc.passes.roles.wide_cuts import CONSUMERS, WideCuts, wide_matmuls
from attncc.target import Target, target_named

_SHARING = {COLUMNS: "the consumers share this matmul by columns", None: "each consumer computes all of this matmul"}

_NARROWEST_PART = 64
"""A matmul of fewer columns is bound by reading its left operand, so to halve it saves little."""


@dataclass(frozen=True)
class AssignRolesPass(KernelPass):
    """Slice the kernel into a producer that loads and consumers that compute, with channels between them.

    Before:  %k = tile.load_box(%desc, ...)      After:  pipe.role consumer0 { %k = pipe.get(%channel)
             %s = tile.dot(%q, %k, ...)                                        %s = tile.dot(%q, %k, ...)
                                                                               pipe.release(%channel, %k) }
                                                         pipe.role consumer1 { (the same, for the other rows) }
                                                         pipe.role producer { pipe.put_box(%channel, %desc, ...) }

    Each role keeps its own copy of the loops and the index arithmetic. Up to `consumers` warpgroups share each
    matmul by rows or by columns, or each computes a copy of it, whichever costs least. What a loop adds to memory by
    boxes goes through an `epilogue` role. `overlapping` lists the launch arguments that share memory. If
    `frugal`, a tile of pointers goes through shared memory only for a matmul.

    Two consumers share a product by columns if it is too wide for one. The first then leads: it alone computes what
    both need, such as the weights, and hands that on.

    With tensor memory, each program of a pair has a consumer, and up to three more roles serve both: `mma` issues
    the matmuls, `correction` rescales and finishes the accumulators, and `epilogue` stores them. Without
    `interleave`, products that do not fit side by side use the same columns in turn.
    """

    name = "attn-assign-roles"
    consumers: int = 2
    overlapping: tuple[int, ...] = ()
    arch: str = "sm90"
    interleave: bool = True
    frugal: bool = False

    def run(self, kernel: tile.KernelOp) -> None:
        target = target_named(self.arch)
        _check_supported(kernel, target)
        has_tensor_memory, is_wide = bool(target.tensor_columns), bool(wide_matmuls(kernel, target))
        parts, warps = (1, WARPGROUP) if has_tensor_memory else self._share_matmuls(kernel, target, is_wide)
        _check_widths(kernel, target)
        handed_on = prepare_to_lead(kernel, stand_in_for_part(kernel)) if is_wide else []
        router = Router(kernel, parts, self.overlapping, self.remark, has_tensor_memory, self.frugal)
        channels = router.route(handed_on)
        if has_tensor_memory:
            delegate_matmuls(router, target, self.interleave)
        separate_roles(kernel, channels, warps)
        if handed_on:
            appoint_leader(kernel)
        if has_tensor_memory:
            self.remark(kernel, f"the roles are {', '.join(role.kind.data for role in pipe.roles_of(kernel))}")

    def _share_matmuls(self, kernel: tile.KernelOp, target: Target, is_wide: bool) -> tuple[int, int]:
        """Prepare for consumers that issue their own matmuls. Returns their number, and the warps of each."""
        parts = self._cut(kernel, target, is_wide)
        rows = min(shape_of(dot.result)[0] for dot in find(kernel, tile.DotOp))
        warps = 2 * WARPGROUP if parts == 1 and rows >= 2 * target.mma_rows else WARPGROUP
        self.remark(kernel, f"{parts} consumer(s) of {warps} warps, each with {rows} rows")
        for index, loop in enumerate(find(kernel, scf.ForOp)):  # the producer's loops will be rotated to match theirs
            loop.attributes[pipe.LOOP_ID] = to_attribute(index)
        return parts, warps

    def _cut(self, kernel: tile.KernelOp, target: Target, is_wide: bool) -> int:
        """Cut the kernel into as many parts as it allows, and return their number."""
        for parts in range(min(self.consumers, CONSUMERS) if is_wide else self.consumers, 1, -1):
            with self.unless_declined():
                cuts = WideCuts(kernel, parts, target) if is_wide else choose_cuts(kernel, parts, target.mma_rows)
                if _suits_one_consumer(kernel, target):
                    _check_worth_it(cuts)
                cut_matmuls(kernel, cuts, self.overlapping, as_consumers=True)
                for dot, axis in cuts.products:
                    if axis == COLUMNS or (axis is None and not is_wide):
                        self.remark(dot, _SHARING[axis])
                tidy(kernel)
                return parts
        return 1


def _suits_one_consumer(kernel: tile.KernelOp, target: Target) -> bool:
    """Whether one warpgroup can hold all the products of a step, with the fewest rows, and leave room for another."""
    dots = find(kernel, tile.DotOp)
    steps = {dot.parent: [x.result for x in dots if x.parent is dot.parent] for dot in dots}
    room = room_for_tiles(target.shared_by(2), WARPGROUP)
    is_short = all(shape_of(dot.result)[0] == target.mma_rows for dot in dots)
    return is_short and all(registers_for(products) <= room for products in steps.values())


def _check_worth_it(cuts: Cuts) -> None:
    """For a kernel that could have one consumer, and more CTAs on each SM."""
    if cuts.handed:
        dot, *_ = next(iter(cuts.handed))
        reason = "two consumers would hand each other this operand, which costs more than one of them saves"
        raise DeclinedError(dot, reason)
    widest = max(cuts.chosen, key=lambda dot: shape_of(dot.result)[COLUMNS])
    if (columns := shape_of(widest.result)[COLUMNS] // cuts.parts) < _NARROWEST_PART:
        raise DeclinedError(widest, f"each consumer would have only {columns} columns, but read all the left operand")


def _check_widths(kernel: tile.KernelOp, target: Target) -> None:
    """Once all that can be cut has been."""
    for dot in wide_matmuls(kernel, target):
        message = f"the tensor cores cannot compute a result of shape {shape_of(dot.result)} asynchronously"
        way_out = f"use at most {target.mma_columns} columns where all of a row is needed at once, as by a softmax"
        raise UnsupportedError(message, source_line(dot), way_out)


def _check_supported(kernel: tile.KernelOp, target: Target) -> None:
    def refuse(op: Operation, message: str, way_out: str) -> None:
        raise UnsupportedError(message, source_line(op), way_out)

    dots = find(kernel, tile.DotOp)
    if not dots:
        refuse(kernel, "the kernel has no matmul to schedule", "use @triton.jit for kernels without tl.dot")
    for dot in dots:
        shape, element = shape_of(dot.result), element_of(dot.a)
        if dot.precise:
            way_out = 'pass input_precision="tf32", or cast the operands to bfloat16 or float16'
            refuse(dot, "a matmul of f32 that is more precise than tf32 is not supported", way_out)
        has_type = element in (f16, bf16) or is_fp8(element) or (element in (f32, i8) and not target.tensor_columns)
        if not has_type or element_of(dot.result) != (i32 if element == i8 else f32):
            message = f"a matmul of {element} into {element_of(dot.result)} is not supported on {target.name}"
            refuse(dot, message, "cast the operands to bfloat16, float16 or FP8, and accumulate in float32")
        if len(shape) != 2 or shape[0] < target.mma_rows or shape[1] < 8:
            way_out = "multiply matrices into a result of at least 8 columns"
            refuse(dot, f"the tensor cores cannot compute a result of shape {shape} asynchronously", way_out)
        if target.tensor_columns and (shape[0] > LANES or shape[1] < shape[0] // 8):
            way_out = f"use {LANES // 2} rows, or {LANES} rows and at least {LANES // 8} columns"
            refuse(dot, f"tensor memory cannot hold a result of shape {shape}", way_out)
    may_lock = any(op.expected is not None for op in find(kernel, tile.AtomicOp))
    for op in kernel.walk():
        if isinstance(op, tile.LoadBoxOp | tile.StoreBoxOp):
            if may_lock and (isinstance(op, tile.StoreBoxOp) or may_see_write(op, kernel, ())):
                message = "a scheduled kernel cannot keep the copy engine in order with `tl.atomic_cas`"
                refuse(op, message, "use pointers for stores, and for the loads that follow the atomic")
            box = shape_of(op.descriptor)
            if size_in_bytes(op.descriptor) % 128 or box[-1] * element_bytes(op.descriptor) % 16:
                way_out = "use a box of a multiple of 128 bytes, with rows of at least 16 bytes, or use pointers"
                refuse(op, f"a descriptor's box of shape {box} is too small", way_out)
