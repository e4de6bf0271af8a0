from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import bf16, f16, f32, i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import erase, find
from attncc.dialects.syntax import source_line, to_attribute
from attncc.dialects.types import element_bytes, element_of, shape_of, size_in_bytes
from attncc.errors import UnsupportedError
from attncc.passes.analysis.memory import Load, Write, may_overlap
from attncc.passes.analysis.slices import has_effect
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.route_tiles import Router
from attncc.passes.split_rows import split_rows
from attncc.passes.tidy import tidy
from attncc.target import Target, target_named


@dataclass(frozen=True)
class AssignRolesPass(KernelPass):
    """Slice the kernel into a producer that loads and consumers that compute, joined by channels.

    Before:  %k = tile.load_box(%desc, ...)      After:  pipe.role consumer0 { %k = pipe.get(%channel)
             %s = tile.dot(%q, %k, ...)                                        %s = tile.dot(%q, %k, ...)
                                                                               pipe.release(%channel, %k) }
                                                         pipe.role consumer1 { (the same, for the other rows) }
                                                         pipe.role producer { pipe.put_box(%channel, %desc, ...) }

    Each role keeps its own copy of the loops and the index arithmetic. The rows go to `consumers` warpgroups if no
    op mixes them, and otherwise to one role. `overlapping` lists the launch arguments that share memory.
    """

    name = "attn-assign-roles"
    consumers: int = 2
    overlapping: tuple[int, ...] = ()
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        target = target_named(self.arch)
        _check_supported(kernel, target)
        parts = 1
        if self.consumers > 1:
            with self.unless_declined():
                self._check_independent(kernel)
                trial = kernel.clone()
                split_rows(trial, _part(trial), self.consumers, target.mma_rows)
                split_rows(kernel, _part(kernel), self.consumers, target.mma_rows)
                tidy(kernel)
                parts = self.consumers
        rows = min(shape_of(dot.result)[0] for dot in find(kernel, tile.DotOp))
        warps = 8 if parts == 1 and rows >= 2 * target.mma_rows else 4
        self.remark(kernel, f"{parts} consumer(s) of {warps} warps, each with {rows} rows")

        for index, loop in enumerate(find(kernel, scf.ForOp)):
            loop.attributes[pipe.LOOP_ID] = to_attribute(index)
        router = Router(kernel, _part(kernel), parts, self.overlapping, self.remark)
        router.route()
        _separate(router, warps)

    def _check_independent(self, kernel: tile.KernelOp) -> None:
        """Consumers do not wait for each other, so none may write what another reads or writes first."""
        accesses = [op for op in kernel.walk() if isinstance(op, Load | Write)]
        for load in (op for op in accesses if isinstance(op, Load)):
            if any(isinstance(op, Write) and may_overlap(load, op, self.overlapping) for op in accesses):
                raise DeclinedError(load, "the kernel also writes the memory that this reads, so rows are not split")


def _part(kernel: tile.KernelOp) -> SSAValue:
    """A stand-in for the number of the consumer, until each has its own copy of the code."""
    return kernel.parameter(i32, ("part",), "part")


def _check_supported(kernel: tile.KernelOp, target: Target) -> None:
    def refuse(op: Operation, message: str, way_out: str) -> None:
        raise UnsupportedError(message, source_line(op), way_out)

    dots = find(kernel, tile.DotOp)
    if not dots:
        refuse(kernel, "the kernel has no matmul to schedule", "use @triton.jit for kernels without tl.dot")
    for dot in dots:
        shape, element = shape_of(dot.result), element_of(dot.a)
        if element not in (f16, bf16) or element_of(dot.result) != f32:
            message = f"a matmul of {element} into {element_of(dot.result)} is not supported"
            refuse(dot, message, "cast the operands to bfloat16 or float16, and accumulate in float32")
        if len(shape) != 2 or shape[0] < target.mma_rows or not 8 <= shape[1] <= target.mma_columns:
            way_out = f"use a matrix of at least {target.mma_rows} rows and 8 to {target.mma_columns} columns"
            refuse(dot, f"the tensor cores cannot compute a result of shape {shape} asynchronously", way_out)
    for op in kernel.walk():
        if isinstance(op, tile.LoadBoxOp | tile.StoreBoxOp):
            box = shape_of(op.descriptor)
            if size_in_bytes(op.descriptor) % 128 or box[-1] * element_bytes(op.descriptor) % 16:
                way_out = "use a box of a multiple of 128 bytes, with rows of at least 16 bytes, or use pointers"
                refuse(op, f"a descriptor's box of shape {box} is too small", way_out)


def _separate(router: Router, consumer_warps: int) -> None:
    """Give each role a copy of the program without the other roles' effects. Tidying removes the rest."""
    block = router.kernel.body.block
    program = [op for op in block.ops if not isinstance(op, pipe.ChannelOp)]
    routes = [route for routes in router.routes.values() for route in routes]

    def add_role(name: str, warps: int, part: int, channels: Mapping[SSAValue, SSAValue]) -> None:
        b = Builder(block, None, router.kernel.location)
        body = b.inside()
        b.create(pipe.RoleOp, blocks=[body.block], kind=name, warps=warps)
        mapping = {router.part: body.constant(part), **channels}
        pairs = [pair for op in program for pair in zip(op.walk(), body.insert(op.clone(mapping)).walk(), strict=True)]
        for original, copy in reversed(pairs):
            if name != pipe.PRODUCER:
                if original in router.produced:
                    erase(copy)
            elif isinstance(copy, pipe.ReadOp) and original.results[0] in router.relayed:
                copy.result.replace_all_uses_with(mapping[router.relayed[original.results[0]]])
            elif has_effect(original) and original not in router.produced:
                erase(copy)

    for part in range(router.parts):
        own = {route.channels[0]: route.channels[part] for route in routes if len(route.channels) > 1}
        add_role(f"consumer{part}", consumer_warps, part, own)
    gathers = any(isinstance(op, pipe.PutGatherOp) for op in router.produced)
    add_role(pipe.PRODUCER, 4 if gathers else 1, 0, {})
    for op in reversed(program):
        erase(op)
