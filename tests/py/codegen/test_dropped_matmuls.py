"""ptxas may drop a group of matmuls only if nothing reads their results."""

from support.common import problem
from support.generator import generate

from attncc.emitter.backend import run_ptxas
from attncc.emitter.dropped_matmuls import _EMPTIED_GROUP, drops_used_matmuls
from attncc.target import SM90


def objects_to_one_more(compiled):
    return drops_used_matmuls(compiled.ptx, compiled.cubin + _EMPTIED_GROUP, lambda ptx: run_ptxas(ptx, SM90)[0])


def test_a_product_that_a_mask_hides_at_length_1_may_go():
    made = problem("window_softcap", length=1)
    compiled = made.kernel.compile(*made.args, **made.constants)
    assert compiled.report.specialised
    assert objects_to_one_more(compiled)


def test_so_may_one_that_only_ptxas_finds_hidden():
    """This kernel has one key, and a `while` loop in whose later steps the mask hides all."""
    case = generate(96)
    compiled = case.kernel.compile(*case.arguments("cpu")[0], grid=case.grid, **case.constants)
    assert case.lengths == (1, 1) and compiled.report.specialised
    assert objects_to_one_more(compiled)


def test_no_product_of_a_usual_kernel_may_go():
    made = problem("sigmoid")
    assert objects_to_one_more(made.kernel.compile(*made.args, **made.constants))
