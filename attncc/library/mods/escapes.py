"""Under `torch.compile`, find the ops on stand-ins that Dynamo has hidden from the tape.

It puts a few straight into its graph, such as `abs(x)` in PyTorch 2.13. Their results would pass for captured tensors.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from attncc.errors import ModError

_answers: list[str | None] = []
"""What runs at compile time can return nothing, so it leaves its answer here."""


def _spelling(node: Node, symbols: dict[Node, str]) -> str | None:
    if node in symbols:
        return symbols[node]
    if node.target is operator.abs and (operand := _spelling(node.all_input_nodes[0], symbols)):
        return f"{operand}.abs()"
    seen, work = {node}, [node]
    while work:
        fresh = set(work.pop().all_input_nodes) - seen
        seen |= fresh
        work += fresh
    if not seen.isdisjoint(symbols):
        raise ModError(f"torch.compile hides `{node.name}` in this mod from attncc", way_out="use a torch function")
    return None


def _inspect(context: Any) -> None:
    nodes = [proxy.node for proxy in context.get_local("stand_ins").as_proxy()]
    symbols = dict(zip(nodes, context.get_local("symbols").as_python_constant(), strict=True))
    _answers.append(_spelling(context.get_local("value").as_proxy().node, symbols))


@torch.compiler.assume_constant_result
def _answer() -> str | None:
    return _answers.pop() if _answers else None


def escaped(value: torch.Tensor, stand_ins: Sequence[torch.Tensor], symbols: Sequence[str]) -> str | None:
    """How the value was computed from the stand-ins, or None if it does not depend on them."""
    from torch._dynamo.comptime import comptime  # Dynamo takes a second to import

    comptime(_inspect)
    return _answer()
