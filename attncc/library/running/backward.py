"""Carry out a backward pass: allocate what its plan needs, and launch the kernels."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from attncc.driver.call import machine_of
from attncc.library.kernels.arguments import Numbers, TileLists
from attncc.library.kernels.backward.arguments import BackwardTensors
from attncc.library.planning import routine
from attncc.library.planning.backward import BackwardPlan, Needs, Transposition, plan_for, schedule_of_keys
from attncc.library.planning.ranges import bits_of
from attncc.library.planning.rehearsal import side_by_side
from attncc.library.planning.request import BLOCK, AttentionOptions, Request
from attncc.library.planning.specs import output_strides, specs_of, with_copies
from attncc.library.running.blocks import transposed_compactly
from attncc.library.running.forward import settled


class Results(NamedTuple):
    """What the forward pass returned, and the gradients of that."""

    out: torch.Tensor
    lse: torch.Tensor
    residue: torch.Tensor
    do: torch.Tensor
    dlse: torch.Tensor | None = None
    row_sums: torch.Tensor | None = None
    """Where a request has only some of the keys, `sums_of_rows` added up over all of them, if it `is_corrected`."""

    def contiguous(self) -> "Results":
        """With the rows' statistics as the kernels read them."""
        dlse = None if self.dlse is None else self.dlse.contiguous()
        return Results(self.out, self.lse.contiguous(), self.residue.contiguous(), self.do, dlse)


def new_gradient(x: torch.Tensor) -> torch.Tensor:
    """Like q, k or v, it has either its heads or its rows outermost."""
    return x.new_empty_strided(x.shape, output_strides(x.stride(), x.shape))


def zero_gradients(request: Request, needs: Needs) -> list[torch.Tensor]:
    others = [request.inputs.sinks] * needs.sinks + [request.captured[index] for index in needs.captured]
    return [new_gradient(x).zero_() for x in request.inputs[:3]] + [x.new_zeros(x.shape) for x in others]


def _transposed(transpose: Transposition, of_queries: BackwardTensors, key_work: torch.Tensor | None) -> TileLists:
    if transpose.launch is None:
        return transposed_compactly(of_queries.lists, transpose.lists.counts[2])
    lists = transpose.lists.empty(device := of_queries.q.device)
    transpose.launch(device, BackwardTensors(work=key_work, lists=lists), of_queries.lists, of_queries.work)
    return lists


def _added_to(plan: BackwardPlan, q: torch.Tensor) -> torch.Tensor | None:
    """What the programs that hold keys add dQ to. If there is a kernel that prepares, it is left to zero that."""
    if plan.by_queries:
        return None
    total = q.new_empty(plan.sums.shape, dtype=torch.float32) if plan.sums else new_gradient(q)
    return total if plan.prepare else total.zero_()


