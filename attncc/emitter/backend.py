"""Triton's back end and ptxas, stage by stage: `triton.compile` would hash all of Triton, and keep a second cache.

Triton's front end is Python, and changes the process's filters of warnings as it goes, so it stays on the caller's
thread. The stages after it release the GIL. They are returned as a `Job`, which may run on any thread.
"""

import contextlib
import linecache
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import triton
from triton import knobs
from triton.backends.nvidia.compiler import get_ptxas
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from xdsl.dialects.builtin import AnyFloat, IntegerType

from attncc.abi import Binary, Parameter, Source, TensorMapFormat
from attncc.dialects.control import find, inputs_of
from attncc.dialects.hw import MmaOp
from attncc.dialects.pipe import RoleOp, roles_of
from attncc.dialects.syntax import from_attribute, source_line
from attncc.dialects.tile import AssertOp, KernelOp
from attncc.dialects.types import DescriptorType, PointerType, element_bytes, numpy_type, shape_of
from attncc.emitter import descriptors_as_pointers
from attncc.emitter.background import in_background
from attncc.emitter.carried_bounds import keep_carried_bounds
from attncc.emitter.dropped_matmuls import drops_used_matmuls
from attncc.emitter.gluon import GluonModule
from attncc.emitter.lines import relocate
from attncc.emitter.plain import TritonModule, emit_triton
from attncc.emitter.ptx_edits import awaiting_earlier_kernels, evicting_first, with_base_in_each_role
from attncc.emitter.spelling import SWIZZLES
from attncc.emitter.spills import early_reload
from attncc.errors import ResourceError, SourceLine, UnsupportedError
from attncc.frontend.trace import OPTIONS, Trace, backend_for, build_module
from attncc.schedule import Schedule
from attncc.target import Target
from attncc.triton_versions import PTXAS_FLAGS, make_ptx

_HARMLESS_SPILLS = 64
_USUAL = Schedule()

_OWN_SCALARS = 10
"""About how many registers a role needs for its counters and addresses."""


def _spilled_bytes(log: str) -> int:
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


@dataclass(frozen=True)
class Assembly:
    gluon: str
    """The source that attncc wrote: Gluon, or plain Triton for a kernel that is not scheduled."""
    ptx: str
    cubin: bytes
    log: str
    """What ptxas said."""
    binary: Binary

    @property
    def spilled_bytes(self) -> int:
        return _spilled_bytes(self.log)

    @property
    def serialised(self) -> bool:
        """Whether ptxas gave up on overlapping the matmuls."""
        return "serialized" in self.log

    @property
    def lacks_registers(self) -> bool:
        """Whether ptxas spilled more than a few scalars, or serialised the matmuls for want of registers."""
        return self.spilled_bytes > _HARMLESS_SPILLS or "insufficient register" in self.log


Job = Callable[[], Assembly]
"""What remains of a compilation after Triton's front end. It can be run once."""

_NO_WGMMA, _CHOOSING_MATMULS = "DISABLE_MMA_V3", threading.Lock()

_ON_OTHER_GPUS = {"num_warps": 8, "enable_fp_fusion": False}
"""Defaults that suit a kernel which was written for attncc. Its tiles are large. And its softmax would overflow at
large scores, if the product that gave a row's maximum were fused with the subtraction of that maximum."""

_WRITING_PTX = threading.Lock()
"""That stage is steered by flags of LLVM's, which belong to the whole process."""


def _load(module: GluonModule | TritonModule) -> Any:
    """Triton reads a function's source through `inspect`, which looks in `linecache`."""
    file = module.file
    linecache.cache[file] = (len(module.text), None, module.text.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"__name__": Path(file).stem}
    exec(compile(module.text, file, "exec"), scope)
    return scope[module.entry]


def _run_tool(tool: Any, arguments: list[str], source: Path, content: bytes) -> subprocess.CompletedProcess[str]:
    source.write_bytes(content)
    return subprocess.run([tool.path, *arguments, str(source)], capture_output=True, text=True, check=False)


