"""Carry out a request in FP8."""

from collections.abc import Sequence

import torch

from attncc.library.kernels.arguments import Numbers, Tensors, Trio
from attncc.library.planning.forward_plan import ForwardPlan
from attncc.library.planning.fp8 import E4M3, fp8_plan_for
from attncc.library.planning.rehearsal import side_by_side
from attncc.library.planning.request import Request, beside, require
from attncc.library.planning.specs import spec_of
from attncc.library.running import forward


def output_type(inputs: Sequence[torch.Tensor]) -> torch.dtype:
    return next((x.dtype for x in inputs if x.dtype != E4M3), torch.bfloat16)


def _given_scale(name: str, x: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor | None:
    """An FP8 input has a scale, if only 1, and any other has none."""
    suits = x.dtype in (E4M3, torch.bfloat16, torch.float16)
    require(suits, f"in FP8 attention, `{name}` must be float8_e4m3fn, bfloat16 or float16, not {x.dtype}")
    if scale is None:
        return x.new_ones((), dtype=torch.float32) if x.dtype == E4M3 else None
    require(x.dtype == E4M3, f"`{name}_scale` is for a float8_e4m3fn tensor, and `{name}` is {x.dtype}")
    require(scale.is_floating_point(), f"`{name}_scale` must hold floats, not {scale.dtype}")
    (scale,) = beside([scale], x.device)
    require(scale.device == x.device, f"`{name}_scale` is on {scale.device}, and `{name}` on {x.device}")
    return scale.float()


def _either(first: Trio, second: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    return [y if x is None else x for x, y in zip(first, second, strict=True)]


def stage(
    request: Request, scales: Sequence[torch.Tensor | None], with_lse: bool = False
) -> tuple[ForwardPlan, Tensors, Numbers]:
    """As `forward.stage`, with the pre-pass."""
    inputs = request.inputs[:3]
    given = [_given_scale(*each) for each in zip(Trio._fields, inputs, scales, strict=True)]
    plan, tensors, numbers = forward.stage(request, fp8_as=output_type(inputs))
    specs = map(spec_of, (*tensors[:3], *given, *tensors.captured))
    own = fp8_plan_for(plan, request.options.tape, with_lse, *specs)
    targets = Trio(*(shape and tensors.q.new_empty(shape, dtype=E4M3) for shape in own.targets))
    written = Trio(*(shape and tensors.q.new_empty(shape, dtype=torch.float32) for shape in own.scales))
    needed = Tensors(*tensors[:3], kv_lengths=tensors.kv_lengths, page_table=tensors.page_table, scales=written)
    q_offsets, kv_offsets = request.inputs.q_offsets, request.inputs.kv_offsets
    offsets = None if q_offsets is None else Trio(q_offsets.contiguous(), *[kv_offsets.contiguous()] * 2)
    own.prepass(tensors.q.device, needed, offsets, targets)
    q, k, v = _either(targets, tensors[:3])
    if not own.writes_lse:
        tensors = tensors._replace(lse=None, residue=None)
    return own.plan, tensors._replace(q=q, k=k, v=v, scales=Trio(*_either(written, given))), numbers


def forward_in_fp8(request: Request, scales: Sequence[torch.Tensor | None], with_lse: bool) -> list[torch.Tensor]:
    """The output, and then the LSE if it is asked for."""
    out, lse, _ = side_by_side(lambda: forward.finish(*stage(request, scales, with_lse)))
    return [out, lse] if with_lse else [out]
