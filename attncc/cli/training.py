"""What `--backward` works on: a problem whose inputs need gradients, and a seeded cotangent for each output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attncc.cli import mods
from attncc.cli.compare import InEagerPrecision, max_error, tolerance
from attncc.cli.problem import Problem, UsageError, from_inputs
from attncc.runtime import checks

Reference = Callable[[dict[str, Any]], Sequence[Tensor]]


class Verdict(NamedTuple):
    """On one gradient. The errors are the largest, against float64."""

    error: float
    eager_error: float
    """That of the reference with its matmuls in the kernel's types."""
    rounding: float
    """Of its largest element to those types. It covers a gradient too small for eager's error to be a fair sample."""

    @property
    def is_right(self) -> bool:
        return self.error <= max(2 * self.eager_error, self.rounding)

    def __str__(self) -> str:
        return f"max error {self.error:.3g}, and eager PyTorch's {self.eager_error:.3g}"


@dataclass(frozen=True)
class Training:
    problem: Problem
    variables: Mapping[str, Tensor]
    """The leaves that get gradients, by name."""
    forward: Callable[[], Sequence[Tensor]]
    """Launches the forward pass anew, and returns its outputs."""

    def cotangents(self, count: int | None = None) -> dict[int, Tensor]:
        """For the outputs that are floats, or for those among the first `count`."""
        outputs = self.problem.outputs[:count]
        generator = torch.Generator(outputs[0].device).manual_seed(1)
        return {
            index: torch.randn(x.shape, generator=generator, device=x.device).to(x.dtype)
            for index, x in enumerate(outputs)
            if x.is_floating_point()
        }

    def gradients(self, cotangents: Mapping[int, Tensor]) -> dict[str, Tensor]:
        return backward_of(self.forward(), self.variables, cotangents)()

    def expected(self, reference: Reference, cotangents: Mapping[int, Tensor]) -> dict[str, Tensor]:
        """By PyTorch's autograd, in float64."""
        leaves = {name: x.detach().double().requires_grad_() for name, x in self.variables.items()}
        return backward_of(reference(self.problem.inputs | leaves), leaves, cotangents)()

    def judge(self, reference: Reference, count: int | None = None) -> dict[str, Verdict]:
        cotangents, types = self.cotangents(count), self.problem.types
        actual, exact = self.gradients(cotangents), self.expected(reference, cotangents)
        with InEagerPrecision(max(types, key=lambda dtype: torch.finfo(dtype).eps), types[0]):
            eager = self.expected(reference, cotangents)
        return {
            name: Verdict(
                max_error(x, exact[name]),
                max_error(eager[name].to(x.dtype), exact[name]),
                tolerance(x, exact[name], types) / 4,
            )
            for name, x in actual.items()
        }


def backward_of(
    outputs: Sequence[Tensor], variables: Mapping[str, Tensor], cotangents: Mapping[int, Tensor]
) -> Callable[[], dict[str, Tensor]]:
    """The backward pass alone, which can be run again and again."""
    given = {index: x for index, x in cotangents.items() if outputs[index].requires_grad}
    if not given:
        raise UsageError(f"no output depends on {' or '.join(variables)}", way_out="name other inputs with --wrt")
    roots, seeds = [outputs[i] for i in given], [x.to(outputs[i].dtype).view_as(outputs[i]) for i, x in given.items()]

    def backward() -> dict[str, Tensor]:
        found = torch.autograd.grad(roots, [*variables.values()], seeds, retain_graph=True, materialize_grads=True)
        return dict(zip(variables, found, strict=True))

    return backward


def _chosen(candidates: Mapping[str, Any], names: Sequence[str] | None) -> list[str]:
    floats = [name for name, x in candidates.items() if torch.is_tensor(x) and x.is_floating_point()]
    if unknown := [name for name in names or () if name not in floats]:
        message = f"there is no floating-point input named {', '.join(unknown)}"
        raise UsageError(message, way_out=f"choose from {', '.join(floats)}")
    if not floats:
        raise UsageError("the kernel reads no floating-point tensor, so it has no gradient")
    return list(names or floats)


def of_example(
    module: ModuleType, inputs: dict[str, Any], names: Sequence[str] | None = None, kernel: str = "kernel"
) -> Training:
    """With gradients for the inputs of these `names`, or for all that are floats."""
    variables = {name: inputs[name].detach().requires_grad_() for name in _chosen(inputs, names)}
    with torch.no_grad():
        problem = from_inputs(module, inputs, kernel)

    def forward() -> Sequence[Tensor]:
        if getattr(module, "launch", None) is mods.launch:
            return mods.attend(inputs | variables)
        fresh = from_inputs(module, inputs | variables, kernel)
        problem.kernel[fresh.grid](*fresh.args, **fresh.constants)
        return fresh.outputs

    return Training(problem, variables, forward)


def of_bare_kernel(problem: Problem, names: Sequence[str] | None = None) -> Training:
    """Its inputs are the tensors that it reads and does not write."""
    call = problem.kernel.bind(problem.args, problem.constants)
    tensors, (read, written) = checks.tensors_in(call.args), problem.kernel.accesses(call)
    inputs = {call.names[number]: tensors[number] for number in sorted(read - written)}
    variables = {name: inputs[name].requires_grad_() for name in _chosen(inputs, names)}
    grid, outputs = problem.grid or (1,), [tensors[number] for number in sorted(written)]
    launched = Problem(problem.kernel, grid, problem.args, problem.constants, outputs)
    return Training(launched, variables, lambda: (launched.launch(), outputs)[1])