def run_ptxas(ptx: str, target: Target) -> tuple[bytes, str]:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        arguments = ["-lineinfo", "-v", *PTXAS_FLAGS, f"--gpu-name=sm_{target.capability}a", "-o", str(cubin)]
        done = _run_tool(get_ptxas(target.capability), arguments, Path(folder, "kernel.ptx"), ptx.encode())
        if done.returncode:
            raise RuntimeError(done.stderr.replace(f"{folder}/", ""))
        return cubin.read_bytes(), done.stderr


def disassemble(cubin: bytes, with_lines: bool = False) -> str:
    tool = (knobs.nvidia.nvdisasm, ["-c", "-g", "-hex"]) if with_lines else (knobs.nvidia.cuobjdump, ["-sass"])
    with tempfile.TemporaryDirectory() as folder:
        return _run_tool(*tool, Path(folder, "kernel.cubin"), cubin).stdout


def _descriptor(source: Source, meta: dict[str, Any]) -> Parameter:
    element, l2_fetch = TMA_DTYPE_DEVICE_TO_HOST[meta["elem_type"]], meta.get("l2_fetch", _USUAL.l2_fetch)
    form = TensorMapFormat(tuple(meta["block_size"]), element, meta["elem_size"], meta["swizzle"], l2_fetch)
    return Parameter(source, "descriptor", form)


def scalar_kind(short_name: str) -> str:
    """NumPy's name for a type in Triton's signatures."""
    stem, bits = short_name.rstrip("0123456789"), short_name.lstrip("bfipu")
    return "bool" if bits == "1" else {"i": "int", "u": "uint", "fp": "float", "bf": "bfloat"}[stem] + bits


def parameters_of(kernel: KernelOp, tensor_maps: list[dict[str, Any]] | None) -> tuple[Parameter, ...]:
    """Without `tensor_maps`, descriptors have become pointers."""
    parameters, maps = [], iter(tensor_maps or ())
    for value in kernel.body.block.args:
        if isinstance(value.type, DescriptorType) and not tensor_maps:
            parameters += descriptors_as_pointers.parameters(kernel.source(value), len(shape_of(value)))
        elif isinstance(value.type, DescriptorType):
            parameters.append(_descriptor(kernel.source(value), next(maps)))
        else:
            kind = "pointer" if isinstance(value.type, PointerType) else numpy_type(value).name
            parameters.append(Parameter(kernel.source(value), kind))
    return tuple(parameters)


def _stock_parameters(trace: Trace, tensor_maps: list[dict[str, Any]] | None) -> Iterator[Parameter]:
    maps = iter(tensor_maps or ())
    for index, type_ in enumerate(trace.argument_types):
        if type_.startswith("tensordesc") and not tensor_maps:
            yield from descriptors_as_pointers.parameters(("arg", index), type_.count(",") + 1)
        elif type_.startswith("tensordesc"):
            yield _descriptor(("arg", index), next(maps))
        elif type_ != "constexpr":
            yield Parameter(("arg", index), "pointer" if type_.startswith("*") else scalar_kind(type_))


def _binary(metadata: dict[str, Any], target: Target, parameters: Iterable[Parameter]) -> Binary:
    return Binary(
        metadata["name"],
        target.capability,
        32 * metadata["num_warps"],
        metadata["shared"],
        tuple(parameters),
        metadata["num_ctas"],
        cooperative=metadata["launch_cooperative_grid"],
        scratch_bytes=metadata["global_scratch_size"] or 0,
        starts_early=metadata["launch_pdl"],
    )


def _divisibility(divisors: Sequence[int]) -> dict[tuple[int], Any]:
    """The divisors of a function's parameters, as Triton's attributes."""
    return {(index,): [["tt.divisibility", n]] for index, n in enumerate(divisors) if n > 1}


def _read_gluon(module: GluonModule, target: Target) -> tuple[Any, Any]:
    """Triton's first IR, and its options."""
    options = backend_for(target).parse_options(module.options | OPTIONS)
    source = GluonASTSource(_load(module), module.signature, {}, _divisibility(module.divisors))
    return build_module(source, target, options), options


def _lower_to_ptx(ir: Any, options: Any, target: Target) -> tuple[str, dict[str, Any]]:
    backend, capability, metadata = backend_for(target), target.capability, dict(vars(options))
    ir = backend.make_llir(backend.gluon_to_ttgir(ir, metadata, options, capability), metadata, options, capability)
    with _WRITING_PTX:
        return make_ptx(backend, ir, metadata, options, capability), metadata


