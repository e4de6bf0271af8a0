"""Run Triton's front end, and return its IR as text in MLIR's generic form."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import ir, native_specialize_impl  # pyright: ignore[reportMissingImports]
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.jit import JITFunction, create_function_from_signature

from attncc.errors import CompileError, SourceLine
from attncc.target import SM90, Target
from attncc.triton_versions import definition_place

TRITON_HOME = f"{Path(triton.__file__).parent}/"
SENTINEL = "attncc.sentinel"
OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}
"""Triton's options, where ours do not follow its defaults."""


class _StaticAssertionError(CompileError, CompileTimeAssertionFailure):
    """`triton.autotune` skips a configuration that raises Triton's own error."""


@functools.cache
def backend_for(target: Target) -> Any:
    return make_backend(GPUTarget("cuda", target.capability, 32))


def build_module(source: ASTSource, target: Target, options: Any) -> Any:
    """Triton's first IR for a Triton or Gluon function."""
    backend, context = backend_for(target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(options)
    return source.make_ir(backend.target, options, generators, backend.get_module_map(), context)


def flattened(values: Any) -> Iterator[Any]:
    """The leaves of nested tuples. A kernel's arguments are numbered in this order."""
    for value in values:
        if isinstance(value, tuple):
            yield from flattened(value)
        else:
            yield value


def binder_for(function: JITFunction, target: Target) -> Callable[..., Any]:
    """Triton's binder of arguments, but with `do_not_specialize` reaching into tuples, where Triton ignores it."""
    backend = backend_for(target)
    bind = create_function_from_signature(function.signature, function.params, backend)
    exempt = [param for param in function.params if param.do_not_specialize and not param.is_constexpr]

    def unspecialised(value: Any) -> tuple[Any, Any]:
        if not isinstance(value, tuple):
            return native_specialize_impl(backend, value, False, False, False)
        parts = [unspecialised(item) for item in value]
        types, keys = ([part[side] for part in parts] for side in range(2))
        return (type(value)(*types) if hasattr(value, "_fields") else tuple(types)), tuple(keys)

    def binder(*args: Any, **kwargs: Any) -> Any:
        bound, specialisation, options = bind(*args, **kwargs)
        for param in exempt:
            if isinstance(bound[param.name], tuple):
                specialisation[param.num] = unspecialised(bound[param.name])
        return bound, specialisation, options

    return binder


@dataclass(frozen=True)
class Trace:
    """A kernel, specialised for the types of its arguments and for its constants."""

    ttir: str
    argument_types: tuple[str, ...]
    """Triton's name for the type of each argument."""


def definition_line(function: JITFunction) -> SourceLine:
    return SourceLine(*definition_place(function))


def specialise(function: JITFunction, target: Target, bound: Mapping[str, Any], specialisation: Any) -> ASTSource:
    _, *packed = function._pack_args(backend_for(target), dict(OPTIONS), bound, specialisation, {})
    return ASTSource(function, *packed)


def trace(source: ASTSource, target: Target, debug: bool = False) -> Trace:
    """Without `debug`, Triton leaves `tl.device_assert` out."""
    backend = backend_for(target)
    options = backend.parse_options(OPTIONS | {"debug": debug})
    try:
        # For an older chip, Triton would turn descriptors into pointers.
        module = backend.make_ttir(build_module(source, target, options), {}, options, SM90.capability)
    except CompilationError as error:
        raise _located(error, source.fn) from error
    # The bindings have no switch for the generic form, but MLIR uses it for a module that fails to verify.
    builder = ir.builder(module.context)
    invalid = builder.get_or_insert_function(module, SENTINEL, builder.get_function_ty([], []), "private", False)
    module.push_back(invalid)
    invalid.add_entry_block()
    return Trace(str(module), tuple(_argument_types(source)))


def _argument_types(source: ASTSource) -> Iterator[str]:
    """A tuple that is a constexpr has one type in the signature, but an argument for each of its leaves."""
    for index, type_ in enumerate(source.signature.values()):
        leaves = flattened([source.constants[index,] if type_ == "constexpr" else type_])
        yield from (type_ if type_ == "constexpr" else leaf for leaf in leaves)


def _located(error: CompilationError, function: JITFunction) -> CompileError:
    """Triton chains an error for each call level. Report the root cause, at the innermost line of the user's."""
    where, message, scope = definition_line(function), "", [function]
    cause: BaseException | None = error
    while cause is not None:
        if not isinstance(cause, CompilationError):
            message = str(cause) or type(cause).__name__
        else:
            message = re.sub(r"(?s)^\w+\((['\"])(.*)\1\)$", r"\2", cause.error_message or message)  # often a repr
            owner = next((candidate for candidate in scope if candidate.src == cause.src), None)
            if owner is not None and not (start := definition_line(owner)).file.startswith(TRITON_HOME):
                indent = len(start.text) - len(start.text.lstrip())
                line, column = getattr(cause.node, "lineno", 1), getattr(cause.node, "col_offset", 0)
                where = SourceLine(start.file, start.line + line - 1, column + indent)
                scope = [value for value in owner.get_capture_scope().values() if isinstance(value, JITFunction)]
        cause = cause.__cause__
    way_out = "this line is not valid Triton: correct it as you would under @triton.jit"
    if isinstance(error, CompileTimeAssertionFailure):
        return _StaticAssertionError(f"static assertion failed: {message}", where, "change the constants")
    return CompileError(message, where, way_out)
