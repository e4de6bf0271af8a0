"""The seed of a call's dropout. PyTorch's generator draws it on the device, so a CUDA graph draws anew each time."""

import torch


def _draw(device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


@torch.library.custom_op("attncc::draw_seed", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _draw_like(empty: torch.Tensor) -> torch.Tensor:
    """Inductor would give `randint` a generator of its own. It merges equal calls, but never two empty tensors."""
    return _draw(empty.device)


_draw_like.register_fake(lambda empty: torch.empty_like(empty))


def new_seed(device: torch.device) -> torch.Tensor:
    if torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active():
        return _draw_like(torch.empty(2, dtype=torch.int32, device=device))
    return _draw(device)
