"""Launch a cubin on PyTorch's current stream."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

from attncc import abi
from attncc.errors import LaunchError
from attncc.runtime import cuda
from attncc.runtime.checks import LONGEST_AXIS
from attncc.runtime.parameters import Parameters, Places, has_stand_in


class _Counter:
    """Not from PyTorch's allocator: `torch.compile` warms up in a CUDA graph's pool, and refuses what stays there."""

    def __init__(self, stream: int):
        self.address = int(cuda.checked(driver.cuMemAlloc(4)))
        cuda.checked(driver.cuMemsetD32Async(self.address, 0, 1, stream))

    def data_ptr(self) -> int:
        return self.address


_queues: dict[tuple[int, int], _Counter] = {}


def _queue(device: int, stream: int) -> torch.Tensor | _Counter:
    """Kernels leave their counter at 0, so a stream can share one. A graph may replay on any stream, so it cannot."""
    if stream and torch.cuda.is_current_stream_capturing():  # the default stream cannot be captured
        return torch.zeros(1, dtype=torch.int32, device=torch.device("cuda", device))
    return _queues.get((device, stream)) or _queues.setdefault((device, stream), _Counter(stream))


class Launched(NamedTuple):
    """What it takes to repeat a launch."""

    launcher: "Launcher"
    device: cuda.Device
    function: cuda.Function
    clusters: Sequence[int]
    parameters: bytes
    places: Places

    @property
    def tensors(self) -> list[int]:
        """The numbers of those that the kernel is given. At first, they are the numbers of the arguments."""
        return [index for places in self.places for _, index in places]

    def renumbered(self, numbers: Mapping[int, int]) -> "Launched":
        cells, maps = ([(place, numbers[index]) for place, index in places] for places in self.places)
        return Launched(*self[:-1], Places(cells, maps))


def repeat(launches: Sequence[Launched], addresses: Sequence[int]) -> None:
    """Launch again, on one GPU's current stream, with tensors that differ from the earlier ones only in address.

    The caller must know that each is as well aligned as before.
    """
    if not (device := launches[0].device).is_current():
        with device.made_current():
            return repeat(launches, addresses)
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    for launcher, _, function, clusters, parameters, places in launches:
        queue = _queue(device.index, stream) if launcher.persistent else None
        with launcher.lock:
            launcher.parameters.restore(parameters, places, addresses, queue)
            function.launch(clusters, stream, launcher.parameters.address)
    return None


class Launcher:
    def __init__(self, binary: abi.Binary, cubin: bytes, names: Sequence[str]):
        """`names` are those of the launch's arguments, for errors."""
        self.binary, self.cubin, self.persistent = binary, cubin, binary.persistent
        self.parameters = Parameters(binary.parameters, names)
        self.lock = threading.Lock()
        self._functions: dict[int, cuda.Function] = {}

    def __call__(self, args: Sequence[Any], grid: tuple[int, int, int], index: int) -> Launched | None:
        """Launch on the GPU of that index. Returns None if the launch cannot be repeated."""
        if 0 in grid:
            return None
        if (device := cuda.device(index)).is_current():
            return self._launch(args, grid, device)
        with device.made_current():
            return self._launch(args, grid, device)

    def _launch(self, args: Sequence[Any], grid: tuple[int, int, int], device: cuda.Device) -> Launched | None:
        stream, binary = torch._C._cuda_getCurrentRawStream(device.index), self.binary
        if self.persistent:
            most = device.sms * binary.residents // binary.cluster
            queue, clusters = _queue(device.index, stream), (min(most, grid[0] * grid[1] * grid[2]), 1, 1)
        elif max(grid[1:]) <= LONGEST_AXIS:
            queue, clusters = None, binary.clusters(grid)
        else:
            raise LaunchError(
                f"axes 1 and 2 of the grid {grid} must be under 65536", way_out="use a persistent schedule"
            )
        values, scratch = self.parameters.evaluate(args, grid, queue), None
        if binary.scratch_bytes:
            size = math.prod(clusters) * binary.cluster * binary.scratch_bytes
            scratch = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device.index))
        with self.lock:
            if (function := self._functions.get(device.index)) is None:
                function = self._functions[device.index] = cuda.Function(self.cubin, binary)
            self.parameters.write(values, scratch)
            function.launch(clusters, stream, self.parameters.address)
            if scratch is not None or has_stand_in(values) or not device.moves_tensor_maps:
                return None
            return Launched(self, device, function, clusters, self.parameters.buffer.raw, self.parameters.places)
