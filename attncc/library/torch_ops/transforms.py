"""Attention under `torch.func`. Its transforms look only at a function's own arguments, so the tensors are spread out.

Each transform takes its wrappers off them and applies the function again, until the innermost call has plain tensors.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attncc.library.planning.request import Inputs, Request
from attncc.library.running.backward import Results
from attncc.library.torch_ops import autograd

_Tensors = Sequence[torch.Tensor | None]


@dataclass(frozen=True)
class _Call:
    """All of a call but its tensors. `run` takes a request, and then any other tensors."""

    run: Callable[..., Sequence[torch.Tensor]]
    emptied: Request
    deterministic: bool
    folds: bool
    """Whether the samples of a `vmap` can pass for more batch entries."""

    @classmethod
    def of(cls, run: Callable[..., Sequence[torch.Tensor]], request: Request, deterministic: bool) -> "_Call":
        only_qkv = all(x is None for x in request.tensors[3:])
        folds = only_qkv and request.options.softmax and not re.search(r"\bb\b", request.options.tape)
        nothing = {name: [None] * len(getattr(request, name)) for name in ("inputs", "lists", "captured")}
        return cls(run, request._replace(**nothing), deterministic, folds)

    def filled(self, tensors: _Tensors) -> tuple[Request, _Tensors]:
        """The request, and the tensors that come after its own."""
        given = iter(tensors)
        inputs, lists, captured = [[next(given) for _ in x] for x in (self.emptied.inputs, *self.emptied[2:4])]
        return self.emptied._replace(inputs=Inputs(*inputs), lists=lists, captured=captured), list(given)


def _mapped(apply: Callable[..., Any], samples: int, axes: Sequence[Any], call: _Call, tensors: _Tensors) -> Any:
    """The rule for `vmap`: one launch if the call folds, and otherwise one for each sample."""
    leading = [
        x if x is None else x.expand(samples, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors, axes, strict=True)
    ]
    if call.folds:
        results = apply(call, *(x if x is None else x.flatten(0, 1) for x in leading))
        batch = leading[0].shape[1]  # pyright: ignore[reportOptionalMemberAccess]
        return tuple(x.unflatten(0, (samples, batch)) for x in results), 0
    each = (apply(call, *(x if x is None else x[sample] for x in leading)) for sample in range(samples))
    return tuple(map(torch.stack, zip(*each, strict=True))), 0


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: torch.Tensor | None) -> tuple[torch.Tensor, ...]:  # pyright: ignore[reportIncompatibleMethodOverride]
        request, others = call.filled(tensors)
        return tuple(call.run(request, *others))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        pass

    backward = jvp = staticmethod(autograd.refuse_second_derivative)  # pyright: ignore[reportAssignmentType]

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *args: Any) -> Any:
        return _mapped(_Gradients.apply, info.batch_size, in_dims[1:], args[0], args[1:])


def _gradients(request: Request, results: Results, deterministic: bool, *needs: Any) -> Any:
    def run(own: Request, *tensors: Any) -> Sequence[torch.Tensor]:
        return autograd.watched_gradients(own, Results(*tensors), deterministic, *needs)

    return _Gradients.apply(_Call.of(run, request, deterministic), *request.tensors, *results)


class _Attention(torch.autograd.Function):
    forward = staticmethod(_Gradients.forward)  # pyright: ignore[reportAssignmentType]
    jvp = staticmethod(autograd.refuse_tangent)  # pyright: ignore[reportAssignmentType]

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[torch.Tensor]) -> None:
        call, *tensors = inputs
        autograd.save(ctx, call.filled(tensors)[0], call.deterministic, output)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        dinputs, dcaptured = autograd.differentiate(ctx, upstream[0], upstream[1], _gradients)
        return None, *dinputs, *[None] * ctx.call.lists, *dcaptured

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *args: Any) -> Any:
        return _mapped(_Attention.apply, info.batch_size, in_dims[1:], args[0], args[1:])


@torch.compiler.disable(reason="attncc runs torch.func's transforms of attention eagerly")
def attention(plain: Callable[[Request], Sequence[torch.Tensor]], request: Request, deterministic: bool) -> Any:
    """`plain` attends where no transform is at work."""
    return _Attention.apply(_Call.of(plain, request, deterministic), *request.tensors)
