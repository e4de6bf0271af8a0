"""The `grad` dialect: what a backward kernel takes from the forward pass, in place of computing it again."""

from xdsl.dialects.builtin import IntegerAttr, i32
from xdsl.ir import Dialect, Operation, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def, prop_def, result_def, traits_def
from xdsl.traits import Pure

from attncc.dialects.syntax import Op, require

FIRST_BUFFER = "grad.first_buffer"
"""The attribute of a module whose kernel is being differentiated: the number of its first added argument."""


def is_being_differentiated(value: SSAValue) -> bool:
    module = value.owner.get_toplevel_object()
    return isinstance(module, Operation) and FIRST_BUFFER in module.attributes


@irdl_op_definition
class NoteOp(Op):
    """Write a value in one slot of the buffer that is argument `record`, if any kernel recalls it."""

    name = "grad.note"
    record = prop_def(IntegerAttr)
    value = operand_def()
    slot = operand_def(i32)


@irdl_op_definition
class RecallOp(Op):
    """What an earlier kernel has noted in this slot. It has no derivative."""

    name = "grad.recall"
    record = prop_def(IntegerAttr)
    slot = operand_def(i32)
    result = result_def()
    traits = traits_def(Pure())


@irdl_op_definition
class StandInOp(Op):
    """Gives `value`, but has the derivative of `original`, which is never computed. Without one, it has none."""

    name = "grad.stand_in"
    value = operand_def()
    original = opt_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(all(x.type == self.result.type for x in self.operands), "a stand-in has the type of its operands")


Grad = Dialect("grad", [NoteOp, RecallOp, StandInOp])
