"""Differentiate a `score_mod`, by its score and by the elements of captured tensors that it reads.

This is forward mode, since a mod has few inputs, and since the side of a `where` that is not taken then has no say.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from triton.runtime.jit import JITFunction

from attncc.derivatives import ARGUMENTS, PARTIALS, RESULT, Formula, Term
from attncc.errors import GradientError
from attncc.library.mods.expression import AtenCall, Element, Node, apply, constant, in_order, leaf, where
from attncc.library.mods.helpers import define_helper, new_score_of
from attncc.library.mods.replay import Replay, TensorType, Widths
from attncc.library.mods.tape import INDICES, SCORE, UNTRACKED

_ZERO, _ONE = constant(0, "float32"), constant(1, "float32")

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FUNCTIONS = {"select": "tl.where", "not": "~"} | {x: f"tl.{x}" for x in ("exp", "log", "rsqrt", "floor", "sin", "cos")}


def _text(term: Term) -> str:
    """A formula in Triton, with `{0}` for the result and then the arguments."""
    if not isinstance(term, Formula):
        return repr(float(term))
    if not term.operands:
        return f"{{{(RESULT, *ARGUMENTS).index(term)}}}"
    operands = list(map(_text, term.operands))
    if term.name in _OPERATORS:
        return f"({operands[0]} {_OPERATORS[term.name]} {operands[1]})"
    return f"{_FUNCTIONS.get(term.name, f'libdevice.{term.name}')}({', '.join(operands)})"


def _times(x: Node, y: Node) -> Node:
    return x if y is _ONE else y if x is _ONE else apply("{0} * {1}", x, y)


def _term(node: Node, call: AtenCall, index: int, tangent: Node) -> Node | None:
    """What one argument's tangent adds to that of `node`."""

    def spelt(term: Term) -> Node:
        return _ONE if term == 1 else apply(_text(term), node, *call.args[:2], kind="float32")

    if call.name == UNTRACKED:
        return None
    if call.name not in PARTIALS:
        way_out = "detach its argument, or write the mod without it"
        raise GradientError(f"attncc has no derivative of `{call.name}`, which `score_mod` uses", way_out=way_out)
    if call.name == "pow" and index == 0 and (power := call.args[1].number or 0) in range(1, 9):
        return functools.reduce(_times, [call.args[0]] * int(power - 1), _times(tangent, call.args[1]))
    if (partial := PARTIALS[call.name][index]) is None:
        return None
    product = _times(tangent, spelt(partial.slope))
    return where(spelt(partial.gate), product, _ZERO) if partial.gate else product


def _derivative(graph: Sequence[Node], variable: Collection[Node]) -> Node | None:
    """That of the graph's last node, or None if it does not depend on the variable."""
    tangents: dict[Node, Node] = {}
    for node in graph:
        if node in variable:
            tangents[node] = _ONE
        elif isinstance(call := node.origin, AtenCall):
            terms = (_term(node, call, index, tangents[x]) for index, x in enumerate(call.args) if x in tangents)
            if present := [term for term in terms if term is not None]:
                tangents[node] = functools.reduce(functools.partial(apply, "{0} + {1}"), present)
    return tangents.get(graph[-1])


@dataclass(frozen=True)
class Derivatives:
    score_mod: JITFunction | None = None
    """Returns the new score, and its derivative by the score."""
    terms: JITFunction | None = None
    """Also takes the learned tensors' gradients, and returns what `backward.scatter` adds to them."""


def derivatives_for(text: str, tensors: Sequence[TensorType], widths: Widths, learned: Sequence[int]) -> Derivatives:
    """`learned` are the numbers of the captured tensors that need a gradient."""
    result = new_score_of(Replay(tensors, widths).run(text))
    if result is None:
        return Derivatives()
    graph = in_order(result, lambda node: node.origin.args if isinstance(node.origin, AtenCall) else ())
    for node in graph:
        is_hidden = isinstance(node.origin, AtenCall) and node.origin.name == UNTRACKED
        if is_hidden and (SCORE in node.inputs or (learned and node.reads)):
            message = "`score_mod` computes under `no_grad` or in a custom `autograd.Function`, which hides its slope"
            raise GradientError(message, way_out="write it with plain torch ops, and use `detach` to stop a gradient")
    slope = _derivative(graph, {node for node in graph if node.template == SCORE and not node.origin}) or _ZERO
    terms = []
    for node in graph:
        read = node.origin
        if isinstance(read, Element) and read.tensor in learned and (derivative := _derivative(graph, {node})):
            gradient = leaf(f"gradients[{learned.index(read.tensor)}]", "int64")
            terms.append(apply("({0}, {1}, {2}.to(tl.float32))", gradient, read.offset, derivative))
    listed = apply(f"({''.join(f'{{{index}}}, ' for index in range(len(terms)))})", *terms) if terms else None
    return Derivatives(
        define_helper("sloped_score_mod", (SCORE, *INDICES), apply("({0}, {1}.to(tl.float32))", result, slope)),
        define_helper("gradient_terms", ("gradients", SCORE, *INDICES), listed),
    )
