"""A kernel compiled for one specialisation of its arguments. Each stage is worked out when it is first needed."""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp

from attncc.abi import Binary, Limits
from attncc.driver import progress
from attncc.driver.lowering import Lowered, Options, kernel_of, lower, paused_collector, run_pipeline
from attncc.driver.report import Report
from attncc.emitter.backend import Assembly, Job, disassemble, gluon_job
from attncc.emitter.background import in_background
from attncc.emitter.gluon import emit_gluon
from attncc.errors import AttnccError, ResourceError, UnsupportedError
from attncc.frontend import limits, promises
from attncc.frontend.accesses import Accesses, accesses_of
from attncc.frontend.importer import import_kernel
from attncc.frontend.trace import Trace
from attncc.passes.analysis.memory import ANYWHERE, written_arguments
from attncc.runtime import cache, records
from attncc.runtime.launcher import Launcher


@dataclass(frozen=True)
class Built:
    """What the disk cache keeps."""

    gluon: str
    ptx: str
    cubin: bytes
    binary: Binary
    report: Report
    reserve: int


class CompiledKernel:
    """The result of `kernel.compile`. The members from `gluon` to `ir` are for users, and the rest for attncc."""

    is_scheduled = True

    def __init__(self, name: str, trace: Trace, options: Options, parameters: Sequence[str]):
        self.name, self.trace, self.options = name, trace, options
        self.limits = Limits(())
        """On the integers of a launch. They are known after `prepare`."""
        self._parameters = parameters
        self._started: Future[Assembly] | None = None

    @property
    def gluon(self) -> str:
        """A Python module that runs on Triton alone."""
        return self._built.gluon

    @property
    def ptx(self) -> str:
        return self._built.ptx

    @property
    def cubin(self) -> bytes:
        return self._built.cubin

    @property
    def sass(self) -> str:
        return disassemble(self.cubin)

    @property
    def report(self) -> Report:
        return self._built.report

    @property
    def ttir(self) -> str:
        """What Triton's front end gave."""
        return self.trace.ttir

    @functools.cached_property
    def ir(self) -> dict[str, str]:
        """The IR as imported and after each pass, in order, by the name of the pass."""
        stages: dict[str, str] = {}
        run_pipeline(self.imported, self.lowered.options, lambda name, module: stages.update({name: f"{module!s}\n"}))
        return stages

    def start(self) -> bool:
        """Run the passes now, and leave the back end running. Returns False if the disk cache makes that needless."""
        if self._load() is not None:
            return False
        # After a failure, `prepare` does the work again and says what is wrong.
        with contextlib.suppress(Exception), progress.compiling(self.name), paused_collector():
            self._started = in_background(self._job())
        return True

    def prepare(self, assemble: bool) -> None:
        """Do now what a launch needs. The simulator needs no cubin."""
        try:
            with progress.compiling(self.name):
                self.limits = Limits(self.binary.limits if assemble else self.lowered.kernel.limit_sources)
        except (AttnccError, OSError, Warning):
            raise
        except Exception as error:
            message = f"attncc failed on this kernel with {type(error).__name__}, which is a fault of its own"
            raise UnsupportedError(
                message, way_out="report it with the kernel, and use @triton.jit meanwhile"
            ) from error

    @functools.cached_property
    def imported(self) -> ModuleOp:
        return import_kernel(self.trace)

    @functools.cached_property
    def lowered(self) -> Lowered:
        limits.check_length(self.trace)
        limits.check_tiles(self.imported)
        promises.check_ops(self.imported, self.options.target)
        return lower(self.imported, self.options)

    @functools.cached_property
    def written(self) -> frozenset[int]:
        """The arguments that the kernel may write."""
        written = written_arguments(kernel_of(self.imported))
        return frozenset(range(len(self._parameters))) if ANYWHERE in written else written

    @functools.cached_property
    def accesses(self) -> Accesses:
        return accesses_of(self.trace)

    @property
    def binary(self) -> Binary:
        """How the cubin is launched."""
        return self._built.binary

    @functools.cached_property
    def launcher(self) -> Launcher:
        return Launcher(self.binary, self._built.cubin, self._parameters)

    @property
    def _identity(self) -> tuple[object, ...]:
        """The trace stands for the source, its helpers, closures and globals, and the argument types."""
        return self.trace, self.options

    def _load(self) -> Built | None:
        """Settle the options for the back end, and look in the disk cache."""
        self._set_options(self.options.for_back_end)
        record = cache.load(self._cache_key)
        return records.decode(Built, record) if record else None

    @functools.cached_property
    def _cache_key(self) -> str:
        """It is of the options that were asked for, before any second try."""
        return cache.key_for(*self._identity)

    @functools.cached_property
    def _built(self) -> Built:
        if built := self._load():
            self._set_options(replace(self.options, reserve=built.reserve, residents=built.binary.residents))
            return built
        with progress.compiling(self.name), paused_collector():
            built = self._build()
        cache.store(self._cache_key, records.encode(built))
        return built

    def _job(self) -> Job:
        """Do the part of the compilation that is Python, and return the rest."""
        kernel = self.lowered.kernel
        return gluon_job(emit_gluon(kernel), kernel, self.options.target, self.options.schedule)

    def _assemble(self) -> Assembly:
        """Wait for the back end if `start` has left it running, and otherwise run it."""
        started, self._started = self._started, None
        return started.result() if started else self._job()()

    def _build(self) -> Built:
        """The passes can only estimate registers, and the memory that Triton adds, so a kernel may need another try."""
        assembly, target = self._assemble(), self.options.target
        if assembly.binary.residents > 1 and assembly.lacks_registers:
            self._set_options(replace(self.options, residents=assembly.binary.residents - 1))
            return self._build()
        report = Report.of(self.lowered, assembly)
        if assembly.binary.shared_bytes <= target.shared_by(assembly.binary.residents).shared_bytes:
            return Built(assembly.gluon, assembly.ptx, assembly.cubin, assembly.binary, report, self.options.reserve)
        scratch = assembly.binary.shared_bytes - sum(channel.bytes for channel in report.channels)
        if scratch <= self.options.reserve:
            needs = f"the kernel needs {assembly.binary.shared_bytes} bytes of shared memory"
            raise ResourceError(f"{needs}, and {target.name} has {target.shared_bytes}", way_out="shrink the tiles")
        self._set_options(replace(self.options, reserve=scratch))
        return self._build()

    def _set_options(self, options: Options) -> None:
        if options != self.options:
            self.options = options
            vars(self).pop("lowered", None)
