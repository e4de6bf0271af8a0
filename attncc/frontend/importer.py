"""Translate Triton's IR into the `tile` dialect."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import scf
from xdsl.dialects.builtin import (
    DenseArrayBase,
    DenseIntOrFPElementsAttr,
    ModuleOp,
    UnitAttr,
    UnregisteredOp,
    f32,
    i1,
    i32,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from attncc.abi import Source
from attncc.dialects import tile
from attncc.dialects.builder import Builder, Values
from attncc.dialects.control import terminator
from attncc.dialects.functions import REDUCTIONS, WRAPPING, unwrapped
from attncc.dialects.syntax import from_attribute, source_line
from attncc.dialects.types import DescriptorType, element_of, is_fp8, is_integer, numpy_type, shape_of, shaped, tensor
from attncc.errors import UnsupportedError
from attncc.frontend.parse import parse_ttir
from attncc.frontend.trace import SENTINEL, Trace
from attncc.triton_versions import BARRIER_OP

_SPELLINGS = {
    **{name: f"arith.{name}f" for name in ("add", "sub", "mul")},
    **{WRAPPING[name]: f"arith.{name}i" for name in ("add", "sub", "mul")},
    WRAPPING["cast"]: "arith.trunci",
    "mulhi": "tt.mulhiui",
    "div": "arith.divsi arith.divf",
    "divu": "arith.divui",
    "div_rn": "tt.precise_divf",
    "rem": "arith.remsi arith.remf",
    "remu": "arith.remui",
    "min": "arith.minsi arith.minnumf",
    "max": "arith.maxsi arith.maxnumf",
    "minu": "arith.minui",
    "maxu": "arith.maxui",
    "min_nan": "arith.minimumf",
    "max_nan": "arith.maximumf",
    "and": "arith.andi",
    "or": "arith.ori",
    "xor": "arith.xori",
    "shl": "arith.shli",
    "shr": "arith.shrsi",
    "shru": "arith.shrui",
    "offset": "tt.addptr",
    "select": "arith.select",
    "abs": "math.absi math.absf",
    "sqrt_rn": "tt.precise_sqrt",
    "cast": "arith.extsi arith.extf arith.truncf arith.sitofp arith.fptosi tt.fp_to_fp",
    "castu": "arith.extui arith.uitofp arith.fptoui",
    "bitcast": "arith.bitcast tt.bitcast tt.int_to_ptr tt.ptr_to_int",
    **{name: f"math.{name}" for name in ("fma", "floor", "ceil", "sqrt", "rsqrt", "erf")},
    **{name: f"math.{name}" for name in ("exp", "exp2", "log", "log2", "sin", "cos")},
}
_ELEMENTWISE = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}

# Triton's enumerations, by value.
_INTEGER_PREDICATES = dict(enumerate(["eq", "ne", "lt", "le", "gt", "ge", "ltu", "leu", "gtu", "geu"]))
_FLOAT_PREDICATES = {1: "eq", 2: "gt", 3: "ge", 4: "lt", 5: "le", 13: "ne"}
_ATOMICS = dict(enumerate(["and", "or", "xor", "add", "add", "max", "min", "maxu", "minu", "exchange"], 1))
_ORDERINGS = dict(enumerate(["relaxed", "acquire", "release", "acq_rel"], 1))
_SCOPES = dict(enumerate(["gpu", "cta", "sys"], 1))
_BOX_REDUCTIONS = {1: "add"}
_ROUND_TO_NEAREST, _PAD_NAN = 1, 2


def name_of(op: Operation) -> str:
    return op.op_name.data if isinstance(op, UnregisteredOp) else op.name


def _property(op: Operation, name: str, default: object = None) -> Any:
    attribute = op.properties.get(name)
    if isinstance(attribute, DenseArrayBase):
        return tuple(attribute.iter_values())
    return default if attribute is None else from_attribute(attribute)


def _unsupported(op: Operation, what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not supported", source_line(op), "rewrite this line without it")


def _lookup(op: Operation, name: str, table: dict[int, str]) -> str:
    if _property(op, name) not in table:
        raise _unsupported(op, f"this form of `{name_of(op)}`")
    return table[_property(op, name)]


def _number(text: str, type_: Attribute) -> float:
    if text in ("true", "false"):
        return text == "true"
    if is_integer(type_):
        return int(text)
    dtype = numpy_type(type_)
    return float(np.array(int(text, 16), f"u{dtype.itemsize}").view(dtype)) if text.startswith("0x") else float(text)


@functools.lru_cache(maxsize=256)
def _always_reached(block: Block) -> tuple[Block, ...]:
    """The blocks on every path from `block` to a return, nearest first. Triton's branches never form a cycle."""
    paths = [_always_reached(successor) for successor in terminator(block).successors]
    return block, *(later for later in (paths[0] if paths else ()) if all(later in path for path in paths))


