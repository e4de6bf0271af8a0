"""What a forward pass launches. A plan depends on no tensor's contents, so it serves many calls."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from attncc.library.kernels.arguments import Scalars
from attncc.library.mods.helpers import Helpers
from attncc.library.planning.launch import Launch
from attncc.library.planning.ranges import Guard
from attncc.library.planning.request import AttentionOptions, Inputs, Setting
from attncc.library.planning.routine import Routine
from attncc.library.planning.specs import Shape, output_strides
from attncc.library.planning.tables import Search, Sorting, Survey
from attncc.library.planning.work import Order


class Problem(NamedTuple):
    """All that the planners know of a call. The inputs are specs, and `layouts` are those of the captured tensors."""

    inputs: Inputs
    options: AttentionOptions
    setting: Setting
    helpers: Helpers
    layouts: Shape
    n: Scalars

    @property
    def output(self) -> tuple[Shape, Shape]:
        """Its shape and its strides."""
        shape = (*self.inputs.q.shape[:3], self.inputs.v.shape[3])
        return shape, output_strides(self.inputs.q.strides, shape)


@dataclass(frozen=True)
class ForwardPlan:
    attend: Launch
    out: Shape
    out_strides: Shape
    dtype: torch.dtype
    order: Order | None = None
    search: Search | Survey | None = None
    sorting: Sorting | None = None
    splits: int = 1
    merge: Launch | None = None
    """Of the `splits`, or else of the shares that the `order` has."""
    guard: Guard | None = None
    probes: bool = False
    """Whether a mod computes an index, which only a probe can find to be out of range."""
    softmax: bool = True
    with_lse: Routine = field(default_factory=Routine, init=False, compare=False)
    without_lse: Routine = field(default_factory=Routine, init=False, compare=False)
