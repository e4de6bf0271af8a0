"""The model is deterministic, so what it says of the causal kernel's main loop is a fact about the generated code."""

import functools

import pytest
from support.common import problem

from attncc import Schedule
from attncc.dialects import tile
from attncc.driver.modelling import model
from attncc.emitter.sass import instructions_by_op
from attncc.target import SM90, SM100


@functools.cache
def on_sm100(**schedule):
    made = problem("causal", heads=1, length=2048)
    call = made.kernel.bind(made.args, {**made.constants, "schedule": Schedule(**schedule)})
    return model(made.kernel.prepare(call, SM100, {}, assemble=False), call.args, call.grid(made.grid))


def test_sm100_keeps_the_tensor_cores_busy():
    assert 0.85 <= on_sm100().main_loop()[1] < 1


@pytest.mark.slow
def test_the_polynomial_shortens_the_step():
    assert on_sm100().main_loop()[0] < 0.95 * on_sm100(polynomial=0).main_loop()[0]


@pytest.mark.slow
def test_conditional_rescaling_relieves_the_correction_role():
    assert on_sm100().share("correction", "vector") < 0.6 * on_sm100(softmax="eager").share("correction", "vector")


def test_instructions_are_traced_to_their_ops():
    made = problem("sigmoid")
    kernel = made.kernel.compile(*made.args, **made.constants)
    code = instructions_by_op(kernel.lowered.kernel, SM90)
    counts = {op: sum(opcode == "MUFU.EX2" for opcode, _ in instructions) for op, instructions in code.items()}
    exponentials = [op for op in code if isinstance(op, tile.MapOp) and op.kind.data == "exp2"]
    # Two consumers, each with its first step peeled, take 64 x 128 exponentials on 128 threads.
    assert sum(counts[op] for op in exponentials) == kernel.sass.count("MUFU.EX2") == 4 * 64