class _Importer:
    def __init__(self, functions: dict[str, Operation]):
        self.functions = functions
        self.values: dict[SSAValue, SSAValue] = {}

    def operands(self, op: Operation) -> list[SSAValue]:
        return [self.values[operand] for operand in op.operands]

    def bind(self, old: Sequence[SSAValue], new: Values) -> None:
        for before, after in zip(old, new, strict=True):
            self.values[before] = after
            if after.name_hint is None and before.name_hint and not re.fullmatch(r"arg\d+", before.name_hint):
                after.name_hint = before.name_hint

    def run(self, b: Builder, block: Block, arguments: Values, until: Block | None = None) -> Values:
        """Translate from `block` to a return, a yield or the start of `until`, and give what is passed to it."""
        if block is until:
            return arguments
        self.bind(block.args, arguments)
        *body, last = block.ops
        for op in body:
            b.location = op.location
            self.bind(op.results, self.translate(b, op))
            self.keep_hint(b, op)
        passed = self.operands(last)
        if name_of(last) == "cf.br":
            return self.run(b, last.successors[0], passed, until)
        if name_of(last) != "cf.cond_br":
            return passed
        # An early return: the arms become those of an `if`, up to where they meet again.
        meeting = next(iter(_always_reached(block)[1:]), None)
        split = 1 + _property(last, "operandSegmentSizes")[1]
        results = b.if_(
            passed[0],
            lambda arm: self.run(arm, last.successors[0], passed[1:split], meeting),
            lambda arm: self.run(arm, last.successors[1], passed[split:], meeting),
        )
        return self.run(b, meeting, results, until) if meeting else results

    def keep_hint(self, b: Builder, op: Operation) -> None:
        """Keep what `tl.multiple_of` promises of a scalar."""
        hint = op.attributes.get("tt.divisibility")
        if isinstance(hint, DenseIntOrFPElementsAttr) and len(op.results) == 1 and not shape_of(op.results[0]):
            value, divisor = self.values[op.results[0]], int(hint.get_values()[0])
            self.bind(op.results, [b.value(tile.AssumeOp, value.type, value, divisor=divisor)])

    def region(self, b: Builder, region: Region, end: type[Operation]) -> Block:
        inner = b.inside(*(region.block.arg_types if region.blocks else ()))
        inner.create(end, *(self.run(inner, region.block, inner.block.args) if region.blocks else ()))
        return inner.block

    def translate(self, b: Builder, op: Operation) -> Values:
        name, args = name_of(op), self.operands(op)
        if name == "arith.select" and isinstance(args[1].type, DescriptorType):
            return b.if_(args[0], lambda _: args[1:2], lambda _: args[2:])
        if name in _ELEMENTWISE:
            if _property(op, "rounding", _ROUND_TO_NEAREST) != _ROUND_TO_NEAREST:
                raise _unsupported(op, "rounding toward zero")
            return [b.map(_ELEMENTWISE[name], *args, to=element_of(op.results[0]))]
        if name in ("scf.for", "scf.if", "scf.while"):
            cls = {"scf.for": scf.ForOp, "scf.if": scf.IfOp, "scf.while": scf.WhileOp}[name]
            ends = (scf.ConditionOp, scf.YieldOp) if cls is scf.WhileOp else (scf.YieldOp,) * len(op.regions)
            blocks = [self.region(b, region, end) for region, end in zip(op.regions, ends, strict=True)]
            return b.create(cls, *args, types=op.result_types, blocks=blocks).results
        if name in ("tt.reduce", "tt.scan"):
            return self.combine(b, op, args)
        if name == "tt.call":
            callee = self.functions[str(op.properties["callee"]).lstrip("@").strip('"')].regions[0]
            return self.run(b, callee.blocks[0], args)
        if name not in _RULES:
            raise _unsupported(op, f"the operation `{name}`")
        made = _RULES[name](b, op, args)
        return [made] if isinstance(made, SSAValue) else made.results if isinstance(made, Operation) else made

    def combine(self, b: Builder, op: Operation, args: Values) -> Values:
        axis, block = _property(op, "axis"), op.regions[0].block
        *body, last = block.ops
        simple = len(body) == 1 and set(body[0].operands) == set(block.args) and body[0].results[0] in last.operands
        function = unwrapped(_ELEMENTWISE.get(name_of(body[0]), "")) if simple else None
        if name_of(op) == "tt.reduce" and function in REDUCTIONS:
            return [b.reduce(function, args[0], axis)]
        kind = "reduce" if name_of(op) == "tt.reduce" else "reverse_scan" if _property(op, "reverse") else "scan"
        blocks = [self.region(b, op.regions[0], tile.CombinedOp)]
        return b.create(tile.CombineOp, *args, types=op.result_types, blocks=blocks, kind=kind, axis=axis).results


