"""Inputs that the kernels cannot take as they are. An adapter changes them, attends, and changes the results back."""

import torch

from attncc.library.adapters import jagged, padded, sharded
from attncc.library.adapters.common import Adapter
from attncc.library.planning.request import Inputs


def adapter_for(inputs: Inputs) -> Adapter | None:
    q, k, v = inputs[:3]
    if not type(q) is type(k) is type(v) is torch.Tensor:
        if q.is_nested or k.is_nested or v.is_nested:
            return jagged.attend
        if sharded.is_sharded(q) or sharded.is_sharded(k) or sharded.is_sharded(v):
            return sharded.attend
    dim = q.shape[3]
    if (dim % padded.MULTIPLE or v.shape[3] % padded.MULTIPLE) and dim == k.shape[3] != 0:
        return padded.attend
    return None
