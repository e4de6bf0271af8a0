"""The usual warm call, which goes straight to its plan's recording.

Between a model's other ops the host's caches are cold, and each Python function takes it microseconds. So a call with
no tensors but q, k, v and a mod's, which only autograd watches, is not passed down through the layers as a `Request`.
Those are still the only way to make a recording.
"""

from typing import Any

import torch

from attncc.driver.call import machine_of
from attncc.library.planning import backward, forward
from attncc.library.planning.ranges import bits_of
from attncc.library.planning.request import AttentionOptions, Inputs, Recorded, Request, Setting, spelt
from attncc.library.planning.routine import Recording
from attncc.library.planning.specs import specs_of
from attncc.library.running.backward import Results
from attncc.library.torch_ops import autograd
from attncc.library.torch_ops.watchers import has_tangent, is_traced, is_watched

_OTHER_INPUTS = (None,) * (len(Inputs._fields) - 3)
_NEEDS = {deterministic: backward.Needs(deterministic) for deterministic in (False, True)}


def attention(inputs: Inputs, options: AttentionOptions, mods: Recorded, deterministic: bool) -> torch.Tensor | None:
    """The output, or None if the call must go the long way. The inputs must be only q, k and v."""
    (q, k, v), (_, captured, integers, floats) = inputs[:3], mods
    tensors = q, k, v, *captured
    if is_traced(tensors) or has_tangent(tensors):
        return None
    device = q.device
    for x in captured:
        if x.requires_grad or x.device != device:
            return None
    plan = forward.plan_for(options, Setting.of(inputs), bits_of(integers), 0, *specs_of((*inputs, *captured)))
    if isinstance(plan, list):
        return None
    trains = (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()
    recording = (plan.with_lse if trains else plan.without_lse).recording
    if recording is None or not recording.fits(tensors, spelt(integers, floats)):
        return None
    if trains:
        return _Replayed.apply((recording, options, mods, deterministic), q, k, v)
    return recording.replay(tensors)[0]


class _Replayed(torch.autograd.Function):
    """It saves what `autograd.Attention` does, in the same order, since a checkpoint may run each of them once."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Recording, AttentionOptions, Recorded, bool], *qkv: torch.Tensor) -> torch.Tensor:
        recording, options, (_, captured, integers, floats), deterministic = call
        outputs = recording.replay((*qkv, *captured))
        ctx.save_for_backward(*outputs, *qkv, *captured)
        ctx.call = options, integers, floats, recording.numbers, deterministic
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        options, integers, floats, numbers, deterministic = ctx.call
        (out, lse, residue, q, k, v, *captured), (do,) = ctx.saved_tensors, upstream
        tensors = out, lse, residue, do, q, k, v, *captured
        if not is_watched(tensors) and lse.is_contiguous() and residue.is_contiguous():
            needs = _NEEDS[deterministic or torch.are_deterministic_algorithms_enabled()]
            specs = specs_of((out, do, None, q, k, v, *_OTHER_INPUTS, *captured))
            machine, schedule = machine_of(q.device), backward.schedule_of_keys()
            plan = backward.plan_for(options, needs, *machine, schedule, bits_of(integers), 0, *specs)
            recording = not isinstance(plan, list) and plan.routine and plan.routine.recording
            if recording and recording.fits(tensors, numbers):
                return None, *recording.replay(tensors)
        request = Request(Inputs(q, k, v), options, [], captured, integers, floats)
        return None, *autograd.watched_gradients(request, Results(out, lse, residue, do), deterministic, False, ())
