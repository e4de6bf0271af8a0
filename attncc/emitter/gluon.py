"""A lowered kernel as a Python module that needs only Triton and PyTorch."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from attncc import abi
from attncc.dialects import attn, cluster, pipe, tile
from attncc.dialects.control import find, inputs_of
from attncc.dialects.types import DescriptorType, PointerType, shape_of
from attncc.emitter import clusters, spelling
from attncc.emitter.ops import emit_block, emit_op
from attncc.emitter.prelude import DECLARE_VOTE, IMPORTS
from attncc.emitter.writer import Function, Module, file_for, with_helpers


@dataclass(frozen=True)
class GluonModule:
    text: str
    entry: str
    signature: dict[str, str]
    divisors: list[int]
    options: dict[str, int]
    bodies: dict[str, Function]
    """Those of the entry and the roles, by name."""

    @property
    def file(self) -> str:
        return file_for(self.text)

    @functools.cached_property
    def _places(self) -> list[tuple[str, int]]:
        """For each line, the function that it is in and its index there."""
        places, name, start = [], "", 0
        for number, line in enumerate(self.text.splitlines()):
            if line.startswith("def "):
                name, start = line[4 : line.index("(")], number + 1
            places.append((name, number - start))
        return places

    def op_at(self, stack: Sequence[int]) -> Operation | None:
        """The op for a stack of line numbers, outermost first."""
        op, body = None, None
        for name, index in (self._places[line - 1] for line in stack if line):
            if body := self.bodies.get(name, body):
                op, body = body.origins.get(index, (op, None))
        return op


def _box_and_layout(kernel: tile.KernelOp, descriptor: SSAValue) -> tuple[list[int], str]:
    alone = list(shape_of(descriptor)), spelling.shared_layout(descriptor)
    return alone if kernel.cluster is None else clusters.box_and_layout(descriptor)


def _signature_type(kernel: tile.KernelOp, parameter: SSAValue) -> str:
    if not isinstance(parameter.type, DescriptorType):
        return spelling.signature_type(parameter)
    box, layout = _box_and_layout(kernel, parameter)
    return f"tensordesc<{spelling.signature_type(parameter)}[{','.join(map(str, box))}],{layout}>"


def _options(roles: list[pipe.RoleOp]) -> dict[str, int]:
    """Every thread starts with the mean number of registers. The first role gets what the others leave."""
    groups = [role for role in roles for _ in range(role.warps.value.data // 4)]
    groups += [role for role in roles if role.warps.value.data == 1][:1]
    total = sum(role.registers.value.data for role in groups if role.registers)
    return {"num_warps": roles[0].warps.value.data, "maxnreg": math.ceil(total / len(groups) / 8) * 8}


def _role(f: Function, entry: Function, role: pipe.RoleOp, name: str) -> tuple[str, str]:
    """A role's function, and its entry in `warp_specialize`."""
    captured = list(dict.fromkeys(inputs_of(role)))
    parameters = [f.declare(value) for value in captured]
    emit_block(f, role.body.block)
    return f.source(name, parameters), f"({name}, ({''.join(f'{entry[value]}, ' for value in captured)}))"


def _launcher(kernel: tile.KernelOp, entry: str, options: dict[str, int]) -> str:
    lines = [
        "def launch(grid, *args):",
        '    """Takes the grid and the arguments of the source kernel, in order and with tuples flattened."""',
        "    grid = (*grid, 1, 1)[:3]",
    ]
    for limit in kernel.limit_sources:
        lines.append(f'    assert {abi.expression(limit)} >= 0, "an index could wrap around"')
    ctas = "grid"
    if find(kernel, tile.ClaimOp):
        lines.append('    queue = torch.zeros(1, dtype=torch.int32, device="cuda")')
        lines.append("    sms = torch.cuda.get_device_properties(queue.device).multi_processor_count")
        most = "sms" if kernel.residents is None else f"{kernel.ctas_per_sm} * sms"
        ctas = f"(min({most}, grid[0] * grid[1] * grid[2]),)"
    elif kernel.cluster is not None:
        ctas = f"[(size + 1) // 2 if axis == {kernel.cluster.value.data} else size for axis, size in enumerate(grid)]"
    lines.append(f"    {entry}[{ctas}](")
    for parameter in kernel.body.block.args:
        described = isinstance(parameter.type, DescriptorType)
        value = abi.expression(kernel.source(parameter), described)
        form = "{}, gl.{}".format(*_box_and_layout(kernel, parameter)) if described else ""
        lines.append(f"        describe(*{value}, {form})," if described else f"        {value},")
    return "\n".join([*lines, *(f"        {name}={value}," for name, value in options.items()), "    )"])


_DESCRIBE = """
def describe(base, sizes, strides, padding, box, layout):
    return TensorDescriptor(base, sizes, strides, box, layout, padding)
"""


def emit_gluon(kernel: tile.KernelOp) -> GluonModule:
    module = Module() if kernel.cluster is None else clusters.ClusterModule()
    roles, parameters = pipe.roles_of(kernel), kernel.body.block.args
    module.names.taken.add("describe")
    entry, role_names = module.names.fresh(kernel.kind.data), [module.names.fresh(role.kind.data) for role in roles]
    f = Function(module)
    names = [f.declare(parameter) for parameter in parameters]
    if find(kernel, attn.AnyAboveOp):
        f.line(DECLARE_VOTE)
    for op in kernel.body.block.ops:
        if op not in roles:
            emit_op(f, op)
    bodies = {name: Function(module) for name in role_names}
    written = (_role(bodies[name], f, role, name) for role, name in zip(roles, role_names, strict=True))
    functions, partitions = zip(*written, strict=True)
    f.op = kernel
    with f.block("gl.warp_specialize("):
        with f.block("["):
            for partition in partitions:
                f.line(f"{partition},")
        f.line("],")
        f.line(f"{[role.warps.value.data for role in roles[1:]]},")
        f.line(f"{[role.registers.value.data for role in roles[1:] if role.registers]},")
    f.line(")")

    declared, general = [], []
    for name, parameter in zip(names, parameters, strict=True):
        scalar = not isinstance(parameter.type, DescriptorType | PointerType)
        declared.append(f"{name}: {spelling.dtype(parameter)}" if scalar else name)
        general += [name] if scalar and kernel.divisor(parameter) == 1 else []
    options = _options(roles) | ({} if kernel.cluster is None else {"num_ctas": cluster.CTAS})
    code = [*module.definitions(), *functions, f.source(entry, declared, f"@gluon.jit(do_not_specialize={general})")]
    header = f'"""Generated by attncc. `launch` runs it. Comments quote the source by line."""\n\n{IMPORTS}'
    pieces = [header, *with_helpers(code), abi.HOST_HELPERS, _DESCRIBE, _launcher(kernel, entry, options)]
    return GluonModule(
        text="\n\n\n".join(piece.strip() for piece in pieces) + "\n",
        entry=entry,
        signature={name: _signature_type(kernel, parameter) for name, parameter in zip(names, parameters, strict=True)},
        divisors=[kernel.divisor(parameter) for parameter in parameters],
        options=options,
        bodies={entry: f, **bodies},
    )
