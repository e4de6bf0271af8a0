from dataclasses import dataclass
from typing import ClassVar

from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import erase, find, ops_before, replace
from attncc.passes.analysis.memory import ANYWHERE, Load, arguments_behind, written_arguments
from attncc.passes.base import DeclinedError
from attncc.passes.canonical.tidy import tidy
from attncc.passes.gradients.base import BackwardPass, Job, job_of
from attncc.passes.gradients.buffers import grid_of
from attncc.passes.gradients.split_programs import split
from attncc.passes.roles.choose_cuts import Cuts


@dataclass(frozen=True)
class MergeStagesPass(BackwardPass):
    """Have one kernel do the staging for several, since they read the same tiles and run at the speed of memory.

    Before:  (a kernel with)  store(%a, f(load_box(%out)))      After:  %x = load_box(%out)
             (and one with)   store(%b, g(load_box(%out)))              store(%a, f(%x));  store(%b, g(%x))

    If the later one's programs have been split, so are the earlier one's.
    """

    name = "attn-merge-stages"
    jobs: ClassVar[tuple[Job, ...]] = ("stage",)

    def run(self, kernel: tile.KernelOp) -> None:
        earlier = [op for op in ops_before(kernel) if isinstance(op, tile.KernelOp)]
        first = next((other for other in earlier if job_of(other) == "stage"), None)
        if first is None or not _reads(first) & _reads(kernel):
            return
        with self.unless_declined():
            overtaken = earlier[: earlier.index(first) + 1]
            if any(written_arguments(other) & (_reads(kernel) | {ANYWHERE}) for other in overtaken):
                raise DeclinedError(kernel, "it may read what an earlier kernel writes, so it stages by itself")
            _match_grid(first, kernel)
            self.remark(kernel, "one kernel stages what several need")
            _append(first, kernel)
            erase(kernel)
            tidy(first)
            _load_once(first)


def _reads(kernel: tile.KernelOp) -> frozenset[int]:
    return frozenset().union(*(arguments_behind(op.operands[0]) for op in kernel.walk() if isinstance(op, Load)))


def _match_grid(kernel: tile.KernelOp, model: tile.KernelOp) -> None:
    sizes = zip(grid_of(kernel), grid_of(model), strict=True)
    match [(axis, own, wanted) for axis, (own, wanted) in enumerate(sizes) if own != wanted]:
        case []:
            pass
        case [(axis, own, ("mul", whole, ("constant", parts)))] if whole == own and not find(kernel, tile.DotOp):
            split(kernel, Cuts(kernel, parts, min_rows=1, chosen={}), axis)
        case _:
            raise DeclinedError(model, "its grid is not that of the earlier kernel, so it stages by itself")


def _append(kernel: tile.KernelOp, other: tile.KernelOp) -> None:
    copies: dict[SSAValue, SSAValue] = {
        x: kernel.parameter(x.type, other.source(x), x.name_hint, other.divisor(x)) for x in other.body.block.args
    }
    b = Builder.at_end(kernel.body.block)
    for op in other.body.ops:
        b.insert(op.clone(copies))


def _load_once(kernel: tile.KernelOp) -> None:
    """A staging kernel reads nothing that it writes, so equal loads give equal tiles."""
    known: dict[tuple[SSAValue, ...], Load] = {}
    for load in [op for op in kernel.body.ops if isinstance(op, Load)]:
        if (twin := known.setdefault(tuple(load.operands), load)) is not load:
            replace(load, twin.results)
