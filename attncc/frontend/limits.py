"""Sizes past which a compilation would take minutes, and give a kernel that does little but spill."""

import math
from collections import Counter

from xdsl.dialects.builtin import ModuleOp

from attncc.dialects.syntax import source_line
from attncc.dialects.types import shape_of
from attncc.errors import ResourceError
from attncc.frontend.trace import Trace

MAX_OPS = 5000
MAX_TILE = 2**18
MAX_ELEMENTS = 2**24
"""Summed over the results of all ops. Threads share these out, and each takes at least one instruction."""

_UNROLL_LESS = "use `range` in place of `tl.static_range`, and call a large helper from fewer places"


def check_length(trace: Trace) -> None:
    """On the text, since reading a kernel that is too long is itself slow."""
    if (count := trace.ttir.count(") -> ")) > MAX_OPS:
        message = f"the kernel has {count} operations once it is unrolled, and the limit is {MAX_OPS}"
        raise ResourceError(message, way_out=_UNROLL_LESS)


def check_tiles(module: ModuleOp) -> None:
    elements = Counter()
    for op in module.walk():
        for shape in map(shape_of, op.results):
            if math.prod(shape) > MAX_TILE:
                message = f"this tile of shape {shape} has {math.prod(shape)} elements, and the limit is {MAX_TILE}"
                raise ResourceError(message, source_line(op), "shrink the tile, or loop over parts of it")
            elements[source_line(op)] += math.prod(shape)
    if elements.total() > MAX_ELEMENTS:
        message = f"the kernel's operations give {elements.total()} elements in all, and the limit is {MAX_ELEMENTS}"
        raise ResourceError(message, elements.most_common(1)[0][0], f"shrink the tiles, {_UNROLL_LESS}")
