"""Carry out the backward pass for `kv_indices`."""

import torch

from attncc.library.kernels.arguments import Numbers, Tensors
from attncc.library.kernels.backward.chosen import Gradients
from attncc.library.planning.backward import Needs
from attncc.library.planning.chosen import plan_for
from attncc.library.planning.ranges import bits_of
from attncc.library.planning.request import Request
from attncc.library.planning.specs import specs_of, with_copies
from attncc.library.running.backward import Results, new_gradient, zero_gradients
from attncc.library.running.forward import settled


def backward_of_chosen_keys(request: Request, results: Results, needs: Needs) -> list[torch.Tensor]:
    """The gradients of q, k and v, then of the sinks and the captured tensors that need one."""
    if not (request.inputs.q.numel() and request.inputs.k.numel()):
        return zero_gradients(request, needs)
    (inputs, options, _, captured, integers, floats), results = settled(request), results.contiguous()
    specs = specs_of((results.out, results.do, results.dlse, *inputs, *captured))
    launch = plan_for(options, needs.sinks, needs.captured, bits_of(integers), *specs)
    if isinstance(launch, list):
        copied = request._replace(inputs=with_copies(inputs, launch))
        return backward_of_chosen_keys(copied, with_copies(results, launch), needs)
    (q, k, v, sinks), learned = inputs[:4], [request.captured[index] for index in needs.captured]
    dk, dv, *sums = (q.new_zeros(x.shape, dtype=torch.float32) for x in (k, v, *learned))
    shares = torch.empty_like(results.lse) if needs.sinks else None
    d = Gradients(results.do, dq := new_gradient(q), dk, dv, results.dlse, shares, tuple(sums))
    t = Tensors(q, k, v, *results[:3], sinks, inputs.kv_lengths, inputs.page_table, captured=tuple(captured))
    launch(q.device, t._replace(kv_indices=inputs.kv_indices, seed=inputs.seed), d, Numbers.of(integers, floats))
    del d  # so that each float32 sum is freed once it is rounded
    dk = new_gradient(k).copy_(dk)
    dv = new_gradient(v).copy_(dv)
    dsinks = [] if shares is None else [shares.sum((0, 2)).to(sinks.dtype)]
    return [dq, dk, dv, *dsinks, *(total.to(x) for total, x in zip(sums, learned, strict=True))]
