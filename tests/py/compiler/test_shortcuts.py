"""Where attncc takes a quicker way than xDSL's own, both give the same."""

import io

import pytest
from support.common import imported, problem
from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr, i64
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.printer import Printer

from attncc.dialects import DIALECTS, tile
from attncc.dialects.builder import Builder
from attncc.dialects.changes import Changes
from attncc.dialects.control import erase, find, variable_fed_by, variables_of
from attncc.dialects.internals import QuickOp, retype
from attncc.driver.lowering import Options, kernel_of, lower
from attncc.frontend import parse
from attncc.schedule import Schedule
from attncc.target import SM90


@pytest.fixture(scope="module")
def causal():
    made = problem("causal")
    return imported(made.kernel, made.args, made.constants)[0]


@pytest.fixture(scope="module")
def lowered(causal):
    return lower(causal, Options(SM90, Schedule())).kernel


def with_locations(module):
    Printer(text := io.StringIO(), print_debuginfo=True).print_op(module)
    return text.getvalue()


def test_tritons_ir_is_read_as_xdsl_reads_it(monkeypatch):
    made = problem("pointers")
    ttir = made.kernel.traced(made.kernel.bind(made.args, made.constants)).ttir
    quickly = with_locations(parse.parse_ttir(ttir))
    monkeypatch.setattr(parse, "_Parser", Parser)
    assert quickly == with_locations(parse.parse_ttir(ttir))


def test_no_property_has_a_default():
    definitions = [op.get_irdl_definition() for each in DIALECTS for op in each.operations if issubclass(op, QuickOp)]
    assert all(x.default_value is None for op in definitions for x in (op.properties | op.attributes).values())


def test_a_walk_has_xdsls_order(lowered):
    assert list(lowered.walk()) == list(Operation.walk(lowered))


def test_each_port_feeds_its_variable_and_no_other_operand_feeds_any(lowered):
    assert all(find(lowered, cls) for cls in (scf.ForOp, scf.WhileOp, scf.IfOp))
    fed = {port: variable for op in lowered.walk() for variable in variables_of(op) for port in variable.ports}
    for use in (use for value in {x for op in lowered.walk() for x in op.operands} for use in value.uses):
        assert variable_fed_by(use) == fed.get((use.operation, use.index))


EDITS = {
    "insert": lambda dot: Builder.before(dot).constant(0),
    "erase": erase,
    "move": lambda dot: Builder.at_start(dot.parent).insert(dot),
    "operand": lambda dot: dot.operands.__setitem__(0, dot.b),
    "property": lambda dot: dot.set_flags(late=True),
    "attribute": lambda dot: dot.attributes.update({tile.SHORT_SUMS: UnitAttr()}),
    "result's type": lambda dot: retype(dot.result, i64),
    "argument's type": lambda dot: retype(dot.parent.args[0], i64),
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_edit_unsettles_a_kernel(edit, causal):
    kernel, changes = kernel_of(causal.clone()), Changes()
    changes.settle(kernel)
    assert changes.is_settled(kernel)
    EDITS[edit](find(kernel, tile.DotOp)[0])
    assert not changes.is_settled(kernel)
