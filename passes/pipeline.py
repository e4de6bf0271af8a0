"""The passes of each chip, in order."""

from attncc.abi import Source
from attncc.passes.addresses.box_pointers import BoxPointersPass
from attncc.passes.addresses.prefetch_scales import PrefetchScalesPass
from attncc.passes.base import KernelPass
from attncc.passes.canonical.bound_indices import BoundIndicesPass
from attncc.passes.canonical.clean_up import CleanUpPass
from attncc.passes.canonical.count_loops import CountLoopsPass
from attncc.passes.canonical.factor_sums import FactorSumsPass
from attncc.passes.canonical.forward_stores import ForwardStoresPass
from attncc.passes.canonical.hoist_descriptors import HoistDescriptorsPass
from attncc.passes.canonical.join_loops import JoinLoopsPass
from attncc.passes.canonical.merge_branches import MergeBranchesPass
from attncc.passes.canonical.retype_matmuls import RetypeMatmulsPass
from attncc.passes.canonical.unsign_addresses import UnsignAddressesPass
from attncc.passes.fp8.defer_scales import DeferScalesPass
from attncc.passes.fp8.find_interleaving import FindInterleavingPass
from attncc.passes.fp8.keep_in_units import KeepInUnitsPass
from attncc.passes.fp8.promote_sums import PromoteSumsPass
from attncc.passes.fp8.repack_operands import RepackOperandsPass
from attncc.passes.fp8.sum_rounded_weights import SumRoundedWeightsPass
from attncc.passes.grid.cluster_programs import ClusterProgramsPass
from attncc.passes.grid.forecast_loss import ForecastLossPass
from attncc.passes.grid.merge_programs import MergeProgramsPass
from attncc.passes.grid.pair_programs import PairProgramsPass
from attncc.passes.grid.persist_programs import PersistProgramsPass
from attncc.passes.grid.share_sm import MOST_RESIDENTS, ShareSmPass
from attncc.passes.hardware.allocate_registers import AllocateRegistersPass
from attncc.passes.hardware.allocate_tensor_memory import AllocateTensorMemoryPass
from attncc.passes.hardware.assign_layouts import AssignLayoutsPass
from attncc.passes.hardware.insert_barriers import InsertBarriersPass
from attncc.passes.hardware.pack_floats import PackFloatsPass
from attncc.passes.masks.drop_full_masks import DropFullMasksPass
from attncc.passes.masks.regroup_distances import RegroupDistancesPass
from attncc.passes.masks.reverse_keys import ReverseKeysPass
from attncc.passes.masks.skip_empty_tiles import SkipEmptyTilesPass
from attncc.passes.pipelining.chain_matmuls import ChainMatmulsPass
from attncc.passes.pipelining.expand_pipeline import ExpandPipelinePass
from attncc.passes.pipelining.interleave_matmuls import InterleaveMatmulsPass
from attncc.passes.pipelining.plan_pipeline import PlanPipelinePass
from attncc.passes.pipelining.seed_matmuls import SeedMatmulsPass
from attncc.passes.pipelining.separate_usual_steps import SeparateUsualStepsPass
from attncc.passes.roles.assign_roles import AssignRolesPass
from attncc.passes.roles.orient_operands import OrientOperandsPass
from attncc.passes.roles.pad_rows import PadRowsPass
from attncc.passes.roles.split_columns import SplitColumnsPass
from attncc.passes.roles.store_directly import StoreDirectlyPass
from attncc.passes.roles.stream_columns import StreamColumnsPass
from attncc.passes.softmax.emulate_exp2 import EmulateExp2Pass
from attncc.passes.softmax.find_softmax import FindSoftmaxPass
from attncc.passes.softmax.fold_row_sums import FoldRowSumsPass
from attncc.passes.softmax.lower_softmax import LowerSoftmaxPass
from attncc.passes.softmax.respell_softmax import RespellSoftmaxPass
from attncc.schedule import Schedule
from attncc.target import TARGETS, Target


