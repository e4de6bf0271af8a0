"""Head dims that are no multiple of 8. The copy engine needs rows of whole 16-byte units, so zeros are added."""

from typing import Any

import torch
from torch.nn.functional import pad

from attncc.library.adapters.common import Attend, Mods
from attncc.library.planning.request import Inputs

MULTIPLE = 8


def widened(x: torch.Tensor) -> torch.Tensor:
    """It keeps the order of heads and rows, which the output follows."""
    if not (missing := -x.shape[3] % MULTIPLE):
        return x
    if x.stride(1) < x.stride(2):
        return pad(x.transpose(1, 2), (0, missing)).transpose(1, 2)
    return pad(x, (0, missing))


def attend(inner: Attend, inputs: Inputs, mods: Mods) -> tuple[torch.Tensor, Any]:
    out, lse = inner(inputs._replace(q=widened(inputs.q), k=widened(inputs.k), v=widened(inputs.v)), mods)
    dim = inputs.v.shape[3]
    return out if dim == out.shape[3] else out[..., :dim].clone(), lse