def _range(b: Builder, op: Operation, _: Values) -> SSAValue:
    return b.add(b.value(tile.RangeOp, op.result_types[0]), _property(op, "start"))


def _clamp(b: Builder, op: Operation, args: Values) -> SSAValue:
    suffix = "_nan" if _property(op, "propagateNan") else ""
    return b.map(f"min{suffix}", b.map(f"max{suffix}", args[0], args[1]), args[2])


def _join(b: Builder, op: Operation, args: Values) -> SSAValue:
    rank = len(shape_of(args[0]))
    second = b.reshape(b.map("eq", b.value(tile.RangeOp, tensor(i32, [2])), 1), (1,) * rank + (2,))
    return b.select(second, *(b.expand(arg, rank) if rank else arg for arg in reversed(args)))


def _split(b: Builder, op: Operation, args: Values) -> Values:
    shape = shape_of(op.results[0])
    half = shaped(element_of(args[0]), (*shape, 1))
    return [b.reshape(b.value(tile.PieceOp, half, args[0], index=index), shape) for index in range(2)]


def _load(b: Builder, op: Operation, args: Values) -> SSAValue:
    if _property(op, "isVolatile"):
        raise _unsupported(op, "a volatile load")
    type_ = op.result_types[0]
    mask = args[1] if len(args) > 1 else b.constant(True, shaped(i1, shape_of(type_)))
    return b.value(tile.LoadOp, type_, args[0], mask, args[2] if len(args) > 2 else b.constant(0, type_))


def _atomic(b: Builder, op: Operation, args: Values) -> SSAValue:
    kind, ordering = _lookup(op, "atomic_rmw_op", _ATOMICS), _lookup(op, "sem", _ORDERINGS)
    scope = _lookup(op, "scope", _SCOPES)
    return b.value(tile.AtomicOp, op.result_types[0], *args, kind=kind, ordering=ordering, scope=scope)


def _compare_exchange(b: Builder, op: Operation, args: Values) -> SSAValue:
    """It always acquires. Under a weaker order, loads would need their cache modifiers, which are not imported."""
    ordering = "acq_rel" if _lookup(op, "sem", _ORDERINGS) in ("release", "acq_rel") else "acquire"
    (pointers, expected, value), scope = args, _lookup(op, "scope", _SCOPES)
    properties = {"kind": tile.COMPARE_EXCHANGE, "ordering": ordering, "scope": scope}
    return b.value(tile.AtomicOp, op.result_types[0], pointers, value, expected, **properties)


def _load_box(b: Builder, op: Operation, args: Values) -> SSAValue:
    matrix = b.value(tile.LoadBoxOp, tensor(element_of(args[0]), tile.box_as_matrix(args[0])), *args)
    return b.reshape(matrix, shape_of(op.results[0]))


def _store_box(b: Builder, op: Operation, args: Values) -> Operation:
    kind = _lookup(op, "kind", _BOX_REDUCTIONS) if name_of(op) == "tt.descriptor_reduce" else None
    return b.create(tile.StoreBoxOp, args[0], b.reshape(args[1], tile.box_as_matrix(args[0])), *args[2:], kind=kind)


def _assembly(b: Builder, op: Operation, args: Values) -> SSAValue:
    if not _property(op, "pure") or len(op.results) != 1 or not args:
        raise _unsupported(op, "inline assembly with side effects, several results or no operand")
    text, constraints, pack = (_property(op, name) for name in ("asm_string", "constraints", "packed_element"))
    return b.value(tile.AssemblyOp, op.result_types[0], *args, kind=text, constraints=constraints, pack=pack)


_TF32 = 0
"""Among Triton's precisions for a matmul."""


def _dot(b: Builder, op: Operation, args: Values) -> Operation:
    dot = b.create(tile.DotOp, *args, types=op.result_types)
    if is_fp8(dot.a) and _property(op, "maxNumImpreciseAcc", 0) <= dot.depth:
        dot.attributes[tile.SHORT_SUMS] = UnitAttr()
    dot.set_flags(precise=element_of(dot.a) == f32 and _property(op, "inputPrecision", None) != _TF32)
    return dot


