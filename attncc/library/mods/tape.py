"""Notes of the torch calls that mods make.

Mods are run at every call of attention, so a changed closure or global cannot go unnoticed. The tape therefore does
no more than take notes, in Python that `torch.compile` can follow. What they mean is worked out once, in `replay`.
"""

import inspect
import numbers
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from attncc.errors import ModError, SourceLine

ScoreMod = Callable[[Any, Any, Any, Any, Any], Any]
MaskMod = Callable[[Any, Any, Any, Any], Any]

INDICES = ("b", "h", "q_idx", "kv_idx")
POSITIONS = frozenset(INDICES[2:])
SCORE, NEW_SCORE, KEEP = "score", "new_score", "keep"
UNTRACKED = "untracked"
"""A function that passes a value through, to say that the mod has computed it behind autograd's back."""

_NOT_THE_USERS = (str(Path(__file__).parent), str(Path(torch.__file__).parent))
_NAMESPACES = {"torch.Tensor": torch.Tensor, "torch": torch, "torch.nn.functional": torch.nn.functional}

_RANDOM_LAYERS = ("dropout1d", "dropout2d", "dropout3d", "gumbel_softmax")
"""Those of `torch.nn.functional` that have no ATen op of their name."""

_SHIFTING = ("add", "sub", "rsub", "lt", "le", "gt", "ge", "eq", "ne", "clamp", "clamp_min", "clamp_max")
_TAKE_ANY_NUMBER = {*_SHIFTING, *(f"__{name}__" for name in (*_SHIFTING, "radd", "truediv", "rtruediv"))}
_TAKE_ANY_FLOAT = {*_TAKE_ANY_NUMBER, "div", "mul", "__mul__", "__rmul__"}
"""Calls whose numbers are passed at run time. A whole divisor or factor, or an exponent, is worth compiling in."""

_SCALING = {"mul", "div", "floor_divide", "remainder", "fmod"}
_SCALING |= {f"__{side}{name}__" for side in ("", "r") for name in ("mul", "floordiv", "mod")}
"""Calls whose integers are passed at run time after all, if they vary as a length does."""

_MOST_CONSTANTS = 2
_constants: dict[tuple[CodeType, int], set[int]] = {}
"""For each such call in the user's code, the integers that have been compiled in."""


def _users_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return frame


def _varies(value: int | torch.SymInt) -> bool:
    """`torch.compile` knows. Otherwise a call's first values count as constants, and so do 0 and the powers of 2."""
    if torch.compiler.is_compiling() or type(value) is not int:
        return not has_static_value(value)
    if value & (value - 1) == 0:
        return False
    frame = _users_frame()
    known = _constants.setdefault((frame.f_code, frame.f_lasti), set())
    if len(known) < _MOST_CONSTANTS:
        known.add(value)
    return value not in known


def users_line() -> SourceLine | None:
    """The innermost line on the stack that is neither PyTorch's nor the recorder's."""
    if torch.compiler.is_compiling():
        return None
    frame = _users_frame()
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


def definition_of(mod: Callable[..., Any]) -> SourceLine | None:
    code = getattr(mod, "__code__", None)
    return code and SourceLine(code.co_filename, code.co_firstlineno)


@torch.compiler.assume_constant_result
def path_of(function: Any) -> tuple[str, str]:
    """How to reach a function from `torch`, and its name."""
    name = function.__name__
    if name == "__getitem__":
        return "getitem", name
    for path, owner in _NAMESPACES.items():
        if getattr(owner, name, None) is function:
            return f"{path}.{name}", name
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{function}", name
    if getattr(function, "__qualname__", "").startswith("Tensor"):
        return f"torch.Tensor.{name}", name
    if path := torch.overrides.resolve_name(function):
        return path, name
    raise ModError(f"`{name}` is not a PyTorch function", users_line(), "write the mod with torch ops")


