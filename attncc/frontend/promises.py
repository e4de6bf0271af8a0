"""What Triton lets a kernel ask for, and a scheduled kernel cannot give. Such a kernel steps down."""

from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from attncc.dialects import tile
from attncc.dialects.syntax import source_line
from attncc.errors import UnsupportedError
from attncc.target import Target

_KEPT = {"enable_fp_fusion": True, "enable_reflect_ftz": True, "launch_cooperative_grid": False, "extern_libs": False}
"""The launch options that change what a kernel computes, and whether each holds in a scheduled kernel."""


def unkept_option(hints: Mapping[str, Any]) -> str | None:
    """The name of a launch option that asks for something else."""
    return next((name for name, kept in _KEPT.items() if name in hints and bool(hints[name]) != kept), None)


def check_options(hints: Mapping[str, Any]) -> None:
    if name := unkept_option(hints):
        raise UnsupportedError(f"a scheduled kernel cannot honour `{name}={hints[name]}`", None, "leave the option out")


def check_ops(module: ModuleOp, target: Target) -> None:
    for op in module.walk():
        if isinstance(op, tile.AssertOp):  # reporting one takes a call, for which ptxas would serialise the matmuls
            message = "a scheduled kernel cannot check `tl.device_assert`"
            raise UnsupportedError(message, source_line(op), "launch it without `debug`")
        if tile.SHORT_SUMS in op.attributes and not target.tensor_columns:  # sm100 sums in full precision
            message = "a scheduled kernel cannot honour `max_num_imprecise_acc`"
            way_out = "leave it out, and `attncc explain` says whether each step's product is added in float32"
            raise UnsupportedError(message, source_line(op), way_out)
