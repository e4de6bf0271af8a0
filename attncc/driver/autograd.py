"""A launch as an in-place operation of PyTorch's, on the tensors that it writes."""

import inspect
import itertools
import math
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from attncc.driver.backward import Forward, Launch
from attncc.driver.call import Call, Grid
from attncc.driver.compiled import CompiledKernel
from attncc.driver.mirrors import Layout, Mirror, storage_of
from attncc.driver.pullback import Pullback
from attncc.errors import GradientError
from attncc.runtime import checks

_TUNERS_DEPTH = 16
"""How many calls may lie between a tuner and the launch."""


def is_recording() -> bool:
    """Inside a custom op's own implementation, gradients are enabled and yet autograd is shut out."""
    shut_out = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)  # pyright: ignore[reportAttributeAccessIssue]
    return torch.is_grad_enabled() and not shut_out and not _is_trial()


def _is_trial() -> bool:
    """Whether `triton.autotune` is timing this launch. Its hundreds of trials must not join the outputs' history."""
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), _TUNERS_DEPTH)
    return any(frame.f_code.co_qualname.startswith("Autotuner._bench") for frame, _ in callers)


def _root(tensor: Tensor) -> Tensor:
    """A write to a view changes the history of all that it is a view of."""
    base = tensor._base
    return base if base is not None and base.dtype == tensor.dtype else tensor


