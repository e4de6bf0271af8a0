"""Find the ops that have changed since they were last looked at. xDSL tells nobody when IR is rewritten."""

from xdsl.ir import Operation

from attncc.dialects.internals import operands_of, walk

State = list[object]
"""All that a local rewrite can learn from one op. It is only ever compared with another."""


def _state_of(op: Operation) -> State:
    state: State = [op.parent, op.properties.copy()]
    for value in operands_of(op):
        state += value, value.type, value.has_one_use()
    for result in op.results:
        state.append(result.type)
    return state


def _state_under(root: Operation) -> State:
    """All of an op and of what lies in it, but for names and locations."""
    state: State = []
    for op in walk(root):
        state += op, op.parent, op.properties.copy(), op.attributes.copy(), operands_of(op)
        for result in op.results:
            state += result, result.type
        for region in op.regions:
            for block in region.blocks:
                state += block, [(argument, argument.type) for argument in block.args]
    return state


class Changes:
    """Remembers the state in which it last saw each op."""

    def __init__(self) -> None:
        self._states: dict[Operation, State] = {}
        self._settled: dict[Operation, State] = {}

    def notice(self, op: Operation) -> bool:
        """Look at an op, and return whether it is new or has changed."""
        if (state := _state_of(op)) == self._states.get(op):
            return False
        self._states[op] = state
        return True

    def settle(self, root: Operation) -> None:
        """Remember an op as it is now, with all that lies in it."""
        self._settled[root] = _state_under(root)

    def is_settled(self, root: Operation) -> bool:
        """Whether nothing in an op has changed since `settle`."""
        return root in self._settled and self._settled[root] == _state_under(root)
