"""A kernel compiled for one specialisation of its arguments. Each stage is worked out when it is first needed."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp

from attncc.abi import Binary, Limits
from attncc.driver.lowering import Lowered, Options, kernel_of, lower, paused_collector, run_pipeline
from attncc.driver.report import Report
from attncc.emitter.backend import assemble, disassemble
from attncc.emitter.gluon import emit_gluon
from attncc.errors import AttnccError, ResourceError, UnsupportedError
from attncc.frontend import limits, promises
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
    """The result of `kernel.compile`."""

    def __init__(self, trace: Trace, options: Options, names: Sequence[str]):
        self.trace, self.options, self._names = trace, options, names
        self.limits = Limits(())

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

    def prepare(self, assemble: bool) -> None:
        """Do now what a launch needs. The simulator needs no cubin."""
        try:
            self.limits = Limits(self._built.binary.limits if assemble else self.lowered.kernel.limit_sources)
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
        return frozenset(range(len(self._names))) if ANYWHERE in written else written

    @functools.cached_property
    def launcher(self) -> Launcher:
        return Launcher(self._built.binary, self._built.cubin, self._names)

    @property
    def _identity(self) -> tuple[object, ...]:
        """The trace stands for the source, its helpers, closures and globals, and the argument types."""
        return self.trace, self.options

    @functools.cached_property
    def _built(self) -> Built:
        self._set_options(self.options.for_back_end)
        key = cache.key_for(*self._identity)
        if record := cache.load(key):
            built = records.decode(Built, record)
            self._set_options(replace(self.options, reserve=built.reserve))
            return built
        with paused_collector():
            built = self._build()
        cache.store(key, records.encode(built))
        return built

    def _build(self) -> Built:
        """The passes can only estimate the scratch memory that Triton adds, so a kernel may need a second try."""
        lowered, target = self.lowered, self.options.target
        module = emit_gluon(lowered.kernel)
        assembly = assemble(module, lowered.kernel, target)
        report = Report.of(lowered, assembly)
        if assembly.binary.shared_bytes <= target.shared_bytes:
            return Built(module.text, assembly.ptx, assembly.cubin, assembly.binary, report, self.options.reserve)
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