@torch.compiler.assume_constant_result
def is_random(function: Any) -> bool:
    """Whether one of PyTorch's functions may draw random numbers."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if name in _RANDOM_LAYERS:
        return True
    op = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if isinstance(op, torch._ops.OpOverloadPacket) else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(op, overload).tags for overload in overloads)


def refuse_randomness(function: Any, kwargs: dict[str, Any]) -> None:
    """A number that is drawn without a stand-in would be drawn once, and pass for a captured tensor."""
    if kwargs.get("training", True) and kwargs.get("p") != 0:
        way_out = "draw a tensor of random numbers beforehand, and index it in the mod"
        raise ModError(f"a mod cannot use `{function.__name__}`, which draws random numbers", users_line(), way_out)


def lines_of(text: str) -> list[str]:
    return text.replace("; ", "\n").splitlines()


class Tape:
    """Lines such as `v2 = v1.__add__(i0)`, and the values of the names in them that come from outside.

    A subclass says what the mods are given in place of tensors.
    """

    def __init__(self, device: torch.device, locate: bool = False):
        self.device, self.locate = device, locate
        self.tracking = torch.is_grad_enabled()
        self.lines: list[str] = []
        self.places: list[SourceLine | None] = []
        """With `locate`, the user's line for each of ours. That takes time, so it is done only to explain something."""
        self.columns: dict[str, int] = {}
        """With `locate`, where in the user's line the expression for each of ours starts."""
        self.tensors: list[torch.Tensor] = []
        self.integers: list[int] = []
        self.floats: list[float] = []

    def stand_in(self, symbol: str) -> Any:
        raise NotImplementedError

    def symbol_of(self, value: object) -> str | None:
        raise NotImplementedError

    def run(self, mod: Callable[..., Any], args: Sequence[Any]) -> Any:
        raise NotImplementedError

    @property
    def text(self) -> str:
        """It has no line break, since Inductor copies the arguments of an op into a comment."""
        return "; ".join(self.lines)

    def record(self, score_mod: ScoreMod | None, mask_mod: MaskMod | None) -> "Tape":
        """The mask comes first, so that its lines and values are the same whatever the `score_mod` is."""
        if mask_mod is not None:
            self._record(KEEP, mask_mod, INDICES)
        if score_mod is not None:
            self._record(NEW_SCORE, score_mod, (SCORE, *INDICES))
        return self

    def _record(self, name: str, mod: Callable[..., Any], parameters: Sequence[str]) -> None:
        args = [self.stand_in(parameter) for parameter in parameters]
        self.lines.append(f"{name} = {self.spell(self.run(mod, args), '')}")
        if self.locate:
            self.places.append(definition_of(mod))

    def note(self, expression: str) -> Any:
        symbol = f"v{len(self.lines)}"
        hidden = self.tracking and not torch.is_grad_enabled()
        self.lines.append(f"{symbol} = {UNTRACKED}({expression})" if hidden else f"{symbol} = {expression}")
        if self.locate:
            self.places.append(users_line())
            positions = inspect.getframeinfo(_users_frame(), context=0).positions
            self.columns[self.lines[-1]] = (positions and positions.col_offset) or 0
        return self.stand_in(symbol)

    def call(self, callee: str, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        spelt = [self.spell(arg, name) for arg in args]
        for key, value in kwargs.items():
            spelt.append(f"{key}={self.spell(value, '' if key == 'alpha' else name)}")
        return self.note(f"{callee}({', '.join(spelt)})")

    def spell(self, value: object, function: str) -> str:
        """Python for an argument of the function with this name."""
        if (symbol := self.symbol_of(value)) is not None:
            return symbol
        if type(value) is float:
            return _keep(self.floats, value, "f") if function in _TAKE_ANY_FLOAT else f"{value}"
        if type(value) is int or isinstance(value, torch.SymInt):
            at_run_time = function in _TAKE_ANY_NUMBER or (function in _SCALING and _varies(value))
            return _keep(self.integers, value, "i") if at_run_time else f"{int(value)}"
        if isinstance(value, torch.Tensor):
            for index, tensor in enumerate(self.tensors):
                if tensor is value:
                    return f"t{index}"
            return _keep(self.tensors, value, "t")
        if value is None or value is ... or isinstance(value, (bool, str, torch.dtype)):
            return repr(value).replace(";", "\\x3b")
        if isinstance(value, numbers.Real):  # one of NumPy's, say
            return self.spell(int(value) if isinstance(value, numbers.Integral) else float(value), function)
        if isinstance(value, (tuple, list)):
            return f"({''.join([self.spell(item, '') + ', ' for item in value])})"
        if isinstance(value, slice):
            return f"slice{self.spell((value.start, value.stop, value.step), '')}"
        if isinstance(value, torch.device):
            return "'cpu'"  # where the tape is replayed
        raise ModError(f"a mod cannot compute with a {type(value).__name__}", users_line(), "use a tensor or a number")


def _keep(values: list[Any], value: object, prefix: str) -> str:
    values.append(value)
    return f"{prefix}{len(values) - 1}"