def _libdevice(b: Builder, op: Operation, args: Values) -> SSAValue:
    if (symbol := _property(op, "symbol")) == "__nv_fmul_rn":
        return b.map("mul_rn", *args)
    return b.value(tile.LibdeviceOp, op.result_types[0], *args, kind=symbol)


def _direct(cls: type[Operation], **renamed: str) -> Callable[[Builder, Operation, Values], Operation]:
    """A rule for an op that differs from ours only in its names."""

    def rule(b: Builder, op: Operation, args: Values) -> Operation:
        properties = {ours: _property(op, theirs) for ours, theirs in renamed.items()}
        return b.create(cls, *args, types=op.result_types, blocks=(), **properties)

    return rule


_RULES: dict[str, Callable[[Builder, Operation, Values], SSAValue | Operation | Values]] = {
    "arith.constant": lambda b, op, _: b.constant(_number(_property(op, "value"), *op.result_types), *op.result_types),
    "arith.cmpi": lambda b, op, args: b.map(_lookup(op, "predicate", _INTEGER_PREDICATES), *args),
    "arith.cmpf": lambda b, op, args: b.map(_lookup(op, "predicate", _FLOAT_PREDICATES), *args),
    "arith.negf": lambda b, _, args: b.mul(args[0], -1.0),
    "ub.poison": lambda b, op, _: b.constant(0, op.result_types[0]),
    "llvm.intr.assume": lambda *_: (),
    BARRIER_OP: _direct(tile.SyncOp),
    "tt.get_program_id": _direct(tile.ProgramIdOp, axis="axis"),
    "tt.get_num_programs": _direct(tile.NumProgramsOp, axis="axis"),
    "tt.make_range": _range,
    "tt.splat": _direct(tile.BroadcastOp),
    "tt.broadcast": _direct(tile.BroadcastOp),
    "tt.expand_dims": _direct(tile.ExpandOp, axis="axis"),
    "tt.reshape": _direct(tile.ReshapeOp),
    "tt.unsplat": _direct(tile.ReshapeOp),
    "tt.trans": _direct(tile.PermuteOp, order="order"),
    "tt.join": _join,
    "tt.split": _split,
    "tt.clampf": _clamp,
    "tt.dot": _dot,
    "tt.extern_elementwise": _libdevice,
    "tt.elementwise_inline_asm": _assembly,
    "tt.assert": _direct(tile.AssertOp, kind="message"),
    "tt.load": _load,
    "tt.store": _direct(tile.StoreOp),
    "tt.atomic_rmw": _atomic,
    "tt.atomic_cas": _compare_exchange,
    "tt.make_tensor_descriptor": lambda b, op, args: b.value(
        tile.DescribeOp, op.result_types[0], *args, pad_nan=_property(op, "padding") == _PAD_NAN
    ),
    "tt.descriptor_load": _load_box,
    "tt.descriptor_store": _store_box,
    "tt.descriptor_reduce": _store_box,
}


def sources_of(argument_types: Sequence[str]) -> Iterator[Source]:
    """Where each of the function's parameters comes from. Triton follows a descriptor by its sizes and strides."""
    for index, type_ in enumerate(argument_types):
        if type_ != "constexpr":
            yield "arg", index
        if type_.startswith("tensordesc"):
            rank = type_.count(",") + 1
            yield from ((field, index, axis) for field in ("size", "stride") for axis in range(rank))


def functions_of(trace: Trace) -> tuple[str, dict[str, Operation]]:
    """The name of the kernel, and all the functions in Triton's IR."""
    functions = {_property(op, "sym_name"): op for op in parse_ttir(trace.ttir).ops}
    del functions[SENTINEL]
    return next(name for name, op in functions.items() if _property(op, "sym_visibility") == "public"), functions


def import_kernel(trace: Trace) -> ModuleOp:
    """A module that holds the traced kernel as a `tile.kernel`."""
    name, functions = functions_of(trace)
    entry = functions[name]
    first = entry.regions[0].blocks[0]
    hints: Any = entry.properties.get("arg_attrs") or [None] * len(first.args)
    divisors = [from_attribute(h.data["tt.divisibility"]) if h and "tt.divisibility" in h.data else 1 for h in hints]

    module = ModuleOp([])
    top = Builder(module.body.block, None, entry.location)
    body = top.inside(*first.arg_types)
    sources = list(sources_of(trace.argument_types))
    top.create(tile.KernelOp, blocks=[body.block], kind=name, sources=sources, divisors=divisors)
    _Importer(functions).run(body, first, body.block.args)
    return module
