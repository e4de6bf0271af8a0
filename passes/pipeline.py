"""The passes, in order."""

from collections.abc import Sequence

from attncc.abi import Source
from attncc.passes.allocate_registers import AllocateRegistersPass
from attncc.passes.allocate_tensor_memory import AllocateTensorMemoryPass
from attncc.passes.assign_layouts import AssignLayoutsPass
from attncc.passes.assign_roles import AssignRolesPass
from attncc.passes.base import KernelPass
from attncc.passes.bound_indices import BoundIndicesPass
from attncc.passes.chain_matmuls import ChainMatmulsPass
from attncc.passes.clean_up import CleanUpPass
from attncc.passes.cluster_programs import ClusterProgramsPass
from attncc.passes.count_loops import CountLoopsPass
from attncc.passes.drop_full_masks import DropFullMasksPass
from attncc.passes.emulate_exp2 import EmulateExp2Pass
from attncc.passes.find_interleaving import FindInterleavingPass
from attncc.passes.find_softmax import FindSoftmaxPass
from attncc.passes.fold_row_sums import FoldRowSumsPass
from attncc.passes.hoist_descriptors import HoistDescriptorsPass
from attncc.passes.insert_barriers import InsertBarriersPass
from attncc.passes.interleave_matmuls import InterleaveMatmulsPass
from attncc.passes.join_loops import JoinLoopsPass
from attncc.passes.lower_softmax import LowerSoftmaxPass
from attncc.passes.order_matmuls import OrderMatmulsPass
from attncc.passes.pack_floats import PackFloatsPass
from attncc.passes.pair_programs import PairProgramsPass
from attncc.passes.persist_programs import PersistProgramsPass
from attncc.passes.prefetch_scales import PrefetchScalesPass
from attncc.passes.promote_sums import PromoteSumsPass
from attncc.passes.repack_operands import RepackOperandsPass
from attncc.passes.reverse_keys import ReverseKeysPass
from attncc.passes.skip_empty_tiles import SkipEmptyTilesPass
from attncc.passes.stream_columns import StreamColumnsPass
from attncc.schedule import Schedule
from attncc.target import TARGETS, Target


def pipeline(
    schedule: Schedule,
    target: Target,
    overlapping: Sequence[int] = (),
    reserve: int = 0,
    allow_spills: bool = False,
    clusters: bool = True,
    unbounded: Sequence[Source] = (),
) -> list[KernelPass]:
    shared, arch, on_tensor_memory = tuple(overlapping), target.name, target.tensor_columns > 0
    polynomial = target.polynomial if schedule.polynomial is None else schedule.polynomial
    passes = [
        CleanUpPass(),
        BoundIndicesPass(tuple(unbounded)),
        HoistDescriptorsPass(),
        schedule.persistent and not on_tensor_memory and PersistProgramsPass(),
        CountLoopsPass(),
        FindInterleavingPass(),
        FindSoftmaxPass(),
        JoinLoopsPass(),
        schedule.mask_ranges and SkipEmptyTilesPass(),
        schedule.diagonal_first and ReverseKeysPass(),
        PrefetchScalesPass(),
        FoldRowSumsPass(),
        LowerSoftmaxPass(schedule.softmax, arch, exact=not polynomial),
        schedule.mask_ranges and DropFullMasksPass(),
        schedule.ctas > 1 and on_tensor_memory and ClusterProgramsPass(shared, clusters),
        on_tensor_memory and ChainMatmulsPass(shared),
        RepackOperandsPass(arch),
        on_tensor_memory and schedule.consumers > 1 and PairProgramsPass(shared),
        on_tensor_memory and schedule.persistent and PersistProgramsPass(),
        AssignRolesPass(schedule.consumers, shared, arch),
        not on_tensor_memory and PromoteSumsPass(),
        not on_tensor_memory and InterleaveMatmulsPass(schedule.interleave, schedule.ping_pong, shared),
        on_tensor_memory and StreamColumnsPass(shared),
        on_tensor_memory and schedule.interleave and OrderMatmulsPass(arch),
        on_tensor_memory and AllocateTensorMemoryPass(arch),
        EmulateExp2Pass(polynomial),
        target.packed_floats and PackFloatsPass(),
        AssignLayoutsPass(arch),
        InsertBarriersPass(schedule.stages, reserve, arch),
        AllocateRegistersPass(allow_spills, arch),
    ]
    return [step for step in passes if step]


PASSES = {step.name: type(step) for target in TARGETS.values() for step in pipeline(Schedule(ctas=2), target)}