def to_ptx(module: GluonModule, target: Target) -> tuple[str, dict[str, Any]]:
    """The PTX, and Triton's metadata."""
    return _lower_to_ptx(*_read_gluon(module, target), target)


def _check_reloads(kernel: KernelOp, cubin: bytes) -> None:
    """Disassembling is slow, so only kernels with a matmul operand that is too narrow to swizzle are checked."""
    matmuls = find(kernel, MmaOp)
    narrow = next((op for op in matmuls if shape_of(op.b)[-1] * element_bytes(op.b) < min(SWIZZLES)), None)
    if narrow and (instruction := early_reload(disassemble(cubin))):
        message = f"ptxas has miscompiled this matmul: `{instruction}` reads a register that nothing has written"
        raise UnsupportedError(message, source_line(narrow), "give its right operand at least 16 columns")


def _check_matmuls_kept(kernel: KernelOp, ptx: str, cubin: bytes, target: Target) -> None:
    matmuls = find(kernel, MmaOp)
    if matmuls and drops_used_matmuls(ptx, cubin, lambda probe: run_ptxas(probe, target)[0]):
        message = "ptxas has miscompiled this kernel: it has dropped a matmul whose result is used"
        way_out = "do the arithmetic on a product's bits after the last matmul that adds to it"
        raise UnsupportedError(message, source_line(matmuls[0]), way_out)


@contextlib.contextmanager
def _explaining_refusals(kernel: KernelOp) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, triton.CompilationError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(getattr(cause, "error_message", None) or cause).strip().splitlines()[0]
        way_out = "check any inline assembly; otherwise this is a limit of attncc, and @triton.jit will compile it"
        raise UnsupportedError(
            f"Triton's back end refused the scheduled kernel: {reason}", source_line(kernel), way_out
        ) from error


def _is_crowded(role: RoleOp) -> bool:
    """Whether the scalars that a role is given leave it too few registers for its own."""
    scalars = {value for value in inputs_of(role) if isinstance(value.type, IntegerType | AnyFloat)}
    return role.registers is not None and len(scalars) + _OWN_SCALARS > role.registers.value.data


def _assemble_roles(ptx: str, kernel: KernelOp, target: Target) -> tuple[str, bytes, str]:
    """The PTX, the cubin and ptxas's log. If it spills, each role takes the base of shared memory for itself.

    A kernel that has registers to spare is up to 1% faster without that. So it takes a second run of ptxas, which
    starts beside the first if a spill is likely.
    """

    def with_own_bases() -> tuple[str, bytes, str]:
        edited = with_base_in_each_role(ptx)
        return edited, *run_ptxas(edited, target)

    is_likely = any(map(_is_crowded, roles_of(kernel)))
    second_run = in_background(with_own_bases).result if is_likely else with_own_bases
    cubin, log = run_ptxas(ptx, target)
    return second_run() if _spilled_bytes(log) else (ptx, cubin, log)


def gluon_job(module: GluonModule, kernel: KernelOp, target: Target, schedule: Schedule = _USUAL) -> Job:
    """Run Triton's front end on the Gluon of a lowered kernel. Gluon cannot say what the schedule asks of L2."""
    with _explaining_refusals(kernel):
        ir, options = _read_gluon(module, target)

    def assemble() -> Assembly:
        with _explaining_refusals(kernel):
            ptx, metadata = _lower_to_ptx(ir, options, target)
            ptx = relocate(ptx, module, lambda op: source_line(op or kernel) or SourceLine(module.file, 0))
            ptx = evicting_first(ptx) if schedule.evict_first else ptx
            ptx, cubin, log = _assemble_roles(ptx, kernel, target)
        _check_reloads(kernel, cubin)
        _check_matmuls_kept(kernel, ptx, cubin, target)
        tensor_maps = [meta | {"l2_fetch": schedule.l2_fetch} for meta in metadata["tensordesc_meta"]]
        binary = _binary(metadata, target, parameters_of(kernel, tensor_maps))
        binary = replace(binary, limits=kernel.limit_sources, residents=kernel.ctas_per_sm)
        if (axis := kernel.properties.get("cluster")) is not None:
            binary = replace(binary, cluster_axis=from_attribute(axis))
        return Assembly(module.text, ptx, cubin, log, binary)

    return assemble


