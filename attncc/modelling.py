"""Put a launch through the cycle model."""

from attncc.compiled import CompiledKernel
from attncc.kernel import Call
from attncc.simulator.cycles import Timeline, replay
from attncc.simulator.machine import Grid, Trace, simulate
from attncc.simulator.settings import Settings


def model(compiled: CompiledKernel, call: Call, grid: Grid) -> Timeline:
    """Run a launch on CPU tensors, on a single simulated SM, and give that SM's timeline."""
    trace: Trace = {}
    simulate(compiled._lowered.kernel, call.args, grid, Settings(sms=1), trace)
    return replay(trace)
