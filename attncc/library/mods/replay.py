"""Replay a tape on tensors whose elements are expressions.

PyTorch's dispatcher resolves each call to ATen ops, so aliases, type promotion and composite ops are PyTorch's own.
A vector inside a mod, as in a dot product of two rows, is unrolled.
"""

import contextlib
import contextvars
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from attncc.errors import ModError, SourceLine
from attncc.library.mods import expression, layers, rules
from attncc.library.mods.dtypes import bounds_of, converted, kind_of, literal
from attncc.library.mods.expression import Bounds, Node, constant, kind_for, leaf
from attncc.library.mods.tape import INDICES, SCORE, UNTRACKED, lines_of

TensorType = tuple[torch.dtype, Sequence[int]]

_MOST_ELEMENTS = 256
_MOVES = {
    *("alias", "clone", "lift_fresh", "view", "_unsafe_view", "expand", "unsqueeze", "squeeze"),
    *("permute", "transpose", "t", "select", "slice", "flip", "cat", "stack"),
}
_FILLS = {"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}
_UNTAGGED = {"leaky_relu", "log_sigmoid_forward"}
"""Elementwise ops that not every version of PyTorch tags as such."""
_SPELLINGS = dict(torch=torch, getitem=operator.getitem, slice=slice, Ellipsis=..., inf=math.inf, nan=math.nan)


class Widths(NamedTuple):
    """How many bits, beside the sign, the values from outside a mod take. What they leave out may take 64."""

    indices: tuple[int, ...] = (31,) * len(INDICES)
    integers: tuple[int, ...] = ()


class Symbolic(torch.Tensor):
    """A tensor of nodes. One that is part of a captured tensor makes its loads only when they are needed."""

    make_nodes: Callable[[], np.ndarray]
    pick: Callable[[Sequence[Node | None]], "Symbolic"] | None = None
    """Fixes the dimensions for which there is an index."""

    @classmethod
    def lazy(cls, dtype: torch.dtype, shape: Sequence[int], make_nodes: Callable[[], np.ndarray]) -> Self:
        """The nodes belong to the line of the tape that is being replayed now, whenever they are made."""
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor.make_nodes = functools.cache(functools.partial(contextvars.copy_context().run, make_nodes))
        return tensor

    @classmethod
    def of(cls, dtype: torch.dtype, nodes: np.ndarray | Node) -> Self:
        array = np.asarray(nodes, object)
        return cls.lazy(dtype, array.shape, lambda: array)

    __torch_function__ = torch._C._disabled_torch_function_impl  # pyright: ignore[reportAssignmentType]

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:  # pyright: ignore
        return _dispatch(func, args, kwargs or {})

    def __getitem__(self, index: Any) -> torch.Tensor:
        """PyTorch would ask a single index for its value."""
        return _index(self, index)


class Number(Symbolic):
    """A Python number that is passed at run time. Like one that is not, it has little say in a result's dtype."""

    exact: Node
    """For a float, all of its 64 bits."""


def _is_number(value: object) -> bool:
    return isinstance(value, Number) or not isinstance(value, torch.Tensor)


def nodes_of(value: Any, dtype: torch.dtype) -> np.ndarray:
    """The elements of a tensor or a number, converted to `dtype`."""
    if isinstance(value, Number):
        node = value.exact if dtype == torch.float64 else value.make_nodes().item()
        return np.asarray(converted(node, dtype), object)
    if isinstance(value, Symbolic):
        nodes = value.make_nodes()
        return nodes if value.dtype == dtype else _each(lambda x: converted(x, dtype), nodes)
    plain = value.tolist() if isinstance(value, torch.Tensor) else value
    return _each(lambda x: converted(literal(x), dtype), np.asarray(plain, object))


def _each(function: Callable[..., Node], *arrays: Any) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _noting(name: str, rule: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *args: expression.result_of(name, rule(*args), *args)


def _marked(name: str, value: Any) -> Any:
    """The same value, as the result of an op that changes only its derivative."""
    if not isinstance(value, Symbolic) or not value.dtype.is_floating_point:
        return value
    marked = Symbolic.lazy(value.dtype, value.shape, lambda: _each(_noting(name, lambda x: x), value.make_nodes()))
    if pick := value.pick:
        marked.pick = lambda picks: _marked(name, pick(picks))
    return marked


def _check_size(shape: Sequence[int]) -> None:
    if not 0 < math.prod(shape) <= _MOST_ELEMENTS:
        raise NotImplementedError(f"on {math.prod(shape)} elements for each score, and 1 to {_MOST_ELEMENTS} work")


def _sample(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the op on ones, for PyTorch's checks and for the type of the result."""

    def ones(x: Symbolic) -> Any:
        _check_size(x.shape)
        sample = torch.ones(x.shape, dtype=x.dtype)
        return sample.item() if isinstance(x, Number) else sample

    if any(isinstance(arg, Number) for arg in args):  # another overload takes a Python number
        func = getattr(func, "overloadpacket", func)
    args, kwargs = tree_map_only(Symbolic, ones, (args, kwargs))
    return func(*args, **kwargs)


def _moved(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Symbolic:
    """Run an op that only rearranges elements on their positions."""
    dtype, elements = _sample(func, args, kwargs).dtype, []

    def positions(x: torch.Tensor) -> torch.Tensor:
        elements.extend(nodes_of(x, dtype).flat)
        return torch.arange(len(elements) - x.numel(), len(elements)).view(x.shape)

    taken = func(*tree_map_only(torch.Tensor, positions, args), **kwargs)
    return Symbolic.of(dtype, np.asarray(elements, object)[taken.numpy()])


def _chosen(source: Symbolic, items: Sequence[Any], traced: Sequence[torch.Tensor]) -> torch.Tensor:
    """From a vector that the mod has computed, such as a layer's output for each head. Out of range, it is NaN."""
    if len(traced) > 1 or not source.dtype.is_floating_point:
        raise NotImplementedError("on a computed vector, unless it holds floats and only one index varies")
    (index,), chosen = traced, []
    with contextlib.suppress(IndexError):
        for number in itertools.count():
            chosen.append(_index(source, tuple(number if x is index else x for x in items)))
    if not chosen:
        raise IndexError(f"the index does not suit a tensor of shape {list(source.shape)}")
    index, result = torch.where(index < 0, index + len(chosen), index), torch.full_like(chosen[0], math.nan)
    for number, element in enumerate(chosen):
        result = torch.where(index == number, element, result)
    return result


def _index(source: Symbolic, index: Any) -> torch.Tensor:
    items = list(index) if isinstance(index, tuple) else [index]
    traced = [x for x in items if isinstance(x, torch.Tensor)]
    if any(x.ndim or x.dtype.is_floating_point or x.dtype == torch.bool for x in traced):
        raise NotImplementedError("with an index that is not a single integer")
    if source.pick is None:
        return _chosen(source, items, traced) if traced else _moved(lambda x: x[tuple(items)], [source], {})
    spare = source.ndim - sum(x is not None and x is not ... for x in items)
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of {source.ndim} dimensions")
    at = next((position for position, x in enumerate(items) if x is ...), len(items))
    items[at : at + 1] = [slice(None)] * spare
    picks = [
        None if isinstance(x, slice) else nodes_of(x, getattr(x, "dtype", torch.int64)).item()
        for x in items
        if x is not None
    ]
    picked, rest = source.pick(picks), tuple(x for x in items if x is None or isinstance(x, slice))
    return picked if all(x == slice(None) for x in rest) else _moved(lambda x: x[rest], [picked], {})


def _result(dtype: torch.dtype, exact: np.ndarray) -> Symbolic:
    return Symbolic.of(dtype, _each(lambda x: converted(x, dtype), exact))


def _reduced(
    name: str, result: torch.Tensor, source: torch.Tensor, dim: Any = None, *_: object, **__: object
) -> Symbolic:
    nodes = nodes_of(source, result.dtype)
    axes = tuple(np.atleast_1d(dim)) if dim not in (None, [], ()) and nodes.ndim else tuple(range(nodes.ndim))
    pairwise = rules.REDUCTIONS[name]
    rows = np.moveaxis(nodes, axes, range(-len(axes), 0)).reshape(result.numel(), -1)
    totals = [functools.reduce(_noting(pairwise, rules.RULES[pairwise]), row) for row in rows]
    return _result(result.dtype, np.asarray(totals, object).reshape(result.shape))


def _elementwise(name: str, result: torch.Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Symbolic:
    dtypes = [result.dtype] * len(args)
    if name in rules.COMPARISONS:
        rule, common = rules.COMPARISONS[name], _sample(torch.result_type, args, {})
        dtypes = [torch.int32 if common == torch.bool else common] * 2
    elif name in rules.CHOICES:
        condition, rule = rules.CHOICES[name]
        dtypes[condition] = torch.bool
    else:
        rule = functools.partial(rules.RULES[name], **kwargs)
        if name in rules.TAKE_WIDE_NUMBERS and result.dtype.is_floating_point and _is_number(args[1]):
            dtypes[1] = torch.promote_types(result.dtype, torch.float32)
    arrays = (nodes_of(x, dtype) for x, dtype in zip(args, dtypes, strict=True))
    return _result(result.dtype, _each(_noting("trunc" if kwargs.get("rounding_mode") else name, rule), *arrays))


def _in_simpler_ops(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
    if name == "isnan":
        return args[0] != args[0]
    if name == "mean":
        total = torch.sum(*args, **kwargs)
        return total / (args[0].numel() // total.numel())
    if name == "clamp":
        x, (low, high) = args[0], (*args[1:], None, None)[:2]
        x = x if low is None else torch.clamp_min(x, low)
        return x if high is None else torch.clamp_max(x, high)
    if name == "rsub" or (name in ("add", "sub") and (len(args) == 3 or "alpha" in kwargs)):
        dtype = _sample(torch.result_type, args[:2], {})
        x, y = (Symbolic.of(dtype, nodes_of(arg, dtype)) for arg in (args[1::-1] if name == "rsub" else args[:2]))
        alpha = args[2] if len(args) == 3 else kwargs.get("alpha", 1)
        y = y if alpha == 1 else y * alpha
        return x + y if name == "add" else x - y
    return None


def _dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__ if func.namespace == "aten" else ""
    if func._schema.is_mutable or any(x.dtype.is_complex for x in tree_leaves(args) if isinstance(x, torch.Tensor)):
        raise NotImplementedError("in place or on complex numbers")
    if (composite := func.decompose(*args, **kwargs)) is not NotImplemented:
        return composite
    if name in _FILLS:
        return _sample(func, args, kwargs)
    if name == "detach":
        return _marked(name, args[0])
    if name in _MOVES and not any(isinstance(arg, torch.dtype) for arg in args):
        return _moved(func, args, kwargs)
    if name == "_to_copy":
        dtype = kwargs.get("dtype") or args[0].dtype
        return Symbolic.of(dtype, nodes_of(args[0], dtype))
    if name in layers.LAYERS:
        return layers.LAYERS[name](*args, **kwargs)
    if (simpler := _in_simpler_ops(name, args, kwargs)) is not None:
        return simpler
    if name in rules.REDUCTIONS and isinstance(result := _sample(func, args, kwargs), torch.Tensor):
        return _reduced(name, result, *args, **kwargs)
    if name in rules.RULES | rules.COMPARISONS | rules.CHOICES and not kwargs.get("decimals"):
        return _elementwise(name, _sample(func, args, kwargs), args, kwargs)
    if (torch.Tag.pointwise in func.tags or name in _UNTAGGED) and func in decomposition_table:
        return decomposition_table[func](*args, **kwargs)
    written_in_torch = torch._C.DispatchKey.CompositeExplicitAutograd
    if func.namespace not in ("aten", "prims") and func.has_kernel_for_dispatch_key(written_in_torch):
        return func._op_dk(written_in_torch, *args, **kwargs)
    raise NotImplementedError("")


class Replay:
    def __init__(self, tensors: Sequence[TensorType], widths: Widths | None = None):
        self.widths = widths or Widths()
        self.unrolled: dict[tuple[int, int], int] = {}
        """The sizes that the result depends on, by tensor and dimension."""
        self.types = tensors
        self.values: dict[str, Any] = {}

    def run(self, text: str, places: Sequence[SourceLine | None] = ()) -> Self:
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
            for name in {*re.findall(r"\b[tif]\d+\b", text), SCORE, *INDICES}:
                self.values[name] = self._outside(name)
            for number, line in enumerate(lines_of(text)):
                symbol, _, source = line.partition(" = ")
                self._run_line(symbol, source, places[number] if places else None)
        return self

    def _outside(self, name: str) -> Symbolic:
        if name == SCORE:
            return Symbolic.of(torch.float32, expression.argument(name, "float32"))
        if name in INDICES:
            bounds = Bounds(0, 2 ** self.widths.indices[INDICES.index(name)] - 1)
            return Symbolic.of(torch.int64, expression.argument(name, "int32", bounds))
        index = int(name[1:])
        if name[0] == "t":
            return self._captured(index, [None] * len(self.types[index][1]))
        if name[0] == "f":
            number = Number.of(torch.float64, leaf(f"numbers.floats[{index}]", "float32"))
            low, high = (f"numbers.words[{2 * index + half}].to(tl.uint32).to(tl.uint64)" for half in range(2))
            number.exact = leaf(f"({high} << 32 | {low}).to(tl.float64, bitcast=True)", "float64")
            return number
        bits = min(self.widths.integers[index], 63) if index < len(self.widths.integers) else 63
        kind = kind_for(bounds := Bounds.signed(bits))
        number = Number.of(torch.int64, leaf(f"numbers.integers[{index}].to(tl.{kind})", kind, bounds))
        number.exact = number.make_nodes().item()
        return number

    def _captured(self, tensor: int, indices: Sequence[Node | None]) -> Symbolic:
        dtype, sizes = self.types[tensor]
        layout = 2 * sum(len(shape) for _, shape in self.types[:tensor])
        free = {axis: sizes[axis] for axis, index in enumerate(indices) if index is None}

        def filled(picks: Sequence[Node | None]) -> list[Any]:
            return [dict(zip(free, picks, strict=True)).get(axis, index) for axis, index in enumerate(indices)]

        def loads() -> np.ndarray:
            _check_size(shape := tuple(free.values()))
            self.unrolled.update({(tensor, axis): size for axis, size in free.items()})
            places = (filled([constant(i, "int32") for i in place]) for place in np.ndindex(shape))
            elements = [expression.load(tensor, layout, x, kind_of(dtype), bounds_of(dtype)) for x in places]
            return np.asarray(elements).reshape(shape)

        value = Symbolic.lazy(dtype, tuple(free.values()), loads)
        value.pick = lambda picks: self._captured(tensor, filled(picks))
        return value

    def _run_line(self, symbol: str, source: str, place: SourceLine | None) -> None:
        name = source.removeprefix(f"{UNTRACKED}(").partition("(")[0].rpartition(".")[2].strip("_")
        outer = expression.replayed_line.set(f"{symbol} = {source}")
        try:
            scope = {"__builtins__": _SPELLINGS, UNTRACKED: functools.partial(_marked, UNTRACKED)}
            self.values[symbol] = eval(source, scope, self.values)
        except NotImplementedError as error:
            way_out = "use elementwise ops, or compute a table beforehand and index it in the mod"
            raise ModError(f"a mod cannot use `{name}` {error}".strip(), place, way_out) from None
        except (RuntimeError, TypeError, IndexError, AttributeError) as error:
            raise ModError(f"`{name}` fails in this mod: {str(error).splitlines()[0]}", place) from None
        finally:
            expression.replayed_line.reset(outer)
