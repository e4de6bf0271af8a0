"""Differentiate a `score_mod`, by its score and by the elements of captured tensors that it reads.

This is forward mode, since a mod has few inputs, and since the side of a `where` that is not taken then has no say.
"""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from triton.runtime.jit import JITFunction

from attncc.errors import GradientError
from attncc.library.mods.expression import AtenCall, Element, Node, apply, constant, in_order, leaf, where
from attncc.library.mods.helpers import define_helper, new_score_of
from attncc.library.mods.replay import Replay, TensorType, Widths
from attncc.library.mods.tape import INDICES, SCORE, UNTRACKED

_ZERO, _ONE = constant(0, "float32"), constant(1, "float32")
_ERF = f"{2 / math.sqrt(math.pi)} * tl.exp(-{{x}} * {{x}})"
_LARGER = "tl.where({x} == {y}, 0.5, tl.where({x} > {y}, 1.0, 0.0))"
_SMALLER = "tl.where({x} == {y}, 0.5, tl.where({x} < {y}, 1.0, 0.0))"

_PARTIALS: dict[str, Sequence[str]] = {
    **dict.fromkeys(("sign", "floor", "ceil", "trunc", "round", "floor_divide", "detach", UNTRACKED), ()),
    "convert": ["1"],
    "add": ["1", "1"],
    "sub": ["1", "-1.0"],
    "neg": ["-1.0"],
    "mul": ["{y}", "{x}"],
    "div": ["1 / {y}", "-{r} / {y}"],
    "reciprocal": ["-{r} * {r}"],
    "remainder": ["1", "-tl.floor({x} / {y})"],
    "fmod": ["1", "-libdevice.trunc({x} / {y})"],
    "abs": ["tl.where({x} > 0, 1.0, tl.where({x} < 0, -1.0, 0.0))"],
    "maximum": [_LARGER, _SMALLER],
    "minimum": [_SMALLER, _LARGER],
    "exp": ["{r}"],
    "exp2": [f"{{r}} * {math.log(2)}"],
    "expm1": ["{r} + 1"],
    "log": ["1 / {x}"],
    "log2": [f"{1 / math.log(2)} / {{x}}"],
    "log10": [f"{1 / math.log(10)} / {{x}}"],
    "log1p": ["1 / (1 + {x})"],
    "sqrt": ["0.5 / {r}"],
    "rsqrt": ["-0.5 * {r} * {r} * {r}"],
    "hypot": ["{x} / {r}", "{y} / {r}"],
    "sigmoid": ["{r} * (1 - {r})"],
    "sin": ["tl.cos({x})"],
    "cos": ["-tl.sin({x})"],
    "tan": ["1 + {r} * {r}"],
    "asin": ["tl.rsqrt(1 - {x} * {x})"],
    "acos": ["-tl.rsqrt(1 - {x} * {x})"],
    "atan": ["1 / (1 + {x} * {x})"],
    "atan2": ["{y} / ({x} * {x} + {y} * {y})", "-{x} / ({x} * {x} + {y} * {y})"],
    "sinh": ["libdevice.cosh({x})"],
    "cosh": ["libdevice.sinh({x})"],
    "tanh": ["1 - {r} * {r}"],
    "asinh": ["tl.rsqrt({x} * {x} + 1)"],
    "acosh": ["tl.rsqrt({x} * {x} - 1)"],
    "atanh": ["1 / (1 - {x} * {x})"],
    "erf": [_ERF],
    "erfc": [f"-{_ERF}"],
    "erfinv": [f"{math.sqrt(math.pi) / 2} * tl.exp({{r}} * {{r}})"],
    "pow": [
        "tl.where({y} == 0, 0.0, {y} * libdevice.pow({x}, {y} - 1))",
        "tl.where({x} == 0, 0.0, {r} * tl.log({x}))",
    ],
}
"""The derivative of a result `r` by each of its arguments `x` and `y`."""

_GATES: dict[str, Sequence[str | None]] = {
    "where": [None, "{x}", "~{x}"],
    "masked_fill": ["~{y}", None, "{y}"],
    "relu": ["{x} > 0"],
    **dict.fromkeys(("clamp_min", "fmax"), ("{x} >= {y}", "{x} < {y}")),
    **dict.fromkeys(("clamp_max", "fmin"), ("{x} <= {y}", "{x} > {y}")),
}
"""For an op that picks an argument: when it picks each."""


def _times(x: Node, y: Node) -> Node:
    return x if y is _ONE else y if x is _ONE else apply("{0} * {1}", x, y)


def _term(node: Node, call: AtenCall, index: int, tangent: Node) -> Node | None:
    """What one argument's tangent adds to that of `node`."""

    def spelt(text: str) -> Node:
        template = text.format(r="{0}", x="{1}", y="{2}")
        return _ONE if text == "1" else apply(template, node, *call.args[:2], kind="float32")

    if call.name in _GATES:
        return where(spelt(gate), tangent, _ZERO) if (gate := _GATES[call.name][index]) else None
    if call.name not in _PARTIALS:
        way_out = "detach its argument, or write the mod without it"
        raise GradientError(f"attncc has no derivative of `{call.name}`, which `score_mod` uses", way_out=way_out)
    if call.name == "pow" and index == 0 and (power := call.args[1].number or 0) in range(1, 9):
        return functools.reduce(_times, [call.args[0]] * int(power - 1), _times(tangent, call.args[1]))
    return _times(tangent, spelt(_PARTIALS[call.name][index])) if _PARTIALS[call.name] else None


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
