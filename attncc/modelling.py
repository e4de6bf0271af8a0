"""Put a launch through the cycle model."""

from attncc.compiled import CompiledKernel
from attncc.emitter.sass import instructions_by_op
from attncc.kernel import Call
from attncc.simulator.cycles import replay
from attncc.simulator.machine import Grid, Trace, simulate
from attncc.simulator.settings import Settings
from attncc.simulator.timeline import Timeline


def model(compiled: CompiledKernel, call: Call, grid: Grid) -> Timeline:
    """Run a launch on CPU tensors, on a single simulated SM, and give that SM's timeline."""
    kernel, target, trace = compiled._lowered.kernel, compiled._options.target, Trace()
    simulate(kernel, call.args, grid, Settings(sms=1), trace)
    return replay(trace, instructions_by_op(kernel, target), target)
