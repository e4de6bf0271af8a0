"""What is known of a launch when it is traced, with gaps for the values that the graph computes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from triton.runtime.autotuner import Autotuner, Config
from triton.tools.tensor_descriptor import TensorDescriptor

from attncc.driver.kernel import Call, Kernel
from attncc.driver.tuning import Autotuned
from attncc.errors import CompileError, LaunchError
from attncc.runtime import checks


class Values(NamedTuple):
    """What a graph passes to a launch. Numbers are here only if they are symbolic."""

    tensors: Sequence[Any]
    integers: Sequence[Any]
    floats: Sequence[Any]

    def stand_ins(self) -> "Values":
        """Values of the same types, with no data and nothing symbolic."""
        # Triton makes a constant of an integer that is 1, which could hide a store that other values lead to.
        integers = [2 if number == 1 else number for number in map(_example, self.integers)]
        return Values([*map(_StandIn.like, self.tensors)], integers, [1.0] * len(self.floats))


class _StandIn(torch.Tensor):
    """A meta tensor that names a real device, since the device decides which chip a kernel is traced for."""

    device: Any = None

    @classmethod
    def like(cls, tensor: torch.Tensor) -> "_StandIn":
        shape, strides = [*map(_example, tensor.shape)], [*map(_example, tensor.stride())]
        stand_in = torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta").as_subclass(cls)
        stand_in.device = tensor.device
        return stand_in


def _example(number: int | torch.SymInt) -> int:
    """Its value in the call that is being traced, or any if it depends on data. `int` would fix it to that value."""
    hint = number.node.hint if isinstance(number, torch.SymInt) else number
    return 16 if hint is None else int(hint)


@dataclass(frozen=True)
class Gap:
    """The place of one of the `Values`."""

    kind: Literal["tensors", "integers", "floats"]
    index: int


@dataclass(frozen=True)
class Compound:
    """A tuple, a descriptor or the like, which is made anew for each launch as `make(*parts)`."""

    make: Callable[..., Any]
    parts: Sequence[Any]


def fill(template: Any, values: Values) -> Any:
    """A template is a `Gap`, a `Compound` of templates, or else a constant."""
    if isinstance(template, Gap):
        return getattr(values, template.kind)[template.index]
    if isinstance(template, Compound):
        return template.make(*[fill(part, values) for part in template.parts])
    return template


@dataclass(frozen=True)
class Variant:
    """One way in which the launch may reach the kernel. There is one for each configuration of a `triton.autotune`."""

    grid: Any
    keywords: Mapping[str, Any]
    """Those that the configuration adds, and the heuristics below it."""
    config: Config | None = None


class Bound(NamedTuple):
    """A variant with its gaps filled."""

    call: Call
    grid: tuple[int, int, int]


class TracedLaunch:
    """One `kernel[grid](*args, **keywords)` in a graph. The arguments are templates."""

    def __init__(
        self,
        target: Kernel | Autotuned,
        tuner: Autotuner | None,
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        variants: Sequence[Variant],
        examples: Values,
    ):
        self.target, self.tuner, self.args, self.keywords, self.variants = target, tuner, args, keywords, variants
        self.kernel = target.fn if isinstance(target, Autotuned) else target
        self.stand_ins = examples.stand_ins()
        self.written = self._find_written()
        """The indices of the tensors that the kernel may write."""
        self._winners: dict[Hashable, Variant] = {}

    def _find_written(self) -> tuple[int, ...]:
        written, errors = set[int](), list[CompileError]()
        for variant in self.variants:
            try:
                numbers = self.kernel.accesses(self._call(variant, self.stand_ins))[1]
            except CompileError as error:  # a tuner may skip or prune this configuration
                errors.append(error)
            else:
                written |= {index for index, number in self.numbers(variant).items() if number in numbers}
        if len(errors) == len(self.variants):
            raise errors[0]
        return tuple(sorted(written))

    def numbers(self, variant: Variant) -> dict[int, int]:
        """The number in `call.args` of each tensor, by its index."""
        indices = {id(tensor): index for index, tensor in enumerate(self.stand_ins.tensors)}
        tensors = checks.tensors_in(self._call(variant, self.stand_ins).args)
        return {indices[id(tensor)]: number for number, tensor in tensors.items() if id(tensor) in indices}

    def _arguments(self, values: Values, added: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        keywords = {name: fill(template, values) for name, template in {**self.keywords, **added}.items()}
        return [fill(template, values) for template in self.args], keywords

    def _call(self, variant: Variant, values: Values) -> Call:
        args, keywords = self._arguments(values, variant.keywords)
        if variant.config is not None and variant.config.pre_hook is not None:
            # Such a hook often sets the descriptors' boxes. It may also write tensors, so it gets only stand-ins here.
            mock_args, mock_keywords = self._arguments(self.stand_ins, variant.keywords)
            variant.config.pre_hook(dict(zip(self.kernel.arg_names, mock_args, strict=False)) | mock_keywords)
            for real, mock in zip([*args, *keywords.values()], [*mock_args, *mock_keywords.values()], strict=True):
                if isinstance(real, TensorDescriptor):
                    real.block_shape = mock.block_shape
        return self.kernel.bind(args, keywords)

    def run(self, values: Values) -> None:
        """Launch as if there were no `torch.compile`."""
        args, keywords = self._arguments(values, {})
        if self.tuner is None:
            self.target.run(*args, grid=fill(self.variants[0].grid, values), warmup=False, **keywords)
            return
        self.tuner.run(*args, grid=lambda bound: fill(self._match(bound).grid, values), warmup=False, **keywords)

    def _match(self, bound: Mapping[str, Any]) -> Variant:
        """The variant that the tuner is launching. The user's grid was called for each when the launch was traced."""
        defaults = {param.name: param.default for param in self.kernel.params}
        tuned = {name for variant in self.variants if variant.config for name in variant.config.kwargs} & bound.keys()
        for variant in self.variants:
            if all(bound[name] == variant.keywords.get(name, defaults[name]) for name in tuned):
                return variant
        message = f"`{self.kernel.__name__}` is launched with a configuration that torch.compile has not seen"
        raise LaunchError(message, way_out="list all configurations in triton.autotune's `configs`")


_table: dict[str, TracedLaunch] = {}


def register(launch: TracedLaunch) -> str:
    """Give the launch a name, since an op takes only tensors, numbers and strings. It holds for this process."""
    name = f"{launch.kernel.__name__}.{len(_table)}"
    _table[name] = launch
    return name


def named(name: str) -> TracedLaunch:
    if name not in _table:
        message = f"the launch `{name}` was traced in another process"
        raise LaunchError(message, way_out="call torch.compile or torch.export again in this one")
    return _table[name]