def _check_fit(metadata: dict[str, Any], target: Target) -> None:
    for needed, limit, unit in (
        (metadata["shared"], target.shared_bytes, "bytes of shared memory"),
        (metadata["tmem_size"] or 0, target.tensor_columns, "columns of tensor memory"),
    ):
        if needed > limit:
            message = f"stock Triton needs {needed} {unit}, and {target.name} has {limit}"
            raise ResourceError(message, way_out="shrink the tiles, or lower num_stages")


@contextlib.contextmanager
def _choosing_matmuls(asynchronous: bool) -> Iterator[None]:
    """Triton's only switch for sm90's asynchronous matmuls is in the environment, which all threads share."""
    with _CHOOSING_MATMULS:
        is_changed = not asynchronous and _NO_WGMMA not in os.environ
        if is_changed:
            os.environ[_NO_WGMMA] = "1"
        try:
            yield
        finally:
            if is_changed:
                del os.environ[_NO_WGMMA]


def _stock_stages(
    source: ASTSource, target: Target, hints: Mapping[str, Any], asynchronous: bool = True
) -> Callable[[], tuple[str, bytes, dict[str, Any]]]:
    """Run Triton's front end. The rest of its stages give the PTX, the cubin and the metadata."""
    backend, stages = backend_for(target), dict[str, Any]()
    defaults = {"enable_fp_fusion": knobs.language.default_fp_fusion, "debug": knobs.runtime.debug}
    if not target.is_scheduled:
        defaults, hints = defaults | _ON_OTHER_GPUS, {**hints, "launch_pdl": False}
    options = backend.parse_options(defaults | dict(hints))
    backend.add_stages(stages, options, source.language)
    if not target.is_scheduled:
        stages["ttir"] = lambda ir, metadata: descriptors_as_pointers.first_stage(ir, backend, metadata, options)
    ir = build_module(source, target, options)

    def finish() -> tuple[str, bytes, dict[str, Any]]:
        metadata = dict(vars(options))
        keep_carried_bounds(code := stages["ttir"](ir, metadata))
        with _choosing_matmuls(asynchronous):
            code = stages["ttgir"](code, metadata)
        code = stages["llir"](code, metadata)
        _check_fit(metadata, target)
        with _WRITING_PTX:
            ptx = stages["ptx"](code, metadata)
        if options.launch_pdl:
            ptx = awaiting_earlier_kernels(ptx)
        return ptx, stages["cubin"](ptx, metadata), metadata

    return finish


def stock_job(source: ASTSource, trace: Trace, target: Target, hints: Mapping[str, Any]) -> Job:
    """Run Triton's front end on a kernel as it is written. The job gives what `triton.jit` would make of it."""
    finish = _stock_stages(source, target, hints)

    def assemble() -> Assembly:
        ptx, cubin, metadata = finish()
        binary = _binary(metadata, target, _stock_parameters(trace, metadata["tensordesc_meta"]))
        return Assembly("", ptx, cubin, "", binary)

    return assemble


def plain_source(module: TritonModule) -> ASTSource:
    """The module's kernel, as Triton's compiler takes it."""
    return ASTSource(_load(module), module.signature, {}, _divisibility(module.divisors))


def plain_job(kernel: KernelOp, target: Target, hints: Mapping[str, Any], asynchronous: bool = True) -> Job:
    """Write a kernel that is not scheduled as plain Triton, and run Triton's front end on that.

    The kernel checks its own assertions, whatever the hints, and no others: its integers may be meant to wrap around.
    """
    module, checks = emit_triton(kernel), {"debug": bool(find(kernel, AssertOp)), "sanitize_overflow": False}
    finish = _stock_stages(plain_source(module), target, {**hints, **checks}, asynchronous)

    def assemble() -> Assembly:
        ptx, cubin, metadata = finish()
        binary = _binary(metadata, target, parameters_of(kernel, metadata["tensordesc_meta"]))
        return Assembly(module.text, ptx, cubin, "", replace(binary, limits=kernel.limit_sources))

    return assemble
