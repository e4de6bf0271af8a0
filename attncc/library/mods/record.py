"""Run mods on stand-ins for their arguments, which fill a tape."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.overrides import TorchFunctionMode

from attncc.errors import ModError
from attncc.library.mods.escapes import escaped
from attncc.library.mods.helpers import helpers_for, translate
from attncc.library.mods.replay import Replay, TensorType
from attncc.library.mods.tape import (
    INDICES,
    SCORE,
    MaskMod,
    ScoreMod,
    Tape,
    definition_of,
    is_random,
    path_of,
    refuse_randomness,
    users_line,
)


def record(score_mod: ScoreMod | None, mask_mod: MaskMod | None, device: torch.device, locate: bool = False) -> Tape:
    for name, mod in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if mod is not None and not callable(mod):
            way_out = "pass a function, which may index a tensor: `lambda b, h, q_idx, kv_idx: mask[q_idx, kv_idx]`"
            raise ModError(f"`{name}` must be a function, not a {type(mod).__name__}", way_out=way_out)
    tape = _DynamoTape(device) if torch.compiler.is_dynamo_compiling() else _EagerTape(device, locate)
    return tape if score_mod is None and mask_mod is None else tape.record(score_mod, mask_mod)


def explain_error(
    error: ModError, score_mod: ScoreMod | None, mask_mod: MaskMod | None, device: torch.device
) -> ModError:
    """The same error, at the user's line. Lines are not noted until they are needed, so the mods run again."""
    if error.where is None and not torch.compiler.is_compiling():
        try:
            tape = record(score_mod, mask_mod, device, locate=True)
            translate(tape.text, _types(tape), places=tape.places)
        except ModError as located:
            return located
    return error


def _types(tape: Tape) -> tuple[TensorType, ...]:
    """Asking for a size that `torch.compile` holds symbolic would fix it, so any size stands in for that."""
    return tuple([(x.dtype, tuple([int(n) if has_static_value(n) else 2 for n in x.shape])) for x in tape.tensors])


@torch.compiler.assume_constant_result
def _mask_facts(text: str, tensors: Sequence[TensorType]) -> tuple[bool, bool, bool]:
    helpers = helpers_for(text, tensors)
    return "b" in helpers.mask_inputs, "h" in helpers.mask_inputs, helpers.mask_reads_tensors


def mask_facts(tape: Tape) -> tuple[bool, bool, bool]:
    """Whether the mask depends on the batch entry, whether on the head, and whether it reads tensors by position."""
    return _mask_facts(tape.text, _types(tape))


@functools.lru_cache(maxsize=1024)
def _replayed(text: str, symbol: str, tensors: Sequence[TensorType], *places: Any) -> TensorType:
    value = Replay(tensors).run(text, places).values[symbol]
    return value.dtype, tuple(value.shape)


@torch.compiler.assume_constant_result
def _type_in(text: str, symbol: str, tensors: Sequence[TensorType], *places: Any) -> TensorType:
    return _replayed(text, symbol, tensors, *places)


def _type_of(tape: Tape, symbol: str) -> TensorType:
    if symbol == SCORE or symbol in INDICES:
        return torch.float32 if symbol == SCORE else torch.int64, ()
    return _type_in(tape.text, symbol, _types(tape), *tape.places)


class _Traced:
    """A stand-in that costs a microsecond an op, where a tensor would cost several."""

    __slots__ = ("symbol", "tape")
    tape: Tape
    symbol: str

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for arg in args:
            if type(arg) is _Traced:
                break
        else:
            arg = next(x for x in _leaves(args, kwargs or {}) if type(x) is _Traced)
        path, name = _known_path(function)
        return arg.tape.call(path, name, args, kwargs or {})

    device = property(lambda self: self.tape.device)
    dtype = property(lambda self: _type_of(self.tape, self.symbol)[0])
    shape = property(lambda self: torch.Size(_type_of(self.tape, self.symbol)[1]))
    ndim = property(lambda self: len(self.shape))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.tape.call(f"{self.symbol}.{name}", name, args, kwargs)

    def _refuse(self, *_: object) -> NoReturn:
        message = "Python needs the value of this tensor, which differs from score to score"
        way_out = "use torch.where and the operators & | ~ for `if`, `and`, `or` and `not`, and tensors for lists"
        raise ModError(message, users_line(), way_out)

    __bool__ = __index__ = __int__ = __float__ = __iter__ = __setitem__ = item = tolist = _refuse


_known_path = functools.cache(path_of)
_known_to_be_random = functools.lru_cache(maxsize=1024)(is_random)


def _leaves(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, (tuple, list)) else (arg,))]


def _operator(name: str) -> Callable[..., Any]:
    def unary(self: _Traced) -> Any:
        return self.tape.note(f"{self.symbol}.{name}()")

    def binary(self: _Traced, other: object) -> Any:
        spelt = other.symbol if type(other) is _Traced else self.tape.spell(other, name)
        return self.tape.note(f"{self.symbol}.{name}({spelt})")

    return unary if name in ("__neg__", "__pos__", "__abs__", "__invert__") else binary