def _prepare(
    plan: BackwardPlan, t: BackwardTensors, results: Results, sinks: torch.Tensor | None
) -> tuple[BackwardTensors, torch.Tensor | None]:
    """Returns `t` with the statistics of the softmax's rows, and the gradient of any `sinks`."""
    if plan.prepare is None:
        return t, None
    heads, floats = t.q.shape[:2], results.lse.new_empty
    t = t._replace(
        lse=floats(rows := (*heads, plan.padded_len)),
        shift=floats(rows),
        residue=floats(rows) if plan.seeded else None,
        minus_delta=floats(rows),
        coarse=None if plan.capped else t.q.new_empty(*heads, plan.padded_len // BLOCK, dtype=torch.int8),
    )
    shares = None if sinks is None else floats(plan.query_grid[::-1])
    needed = t._replace(q=None, k=None, v=None, kv_lengths=None, lists=None, captured=(), seed=None)
    plan.prepare(t.q.device, needed, results.out, results.lse, results.residue, results.dlse, sinks, shares)
    return t, None if shares is None else shares.sum((0, 2))


def _planned(request: Request, results: Results, needs: Needs) -> tuple[BackwardPlan, Request, Results]:
    """The plan for a settled request, and the arguments with copies of any tensors that the kernels cannot address."""
    results, machine = results.contiguous(), machine_of(request.inputs.q.device)
    specs = specs_of((results.out, results.do, results.dlse, *request.tensors))
    bits, lists = bits_of(request.integers), len(request.lists)
    plan = plan_for(request.options, needs, *machine, schedule_of_keys(), bits, lists, *specs)
    if isinstance(plan, list):
        return _planned(request._replace(inputs=with_copies(request.inputs, plan)), with_copies(results, plan), needs)
    return plan, request, results


def stage(
    plan: BackwardPlan, request: Request, results: Results, needs: Needs
) -> tuple[BackwardTensors, BackwardTensors, Numbers, torch.Tensor | None]:
    """Do all that comes before the main kernels.

    Returns the tensors of the programs that hold keys and of those that hold queries, the mods' numbers, and the
    gradient of the sinks.
    """
    inputs, _, lists, captured, integers, floats = request
    (q, k, v), numbers = inputs[:3], Numbers.of(integers, floats)
    t = BackwardTensors(
        *((q, k, v) if k.numel() else (q, q, q)),  # without keys nothing is read, but a descriptor needs an address
        results.do,
        row_sums=torch.zeros_like(results.lse) if needs.row_sums else None,
        dq=_added_to(plan, q),
        kv_lengths=inputs.kv_lengths,
        work=plan.query_order and plan.query_order(inputs.q_offsets, inputs.kv_offsets),
        lists=TileLists(*lists) if lists else None,
        captured=tuple(captured),
        seed=inputs.seed,
    )
    t, dsinks = _prepare(plan, t, results, inputs.sinks if needs.sinks else None)
    if plan.search:
        t = t._replace(lists=plan.search(q.device, t, numbers))
    key_work = plan.key_order and plan.key_order(inputs.kv_offsets, inputs.q_offsets)
    key_lists = plan.transpose and _transposed(plan.transpose, t, key_work)
    return t._replace(dk=new_gradient(k), dv=new_gradient(v), work=key_work, lists=key_lists), t, numbers, dsinks


def is_corrected(options: AttentionOptions, learned: Sequence[int]) -> bool:
    """Whether the gradients need the rounding of the output taken out of delta.

    A row's dS should add up to the gradient of its LSE. The rounding leaves an excess, spread as the weights are. That
    is noise to dQ and dK, but it swamps the gradient of a slope, which adds up rows with large factors that cancel.
    """
    return options.softmax and bool(learned)


def sums_of_rows(request: Request, results: Results) -> torch.Tensor:
    """For each row, the sum of dS over the request's keys and its sink. That takes two matmuls a tile."""
    if not request.inputs.q.numel():
        return torch.zeros_like(results.lse)
    needs = Needs(sinks=request.inputs.sinks is not None, row_sums=True)
    plan, request, results = _planned(settled(request), results, needs)
    _, t, numbers, _ = stage(plan, request, results, needs)
    assert plan.by_queries is not None
    plan.by_queries(t.q.device, t, numbers)
    return t.row_sums


def _corrected(request: Request, results: Results) -> Results:
    """Delta is `out . do` less the LSE's gradient, so the excess is taken out of that gradient."""
    row_sums = sums_of_rows(request, results) if results.row_sums is None else results.row_sums
    dlse = 0.0 if results.dlse is None else results.dlse
    excess = row_sums - dlse
    return results._replace(dlse=dlse - excess)


def backward(request: Request, results: Results, needs: Needs) -> Sequence[torch.Tensor]:
    """The gradients of q, k and v, then of the sinks and the captured tensors that need one."""
    return side_by_side(lambda: _backward(request, results, needs))


def _backward(request: Request, results: Results, needs: Needs) -> Sequence[torch.Tensor]:
    if not request.inputs.q.numel():
        return zero_gradients(request, needs)

    if is_corrected(request.options, needs.captured):
        results = _corrected(request, results)
    learned = [request.captured[index] for index in needs.captured]
    plan, request, results = _planned(settled(request), results, needs)
    run = functools.partial(_gradients, plan, request, results, needs, learned)
    return plan.routine(run, (*results, *request.tensors), request.numbers) if plan.routine else run()


def _gradients(
    plan: BackwardPlan, request: Request, results: Results, needs: Needs, learned: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """`learned` are the captured tensors that need a gradient, on the devices where the caller has them."""
    q, sinks = request.inputs.q, request.inputs.sinks
    of_keys, of_queries, numbers, dsinks = stage(plan, request, results, needs)
    dq = new_gradient(of_keys.q) if plan.sums or plan.by_queries else of_keys.dq
    device, sums = q.device, tuple(q.new_zeros(x.shape, dtype=torch.float32) for x in learned)
    allocate = q.new_empty if plan.by_queries else functools.partial(routine.zeros, q)
    shares = {name: allocate(own.shape, dtype=torch.float32) for name, own in plan.shares.items()}
    for group, launch in plan.by_keys.items():
        left_out = {name: None for name in ("dq", "dk", "dv") if name not in group}
        launch(device, of_keys._replace(**shares | left_out), numbers)
    for name, own in plan.shares.items():
        own.finish(device, BackwardTensors(), shares[name], getattr(of_keys, name))
    if plan.sums:
        plan.sums.finish(device, BackwardTensors(dq=of_keys.dq, work=of_queries.work), dq)
    if plan.by_queries:
        plan.by_queries(device, of_queries._replace(dq=dq, dcaptured=sums), numbers)
    dsinks = [] if dsinks is None else [dsinks.to(sinks.dtype)]
    return [dq, of_keys.dk, of_keys.dv, *dsinks, *(total.to(x) for total, x in zip(sums, learned, strict=True))]
