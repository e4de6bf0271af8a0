"""Keep Triton's own passes from miscompiling an inner loop whose bound an outer loop carries.

They do not count a bound as a use, and so would keep such a variable at its first value. This works on Triton's IR,
since a kernel that steps down may have none of ours. `workarounds.pin_carried_bounds` guards the scheduled ones.
"""

from collections.abc import Iterator
from typing import Any

from triton._C.libtriton import ir  # pyright: ignore[reportMissingImports]

_BOUNDS = 3
"""The first operands of an `scf.for`: its start, its end and its stride."""


def keep_carried_bounds(module: Any) -> None:
    """Give each bound that is at risk a use which Triton must keep. The module's calls must have been inlined."""
    ops: list[Any] = []
    module.walk(ops.append)
    loops = [op for op in ops if op.get_name() == "scf.for"]
    bodies = {loop.get_region(0).id() for loop in loops}
    safe, builder = _never_carried(ops, bodies), ir.builder(module.context)
    for loop in loops:
        if bodies.isdisjoint(regions_around(loop)):
            continue
        for bound in map(loop.get_operand, range(_BOUNDS)):
            if bound.id() not in safe:
                builder.set_insertion_point_after(loop)
                wide = builder.create_int_cast(bound, builder.get_int64_ty(), True)
                builder.create_inline_asm("", "=l,l", [wide], [wide.get_type()], False, 1)


def regions_around(op: Any) -> Iterator[int]:
    region = op.get_block().get_parent()
    while region is not None:
        yield region.id()
        region = region.get_parent_region()


def _never_carried(ops: list[Any], loop_bodies: set[int]) -> set[int]:
    """The values that follow from parameters and the counters of loops alone, through no branch or loop."""
    functions = {op.get_region(0).id() for op in ops if op.get_name() == "tt.func"}
    safe: set[int] = set()
    for op in ops:
        if (block := op.get_block()) is None:
            continue
        if (region := block.get_parent().id()) in functions:
            safe.update(block.arg(index).id() for index in range(block.get_num_arguments()))
        elif region in loop_bodies:
            safe.add(block.arg(0).id())
        follows = all(op.get_operand(index).id() in safe for index in range(op.get_num_operands()))
        if follows and not op.get_name().startswith("scf."):
            safe.update(op.get_result(index).id() for index in range(op.get_num_results()))
    return safe