def _is_variable(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.requires_grad


def record(kernel: Forward, call: Call, grid: Grid) -> CompiledKernel:
    """Launch a kernel of which some argument requires a gradient."""
    tensors = checks.tensors_in(call.args)
    launch = Launch(kernel, call, grid, frozenset(i for i, tensor in tensors.items() if tensor.requires_grad))
    outputs = [i for i in launch.outputs if not (_is_variable(tensors[i]) or _is_variable(_root(tensors[i])))]
    if launch.needs - launch.written:
        for number in set(launch.outputs) - set(outputs):
            message = (
                f"`{call.names[number]}` is a leaf that requires a gradient, so none can pass through its new values"
            )
            warnings.warn(
                f"{message}: allocate it without requires_grad, or launch under torch.no_grad()", stacklevel=5
            )
    outputs = [number for number in outputs if not tensors[number].is_inference()]
    if not outputs or not launch.needs:
        return kernel.launch(call, grid)
    node = _Node(launch, outputs)
    inputs, results = node.inputs(tensors), list[CompiledKernel]()
    _Launch.apply(node, launch, results, *inputs)
    node.watch(tensors)
    return results[0]


@dataclass
class _Input:
    """A tensor that autograd knows as one of the node's inputs."""

    layout: Layout
    arguments: list[int] = field(default_factory=list)


class _Node:
    """What the backward pass needs of a launch. It holds no tensor's data: autograd saves that."""

    def __init__(self, launch: Launch, outputs: Sequence[int]):
        self.outputs, self.needs, self.derivative = outputs, sorted(launch.needs & launch.read), launch.derivative
        self.error: GradientError | None = None
        try:
            self.pullback: Pullback = launch.pullback
        except GradientError as error:
            self.error = error.with_traceback(None)
        recovered = self.derivative.used["output"] if self.derivative else []
        self.saved_outputs = [buffer.index for buffer in recovered if buffer.index in outputs]
        self.saved_inputs = sorted(launch.read) if self.error is None else []
        self.versions: dict[int, tuple[Tensor, int]] = {}
        self.roots: list[_Input] = []
        """Those of the outputs."""
        self.bases: list[_Input] = []
        """What inputs are views of. A pointer can reach beyond its view."""

    def inputs(self, tensors: Mapping[int, Tensor]) -> list[Tensor]:
        """The outputs' roots, the tensors that need a gradient, and their bases."""

        def grouped(numbers: Sequence[int], groups: list[_Input]) -> list[Tensor]:
            found = {id(root): root for root in (_root(tensors[number]) for number in numbers)}
            groups += (_Input(Layout.of(x), [i for i in numbers if _root(tensors[i]) is x]) for x in found.values())
            return list(found.values())

        def is_part(number: int) -> bool:
            tensor, root = tensors[number], _root(tensors[number])
            is_bounded = self.error or self.pullback.specs[number].is_separate
            is_whole = tensor.numel() == root.numel() and not Layout.of(tensor).may_overlap()
            return root.requires_grad and not tensor.is_leaf and not is_bounded and not is_whole

        parts = list(filter(is_part, self.needs))
        return [*grouped(self.outputs, self.roots), *(tensors[i] for i in self.needs), *grouped(parts, self.bases)]

    def watch(self, tensors: Mapping[int, Tensor]) -> None:
        """Keep each saved output's version counter, but not its memory. An output that changes is computed again."""
        for number in self.saved_outputs:
            counter = tensors[number].detach()
            counter.data = counter.new_empty(0)
            self.versions[number] = counter, counter._version

    def backward(
        self, saved: Sequence[Tensor], cotangents: Sequence[Tensor | None], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        if self.error:
            raise GradientError(self.error.message, self.error.where, self.error.way_out)
        memory, *rest = saved
        tensors = dict(zip((*self.saved_inputs, *self.saved_outputs), rest, strict=True))
        for number, (counter, version) in self.versions.items():
            if counter._version != version:
                del tensors[number]
        whole = [
            x if x is None else storage_of(root.layout.restored(x))
            for root, x in zip(self.roots, cotangents, strict=True)
        ]
        specs = self.pullback.specs
        given = {
            i: specs[i].layout.view(x)
            for root, x in zip(self.roots, whole, strict=True)
            if x is not None
            for i in root.arguments
        }
        if not given:
            return [None] * len(needed)
        records = self.pullback.split_records(self.derivative, memory) if self.derivative and memory.numel() else {}
        families = {number: index for index, base in enumerate(self.bases) for number in base.arguments}
        of_reads, counts = self.pullback.backward(tensors, records, given, families)

        olds = [
            _untouched(root, flat, counts) if flat is not None and is_needed else None
            for root, flat, is_needed in zip(self.roots, whole, needed, strict=False)
        ]
        reads = [_take(of_reads[i], i in families) if i in of_reads else self._zeros(i, memory) for i in self.needs]
        beyond = [next((of_reads[i] for i in base.arguments if i in of_reads), None) for base in self.bases]
        rests = [
            x and Mirror(replace(x.spec, layout=base.layout), x.data).as_gradient()
            for base, x in zip(self.bases, beyond, strict=True)
        ]
        return [*olds, *reads, *rests]

    def _zeros(self, number: int, like: Tensor) -> Tensor:
        spec = self.pullback.specs[number]
        return like.new_zeros(spec.layout.shape, dtype=spec.dtype)


def _take(mirror: Mirror, is_shared: bool) -> Tensor:
    """What one view takes of a shared gradient is not there for the next."""
    gradient = mirror.as_gradient(copy=is_shared)
    if is_shared:
        mirror.spec.layout.distinct().view(mirror.data).zero_()
    return gradient


def _untouched(root: _Input, cotangent: Tensor, counts: Mapping[int, Mirror]) -> Tensor:
    """An output's old contents keep the cotangent where nothing was stored."""
    kept = cotangent.clone()
    for count in (counts[number] for number in root.arguments if number in counts):
        if count.spec.is_separate:
            count.spec.layout.view(kept).masked_fill_(count.elements() > 0, 0)
        else:
            kept.masked_fill_(count.data > 0, 0)
    return root.layout.view(kept)


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: _Node, launch: Launch, results: list[CompiledKernel], *inputs: Tensor) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        written = {launch.tensors[number].untyped_storage().data_ptr() for number in launch.written}

        def as_it_is_now(tensor: Tensor) -> Tensor:
            if tensor.untyped_storage().data_ptr() in written or tensor.is_inference():
                return Layout.of(tensor).view(storage_of(tensor).clone())
            return tensor

        saved = [as_it_is_now(launch.tensors[number]) for number in node.saved_inputs]
        records = torch.empty(launch.record_bytes * math.prod(launch.grid), dtype=torch.uint8, device=launch.device)
        results.append(launch.forward(records))
        ctx.node, roots = node, inputs[: len(node.roots)]
        ctx.save_for_backward(records, *saved, *(launch.tensors[number].data for number in node.saved_outputs))
        ctx.mark_dirty(*roots)
        ctx.set_materialize_grads(False)
        return roots

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        with torch.no_grad():
            gradients = ctx.node.backward(saved, cotangents, ctx.needs_input_grad[3:])
        if torch.is_grad_enabled():
            gradients = [x if x is None else _Final.apply(x.detach().requires_grad_()) for x in gradients]
        return None, None, None, *gradients


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor) -> Tensor:  # pyright: ignore[reportIncompatibleMethodOverride]
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise GradientError("a kernel has no second derivative", way_out="use eager PyTorch where one is needed")
