"""Run the kernels of a derivative for one launch: allocate their buffers, and launch them in order."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attncc.driver.call import Grid, machine_of, needs_cubin
from attncc.driver.compiled import CompiledKernel
from attncc.driver.derivative import Derivative, Step, host_function
from attncc.driver.differentiable import Differentiable
from attncc.driver.mirrors import Mirror, Spec, storage_of
from attncc.errors import GradientError
from attncc.passes.gradients.activity import refuse
from attncc.passes.gradients.add_exactly import DIGIT
from attncc.passes.gradients.buffers import Buffer
from attncc.passes.gradients.count_writes import may_overwrite
from attncc.passes.gradients.pipeline import Wanted

_LOW_DIGIT_BITS = 52
"""How far below the largest cotangent the exact additions reach."""

_KEPT_COUNTS = 4096


class Gradients(NamedTuple):
    of_reads: dict[int, Mirror]
    counts: dict[int, Mirror]
    """For the outputs whose old contents need a gradient: how often each element was stored."""


def slot_bytes(buffer: Buffer) -> int:
    """Padded, so that the next buffer is aligned too."""
    return -(-math.prod(buffer.shape) * getattr(torch, buffer.dtype).itemsize // 16) * 16


@dataclass(frozen=True)
class Pullback:
    """All that is known of a launch, but for the data of its tensors."""

    origin: Differentiable
    numbers: Sequence[Any]
    """The arguments, with None for those that have `specs`."""
    specs: Mapping[int, Spec]
    grid: Grid
    device: torch.device
    needs: frozenset[int]
    read: frozenset[int]
    written: frozenset[int]

    def derivative(self, outputs: Sequence[int]) -> Derivative:
        return self.origin.derivative(self._wanted(outputs))

    def _wanted(self, outputs: Sequence[int]) -> Wanted:
        separate = tuple(number for number, spec in self.specs.items() if spec.is_separate)
        axes = tuple(axis for axis in range(3) if axis in self.origin.axes or self.grid[axis] > 1)
        inputs, deterministic = tuple(sorted(self.needs)), torch.are_deterministic_algorithms_enabled()
        return Wanted(inputs, tuple(sorted(outputs)), separate, axes, deterministic)

    def split_records(self, derivative: Derivative, memory: Tensor) -> dict[int, Tensor]:
        """The records that a derivative needs, by their numbers, as they lie in one tensor of bytes."""
        sizes = [slot_bytes(buffer) * math.prod(self.grid) for buffer in derivative.used["record"]]
        return {x.index: part for x, part in zip(derivative.used["record"], memory.split(sizes), strict=False)}

    def forward(self, derivative: Derivative, args: Sequence[Any], records: Mapping[int, Tensor]) -> CompiledKernel:
        run = _Run(self, derivative, args)
        run.buffers |= {("record", index): record for index, record in records.items()}
        return run.launch(derivative.forward)

    def backward(
        self,
        tensors: Mapping[int, Tensor],
        records: Mapping[int, Tensor],
        cotangents: Mapping[int, Tensor],
        families: Mapping[int, Hashable] | None = None,
    ) -> Gradients:
        """`tensors` has all that were read, as they were, and any that were only written, as the launch left them.

        If outputs or records are lacking, the forward pass runs again. Arguments of one family share a gradient.
        """
        args = [self.specs[i].argument(tensors[i]) if i in tensors else x for i, x in enumerate(self.numbers)]
        shapes = [self.specs[i].descriptor if i in self.specs else x for i, x in enumerate(self.numbers)]
        derivative = self.origin.fit(self._wanted(list(cotangents)), shapes, needs_cubin(self.device))
        run = _Run(self, derivative, args)
        counts = run.share_cotangents(cotangents)
        run.recall(tensors, records)
        gradients = run.allocate_gradients(families or {})
        run.launch_all()
        for number, mirror in gradients.items():
            if low := run.mirrors.get(("low", number)):
                gradients[number] = replace(mirror, data=run.exact_sum(mirror.data, low.data))
        return Gradients(gradients, counts)


class _Run:
    def __init__(self, launch: Pullback, derivative: Derivative, args: Sequence[Any]):
        self.of, self.derivative, self.device = launch, derivative, launch.device
        self.given = list(args)
        self.buffers: dict[tuple[str, int], Any] = {("grid", axis): size for axis, size in enumerate(launch.grid)}
        self.mirrors: dict[tuple[str, int], Mirror] = {}
        self._sums: dict[int, Tensor] = {}

    @property
    def args(self) -> list[Any]:
        buffers = (self.buffers.get(buffer[:2]) for buffer in self.derivative.buffers)
        return [*self.given[: self.derivative.first_buffer], *buffers]

    def launch(self, step: Step, grid: Sequence[int] | None = None) -> CompiledKernel:
        args = self.args
        x, y, z = (max(size, 0) for size in grid or step.grid(args))
        return step.generated.launch(args, (x, y, z), self.device)

    def _give(self, kind: str, number: int, mirror: Mirror) -> Mirror:
        self.mirrors[kind, number], self.buffers[kind, number] = mirror, mirror.argument()
        return mirror

    def _zeros(self, buffer: Buffer, dtype: torch.dtype, families: Mapping[int, Hashable]) -> Mirror:
        spec, family = self.of.specs[buffer.index], families.get(buffer.index)
        for (kind, other), mirror in self.mirrors.items():
            is_shared = family is not None and not spec.is_separate and not mirror.spec.is_separate
            if is_shared and (kind, families.get(other)) == (buffer.kind, family):
                return self._give(buffer.kind, buffer.index, replace(mirror, spec=spec))
        return self._give(buffer.kind, buffer.index, spec.new_mirror(dtype, self.device))

    def _slots(self, buffer: Buffer) -> Tensor:
        make = torch.zeros if buffer.kind == "sums" else torch.empty
        shape = max(math.prod(host_function(buffer.sizes)(self.args)), 1), *buffer.shape
        self.buffers[buffer[:2]] = make(shape, dtype=getattr(torch, buffer.dtype), device=self.device)
        return self.buffers[buffer[:2]]

    def _is_capturing(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def share_cotangents(self, cotangents: Mapping[int, Tensor]) -> dict[int, Mirror]:
        """Where several programs store one element, each gets a share of its cotangent. Returns the counts."""
        counts, repeated = self._count()
        for number, cotangent in cotangents.items():
            mirror = self.of.specs[number].mirror_of(cotangent)
            if number in repeated:
                sharers = counts[number].data.clamp(min=1)
                if may_overwrite(self.of.origin.kernel, number):  # only in a graph, where no error can be raised
                    sharers = sharers.masked_fill(sharers > 1, math.nan)
                mirror = replace(mirror, data=(mirror.data / sharers).to(cotangent.dtype))
            self._give("cotangent", number, mirror)
        return counts

    def _count(self) -> tuple[dict[int, Mirror], frozenset[int]]:
        """The counts, if they are needed, and the outputs of which an element may be stored twice."""
        if (step := self.derivative.count) is None:
            return {}, frozenset()
        counted, known = [buffer for buffer in step.buffers if buffer.kind == "count"], self.derivative.repeats
        shape = self.of.grid, *(x for x in self.of.numbers if isinstance(x, int)), *self.of.specs.values()
        if known.get(shape) == frozenset() and not self.of.needs & self.of.written:
            return {}, frozenset()
        one_family = dict.fromkeys(self.of.origin.options.overlapping, "overlapping")
        storages = {i: (one_family[i], x.layout.length, x.dtype) for i, x in self.of.specs.items() if i in one_family}
        counts = {buffer.index: self._zeros(buffer, torch.float32, storages) for buffer in counted}
        self.launch(step)

        overwrites = {number: op for number in counts if (op := may_overwrite(self.of.origin.kernel, number))}
        if self._is_capturing() or (step.reads_memory and not overwrites):  # do not wait for the GPU
            return counts, known.get(shape, frozenset(counts))
        if (repeated := known.get(shape)) is None:
            repeated = frozenset(number for number, count in counts.items() if (count.data > 1).any())
        for number in repeated & overwrites.keys():
            raise refuse(overwrites[number], "an element is stored more than once", "store each element once")
        if not step.reads_memory and len(known) < _KEPT_COUNTS:
            known[shape] = repeated
        return counts, repeated

    def recall(self, tensors: Mapping[int, Tensor], records: Mapping[int, Tensor]) -> None:
        """Give the kernels the records and the outputs, for which the forward pass may have to run again."""
        outputs = {buffer.index: tensors.get(buffer.index) for buffer in self.derivative.used["output"]}
        needed = self.derivative.used["record"]
        if any(x is None for x in outputs.values()) or any(buffer.index not in records for buffer in needed):
            args = list(self.given)
            for number in self.of.written:
                spec = self.of.specs[number]
                if number in self.of.read:
                    flat = storage_of(spec.layout.restored(tensors[number])).clone()
                else:
                    flat = torch.zeros(spec.layout.length, dtype=spec.dtype, device=self.device)
                outputs[number] = spec.layout.view(flat)
                args[number] = spec.argument(spec.layout.view(flat))
            records = {buffer.index: self._slots(buffer) for buffer in needed}
            self.of.forward(self.derivative, args, records)
        self.buffers |= {("record", index): record for index, record in records.items()}
        for buffer in self.derivative.used["output"]:
            output = outputs[buffer.index]
            assert output is not None
            self._give("output", buffer.index, self.of.specs[buffer.index].mirror_of(output))

    def allocate_gradients(self, families: Mapping[int, Hashable]) -> dict[int, Mirror]:
        gradients, used = dict[int, Mirror](), self.derivative.used
        for buffer in used["gradient"]:
            gradients[buffer.index] = self._zeros(
                buffer, torch.float64 if buffer.dtype == "float64" else torch.float32, families
            )
        for buffer in used["own"]:
            spec, reach = self.of.specs[buffer.index], host_function(buffer.sizes)(self.args)
            assert spec.descriptor is not None
            is_covered = reach and all(n >= size for n, size in zip(reach, spec.descriptor.shape, strict=True))
            gradients[buffer.index] = self._give(
                "own", buffer.index, spec.new_mirror(spec.dtype, self.device, not is_covered)
            )
        for buffer in used["high"]:
            gradients[buffer.index] = self._zeros(buffer, torch.float64, families)
            self._zeros(buffer._replace(kind="low"), torch.float64, families)
        if used["high"]:
            cotangents = [x.elements() for (kind, _), x in self.mirrors.items() if kind == "cotangent"]
            peaks = [x.abs().nan_to_num(0, 0).max().double() for x in cotangents if x.numel()]
            peak = torch.stack([torch.zeros((), dtype=torch.float64, device=self.device), *peaks]).max()
            self.buffers["unit", 0] = torch.where(peak > 0, peak, 1).log2().ceil().sub(_LOW_DIGIT_BITS).exp2()
        return gradients

    def exact_sum(self, high: Tensor, low: Tensor) -> Tensor:
        """A family's members get the same tensor."""
        if id(high) not in self._sums:
            self._sums[id(high)] = (high * DIGIT + low) * self.buffers["unit", 0]
        return self._sums[id(high)]

    def launch_all(self) -> None:
        if 0 in self.of.grid:
            return
        for buffer in (*self.derivative.used["staged"], *self.derivative.used["sums"]):
            self._slots(buffer)
        taped = [step for step in self.derivative.steps if step.has_tape]
        for step in (step for step in self.derivative.steps if step not in taped):
            self.launch(step)
        for first, window in _windows(self.of.grid, self._allocate_tapes()) if taped else ():
            self.buffers |= {("first", axis): start for axis, start in enumerate(first)}
            for step in taped:
                self.launch(step, window)

    def _allocate_tapes(self) -> int:
        """Returns for how many programs. Tapes get twice the tensors' memory, or enough to fill the GPU."""
        programs, tapes = math.prod(self.of.grid), self.derivative.used["tape"]
        steps = [buffer for buffer in self.derivative.buffers if buffer.kind == "steps"]
        longest = {x.index: torch.zeros(1, dtype=torch.int32, device=self.device) for x in steps if not x.sizes}
        if self.derivative.measure:
            if self._is_capturing():
                message = "the backward pass must read the lengths of its loops from the GPU, which a graph cannot do"
                raise GradientError(
                    message, way_out="bound the loops by the kernel's integer arguments, and mask the rest"
                )
            self.buffers |= {("longest", index): counter for index, counter in longest.items()}
            self.launch(self.derivative.measure)
        for buffer in steps:
            (most,) = host_function(buffer.sizes)(self.args) if buffer.sizes else longest[buffer.index].tolist()
            self.buffers[buffer[:2]] = max(most, 1)
        self.buffers["in_flight", 0] = 1
        each = sum(slot_bytes(tape) * math.prod(host_function(tape.sizes)(self.args)) for tape in tapes)
        budget = sum(math.prod(spec.layout.shape) * spec.dtype.itemsize for spec in self.of.specs.values())
        in_flight = self.buffers["in_flight", 0] = min(max(2 * budget // each, machine_of(self.device).sms), programs)
        for tape in tapes:
            self._slots(tape)
        return in_flight


def _windows(grid: Grid, most: int) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
    """The starts and sizes of boxes that cover the grid, each of at most so many consecutive programs."""
    sizes = [min(size, max(most // math.prod(grid[:axis]), 1)) for axis, size in enumerate(grid)]
    for first in itertools.product(*(range(0, end, size) for end, size in zip(grid, sizes, strict=True))):
        yield first, [min(size, end - start) for start, size, end in zip(first, sizes, grid, strict=True)]
