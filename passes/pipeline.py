"""The passes, in order."""

from collections.abc import Sequence

from attncc.passes.allocate_registers import AllocateRegistersPass
from attncc.passes.assign_layouts import AssignLayoutsPass
from attncc.passes.assign_roles import AssignRolesPass
from attncc.passes.base import KernelPass
from attncc.passes.clean_up import CleanUpPass
from attncc.passes.count_loops import CountLoopsPass
from attncc.passes.drop_full_masks import DropFullMasksPass
from attncc.passes.emulate_exp2 import EmulateExp2Pass
from attncc.passes.find_softmax import FindSoftmaxPass
from attncc.passes.fold_row_sums import FoldRowSumsPass
from attncc.passes.hoist_descriptors import HoistDescriptorsPass
from attncc.passes.insert_barriers import InsertBarriersPass
from attncc.passes.interleave_matmuls import InterleaveMatmulsPass
from attncc.passes.join_loops import JoinLoopsPass
from attncc.passes.lower_softmax import LowerSoftmaxPass
from attncc.passes.persist_programs import PersistProgramsPass
from attncc.passes.reverse_keys import ReverseKeysPass
from attncc.passes.skip_empty_tiles import SkipEmptyTilesPass
from attncc.schedule import Schedule
from attncc.target import SM90, Target


def pipeline(
    schedule: Schedule, target: Target, overlapping: Sequence[int] = (), reserve: int = 0, allow_spills: bool = False
) -> list[KernelPass]:
    passes = [
        CleanUpPass(),
        HoistDescriptorsPass(),
        schedule.persistent and PersistProgramsPass(),
        CountLoopsPass(),
        FindSoftmaxPass(),
        JoinLoopsPass(),
        schedule.mask_ranges and SkipEmptyTilesPass(),
        schedule.diagonal_first and ReverseKeysPass(),
        FoldRowSumsPass(),
        LowerSoftmaxPass(schedule.softmax),
        schedule.mask_ranges and DropFullMasksPass(),
        AssignRolesPass(schedule.consumers, tuple(overlapping), target.name),
        InterleaveMatmulsPass(schedule.interleave, schedule.ping_pong, tuple(overlapping)),
        EmulateExp2Pass(schedule.polynomial or 0),
        AssignLayoutsPass(),
        InsertBarriersPass(schedule.stages, reserve, target.name),
        AllocateRegistersPass(allow_spills, target.name),
    ]
    return [step for step in passes if step]


PASSES = {step.name: type(step) for step in pipeline(Schedule(), SM90)}
