"""One Gluon statement, or a fixed few, for each op. Nothing is decided here."""

import math
from collections.abc import Mapping, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import attn, cluster, hw, pipe, tile, tmem
from attncc.dialects.control import defining_op, inputs_of, terminator, variable_of, variables_of
from attncc.dialects.functions import unwrapped
from attncc.dialects.layout import BlockedLayout, ConvertOp, RepackOp
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import FutureType, element_bytes, element_of, is_fp8, is_tile, layout_of, shape_of
from attncc.emitter import clusters, spelling
from attncc.emitter.spelling import dtype
from attncc.emitter.writer import Function
from attncc.passes.analysis.match import number
from attncc.triton_versions import BARRIER, BOX_ADD, BOX_LOAD, BOX_STORE, GATHER, REINTERPRET, REINTERPRETS_SLICES

_LAST_BARRIER = 15
"""Triton numbers its own named barriers upward from 0."""

_TURN_BARRIERS = (14, 15, 12, 13)
"""For each consumer. Votes take the last ones too, but only on a chip whose consumers take no turns."""

_MEETING_BARRIER = 11

_ATOMICS = {"exchange": "xchg", tile.COMPARE_EXCHANGE: "cas", "minu": "min", "maxu": "max"}

_COPY = "@gluon.jit\ndef @name(x):\n    return x"


def emit_block(f: Function, block: Block) -> None:
    """Emit all but the terminator."""
    for op in block.ops:
        if not isinstance(op, scf.YieldOp | scf.ConditionOp | tile.CombinedOp | tile.ConstantOp):
            emit_op(f, op)


def emit_op(f: Function, op: Operation) -> None:
    f.op = op
    match op:
        case scf.ForOp():
            _for(f, op)
        case scf.IfOp():
            _if(f, op)
        case scf.WhileOp():
            _while(f, op)
        case _ if not f.module.write(f, op):
            text = clusters.spell(f, op) or _tile(f, op) or _memory(f, op) or _hardware(f, op) or _tensor_memory(f, op)
            assert text, f"{op.name} should have been lowered"
            f.assign(op.results, text)
            _after(f, op)


