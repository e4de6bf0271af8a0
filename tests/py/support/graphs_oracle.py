"""Runs a generated kernel as plain Python, on PyTorch in float64. Nothing of Triton's or of attncc's takes part."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch

from support.common import define


@dataclass
class Pointer:
    memory: torch.Tensor
    offsets: object = 0

    def __add__(self, offsets):
        return Pointer(self.memory, self.offsets + offsets)

    def load(self):
        return self.memory.view(-1)[self.offsets]

    def store(self, value):
        self.memory.view(-1)[self.offsets] = value.double()

    def atomic_add(self, value, sem):
        self.store(self.load() + value)


@dataclass
class Descriptor:
    memory: torch.Tensor
    box: list

    def at(self, corner):
        return self.memory[tuple(slice(start, start + size) for start, size in zip(corner, self.box, strict=True))]

    def load(self, corner):
        return self.at(corner).clone()

    def store(self, corner, value):
        self.at(corner).copy_(value)

    def atomic_add(self, corner, value):
        self.at(corner).add_(value)


def language(program):
    """What the generated kernels use of `triton.language`."""
    return SimpleNamespace(
        constexpr=float,
        float32=torch.float64,
        program_id=lambda axis: program,
        arange=torch.arange,
        zeros=lambda shape, dtype: torch.zeros(shape, dtype=dtype),
        full=lambda shape, value, dtype: torch.full(shape, value, dtype=dtype),
        load=Pointer.load,
        store=Pointer.store,
        atomic_add=Pointer.atomic_add,
        dot=lambda a, b, acc=0.0: a.double() @ b.double() + acc,
        maximum=lambda a, b: torch.maximum(torch.as_tensor(a), torch.as_tensor(b)),
        minimum=lambda a, b: torch.minimum(torch.as_tensor(a), torch.as_tensor(b)),
        max=torch.amax,
        **{name: getattr(torch, name) for name in ("abs", "exp", "exp2", "sigmoid", "sum", "where")},
    )


def evaluate(source, programs, arguments, constants):
    """Run each program in turn. The kernel rounds to `constants["HALF"]`, and so not at all if that is float64."""
    for program in range(programs):
        scope = define(source.replace("import triton.language as tl", ""), tl=language(program))
        scope["kernel"](*arguments, **constants)
