from dataclasses import dataclass

from attncc.dialects import pipe, tile
from attncc.dialects.control import find
from attncc.dialects.types import size_in_bytes
from attncc.passes.analysis.step_loops import step_loops
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class ForecastLossPass(KernelPass):
    """Say so if stock Triton will run the kernel faster. Nothing is rewritten: the driver acts on the remark.

    A program without a loop has no steps to overlap, so it mostly waits for memory. The producer hides that wait for
    the tiles that it prefetches, and CTAs that share an SM hide each other's. With neither, the SM idles during each
    load, where Triton would run other CTAs.
    """

    name = "attn-forecast-loss"

    def run(self, kernel: tile.KernelOp) -> None:
        *consumers, producer = self.roles(kernel)
        if any(map(step_loops, consumers)) or kernel.ctas_per_sm > 1:
            return
        awaited = [load for consumer in consumers for load in find(consumer, tile.LoadOp)]
        own = sum(size_in_bytes(load.result) for load in awaited)
        prefetched = sum(size_in_bytes(put.channel) for put in find(producer, pipe.AnyPutOp))
        if own > prefetched:
            largest = max(awaited, key=lambda load: size_in_bytes(load.result))
            share = f"{own / (own + prefetched):.0%} of what it loads is not prefetched"
            self.remark(largest, f"scheduled, it would be slower: it has no loop, fills an SM, and {share}")
