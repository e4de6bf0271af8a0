"""What autograd does with attention. The backward pass is an op too, for `torch.compile`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from attncc.errors import GradientError
from attncc.library.planning.backward import Needs
from attncc.library.planning.rehearsal import side_by_side
from attncc.library.planning.request import AttentionOptions, Inputs, Request
from attncc.library.running.backward import Results, backward, new_gradient
from attncc.library.running.chosen import backward_of_chosen_keys
from attncc.library.running.forward import forward
from attncc.library.torch_ops.watchers import is_watched


def refuse(reason: str, way_out: str) -> NoReturn:
    raise GradientError(f"attncc's {reason}", way_out=way_out)


def gradients(
    request: Request, results: Results, deterministic: bool, needs_sinks: bool, learned: Sequence[int]
) -> list[torch.Tensor]:
    """Those of q, k and v, then of the sinks if they need one, then of the captured tensors that are `learned`."""
    switched_on = torch.are_deterministic_algorithms_enabled()
    if switched_on and learned:
        _object_to_any_order("a mod's tensors", "detach those tensors", insists=False)
    needs = Needs(deterministic or switched_on, needs_sinks, tuple(learned))
    if request.inputs.kv_indices is not None:
        if needs.deterministic:
            _object_to_any_order("the keys that `kv_indices` choose", "choose them by a `mask_mod`", deterministic)
        return list(backward_of_chosen_keys(request, results, needs))
    if request.inputs.page_table is not None:
        refuse("attention has no backward pass for a paged cache", "train on contiguous or packed keys and values")
    return list(backward(request, results, needs))


def _object_to_any_order(whose: str, way_out: str, insists: bool) -> None:
    """Unless the call itself `insists`, it is PyTorch's switch that asks, and that may want only a warning."""
    reason = f"attention adds up the gradients of {whose} in no fixed order, and so is not deterministic"
    if insists:
        refuse(reason, f"{way_out}, or leave out `deterministic`")
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        refuse(reason, f"{way_out}, or call torch.use_deterministic_algorithms(True, warn_only=True)")
    warnings.warn(f"attncc's {reason}", stacklevel=1)


@torch.library.custom_op("attncc::attention_backward", mutates_args=())
def _gradients(
    do: torch.Tensor,
    dlse: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
    residue: torch.Tensor,
    inputs: Sequence[torch.Tensor | None],
    lists: Sequence[torch.Tensor],
    captured: Sequence[torch.Tensor],
    needs_sinks: bool,
    learned: Sequence[int],
    integers: Sequence[int],
    floats: Sequence[float],
    tape: str,
    scale: float | None,
    softcap: float | None,
    before: int | None,
    after: int | None,
    list_rows: int,
    list_keys: int,
    searched: bool,
    softmax: bool,
    dropout: float,
    deterministic: bool,
) -> list[torch.Tensor]:
    options = AttentionOptions(
        tape, scale, softcap, before, after, None, list_rows, list_keys, searched, softmax, dropout
    )
    request = Request(Inputs(*inputs), options, lists, captured, integers, floats)
    return gradients(request, Results(out, lse, residue, do, dlse), deterministic, needs_sinks, learned)


@_gradients.register_fake
def _(*args: Any) -> list[torch.Tensor]:
    (q, k, v, sinks, *_), _, captured, needs_sinks, learned = args[5:10]
    others = [sinks] * needs_sinks + [captured[index] for index in learned]
    return [*map(new_gradient, (q, k, v)), *(x.new_empty(x.shape) for x in others)]


def refuse_second_derivative(*_: object) -> NoReturn:
    refuse("attention has no second derivative", "use eager attention for it")


def refuse_tangent(*_: object) -> NoReturn:
    refuse("attention has no forward-mode derivative", "use backward() or torch.autograd.grad")


_gradients.register_autograd(refuse_second_derivative)


def watched_gradients(
    request: Request, results: Results, deterministic: bool, needs_sinks: bool, learned: Sequence[int]
) -> list[torch.Tensor]:
    """`gradients`, through the op if anything in PyTorch needs to see it."""
    if not is_watched((*results, *request.tensors)):
        return gradients(request, results, deterministic, needs_sinks, learned)
    (inputs, options, lists, captured, integers, floats), (out, lse, residue, do, dlse, _) = request, results
    named = (x for name, x in options._asdict().items() if name != "splits")
    tensors = do, dlse, out, lse, residue, list(inputs), lists, captured
    return _gradients(*tensors, needs_sinks, list(learned), integers, floats, *named, deterministic)


def _learned_in(request: Request) -> tuple[bool, tuple[int, ...]]:
    """Whether the sinks need a gradient, and which of the captured tensors do."""
    sinks, learned = request.inputs.sinks, [index for index, x in enumerate(request.captured) if x.requires_grad]
    return sinks is not None and sinks.requires_grad, tuple(learned)


class Saved(NamedTuple):
    """What the backward pass needs beside the tensors."""

    options: AttentionOptions
    lists: int
    integers: Sequence[int]
    floats: Sequence[float]
    deterministic: bool
    needs_sinks: bool
    learned: tuple[int, ...]


def save(ctx: Any, request: Request, deterministic: bool, output: Sequence[torch.Tensor]) -> None:
    _, options, lists, _, integers, floats = request
    _, _, residue = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(residue)
    ctx.save_for_backward(*output, *request.tensors)
    ctx.call = Saved(options, len(lists), integers, floats, deterministic, *_learned_in(request))


def differentiate(
    ctx: Any,
    do: torch.Tensor | None,
    dlse: torch.Tensor | None,
    find: Callable[..., Sequence[torch.Tensor]] = watched_gradients,
) -> tuple[Inputs, list[torch.Tensor | None]]:
    """The gradients of the inputs and of the captured tensors, with None for those that need none."""
    options, listed, integers, floats, deterministic, needs_sinks, learned = ctx.call
    (out, lse, residue, *saved), count = ctx.saved_tensors, len(Inputs._fields)
    inputs, lists, captured = saved[:count], saved[count : count + listed], saved[count + listed :]
    results = Results(out, lse, residue, torch.zeros_like(out) if do is None else do, dlse)
    request = Request(Inputs(*inputs), options, lists, captured, integers, floats)
    dq, dk, dv, *rest = find(request, results, deterministic, needs_sinks, learned)
    dinputs = Inputs(dq, dk, dv, rest.pop(0) if needs_sinks else None)
    dcaptured: list[torch.Tensor | None] = [None] * len(captured)
    for index in learned:
        dcaptured[index] = rest.pop(0)
    return dinputs, dcaptured


def _both_passes(request: Request, deterministic: bool) -> None:
    """The forward pass, and the backward pass that is likely to follow: one in which the LSE has no gradient."""
    out, lse, residue = forward(request)
    needs = Needs(deterministic or torch.are_deterministic_algorithms_enabled(), *_learned_in(request))
    if request.inputs.kv_indices is not None:
        backward_of_chosen_keys(request, Results(out, lse, residue, do=out), needs)
    elif request.inputs.page_table is None:
        backward(request, Results(out, lse, residue, do=out), needs)


class Attention(torch.autograd.Function):
    """For a call that only autograd watches. Its last arguments are q, k, v, the sinks and the captured tensors."""

    @staticmethod
    def forward(ctx: Any, request: Request, deterministic: bool, *_: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        output = side_by_side(lambda: forward(request), script=lambda: _both_passes(request, deterministic))
        save(ctx, request, deterministic, output)
        return tuple(output)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        dinputs, dcaptured = differentiate(ctx, upstream[0], upstream[1])
        return None, None, *dinputs[:4], *dcaptured
