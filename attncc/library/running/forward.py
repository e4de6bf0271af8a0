"""Carry out a request: allocate what its plan needs, and launch the kernels."""

from collections.abc import Sequence

import torch

from attncc.errors import SimulationError
from attncc.library.kernels.arguments import Numbers, Tensors, TileLists
from attncc.library.mods.reads import PROBE_STEP
from attncc.library.planning.forward import plan_for
from attncc.library.planning.forward_plan import ForwardPlan
from attncc.library.planning.ranges import bits_of, check_offsets
from attncc.library.planning.rehearsal import side_by_side
from attncc.library.planning.request import Outputs, Request, Setting, beside
from attncc.library.planning.specs import specs_of, with_copies
from attncc.library.running import searches


def settled(request: Request) -> Request:
    """The request with its lists up to date, and its captured tensors on the device."""
    inputs, options, lists, captured, integers, floats = request
    if not (lists or captured):
        return request
    return Request(
        inputs, options, searches.current_lists(request), beside(captured, inputs.q.device), integers, floats
    )


def _planned(request: Request, fp8_as: torch.dtype | None = None, probing: bool = False) -> tuple[ForwardPlan, Request]:
    """The plan for a settled request, and the request with copies of any inputs that the kernels cannot address."""
    specs, setting = specs_of(request.tensors), Setting.of(request.inputs, fp8_as is not None, probing)
    if fp8_as is not None:
        specs[:3] = [(*x[:2], fp8_as, *x[3:]) if x and x[2].itemsize == 1 else x for x in specs[:3]]
    plan = plan_for(request.options, setting, bits_of(request.integers), len(request.lists), *specs)
    if isinstance(plan, list):
        return _planned(request._replace(inputs=with_copies(request.inputs, plan)), fp8_as, probing)
    return plan, request


def stage(
    request: Request, fp8_as: torch.dtype | None = None, probing: bool = False
) -> tuple[ForwardPlan, Tensors, Numbers]:
    """Do all that comes before the attention kernel. Returns the plan, and that kernel's first two arguments.

    With `fp8_as`, FP8 inputs are planned for as if they had that type.
    """
    return _stage(*_planned(settled(request), fp8_as, probing))


def _stage(plan: ForwardPlan, request: Request) -> tuple[ForwardPlan, Tensors, Numbers]:
    inputs, _, lists, captured, integers, floats = request
    q, k, v, sinks, kv_lengths, page_table, q_offsets, kv_offsets, kv_indices, seed = inputs
    if q.is_cpu:
        check_offsets(inputs)
    if plan.guard:
        plan.guard(inputs)
    if plan.probes and q.is_cpu:
        _probe(request, plan.dtype)

    if not k.numel():  # nothing will be read, but a descriptor needs an address
        k = v = q
    outputs, numbers = _outputs(plan, q, plan.splits), Numbers.of(integers, floats)
    shares = plan.order and plan.order.new_shares(q, plan.out[3])
    work, listed = plan.order and plan.order(q_offsets, kv_offsets, shares), TileLists(*lists) if lists else None
    if plan.sorting and listed:
        listed = plan.sorting(listed)
    tensors = Tensors(q, k, v, *outputs, sinks, kv_lengths, page_table, work, listed, tuple(captured))
    tensors = tensors._replace(kv_indices=kv_indices, shares=shares, seed=seed)
    if plan.search:
        tensors = tensors._replace(lists=plan.search(q.device, tensors, numbers))
    return plan, tensors, numbers


def _probe(request: Request, dtype: torch.dtype) -> None:
    """Raise if a score that is kept reads a captured tensor out of range. It takes as long as attention itself."""
    q, k, v = (x.to(dtype) for x in request.inputs[:3])
    options = request.options._replace(softmax=True)  # a probe answers through the LSE
    request = request._replace(inputs=request.inputs._replace(q=q, k=k, v=v, sinks=None), options=options)
    if request.options.searched:  # the search may have taken what it read there for the mask's answer
        request = request._replace(lists=(), options=request.options._replace(searched=False))
    lse = finish(*stage(request, probing=True)).lse
    if len(rows := lse.isfinite().nonzero()):
        b, h, row = rows[0].tolist()
        tensor = request.captured[round(lse[b, h, row].item() / PROBE_STEP)]
        place = f"head {h}, token {row}" if request.inputs.q_offsets is not None else f"b={b}, h={h}, q_idx={row}"
        message = f"a mod indexes a tensor of shape {list(tensor.shape)} out of range, for a score at {place}"
        raise SimulationError(message, way_out="clamp the index, or make the tensor longer")


def _outputs(plan: ForwardPlan, q: torch.Tensor, splits: int) -> Outputs:
    batch, heads, rows, dim = plan.out
    lse = q.new_empty((splits * batch, heads, rows) if plan.softmax else (0,), dtype=torch.float32)
    if splits > 1:
        return Outputs(lse.new_empty((splits * batch, heads, rows, dim)), lse, torch.empty_like(lse))
    return Outputs(q.new_empty_strided(plan.out, plan.out_strides, dtype=plan.dtype), lse, torch.empty_like(lse))


def forward(request: Request) -> Outputs:
    return Outputs(*side_by_side(lambda: _forward(request, len(Outputs._fields))))


def output(request: Request) -> torch.Tensor:
    """The output alone, which spares the host two allocations."""
    return side_by_side(lambda: _forward(request, 1))[0]


def _forward(request: Request, count: int) -> Sequence[torch.Tensor]:
    """The first `count` fields of `Outputs`."""
    plan, request = _planned(settled(request))
    routine = plan.without_lse if count == 1 else plan.with_lse
    return routine(lambda: finish(*_stage(plan, request))[:count], request.tensors, request.numbers)


def finish(plan: ForwardPlan, tensors: Tensors, numbers: Numbers) -> Outputs:
    device, written = tensors.q.device, Outputs(tensors.out, tensors.lse, tensors.residue)
    plan.attend(device, tensors, numbers)
    if plan.merge is None:
        return written
    if tensors.shares is not None:
        plan.merge(device, tensors.shares, tensors.work, written)
        return written
    merged = _outputs(plan, tensors.q, 1)
    plan.merge(device, written, merged)
    return merged