def pipeline(
    schedule: Schedule,
    target: Target,
    overlapping: tuple[int, ...] = (),
    reserve: int = 0,
    allow_spills: bool = False,
    clusters: bool = True,
    unbounded: tuple[Source, ...] = (),
    frugal: bool = False,
    residents: int = MOST_RESIDENTS,
) -> list[KernelPass]:
    """The chip's passes, less those that the schedule switches off."""
    arch = target.name
    polynomial = target.polynomial if schedule.polynomial is None else schedule.polynomial
    sm90 = [
        CleanUpPass(),
        RetypeMatmulsPass(),
        MergeProgramsPass(arch),
        BoundIndicesPass(unbounded),
        ForwardStoresPass(overlapping),
        MergeBranchesPass(),
        UnsignAddressesPass(),
        HoistDescriptorsPass(),
        SplitColumnsPass(schedule.consumers, overlapping, arch),
        PersistProgramsPass(),
        CountLoopsPass(),
        FindInterleavingPass(),
        RespellSoftmaxPass(),
        FactorSumsPass(),
        FindSoftmaxPass(),
        JoinLoopsPass(),
        SkipEmptyTilesPass(),
        ReverseKeysPass(),
        BoxPointersPass(overlapping, unbounded, all_tiles=not frugal),
        FoldRowSumsPass(),
        SumRoundedWeightsPass(arch),
        KeepInUnitsPass(),
        LowerSoftmaxPass(schedule.softmax, arch, exact=not polynomial),
        DropFullMasksPass(),
        RegroupDistancesPass(arch),
        PadRowsPass(arch),
        RepackOperandsPass(arch),
        SeedMatmulsPass(),
        StoreDirectlyPass(overlapping, arch, frugal),
        AssignRolesPass(schedule.consumers, overlapping, arch, frugal=frugal),
        OrientOperandsPass(),
        PromoteSumsPass(),
        PlanPipelinePass(overlapping, arch),
        ExpandPipelinePass(),
        InterleaveMatmulsPass(schedule.ping_pong),
        SeparateUsualStepsPass(overlapping, for_branches=schedule.interleave),
        PrefetchScalesPass(overlapping),
        EmulateExp2Pass(polynomial),
        AssignLayoutsPass(arch, overlapping),
        ShareSmPass(residents, reserve, arch),
        ForecastLossPass(),
        InsertBarriersPass(schedule.stages, reserve, arch),
        AllocateRegistersPass(allow_spills, arch),
    ]
    sm100 = [
        CleanUpPass(),
        RetypeMatmulsPass(),
        BoundIndicesPass(unbounded),
        ForwardStoresPass(overlapping),
        MergeBranchesPass(),
        UnsignAddressesPass(),
        HoistDescriptorsPass(),
        SplitColumnsPass(schedule.consumers, overlapping, arch),
        CountLoopsPass(),
        FindInterleavingPass(),
        RespellSoftmaxPass(),
        FactorSumsPass(),
        FindSoftmaxPass(),
        JoinLoopsPass(),
        SkipEmptyTilesPass(gaps=False),
        ReverseKeysPass(),
        BoxPointersPass(overlapping, unbounded, all_tiles=not frugal),
        FoldRowSumsPass(),
        DeferScalesPass(),
        SumRoundedWeightsPass(arch),
        LowerSoftmaxPass(schedule.softmax, arch, exact=not polynomial),
        DropFullMasksPass(),
        RegroupDistancesPass(arch),
        PadRowsPass(arch),
        ClusterProgramsPass(overlapping, clusters),
        ChainMatmulsPass(overlapping),
        RepackOperandsPass(arch),
        PairProgramsPass(overlapping),
        PersistProgramsPass(),
        AssignRolesPass(schedule.consumers, overlapping, arch, schedule.interleave, frugal),
        StreamColumnsPass(overlapping),
        PlanPipelinePass(overlapping, arch),
        ExpandPipelinePass(),
        InterleaveMatmulsPass(),
        AllocateTensorMemoryPass(),
        PrefetchScalesPass(overlapping),
        EmulateExp2Pass(polynomial),
        PackFloatsPass(),
        AssignLayoutsPass(arch, overlapping),
        InsertBarriersPass(schedule.stages, reserve, arch),
        AllocateRegistersPass(allow_spills, arch),
    ]
    switches = {
        MergeProgramsPass: schedule.persistent,
        PersistProgramsPass: schedule.persistent,
        SkipEmptyTilesPass: schedule.mask_ranges,
        DropFullMasksPass: schedule.mask_ranges,
        ReverseKeysPass: schedule.diagonal_first,
        ClusterProgramsPass: schedule.ctas > 1,
        PairProgramsPass: schedule.consumers > 1,
        PlanPipelinePass: schedule.interleave,
        ExpandPipelinePass: schedule.interleave,
    }
    return [step for step in {"sm90": sm90, "sm100": sm100}[arch] if switches.get(type(step), True)]


PASSES = {step.name: type(step) for target in TARGETS.values() for step in pipeline(Schedule(ctas=2), target)}