def _move(
    f: Function, names: Sequence[str], values: Sequence[SSAValue], starts: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Assign to all the variables at once, and return what each is given. `starts` is that, from before their loop.

    Triton carries only the variables that a trial step changes. So it would miss one that takes the value of another
    with the same start, unless that value is copied.
    """
    given = {name: f[value] for name, value in zip(names, values, strict=True) if name != f[value]}
    for name, text in given.items():
        if starts and starts[name].isidentifier() and starts.get(text) == starts[name]:
            given[name] = f"{f.module.function('copy', _COPY)}({text})"
    if given:
        f.line(f"{', '.join(given)} = {', '.join(given.values())}")
    return given


def _loop_body(f: Function, block: Block, name: str) -> Sequence[SSAValue]:
    """Emit a loop's body and return what it yields. Triton traces a body twice at each level, but a function once."""
    yielded = terminator(block).operands
    if not any(isinstance(op, hw.MmaOp | tmem.Access) for op in block.walk()):
        emit_block(f, block)
        return yielded
    inner = Function(f.module)
    used = [value for op in block.ops for value in inputs_of(op) if not isinstance(value.owner, tile.ConstantOp)]
    captured = [value for value in dict.fromkeys(used) if value.owner is block or not block.is_ancestor(value.owner)]
    returned = [value for value in dict.fromkeys(yielded) if value in used and value not in captured]
    parameters = [inner.declare(value) for value in captured]
    emit_block(inner, block)
    inner.line(f"return {', '.join(inner[value] for value in returned)}")
    function = f.module.function(name, inner.source("@name", parameters))
    f.assign(returned, f"{function}({', '.join(f[value] for value in captured)})")
    f.note_call(inner)
    return yielded


def _for(f: Function, op: scf.ForOp) -> None:
    block, names = op.body.block, [f.declare(*variable.targets) for variable in variables_of(op)]
    starts = _move(f, names, op.iter_args)
    with f.block(f"for {f.declare(block.args[0])} in range({f.listed(op.operands[:3])}):"):
        _move(f, names, _loop_body(f, block, "step"), starts)


def _if(f: Function, op: scf.IfOp) -> None:
    names = [f.declare(result) for result in op.results]
    for header, region in zip((f"if {f[op.cond]}:", "else:"), op.regions, strict=True):
        if header != "else:" or names or (region.blocks and len(region.block.ops) > 1):
            with f.block(header):
                emit_block(f, region.block)
                _move(f, names, terminator(region.block).operands)


def _while(f: Function, op: scf.WhileOp) -> None:
    """Python's condition is one expression, so the test's ops stand before the loop and again at its end."""
    test, body = op.before_region.block, op.after_region.block
    names = [f.names.fresh("running"), *(f.declare(*pair) for pair in zip(body.args, op.results, strict=True))]

    def run_test(values: Sequence[SSAValue], starts: Mapping[str, str] | None = None) -> dict[str, str]:
        f.variables.update({argument: f[value] for argument, value in zip(test.args, values, strict=True)})
        emit_block(f, test)
        first, passed = int(f.module.condition_last), list(terminator(test).operands)
        return _move(f, names[first:] + names[:first], passed[first:] + passed[:first], starts)

    starts = run_test(op.operands)
    with f.block(f"while {names[0]}:"):
        run_test(_loop_body(f, body, "body"), starts)


def _combiner(f: Function, kind: str, value: SSAValue) -> str:
    element = element_of(value)
    body = spelling.call(kind, ["a", "b"], [element, element], element)
    return f.module.function(kind, f"@gluon.jit\ndef @name(a, b):\n    return {body}")


def _region(f: Function, block: Block) -> str:
    inner = Function(f.module)
    parameters = [inner.declare(argument) for argument in block.args]
    emit_block(inner, block)
    inner.line(f"return {', '.join(inner[value] for value in terminator(block).operands)}")
    return f.module.function("combine", inner.source("@name", parameters))


def libdevice_call(f: Function, symbol: str, op: tile.ElementwiseOp) -> str:
    parameters = ", ".join(f"x{index}" for index in range(len(op.args)))
    table = f"{{({''.join(f'{dtype(arg)}, ' for arg in op.args)}): ({symbol!r}, {dtype(op.result)})}}"
    call = f'tl.core.extern_elementwise("", "", [{parameters}], {table}, True, _semantic=_semantic)'
    name = f.module.function(
        "libdevice", f"@tl.core.extern\ndef @name({parameters}, _semantic=None):\n    return {call}"
    )
    return f"{name}({', '.join(f[arg] for arg in op.args)})"


def _piece(text: str, shape: Sequence[int], index: int, wanted: int) -> str:
    """Piece `index`, of `wanted` columns, of a tile of this shape."""
    *outer, width = shape
    rank, start = len(outer), index * wanted
    while width > wanted:
        width //= 2
        text = f"halves({text}, {[*outer, 2, width]}, {[*range(rank), rank + 1, rank]})[{start // width % 2}]"
    return text


def _repeat(f: Function, op: tile.RepeatOp) -> str:
    source, result = shape_of(op.source), shape_of(op.result)
    axis = next(axis for axis, size in enumerate(source) if size != result[axis])
    stacked = [*source[:axis], result[axis] // source[axis], *source[axis:]]
    return f"repeated({f[op.source]}, {list(result)}, {stacked}, {axis})"


def _first_rows(f: Function, op: tile.FirstRowsOp) -> str:
    """Triton splits a tile only within threads, so each thread first gets its elements of all the parts.

    Threads spread down the rows before they spread far along them. Triton can then move a few columns at a time.
    """
    shape, role = shape_of(op.result), pipe.role_around(op)
    assert role is not None
    parts, rows, columns = shape_of(op.source)[0] // shape[0], shape[0], math.prod(shape[1:])
    lanes_down, warps_down = min(rows, 4), min(max(rows // 4, 1), role.warps.value.data)
    lanes, warps = (lanes_down, 32 // lanes_down, 1), (warps_down, role.warps.value.data // warps_down, 1)
    run = max(min(16 // element_bytes(op.result), columns // (lanes[1] * warps[1])), 1)
    layout = f.module.layout(BlockedLayout.of((1, run, 1), lanes, warps, (1, 0, 2)))
    stacked = f"gl.convert_layout({f[op.source]}.reshape({[parts, rows, columns]}).permute([1, 2, 0]), {layout})"
    return f"{_piece(stacked, (rows, columns, parts), 0, 1)}.reshape({list(shape)})"


def _join(pieces: Sequence[str], shape: Sequence[int]) -> str:
    if not (half := len(pieces) // 2):
        return pieces[0]
    left, right = (_join(side, [shape[0], shape[1] // 2]) for side in (pieces[:half], pieces[half:]))
    return f"gl.join({left}, {right}).permute([0, 2, 1]).reshape({shape})"


def _has_layout(value: SSAValue) -> bool:
    """Scalars have none, and nor have the tiles of a kernel that is not scheduled."""
    return layout_of(value) is not None


def _tile(f: Function, op: Operation) -> str | None:
    def laid_out(text: str) -> str:
        return f"gl.convert_layout({text}, {f.layout(op.results[0])})" if _has_layout(op.results[0]) else text

    shape = list(shape_of(op.results[0])) if op.results else []
    match op:
        case tile.MapOp():
            kind, typed = unwrapped(op.kind.data), op.args[op.kind.data == "select" :]
            literals = kind in spelling.TAKE_LITERALS and not all(isinstance(x.owner, tile.ConstantOp) for x in typed)
            return spelling.call(kind, [f.bare(x) if literals else f[x] for x in op.args], op.args, op.result)
        case tile.LibdeviceOp():
            return libdevice_call(f, op.kind.data, op)
        case tile.AssemblyOp():
            args = f"{op.kind.data!r}, {op.constraints.data!r}, [{', '.join(f[arg] for arg in op.args)}]"
            return f"gl.inline_asm_elementwise({args}, {dtype(op.result)}, True, {op.pack.value.data})"
        case tile.AssumeOp():
            return f[op.source]
        case tile.ProgramIdOp():
            return f"gl.program_id({op.axis.value.data})"
        case tile.NumProgramsOp():
            return f"gl.num_programs({op.axis.value.data})"
        case tile.RangeOp():
            return f"gl.arange(0, {shape[0]}, {f.layout(op.result)})"
        case tile.BroadcastOp() if is_tile(op.source):
            return f"{f[op.source]}.broadcast_to({shape})"
        case tile.BroadcastOp():
            return f"gl.full({shape}, {f.bare(op.source)}, {dtype(op.result)}, {f.layout(op.result)})"
        case tile.ExpandOp():
            return f"gl.expand_dims({f[op.source]}, {op.axis.value.data})"
        case tile.ReshapeOp():
            return laid_out(f"{f[op.source]}.reshape({shape})") if shape else f"{f[op.source]}.item()"
        case tile.PermuteOp():
            return laid_out(f"{f[op.source]}.permute({list(from_attribute(op.order))})")
        case tile.PieceOp():
            return laid_out(_piece(f[op.source], shape_of(op.source), op.index.value.data, shape[-1]))
        case tile.RepeatOp():
            return laid_out(_repeat(f, op))
        case tile.FirstRowsOp():
            return laid_out(_first_rows(f, op))
        case tile.ConcatOp():
            return laid_out(_join([f[piece] for piece in op.pieces], shape))
        case RepackOp():
            return laid_out(
                spelling.repacked(f[op.source], shape_of(op.source), op.axis.value.data, bool(op.thread_order))
            )
        case ConvertOp():
            return spelling.converted(f[op.source], op.source, op.result, f.module.layout)
        case tile.ReduceOp():
            return laid_out(f"gl.reduce({f[op.source]}, {op.axis.value.data}, {_combiner(f, op.kind.data, op.source)})")
        case tile.CombineOp():
            sources = f[op.sources[0]] if len(op.sources) == 1 else f"({f.listed(op.sources)})"
            args = f"{sources}, {op.axis.value.data}, {_region(f, op.body.block)}"
            return (
                f"gl.reduce({args})"
                if op.kind.data == "reduce"
                else f"gl.associative_scan({args}, {op.kind.data != 'scan'})"
            )
        case attn.FoldOp():
            groups = [shape[0], shape_of(op.source)[1] // shape[1], shape[1]]
            return laid_out(f"gl.reduce({f[op.source]}.reshape({groups}), 1, {_combiner(f, op.kind.data, op.source)})")
        case attn.AnyAboveOp() if op.together and (role := pipe.role_around(op)) and role.parent:
            barrier = _LAST_BARRIER - [x for x in role.parent.ops if isinstance(x, pipe.RoleOp)].index(role)
            vote = f"bar.red.or.pred any, {barrier}, {32 * role.warps.value.data}, above;"
            return f"any_above({f[op.source]}, {f[op.limit]}, {vote!r})"
        case attn.AnyAboveOp():
            return f"any_above({f[op.source]}, {f[op.limit]})"
    return None


def _memory(f: Function, op: Operation) -> str | None:
    match op:
        case tile.LoadOp():
            return f"gl.load({f[op.pointers]}, {f[op.mask]}, {f[op.other]})"
        case tile.StoreOp():
            return f"gl.store({', '.join(clusters.stacked(f, operand) for operand in op.operands)})"
        case tile.AtomicOp():
            kind, args = op.kind.data, [clusters.stacked(f, operand) for operand in op.operands]
            if kind in ("minu", "maxu"):
                unsigned = dtype(op.value).replace("int", "uint")
                args[:2] = f"{args[0]}.to(gl.pointer_type({unsigned}))", f"{args[1]}.to({unsigned})"
            if op.expected is not None:
                args[1:] = args[2], args[1]
            args += [f"sem={op.ordering.data!r}", f"scope={op.scope.data!r}"]
            return f"gl.atomic_{_ATOMICS.get(kind, kind)}({', '.join(args)}).to({dtype(op.result)})"
        case tile.ClaimOp():
            return f"claim({f[op.counter]}, {f[op.total]})"
        case tile.SyncOp():
            return f"{BARRIER}()"
    return None


def _as_box(f: Function, slot: SSAValue, descriptor: SSAValue) -> str:
    """A slot with the descriptor's rank, which moves no element."""
    if shape_of(slot) == shape_of(descriptor):
        return f[slot]
    return f"{f[slot]}.{REINTERPRET}({dtype(slot)}, {list(shape_of(descriptor))}, {f[descriptor]}.layout)"


def _hintable(f: Function, value: SSAValue) -> str:
    """Triton hangs a hint on the op that defines a value. A loop or a branch defines several, so those get a copy."""
    if variable_of(value) is None:
        return f[value]
    code, register = ("mov.b16 $0, $1;", "h") if element_of(value) == i1 else ("mov.b64 $0, $1;", "l")
    bits = "gl.int16" if element_of(value) == i1 else "gl.int64"
    copy = f'gl.inline_asm_elementwise("{code}", "={register},{register}", [{f[value]}.to({bits})], {bits}, True, 1)'
    return f"{copy}.to({dtype(value)})"


def _gather(f: Function, op: hw.GatherInOp) -> str:
    """Tell Triton what the passes proved, since its own analysis may not see as far."""
    runs = [op.run.value.data if axis == op.axis.value.data else 1 for axis in range(2)]
    alignment = [run * element_bytes(op.slot) for run in runs]
    pointers = f"gl.max_contiguous(gl.multiple_of({_hintable(f, op.pointers)}, {alignment}), {runs})"
    return f"{GATHER}({f[op.slot]}, {pointers}, gl.max_constancy({_hintable(f, op.mask)}, {runs}))"


def _barrier(f: Function, op: hw.BarrierOp) -> str:
    return f"{f[op.barriers]}.index({f.bare(op.index)})"


def _sliced(f: Function, slot: SSAValue, window: tile.Window) -> str:
    spans = [(span.start, span.stop - span.start, axis) for axis, span in enumerate(window)]
    return f[slot] + "".join(
        f".slice{span}" for span, size in zip(spans, shape_of(slot), strict=True) if span[1] < size
    )


def _matrices(f: Function, op: hw.MmaOp | tmem.MmaOp) -> tuple[str, str]:
    transposed = ".permute((1, 0))"
    a, b = f[op.a], f[op.b]
    if isinstance(op, hw.MmaOp):
        a, b = _sliced(f, op.a, op.windows()[0]), _sliced(f, op.b, op.windows()[1])
    if isinstance(op, tmem.MmaOp) and op.depth != shape_of(op.b)[axis := int(op.transpose_b is not None)]:
        b += f".slice({op.offset.value.data}, {op.depth}, {axis})"
    if isinstance(op, hw.MmaOp) and is_tile(op.a) and is_fp8(op.a):
        a = spelling.repacked(a, shape_of(op.a), 1, bool(op.thread_order))
        a = f"gl.convert_layout({a}, gl.DotOperandLayout(0, {f.layout(op.result)}, 4))"
    return a + transposed * bool(op.transpose_a), b + transposed * bool(op.transpose_b)


def _tensor_memory(f: Function, op: Operation) -> str | None:
    def described(element: str, shape: Sequence[int], block: Sequence[int] = ()) -> str:
        return f"{element}, {list(shape)}, blackwell.TensorMemoryLayout({tuple(block or shape)}, 1)"

    match op:
        case tmem.AllocateOp():
            return f"blackwell.allocate_tensor_memory({described('gl.float32', (tmem.LANES, op.columns.value.data))})"
        case tmem.ViewOp() if not REINTERPRETS_SLICES and isinstance(memory := op.memory.owner, tmem.AllocateOp):
            shape, packing = shape_of(op.result), 4 // element_bytes(op.result)
            whole = described(dtype(op.result), (shape[0], packing * memory.columns.value.data), shape)
            return f"{f[op.memory]}.{REINTERPRET}({whole}).slice({packing * op.column.value.data}, {shape[1]})"
        case tmem.ViewOp():
            columns = f"{f[op.memory]}.slice({op.column.value.data}, {tmem.columns_of(op.result)})"
            return f"{columns}.{REINTERPRET}({described(dtype(op.result), shape_of(op.result))})"
        case tmem.LoadOp():
            return f"{f[op.view]}.load({f.layout(op.result)})"
        case tmem.StoreOp():
            return f"{f[op.view]}.store({f[op.value]})"
        case tmem.MmaOp():
            return f"blackwell.tcgen05_mma({', '.join(_matrices(f, op))}, {f[op.target]}, use_acc={f[op.accumulate]})"
        case tmem.CommitOp():
            return f"blackwell.tcgen05_commit({_barrier(f, op)})"
        case tmem.FenceOp():
            return f'ptx("tcgen05.fence::{op.kind.data}_thread_sync;")'
    return None


def _hardware(f: Function, op: Operation) -> str | None:
    match op:
        case hw.BufferOp():
            matrix, rank = (
                f"gl.{spelling.shared_layout(op.result, op.column_major is not None)}",
                len(shape_of(op.result)),
            )
            layout = clusters.in_each(f, matrix if rank == 2 else "gl.SwizzledSharedLayout(1, 1, 1, [0])", rank)
            shape = [op.slots.value.data, *shape_of(op.result)]
            return f"gl.allocate_shared_memory({dtype(op.result)}, {shape}, {layout})"
        case hw.BarriersOp():
            return f"gl.allocate_shared_memory(gl.int64, [{op.slots.value.data}, 1], mbarrier.MBarrierLayout())"
        case hw.SlotOp():
            return f"{f[op.buffer]}.index({f.bare(op.index)})"
        case hw.WaitOp():
            return f"mbarrier.wait({_barrier(f, op)}, {f.bare(op.parity)})"
        case hw.ArriveOp() if op.bytes is not None:
            return f"mbarrier.expect({_barrier(f, op)}, {op.bytes.value.data})"
        case hw.ArriveOp():
            return f"mbarrier.arrive({_barrier(f, op)})"
        case hw.CopyInOp():
            args = f"{f[op.descriptor]}, [{f.listed(op.coordinates)}], {_barrier(f, op)}"
            return f"{BOX_LOAD}({args}, {_as_box(f, op.slot, op.descriptor)})"
        case hw.GatherInOp():
            return _gather(f, op)
        case hw.CopyOutOp():
            function = BOX_STORE if op.kind is None else BOX_ADD
            return f"{function}({f[op.descriptor]}, [{f.listed(op.coordinates)}], {_as_box(f, op.slot, op.descriptor)})"
        case hw.CopyOutWaitOp() if op.written:
            return "await_writes()"
        case hw.CopyOutWaitOp():
            return "tma.store_wait(0)"
        case hw.WriteOp():
            window = tile.window(shape_of(op.slot), shape_of(op.value), op.part)
            return f"{_sliced(f, op.slot, window)}.store({f[op.value]})"
        case pipe.ReadOp():
            first, (*rows, width) = op.column.value.data if op.column else 0, shape_of(op.result)
            window = (*(slice(0, size) for size in rows), slice(first, first + width))
            return f"{_sliced(f, op.slot, window)}.load({f.layout(op.result)})"
        case hw.FenceOp():
            return "hopper.fence_async_shared()"
        case hw.MmaOp():
            a, b = _matrices(f, op)
            fresh = ", use_acc=False" if number(op.accumulator) == 0 else ""
            return f"hopper.warpgroup_mma({a}, {b}, {f[op.accumulator]}{fresh}, is_async=True)"
        case hw.MmaWaitOp():
            return f"hopper.warpgroup_mma_wait({op.pending.value.data}, deps=[{f.listed(op.inputs)}])"
        case hw.PinOp() if isinstance(grid := op.source.owner, tile.GridOp):
            register = "ctaid" if isinstance(grid, tile.ProgramIdOp) else "nctaid"
            return f'ptx("mov.u32 $0, %{register}.{"xyz"[grid.axis.value.data]};")'
        case hw.PinOp():
            register, pack = ("l", 1) if element_bytes(op.result) == 8 else ("r", 4 // element_bytes(op.result))
            return (
                f'gl.inline_asm_elementwise("", "={register},0", [{f[op.source]}], {dtype(op.result)}, False, {pack})'
            )
        case hw.SplitBlockOp():
            return "split_block()"
        case hw.TurnOp():
            instruction = "bar.sync" if isinstance(op, hw.AwaitTurnOp) else "bar.arrive"
            return f'ptx("{instruction} {_TURN_BARRIERS[op.consumer.value.data]}, 256;")'
        case pipe.MeetOp():
            return f'ptx("bar.sync {_MEETING_BARRIER}, {128 * op.consumers.value.data};")'
    return None


def _after(f: Function, op: Operation) -> None:
    """The second statement of the ops that have one."""
    match op:
        case hw.BarriersOp():
            count = op.arrivals.value.data // (cluster.CTAS if op.leader else 1)  # Gluon counts those of one CTA
            for index in range(op.slots.value.data):
                f.line(f"mbarrier.init({f[op.result]}.index({index}), count={count})")
        case hw.WaitOp() if "leader" in defining_op(op.barriers).properties:
            f.line('ptx("fence.acquire.sync_restrict::shared::cluster.cluster;")')
        case hw.GatherInOp():
            f.line(f"async_copy.mbarrier_arrive({_barrier(f, op)}, increment_count=False)")
        case hw.MmaWaitOp():
            for future in (output for output in op.outputs if isinstance(output.type, FutureType)):
                f.assign([future], f"hopper.warpgroup_mma_init({f[future]})")
        case tile.CombineOp():
            for output in filter(_has_layout, op.outputs):
                f.assign([output], f"gl.convert_layout({f[output]}, {f.layout(output)})")
