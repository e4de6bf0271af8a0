"""A case: one kernel, the code that launches it, and the configurations that both compilers get."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Config = Mapping[str, Any]
"""Constants and launch options that replace the launcher's. The empty one leaves the launch as it is."""

Grid = tuple[int, ...]
T = TypeVar("T")


class Inputs:
    """Makes a case's tensors, the same each time."""

    def __init__(self, device: str, tiny: bool = False, filled: bool = True):
        """The simulator needs a `tiny` size. To compile, tensors need not be `filled`."""
        self.device, self.tiny, self.filled = device, tiny, filled
        self._generator = torch.Generator(device).manual_seed(0)

    def size(self, full: T, tiny: T) -> T:
        return tiny if self.tiny else full

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        return tensor.normal_(generator=self._generator) if self.filled else tensor

    def rand(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, device=self.device, generator=self._generator)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        return tensor.zero_() if self.filled else tensor

    def integers(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class Case:
    """It is sent to other processes, so its functions must have names."""

    name: str
    call: Callable[[Inputs], object]
    """Calls the project's launcher. It is stopped when it reaches the kernel."""
    kernel: str
    configs: Sequence[Config] = ({},)
    """The first is one of the project's own. All outputs are checked against stock Triton's under it."""
    refit: Callable[[dict[str, Any], Grid], Grid] | None = None
    """Given the arguments, mends what the launcher worked out from its own block sizes, and returns the grid."""
    skip: int = 0
    """How many launches of the kernel to pass over."""
    scratch: Sequence[str] = ()
    """Arguments that are not checked, since what is left in them depends on the block sizes."""
    reference: Callable[[dict[str, Any]], None] | None = None
    """Given the arguments, writes the right outputs. It is for a kernel that stock Triton gets wrong."""

    @property
    def groups(self) -> list[list[int]]:
        """The numbers of the configurations. Those of a group differ only in warps and stages, which attncc chooses."""
        groups: dict[frozenset[tuple[str, Any]], list[int]] = {}
        for number, config in enumerate(self.configs):
            constants = frozenset(item for item in config.items() if item[0] not in ("num_warps", "num_stages"))
            groups.setdefault(constants, []).append(number)
        return list(groups.values())


def label(config: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items()) or "as launched"


def options(warps: int, stages: int, **constants: Any) -> Config:
    return {**constants, "num_warps": warps, "num_stages": stages}
