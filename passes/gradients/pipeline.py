"""The passes that make the backward kernels, in order."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

from attncc.abi import Source
from attncc.passes.base import KernelPass
from attncc.passes.canonical.bound_indices import BoundIndicesPass
from attncc.passes.canonical.clean_up import CleanUpPass
from attncc.passes.canonical.count_loops import CountLoopsPass
from attncc.passes.canonical.join_loops import JoinLoopsPass
from attncc.passes.gradients.add_exactly import AddExactlyPass
from attncc.passes.gradients.align_steps import AlignStepsPass
from attncc.passes.gradients.count_writes import CountWritesPass
from attncc.passes.gradients.differentiate import DifferentiatePass
from attncc.passes.gradients.exchange_loops import ExchangeLoopsPass
from attncc.passes.gradients.fold_grid import FoldGridPass
from attncc.passes.gradients.guard_boxes import GuardBoxesPass
from attncc.passes.gradients.halve_steps import HalveStepsPass
from attncc.passes.gradients.keep_records import KeepRecordsPass
from attncc.passes.gradients.merge_stages import MergeStagesPass
from attncc.passes.gradients.own_gradients import OwnGradientsPass
from attncc.passes.gradients.recall_state import RecallStatePass
from attncc.passes.gradients.separate_gradients import Grouping, SeparateGradientsPass
from attncc.passes.gradients.split_programs import SplitProgramsPass
from attncc.passes.gradients.transpose_steps import TransposeStepsPass
from attncc.passes.gradients.unfold_grid import UnfoldGridPass
from attncc.passes.gradients.widen_steps import WidenStepsPass
from attncc.passes.softmax.respell_softmax import RespellSoftmaxPass
from attncc.target import SM90, Target


@dataclass(frozen=True)
class Wanted:
    """Which derivative is wanted, by the numbers of the launch's arguments."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """Those that have a cotangent."""
    separate: tuple[int, ...] = ()
    """The descriptors that have an element of their own at each coordinate."""
    axes: tuple[int, ...] = (0, 1, 2)
    """Those along which the grid may have several programs."""
    deterministic: bool = False


class Form(NamedTuple):
    """One way to compute a derivative."""

    grouping: Grouping
    wide: bool = False
    may_shrink: bool = False
    """Whether its kernels may have a smaller schedule than was asked for."""


def forms_of(wanted: Wanted) -> list[Form]:
    """The fastest first. Later ones need less of the chip."""
    groupings: tuple[Grouping, ...] = get_args(Grouping)[1:] if wanted.deterministic else get_args(Grouping)
    wide = [Form(grouping, wide=True) for grouping in groupings]
    return wide + [Form(grouping, may_shrink=may_shrink) for may_shrink in (False, True) for grouping in groupings]


def canonical(unbounded: tuple[Source, ...] = ()) -> list[KernelPass]:
    """What comes first, whichever derivative is wanted."""
    return [CleanUpPass(), BoundIndicesPass(unbounded), CountLoopsPass(), RespellSoftmaxPass(), JoinLoopsPass()]


def derivation(wanted: Wanted, form: Form, target: Target) -> list[KernelPass]:
    only_written = tuple(number for number in wanted.separate if number not in wanted.inputs)
    return [
        CountWritesPass(wanted.outputs, only_written, wanted.axes),
        RecallStatePass(wanted.inputs, wanted.outputs, wanted.axes),
        UnfoldGridPass(),
        AlignStepsPass(),
        SeparateGradientsPass(wanted.inputs, form.grouping),
        *([WidenStepsPass(wanted.inputs)] if form.wide else []),
        HalveStepsPass(wanted.inputs),
        *([] if target.tensor_columns else [SplitProgramsPass(wanted.inputs, target.mma_rows)]),
        DifferentiatePass(wanted.inputs),
        KeepRecordsPass(),
        ExchangeLoopsPass(target.name, wanted.deterministic),
        MergeStagesPass(),
        TransposeStepsPass(target.mma_rows),
        OwnGradientsPass(wanted.separate),
        *([AddExactlyPass()] if wanted.deterministic else []),
        GuardBoxesPass(),
        FoldGridPass(),
    ]


PASSES = {
    step.name: type(step) for step in derivation(Wanted((), (), deterministic=True), Form("sides", wide=True), SM90)
}
