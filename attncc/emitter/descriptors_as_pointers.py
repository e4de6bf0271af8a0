"""On a GPU that attncc has no schedule for, Triton turns tensor descriptors into pointers.

Some of those GPUs have a copy engine. But under stock Triton an empty descriptor can make it fault, and one path for
them all can be checked on any chip. This works on Triton's IR, since such a kernel may have none of ours.
"""

import re
from collections.abc import Iterator
from typing import Any

from triton._C.libtriton import ir, passes  # pyright: ignore[reportMissingImports]

from attncc.abi import Parameter, Source
from attncc.emitter.carried_bounds import regions_around
from attncc.triton_versions import DESCRIPTORS_MAY_ROUND

_WITHOUT_COPY_ENGINE = 80
"""A capability for Triton's first stage, which asks no more of it than that."""

_ALIGNMENT = 16
"""In bytes, of the start of a descriptor and of each stride but the last."""


def parameters(descriptor: Source, rank: int) -> Iterator[Parameter]:
    """What Triton makes of a descriptor that is an argument, or that the host makes. Sizes and strides come twice."""
    index = descriptor[1]
    if descriptor[0] == "describe":
        sizes, strides, padding = descriptor[2:]
        pads_with_nan = "constant", int(padding == "nan")
    else:
        sizes, strides = ([(field, index, axis) for axis in range(rank)] for field in ("size", "stride"))
        pads_with_nan = "pads_with_nan", index
    yield Parameter(("base", index), "pointer")
    yield from (Parameter(source, "int64") for source in (*sizes, *strides))
    yield Parameter(pads_with_nan, "bool")
    if DESCRIPTORS_MAY_ROUND:
        yield Parameter(("constant", 0), "bool")
    yield from (Parameter(source, "int32") for source in sizes)
    yield from (Parameter(source, "int64") for source in strides)


def first_stage(module: Any, backend: Any, metadata: dict[str, Any], options: Any) -> Any:
    """In place of Triton's stage `ttir`."""
    passes.common.add_inliner(inlining := ir.pass_manager(module.context))
    inlining.run(module, "inline")
    _hint_at_alignment(module)
    return backend.make_ttir(module, metadata, options, _WITHOUT_COPY_ENGINE)


def _hint_at_alignment(module: Any) -> None:
    """Of the descriptors that the kernel makes. Triton would otherwise load their elements one by one.

    A hint holds for a value on every path, and for all the results of its op. So a descriptor in a branch gives none.
    """
    ops: list[Any] = []
    module.walk(ops.append)
    if any(op.get_name().startswith("cf.") for op in ops):
        return
    branches = {op.get_region(side).id() for op in ops if op.get_name() == "scf.if" for side in range(2)}
    shared = {op.get_result(i).id() for op in ops if op.get_num_results() > 1 for i in range(op.get_num_results())}
    for op in ops:
        if op.get_name() == "tt.make_tensor_descriptor" and branches.isdisjoint(regions_around(op)):
            box, bits = re.findall(r"((?:\d+x)+)[a-z]+(\d+)", str(op.get_result(0).get_type()))[0]
            strides = range(1 + box.count("x"), 2 * box.count("x"))  # the operands are the base, the sizes and those
            for index, divisor in {0: _ALIGNMENT, **dict.fromkeys(strides, _ALIGNMENT * 8 // int(bits))}.items():
                if (value := op.get_operand(index)).id() not in shared:
                    value.set_attr("tt.divisibility", ir.make_attr([divisor], module.context))
