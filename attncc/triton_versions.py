"""All that differs between the versions of Triton that attncc works with. PyTorch pins its user's version."""

import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import triton
from triton._C.libtriton import llvm  # pyright: ignore[reportMissingImports]

TESTED = ((3, 6), (3, 7), (3, 8), (3, 9))
VERSION = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))

if VERSION not in TESTED:
    _oldest, _newest = (".".join(map(str, version)) for version in (TESTED[0], TESTED[-1]))
    _tested = f"attncc is tested with Triton {_oldest} to {_newest}"
    if TESTED[0] > VERSION:
        raise ImportError(f"{_tested}, and cannot work with {triton.__version__}: upgrade PyTorch, which pins it")
    warnings.warn(f"{_tested}, and Triton {triton.__version__} is untested", stacklevel=2)

# Gluon's names.
BARRIER = "gl.barrier" if VERSION >= (3, 7) else "gl.thread_barrier"
BOX_LOAD = "tma.async_load" if VERSION >= (3, 8) else "tma.async_copy_global_to_shared"
BOX_STORE = "tma.async_store" if VERSION >= (3, 8) else "tma.async_copy_shared_to_global"
BOX_ADD = "tma.async_atomic_add" if VERSION >= (3, 8) else "reduce_add"
GATHER = "async_copy.async_load" if VERSION >= (3, 8) else "async_copy.async_copy_global_to_shared"
REINTERPRET = "reinterpret" if VERSION >= (3, 9) else "_reinterpret"
REINTERPRETS_SLICES = VERSION != (3, 8)
"""Whether a slice of tensor memory can take another type. If not, the whole takes it, and is sliced afterwards."""

CLUSTERS = VERSION >= (3, 8)
"""Whether two CTAs can share matmuls. Earlier, some warps of a kernel with roles miss the cluster's barriers."""

PTXAS_FLAGS = ("--regAllocOptLevel=2",) if VERSION >= (3, 7) else ()
"""Triton passes this to avoid a fault in the ptxas of CUDA 13."""

BARRIER_OP = "ttg.barrier" if VERSION >= (3, 7) else "gpu.barrier"
"""What `tl.debug_barrier` is in TTIR."""

DESCRIPTORS_MAY_ROUND = VERSION >= (3, 7)
"""Whether a descriptor that has become a pointer has one more parameter, which tells whether it rounds to tf32."""

FIRST_COLUMN = 1 if VERSION >= (3, 8) else 0
"""The number that a location in TTIR gives to the start of a line."""


def with_tensor_boxes(ttir: str) -> str:
    """TTIR in which a descriptor's box is a tensor type, as it was before 3.8."""
    return re.sub(r"(?<=!tt\.tensordesc<)(\d\w+)", r"tensor<\1>", ttir)


def definition_place(function: Any) -> tuple[str, int]:
    """The file and the line of a `JITFunction`'s `def`."""
    if VERSION >= (3, 8):
        return function.file_name, function.def_file_line_number
    return triton.runtime.jit.get_jit_fn_file_line(function)  # pyright: ignore[reportAttributeAccessIssue]


def _meet_before_allocating(ptx: str) -> str:
    """Two CTAs allocate tensor memory together, so both must have started. 3.9 has this barrier itself.

    The allocation comes before the roles part, where all threads pass.
    """
    barrier = "barrier.cluster.arrive.aligned;\n\tbarrier.cluster.wait.aligned;\n\t"
    return re.sub(r"(?=@%p\d+ tcgen05\.alloc\.cta_group::2)", barrier, ptx)


def make_ptx(backend: Any, llvm_ir: str, metadata: dict[str, Any], options: Any, capability: int) -> str:
    """Triton's stage of that name, for a kernel with roles.

    LLVM's machine CSE moves what the roles have in common ahead of them all, where it stays live. In 3.9 that spills,
    and a flag can turn the pass off for one compilation. Earlier, a flag would hold for the rest of the process.
    """
    if VERSION != (3, 9):
        ptx = backend.make_ptx(llvm_ir, metadata, options, capability)
        return _meet_before_allocating(ptx) if VERSION == (3, 8) else ptx
    nvidia: Any = sys.modules[backend.__module__]
    chip, flags = nvidia.sm_arch_from_capability(capability), [*nvidia.get_llvm_flags(), "disable-machine-cse"]
    features, version = (
        nvidia.get_features(options, capability),
        nvidia.get_ptx_version_from_options(options, capability),
    )
    ptx = llvm.translate_to_asm(llvm_ir, "nvptx64-nvidia-cuda", chip, features, flags, True, False, False)
    metadata["name"] = re.findall(r"\.entry (\w+)", ptx)[0]
    return re.sub(r"\.version .*\n\.target .*", f".version {version / 10}\n.target {chip}", ptx, count=1)


def rounds_on_load(argument: Any) -> bool:
    """Whether it is a descriptor that asks the copy engine to round, which newer ones can."""
    return getattr(argument, "round_f32_to_tf32", False)


_LOC = re.compile(r"\.loc\s+(\d+ \d+ \d+)(?:,.*inlined_at (\d+ \d+ \d+))?[ \t]*//(.*)")


def replace_locations(ptx: str, file: str, directive: Callable[[tuple[int, ...]], str]) -> str:
    """Replace each `.loc`, given its stack of inlined calls as lines of `file`, outermost first.

    Up to 3.7 a comment has the whole stack. Later it has one frame, and the `.loc` names an earlier one as its caller.
    """
    frame, stacks = re.compile(rf"{re.escape(file)}:(\d+)"), dict[str, tuple[int, ...]]()

    def replace(loc: re.Match[str]) -> str:
        stacks[loc[1]] = (*stacks.get(loc[2], ()), *map(int, reversed(frame.findall(loc[3]))))
        return directive(stacks[loc[1]])

    return _LOC.sub(replace, ptx)
