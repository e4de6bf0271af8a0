"""What is known of a launch when it is traced, with gaps for the values that the graph computes."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from triton.runtime.autotuner import Autotuner, Config
from triton.tools.tensor_descriptor import TensorDescriptor

from attncc.driver.backward import Launch
from attncc.driver.call import Call
from attncc.driver.kernel import Kernel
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
        tensors = [_StandIn.like(tensor, index) for index, tensor in enumerate(self.tensors)]
        # Triton makes a constant of an integer that is 1, which could hide a store that other values lead to.
        integers = [2 if number == 1 else number for number in map(example, self.integers)]
        return Values(tensors, integers, [1.0] * len(self.floats))


class _StandIn(torch.Tensor):
    """A meta tensor with a real device, which decides the chip, and an address that is far from all others."""

    device: Any = None
    address = 0

    @classmethod
    def like(cls, tensor: torch.Tensor, index: int) -> "_StandIn":
        shape, strides = [*map(example, tensor.shape)], [*map(example, tensor.stride())]
        stand_in = torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta").as_subclass(cls)
        stand_in.device, stand_in.address = tensor.device, index << 48
        return stand_in

    def data_ptr(self) -> int:
        return self.address


def example(number: int | torch.SymInt) -> int:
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


@dataclass(frozen=True, eq=False)
class Variant:
    """One way in which the launch may reach the kernel. There is one for each configuration of a `triton.autotune`."""

    grid: Any
    keywords: Mapping[str, Any]
    """Those that the configuration adds, and the heuristics below it."""
    config: Config | None = None


class TracedLaunch:
    """One `kernel[grid](*args, **keywords)` in a graph. The arguments are templates.

    A tensor is known by its *index* among the `Values`, and to the kernel by its *number* in `Call.args`.
    """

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
        self._indices: dict[Variant, dict[int, int]] = {}
        """For each variant that compiles, the index of each tensor by its number."""
        self._winners: dict[Hashable, Variant] = {}
        """What the tuner chose for each size of launch, which the backward pass must follow."""
        self._record_bytes: dict[frozenset[int], int] = {}
        self.read, self.written = self._find_accesses()

    def _find_accesses(self) -> tuple[list[int], list[int]]:
        """The indices of the tensors that the kernel may read, and of those that it may write."""
        places = {id(tensor): index for index, tensor in enumerate(self.stand_ins.tensors)}
        read, written, errors = set[int](), set[int](), list[CompileError]()
        for variant in self.variants:
            call = self._call(variant, self.stand_ins)
            try:
                reads, writes = self.kernel.accesses(call)
            except CompileError as error:  # a tuner may skip or prune this configuration
                errors.append(error)
                continue
            tensors = checks.tensors_in(call.args)
            indices = self._indices[variant] = {n: places[id(x)] for n, x in tensors.items() if id(x) in places}
            read |= {indices[number] for number in reads & indices.keys()}
            written |= {indices[number] for number in writes & indices.keys()}
        if not self._indices:
            raise errors[0]
        return sorted(read), sorted(written)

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

    def run(self, values: Values) -> Variant:
        """Launch as if there were no `torch.compile`. Returns the variant that ran."""
        (args, keywords), tried = self._arguments(values, {}), [self.variants[0]]

        def grid(bound: Mapping[str, Any]) -> Any:
            if self.tuner is not None:
                tried.append(self._match(bound))
            return fill(tried[-1].grid, values)

        (self.tuner or self.target).run(*args, grid=grid, warmup=False, **keywords)
        return tried[-1]

    def _match(self, bound: Mapping[str, Any]) -> Variant:
        """The variant that the tuner is launching. The user's grid was called for each when the launch was traced."""
        defaults = {param.name: param.default for param in self.kernel.params}
        tuned = {name for variant in self.variants if variant.config for name in variant.config.kwargs} & bound.keys()
        for variant in self.variants:
            if all(bound[name] == variant.keywords.get(name, defaults[name]) for name in tuned):
                return variant
        message = f"`{self.kernel.__name__}` is launched with a configuration that torch.compile has not seen"
        raise LaunchError(message, way_out="list all configurations in triton.autotune's `configs`")

    def records_size(self, values: Values, needs: frozenset[int]) -> Any:
        """How many bytes the forward pass saves for the backward pass, which may be symbolic.

        The graph must know it beforehand, so it is worked out for the stand-ins. If a launch needs another size, or if
        a tuner has yet to choose the tiles, nothing is saved, and the backward pass runs the forward pass again.
        """
        if self.tuner is not None:
            return 0
        if needs not in self._record_bytes:
            self._record_bytes[needs] = self._launch(self.variants[0], self.stand_ins, needs).record_bytes
        return self._record_bytes[needs] * math.prod(fill(self.variants[0].grid, values))

    def forward(self, values: Values, needs: frozenset[int], records: torch.Tensor) -> None:
        """As `run`, for a launch of which the tensors of `needs` will be given a gradient."""
        if self.tuner is None:
            self._launch(self.variants[0], values, needs).forward(records)
        else:
            self._winners[_size_of(values)] = self.run(values)

    def backward(
        self, values: Values, needs: frozenset[int], records: torch.Tensor, cotangents: Mapping[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        """As `Launch.backward`, but by the tensors' indices."""
        variant = self.variants[0] if self.tuner is None else self._winners[_size_of(values)]
        launch, indices = self._launch(variant, values, needs), self._indices[variant]
        given = {number: cotangents[indices[number]] for number in launch.outputs if indices[number] in cotangents}
        gradients = {indices[number]: x for number, x in launch.backward(records, given).items()} if given else {}
        # This launch may write less than others of the graph. What it does not write keeps its cotangent.
        for index in (needs & cotangents.keys()) - {indices[number] for number in launch.written}:
            gradients[index] = cotangents[index] + gradients.get(index, 0)
        return gradients

    def _launch(self, variant: Variant, values: Values, needs: frozenset[int]) -> Launch:
        call = self._call(variant, values)
        grid = call.grid(fill(variant.grid, values))
        is_given = {**self.keywords, **variant.keywords}.get("schedule") is not None
        if isinstance(self.target, Autotuned) and not is_given and values is not self.stand_ins:
            call = replace(call, schedule=self.target.choose(call, grid))
        numbers = frozenset(number for number, index in self._indices[variant].items() if index in needs)
        return Launch(self.kernel, call, grid, numbers)


def _size_of(values: Values) -> Hashable:
    return *(tensor.shape for tensor in values.tensors), *values.integers, *values.floats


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
