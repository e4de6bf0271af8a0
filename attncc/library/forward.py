"""Carry out a request: allocate what its plan needs, and launch the kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from attncc.library.arguments import Scalars, Tensors, TileLists, Work
from attncc.library.mods.helpers import helpers_for
from attncc.library.plan import Plan, Search, cdiv, layouts_of, plan_for, search_for
from attncc.library.request import BLOCK, Request, Spec, check_contents, check_devices
from attncc.runtime import cuda
from attncc.simulator import settings

_NO_TENSORS = Tensors._make([None] * len(Tensors._fields))._replace(captured=())


def _spec(x: torch.Tensor | None) -> Any:
    """The fields of a `Spec`, which would take longer to make."""
    return None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)


def _beside(captured: Sequence[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, ...]:
    """As everywhere in PyTorch, a CPU tensor of no dimensions may meet tensors on a GPU."""
    return tuple([x if x.ndim or x.device == device else _moved(x, device) for x in captured])


def _moved(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy would make the host wait."""
    return torch.full((), x.item(), dtype=x.dtype, device=device) if x.is_cpu else x


def _search(search: Search, tensors: Tensors, numbers: Any, device: torch.device) -> TileLists:
    shapes = (search.counts, (*search.counts, search.width)) * 2
    lists = TileLists(*(torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes))
    needed = _NO_TENSORS._replace(kv_lengths=tensors.kv_lengths, work=tensors.work, captured=tensors.captured)
    search.launch(device, needed._replace(lists=lists), numbers, integers=numbers[0])
    return lists


@functools.lru_cache(maxsize=64)
def _search_for(tape: str, sizes: tuple[int, ...], device: torch.device, *specs: Any) -> Search:
    (batch, heads, q_len, kv_len), captured = sizes, [Spec(*spec) for spec in specs]
    named = {f"captured tensor {index}": spec for index, spec in enumerate(captured)}
    check_devices({"the live tiles": Spec((), (), torch.int32, device, 0), **named})
    helpers = helpers_for(tape, [(spec.dtype, spec.shape) for spec in captured])
    return search_for(helpers, layouts_of(captured), (cdiv(q_len, BLOCK), heads, batch), Scalars(q_len, kv_len))


def find_live_tiles(
    captured: Sequence[torch.Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
    tape: str,
    sizes: Sequence[int],
    device: torch.device,
) -> list[torch.Tensor]:
    """`sizes` are the batch, the heads, and the lengths of the queries and the keys."""
    captured = _beside(captured, device)
    search = _search_for(tape, tuple(sizes), device, *map(_spec, captured))
    return list(_search(search, _NO_TENSORS._replace(captured=captured), (tuple(integers), tuple(floats)), device))


def stage(request: Request, fp8_as: torch.dtype | None = None) -> tuple[Plan, Tensors, Any]:
    """Do all that comes before the attention kernel. Returns the plan, and that kernel's first two arguments.

    With `fp8_as`, FP8 inputs are planned for as if they had that type.
    """
    inputs, options, lists, captured, integers, floats = request
    device = inputs.q.device
    captured = _beside(captured, device) if captured else ()
    sms = cuda.device(device.index).sms if inputs.q.is_cuda else settings.current.get().sms
    specs = list(map(_spec, (*inputs, *lists, *captured)))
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
    work = None
    if plan.order:
        work = torch.zeros(plan.slots, len(Work._fields), dtype=torch.int32, device=device)
        plan.order(device, work, q_offsets, kv_offsets)
    numbers = tuple(integers), tuple(floats)
    tensors = Tensors(
        q, k, v, out, lse, sinks, kv_lengths, page_table, work, TileLists(*lists) if lists else None, captured
    )
    if plan.search:
        tensors = tensors._replace(lists=_search(plan.search, tensors, numbers, device))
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
