"""Who in PyTorch needs to see a call. An op in Python takes ten times as long as the launches, so it is not used
unless it must be."""

from collections.abc import Sequence

import torch
from torch.autograd import forward_ad

_PLAIN = (torch.Tensor, torch.nn.Parameter)

_Arguments = Sequence[torch.Tensor | None]


def is_traced(tensors: _Arguments) -> bool:
    """Whether a compiler, a mode, a transform or a tensor subclass is at work."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    for x in tensors:
        if x is not None and type(x) not in _PLAIN:
            return True
    return torch._C._are_functorch_transforms_active()


def needs_gradient(tensors: _Arguments) -> bool:
    if not torch.is_grad_enabled():
        return False
    for x in tensors:  # noqa: SIM110, since a generator takes twice as long
        if x is not None and x.requires_grad:
            return True
    return False


def is_watched(tensors: _Arguments) -> bool:
    return is_traced(tensors) or needs_gradient(tensors)


def has_tangent(tensors: _Arguments) -> bool:
    """Whether a forward-mode derivative is wanted, which an op would drop in silence."""
    if forward_ad._current_level < 0:
        return False
    return any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)
