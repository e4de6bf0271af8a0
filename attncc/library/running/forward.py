"""Carry out a request: allocate what its plan needs, and launch the kernels."""

import torch

from attncc.driver.call import sms_of, target_for
from attncc.errors import SimulationError
from attncc.library.kernels.arguments import Numbers, Tensors, TileLists
from attncc.library.mods.reads import PROBE_STEP
from attncc.library.planning.forward import ForwardPlan, plan_for
from attncc.library.planning.ranges import bits_of, check_offsets
from attncc.library.planning.rehearsal import side_by_side
from attncc.library.planning.request import Outputs, Request, beside
from attncc.library.planning.specs import addressable_copy, spec_of
from attncc.library.running import searches


def stage(
    request: Request, fp8_as: torch.dtype | None = None, probing: bool = False
) -> tuple[ForwardPlan, Tensors, Numbers]:
    """Do all that comes before the attention kernel. Returns the plan, and that kernel's first two arguments.

    With `fp8_as`, FP8 inputs are planned for as if they had that type.
    """
    inputs, options, _, captured, integers, floats = request
    device, lists = inputs.q.device, searches.current_lists(request)
    captured = beside(captured, device) if captured else ()
    specs = list(map(spec_of, (*inputs, *lists, *captured)))
    if fp8_as is not None:
        specs[:3] = [(*x[:2], fp8_as, *x[3:]) if x and x[2].itemsize == 1 else x for x in specs[:3]]
    is_usual = fp8_as is None and not target_for(device).tensor_columns
    plan = plan_for(options, sms_of(device), is_usual, bits_of(integers), probing, len(lists), *specs)
    if isinstance(plan, list):
        copies = {name: addressable_copy(name, getattr(inputs, name)) for name in plan}
        return stage(request._replace(inputs=inputs._replace(**copies)), fp8_as, probing)
    if inputs.q.is_cpu:
        check_offsets(inputs)
    if plan.guard:
        plan.guard(inputs)
    if plan.probes and inputs.q.is_cpu:
        _probe(request, plan.dtype)

    q, k, v, sinks, kv_lengths, page_table, q_offsets, kv_offsets = inputs
    if not k.numel():  # nothing will be read, but a descriptor needs an address
        k = v = q
    outputs, numbers = _outputs(plan, q, plan.splits), Numbers.of(integers, floats)
    work, listed = plan.order and plan.order(q_offsets, kv_offsets), TileLists(*lists) if lists else None
    if plan.sorting and listed:
        listed = plan.sorting(listed)
    tensors = Tensors(q, k, v, *outputs, sinks, kv_lengths, page_table, work, listed, captured)
    if plan.search:
        tensors = tensors._replace(lists=plan.search(device, tensors, numbers))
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
    return side_by_side(lambda: finish(*stage(request)))


def finish(plan: ForwardPlan, tensors: Tensors, numbers: Numbers) -> Outputs:
    device, written = tensors.q.device, Outputs(tensors.out, tensors.lse, tensors.residue)
    plan.attend(device, tensors, numbers, integers=numbers.integers)
    if plan.merge is None:
        return written
    merged = _outputs(plan, tensors.q, 1)
    plan.merge(device, written, merged)
    return merged