_REVERSIBLE = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
_OTHERS = "lt le gt ge eq ne neg pos abs invert getitem"
for _name in (*_REVERSIBLE.split(), *(f"r{name}" for name in _REVERSIBLE.split()), *_OTHERS.split()):
    setattr(_Traced, f"__{_name}__", _operator(f"__{_name}__"))


def _update(name: str) -> Callable[..., Any]:
    def apply(self: _Traced, other: object) -> _Traced:
        self.symbol = getattr(self, name)(other).symbol
        return self

    return apply


_IN_PLACE = {f"__i{name}__": f"__{name}__" for name in _REVERSIBLE.split()}
for _name, _plain in _IN_PLACE.items():
    setattr(_Traced, _name, _update(_plain))
_IN_PLACE |= {f"{name}_": name for name in ("add", "sub", "mul", "div", "remainder", "floor_divide", "pow")}


class _Watching(TorchFunctionMode):
    """Sees the calls that a mod makes without a stand-in."""

    def __init__(self, tape: "_EagerTape"):
        self.tape = tape

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if _known_to_be_random(func):
            refuse_randomness(func, kwargs or {})
        result = func(*args, **kwargs or {})
        if not types and type(result) is torch.Tensor and not any(map(torch.is_tensor, _leaves(args, kwargs or {}))):
            self.tape.literals.append(result)
        return result


class _EagerTape(Tape):
    def __init__(self, device: torch.device, locate: bool):
        super().__init__(device, locate)
        self.literals: list[torch.Tensor] = []
        """The tensors that the mods have made from Python numbers."""

    def record(self, score_mod: ScoreMod | None, mask_mod: MaskMod | None) -> Tape:
        """A scalar that is as good as a Python number moves to the device, since a CUDA graph may freeze it."""
        super().record(score_mod, mask_mod)
        for index, x in enumerate(self.tensors) if self.literals and self.device.type == "cuda" else ():
            if x.is_cpu and not x.ndim and any(x is literal for literal in self.literals):
                self.tensors[index] = torch.full((), x.item(), dtype=x.dtype, device=self.device)
        return self

    def stand_in(self, symbol: str) -> _Traced:
        traced = _Traced()  # an `__init__` would double the time
        traced.tape, traced.symbol = self, symbol
        return traced

    def symbol_of(self, value: object) -> str | None:
        return value.symbol if type(value) is _Traced else None

    def run(self, mod: Callable[..., Any], args: Sequence[Any]) -> Any:
        try:
            with _Watching(self):
                return mod(*args)
        except TypeError:
            signature = inspect.signature(mod)
            try:
                signature.bind(*args)
            except TypeError:
                wanted = ", ".join((SCORE, *INDICES)[-len(args) :])
                raise ModError(f"this mod must take ({wanted}), not {signature}", definition_of(mod)) from None
            raise


class _DynamoTape(Tape):
    """Dynamo cannot follow `~x` or `table[x, y]` unless these are tensors. They end up as dead code."""

    def __init__(self, device: torch.device):
        super().__init__(device)
        self.stand_ins: list[torch.Tensor] = []
        self.symbols: list[str] = []

    def stand_in(self, symbol: str) -> torch.Tensor:
        dtype, shape = _type_of(self, symbol)
        self.stand_ins.append(torch.empty(shape, dtype=dtype, device=self.device))
        self.symbols.append(symbol)
        return self.stand_ins[-1]

    def symbol_of(self, value: object) -> str | None:
        if not isinstance(value, torch.Tensor):
            return None
        for tensor, symbol in zip(self.stand_ins, self.symbols, strict=True):
            if value is tensor:
                return symbol
        return escaped(value, self.stand_ins, self.symbols)

    def update(self, target: torch.Tensor, name: str, others: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        """`target += other` and the like, given the name of the op that is not in place."""
        result = self.call(f"torch.Tensor.{name}", name, (target, *others), kwargs)
        self.symbols = [
            self.symbols[-1] if x is target else y for x, y in zip(self.stand_ins, self.symbols, strict=True)
        ]
        return result

    def run(self, mod: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Inside a checkpoint, Dynamo would take entering the mode for a side effect, although it is left again."""
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(self._divert, mod, args)

    def _divert(self, mod: Callable[..., Any], args: Sequence[Any]) -> Any:
        with _Diverting(self):
            return mod(*args)


class _Diverting(TorchFunctionMode):
    def __init__(self, tape: _DynamoTape):
        super().__init__()
        self.tape = tape

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_random(func):
            refuse_randomness(func, kwargs)
        if any([self.tape.symbol_of(x) is not None for x in _leaves(args, kwargs)]):  # noqa: C419
            path, name = path_of(func)
            if name in _IN_PLACE and self.tape.symbol_of(args[0]) is not None:
                return self.tape.update(args[0], _IN_PLACE[name], args[1:], kwargs)
            if name not in ("__get__", "size", "dim"):
                return self.tape.call(path, name, args, kwargs)
        return func(*args, **kwargs)
