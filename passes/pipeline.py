"""The passes, in order."""

from collections.abc import Sequence

from attncc.abi import Source
from attncc.passes.base import KernelPass
from attncc.passes.canonical.bound_indices import BoundIndicesPass
from attncc.passes.canonical.clean_up import CleanUpPass
from attncc.passes.canonical.count_loops import CountLoopsPass
from attncc.passes.canonical.hoist_descriptors import HoistDescriptorsPass
from attncc.passes.canonical.join_loops import JoinLoopsPass
from attncc.passes.fp8.find_interleaving import FindInterleavingPass
from attncc.passes.fp8.prefetch_scales import PrefetchScalesPass
from attncc.passes.fp8.promote_sums import PromoteSumsPass
from attncc.passes.fp8.repack_operands import RepackOperandsPass
from attncc.passes.grid.cluster_programs import ClusterProgramsPass
from attncc.passes.grid.pair_programs import PairProgramsPass
from attncc.passes.grid.persist_programs import PersistProgramsPass
from attncc.passes.hardware.allocate_registers import AllocateRegistersPass
from attncc.passes.hardware.allocate_tensor_memory import AllocateTensorMemoryPass
from attncc.passes.hardware.assign_layouts import AssignLayoutsPass
from attncc.passes.hardware.insert_barriers import InsertBarriersPass
from attncc.passes.hardware.pack_floats import PackFloatsPass
from attncc.passes.masks.drop_full_masks import DropFullMasksPass
from attncc.passes.masks.reverse_keys import ReverseKeysPass
from attncc.passes.masks.skip_empty_tiles import SkipEmptyTilesPass
from attncc.passes.pipelining.chain_matmuls import ChainMatmulsPass
from attncc.passes.pipelining.interleave_matmuls import InterleaveMatmulsPass
from attncc.passes.pipelining.order_matmuls import OrderMatmulsPass
from attncc.passes.roles.assign_roles import AssignRolesPass
from attncc.passes.roles.stream_columns import StreamColumnsPass
from attncc.passes.softmax.emulate_exp2 import EmulateExp2Pass
from attncc.passes.softmax.find_softmax import FindSoftmaxPass
from attncc.passes.softmax.fold_row_sums import FoldRowSumsPass
from attncc.passes.softmax.lower_softmax import LowerSoftmaxPass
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
