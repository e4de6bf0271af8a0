"""Find the ops that have changed since they were last looked at. xDSL tells nobody when IR is rewritten."""

from xdsl.ir import Operation

from attncc.dialects.internals import operands_of

State = list[object]
"""All that a local rewrite can learn from one op. It is only ever compared with another."""


def _state_of(op: Operation) -> State:
    state: State = [op.parent, op.properties.copy()]
    for value in operands_of(op):
        state += value, value.type, value.has_one_use()
    for result in op.results:
        state.append(result.type)
    return state


class Changes:
    """Remembers the state in which it last saw each op."""

    def __init__(self) -> None:
        self._states: dict[Operation, State] = {}

    def notice(self, op: Operation) -> bool:
        """Look at an op, and return whether it is new or has changed."""
        before, self._states[op] = self._states.get(op), _state_of(op)
        return before != self._states[op]
