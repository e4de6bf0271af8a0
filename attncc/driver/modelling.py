"""Put a launch through the cycle model."""

from collections.abc import Sequence
from typing import Any

from attncc.driver.compiled import CompiledKernel
from attncc.driver.lowering import lower
from attncc.emitter.sass import instructions_by_op
from attncc.simulator.cycles import replay
from attncc.simulator.machine import Grid, Trace, simulate
from attncc.simulator.settings import Settings
from attncc.simulator.timeline import Timeline


def model(compiled: CompiledKernel, args: Sequence[Any], grid: Grid) -> Timeline:
    """Run a launch on CPU tensors, on a single simulated SM or cluster, and give the first SM's timeline."""
    options = compiled.options.for_back_end  # the model reads the machine code
    lowered = compiled.lowered if options == compiled.options else lower(compiled.imported, options)
    kernel, target, trace = lowered.kernel, options.target, Trace()
    simulate(kernel, args, grid, Settings(sms=1), trace)
    return replay(trace, instructions_by_op(kernel, target), target)
