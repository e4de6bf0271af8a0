"""What an adapter is given."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attncc.library.live_tiles import LiveTiles
from attncc.library.mods.tape import MaskMod, ScoreMod
from attncc.library.planning.request import Inputs, Recorded


class Mods(NamedTuple):
    score_mod: ScoreMod | None
    mask_mod: MaskMod | LiveTiles | None
    recorded: Recorded | None
    """If given, the mods are not run again."""


Attend = Callable[[Inputs, Mods], tuple[torch.Tensor, Any]]
"""Attention with all the other options of the call. It gives the output, and the LSE or None."""

Adapter = Callable[[Attend, Inputs, Mods], tuple[torch.Tensor, Any]]
