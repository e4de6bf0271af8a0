"""Carry out a request: allocate what its plan needs, and launch the kernels."""

from typing import Any

import torch

from attncc.library.arguments import Tensors, TileLists
from attncc.library.plan import Plan, plan_for
from attncc.library.request import Request, beside, check_contents
from attncc.library.specs import spec_of
from attncc.runtime import cuda
from attncc.simulator import settings


def stage(request: Request, fp8_as: torch.dtype | None = None) -> tuple[Plan, Tensors, Any]:
    """Do all that comes before the attention kernel. Returns the plan, and that kernel's first two arguments.

    With `fp8_as`, FP8 inputs are planned for as if they had that type.
    """
    inputs, options, lists, captured, integers, floats = request
    device = inputs.q.device
    captured = beside(captured, device) if captured else ()
    sms = cuda.device(device.index).sms if inputs.q.is_cuda else settings.current.get().sms
    specs = list(map(spec_of, (*inputs, *lists, *captured)))
    if fp8_as is not None:
        specs[:3] = [(*x[:2], fp8_as, *x[3:]) if x[2].itemsize == 1 else x for x in specs[:3]]
    plan = plan_for(options, sms, len(lists), *specs)
    if isinstance(plan, list):
        copies = {name: getattr(inputs, name).clone(memory_format=torch.contiguous_format) for name in plan}
        return stage(request._replace(inputs=inputs._replace(**copies)), fp8_as)
    if inputs.q.is_cpu:
        check_contents(inputs)

    q, k, v, sinks, kv_lengths, page_table, q_offsets, kv_offsets = inputs
    if not k.numel():  # nothing will be read, but a descriptor needs an address
        k = v = q
    out, lse = _outputs(plan, q, plan.splits)
    work = plan.order and plan.order(q_offsets, kv_offsets)
    numbers = tuple(integers), tuple(floats)
    tensors = Tensors(
        q, k, v, out, lse, sinks, kv_lengths, page_table, work, TileLists(*lists) if lists else None, captured
    )
    if plan.search:
        tensors = tensors._replace(lists=plan.search(device, tensors, numbers))
    return plan, tensors, numbers


def _outputs(plan: Plan, q: torch.Tensor, splits: int) -> tuple[torch.Tensor, torch.Tensor]:
    batch, heads, rows, dim = plan.out
    lse = q.new_empty(splits * batch, heads, rows, dtype=torch.float32)
    if splits > 1:
        return lse.new_empty((splits * batch, heads, rows, dim)), lse
    return q.new_empty_strided(plan.out, plan.out_strides, dtype=plan.dtype), lse


def forward(request: Request) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE."""
    return finish(*stage(request))


def finish(plan: Plan, tensors: Tensors, numbers: Any) -> tuple[torch.Tensor, torch.Tensor]:
    device = tensors.q.device
    plan.attend(device, tensors, numbers, integers=numbers[0])
    if plan.merge is None:
        return tensors.out, tensors.lse
    out, lse = _outputs(plan, tensors.q, 1)
    plan.merge(device, tensors.out, tensors.lse, out, lse)
    return out, lse
