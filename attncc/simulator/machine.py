"""The grid: CTAs on a few SMs, whose roles and copies advance in a seeded order."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from xdsl.ir import SSAValue

from attncc import abi
from attncc.dialects import cluster, pipe, tile
from attncc.dialects.control import find
from attncc.dialects.syntax import source_line
from attncc.dialects.types import DescriptorType, PointerType, is_integer, numpy_type
from attncc.errors import DeadlockError, RaceError, SimulationError
from attncc.simulator.cluster_ops import link
from attncc.simulator.memory import Descriptor, GlobalMemory
from attncc.simulator.role import run
from attncc.simulator.settings import Settings
from attncc.simulator.state import Cta, Event, Role, Steps, Waiting

Grid = tuple[int, int, int]
Trace = dict[str, list[Event]]
"""What each role did, CTA after CTA. It makes sense on a single SM or cluster."""


@dataclass(eq=False)
class _Task:
    role: Role
    steps: Steps
    waiting: Waiting | None = None


def parameter_values(
    kernel: tile.KernelOp, args: Sequence[Any], grid: Grid, queue: torch.Tensor | None
) -> Sequence[Any]:
    expressions = (abi.expression(kernel.source(p), isinstance(p.type, DescriptorType)) for p in kernel.body.block.args)
    return abi.evaluator(expressions)(args, grid, queue)


def _converted(parameter: SSAValue, value: Any) -> Any:
    if isinstance(parameter.type, DescriptorType):
        base, sizes, strides, padding = value
        return Descriptor(base.data_ptr(), sizes, strides, math.nan if padding == "nan" else 0)
    if isinstance(parameter.type, PointerType):
        return np.int64(value.data_ptr())
    return np.asarray(value, np.uint64 if is_integer(parameter) and value > 0 else None).astype(numpy_type(parameter))[
        ()
    ]


def simulate(
    kernel: tile.KernelOp, args: Sequence[Any], grid: Grid, settings: Settings, trace: Trace | None = None
) -> None:
    """Run a kernel on CPU tensors, in place. `args` are the launch's, flattened."""
    if 0 in grid:
        return
    queue = torch.zeros(1, dtype=torch.int32)
    tensors = [tensor for arg in args if isinstance(tensor := getattr(arg, "base", arg), torch.Tensor)]
    memory = GlobalMemory([*tensors, queue])
    ctas = (min(settings.sms, math.prod(grid)), 1, 1) if find(kernel, tile.ClaimOp) else grid
    size = 1 if kernel.cluster is None else cluster.CTAS
    if kernel.cluster is not None:
        x, y, z = (-(-n // size) if axis == kernel.cluster.value.data else n for axis, n in enumerate(grid))
        ctas = x, y, z
    with np.errstate(all="ignore"):
        given = zip(kernel.body.block.args, parameter_values(kernel, args, grid, queue), strict=True)
        values = {parameter: _converted(parameter, value) for parameter, value in given}
        indices = itertools.product(*map(range, reversed(ctas)))
        groups = ([Cta((x, y, z), ctas, memory, rank) for rank in range(size)] for z, y, x in indices)
        _schedule(
            (_start(kernel, group, values, trace) for group in groups), settings.seed, max(settings.sms // size, 1)
        )
    if queue.item():
        raise SimulationError("the kernel leaves its queue's counter at a value other than 0")


def _start(
    kernel: tile.KernelOp, ctas: list[Cta], values: dict[Any, Any], trace: Trace | None
) -> tuple[Cta, list[_Task]]:
    """The tasks of a CTA, or of the two of a cluster, for which the first then stands."""
    roles, mains = pipe.roles_of(kernel), [Role("the program", 4, cta, dict(values)) for cta in ctas]
    tasks = [_Task(main, run(main, [op for op in kernel.body.block.ops if op not in roles])) for main in mains]
    if roles:  # only allocations precede them
        for _ in itertools.chain.from_iterable(task.steps for task in tasks):
            pass
        tasks = []
    if len(mains) > 1:
        link(*mains)
    for main, op in itertools.product(mains, roles):
        role = Role(op.kind.data, op.warps.value.data, main.cta, dict(main.values))
        role.events = None if trace is None else trace.setdefault(role.title, [])
        tasks.append(_Task(role, run(role, list(op.body.block.ops))))
    return ctas[0], tasks


def _schedule(waiting: Iterator[tuple[Cta, list[_Task]]], seed: int, at_once: int) -> None:
    order = random.Random(seed)
    resident = list(itertools.islice(waiting, at_once))
    while resident:
        cta, tasks = entry = order.choice(resident)
        ready = [task for task in tasks if task.waiting is None or task.waiting.ready()]
        if cta.pending and not tasks:
            raise RaceError("the CTA ends while a copy into its shared memory is in flight")
        if cta.pending and (not ready or order.random() < 0.2):
            cta.pending.pop(order.randrange(len(cta.pending)))()
        elif ready:
            _advance(order.choice(ready), tasks, steps=order.randint(1, 8))
        elif tasks:
            lines = [
                f"\n  {t.role.title} waits for {t.waiting.what} at {source_line(t.role.op)}" for t in tasks if t.waiting
            ]
            raise DeadlockError(f"deadlock in CTA {cta.index}:{''.join(lines)}", source_line(tasks[0].role.op))
        elif cta.turns_given != cta.turns_taken:
            raise RaceError("the CTA ends with a turn that was given and never taken")
        else:
            resident[:] = [*(other for other in resident if other is not entry), *itertools.islice(waiting, 1)]


def _advance(task: _Task, tasks: list[_Task], steps: int) -> None:
    try:
        for task.waiting in itertools.islice(task.steps, steps):  # noqa: B020
            steps -= 1
            if task.waiting is not None:
                return
        if steps:
            tasks.remove(task)
            task.role.finish()
    except SimulationError as error:
        error.where = error.where or source_line(task.role.op)
        raise
