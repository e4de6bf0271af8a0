"""Run the pipeline, stepping down to a smaller schedule until the kernel fits."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp

from attncc.abi import Source
from attncc.dialects import make_context
from attncc.dialects.changes import Changes
from attncc.dialects.tile import KernelOp, LoadOp, StoreOp
from attncc.errors import ResourceError, UnsupportedError
from attncc.passes.base import Remark, collect_remarks
from attncc.passes.canonical.tidy import tidying_only_changes
from attncc.passes.grid.share_sm import MOST_RESIDENTS
from attncc.passes.hardware.plan_memory import SharedMemoryError
from attncc.passes.pipeline import pipeline
from attncc.schedule import Schedule
from attncc.target import Target
from attncc.triton_versions import CLUSTERS

IMPORTED = "import"
"""The name of the stage before the first pass."""


@dataclass(frozen=True)
class Options:
    """All that decides what the passes make of a kernel."""

    target: Target
    schedule: Schedule
    overlapping: tuple[int, ...] = ()
    unbounded: tuple[Source, ...] = ()
    """The integers of a launch that are too large for the kernel's usual limits."""
    reserve: int = 0
    allow_spills: bool = False
    clusters: bool = True
    """Whether what is to run the kernel can run a cluster. The simulator can, with any version of Triton."""
    frugal: bool = False
    """Whether to prefetch only the tiles that need shared memory anyway, of those that are addressed by pointers."""
    residents: int = MOST_RESIDENTS
    """The most CTAs that may share an SM."""
    may_shrink: bool = True
    """Whether a kernel that does not fit gets a smaller schedule, or is an error."""

    @property
    def for_back_end(self) -> "Options":
        return replace(self, clusters=CLUSTERS) if self.schedule.ctas > 1 else self


@dataclass(frozen=True)
class Lowered:
    kernel: KernelOp
    options: Options
    remarks: list[Remark]


def kernel_of(module: ModuleOp) -> KernelOp:
    kernel = module.body.block.first_op
    assert isinstance(kernel, KernelOp)
    return kernel


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """IR is many small objects. With PyTorch loaded, Python's collector would take a third of a compilation."""
    if not gc.isenabled():  # the program or another thread has paused it, and is the one to resume it
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def run_pipeline(
    imported: ModuleOp, options: Options, observe: Callable[[str, ModuleOp], None] | None = None
) -> Lowered:
    """Lower a copy of the module. `observe` sees it, verified, as imported and after each pass."""
    module, context, verified = imported.clone(), make_context(), Changes()
    passes = pipeline(**{name: value for name, value in vars(options).items() if name != "may_shrink"})
    with collect_remarks() as remarks, tidying_only_changes(), paused_collector():
        for step in [None, *passes]:
            if step:
                step.apply(context, module)
            if observe:
                if not verified.is_settled(module):
                    module.verify()
                    verified.settle(module)
                observe(step.name if step else IMPORTED, module)
    return Lowered(kernel_of(module), options, remarks)


def _smaller(options: Options) -> Options | None:
    schedule = options.schedule
    if options.target.tensor_columns:
        if schedule.ctas > 1:
            return replace(options, schedule=replace(schedule, ctas=1))
        if schedule.consumers > 1:
            return replace(options, schedule=replace(schedule, consumers=1))
    elif schedule.softmax == "optimistic":
        return replace(options, schedule=replace(schedule, softmax="lazy"))
    if schedule.interleave:
        return replace(options, schedule=replace(schedule, interleave=False))
    return None if options.allow_spills else replace(options, allow_spills=True)


def _has_pointers(module: ModuleOp) -> bool:
    return any(isinstance(op, LoadOp | StoreOp) for op in module.walk())


def lower(imported: ModuleOp, options: Options) -> Lowered:
    try:
        return run_pipeline(imported, options)
    except ResourceError as error:
        if isinstance(error, SharedMemoryError) and not options.frugal and _has_pointers(imported):
            return lower(imported, replace(options, frugal=True))
        if not options.may_shrink or (smaller := _smaller(options)) is None:
            raise
        try:
            lowered = lower(imported, smaller)
        except ResourceError:
            raise
        except UnsupportedError:  # the kernel has a form that only the larger schedule takes
            raise error from None
        note = f"{error.message}, so the schedule shrinks to: {smaller.schedule}"
        lowered.remarks.insert(0, Remark("driver", error.where, False, note))
        return lowered
