"""The attention of gpt-oss, with the model's 64 heads of dim 64, its sinks, and its two kinds of layer."""

import functools
import math
from pathlib import Path
from typing import Any
from unittest import mock

from swap.cases import Case, Grid, Inputs, options
from swap.modules import import_file

FOLDER, REPOSITORY, VERSION = "gpt-oss", "openai/gpt-oss", "7b583341fe16729127f6d5b94a7b09ccae97e1a1"


@functools.cache
def _module(root: Path) -> Any:
    return import_file(root / "gpt_oss/triton/attention.py", "gpt_oss_attention")


def _attend(root: Path, length: int, window: int | None, inputs: Inputs) -> None:
    length, heads, group = inputs.size((length, 8, 8), (384, 1, 2))
    q, k, v = inputs.randn(1, length, heads, group, 64), *(inputs.randn(1, length, heads, 64) for _ in range(2))
    sinks = inputs.randn(heads * group)
    _module(root)._attention.forward(mock.Mock(), q, k, v, sinks, 0.125, window, inputs.integers([0]))


def _refit(arguments: dict[str, Any], grid: Grid) -> Grid:
    for name in ("Q", "Out"):
        arguments[name].block_shape = [1, 1, arguments["BLOCK_M"], arguments["HEAD_DIM"]]
    return math.ceil(arguments["N_Q_CTX"] / arguments["BLOCK_M"]), *grid[1:]


_CONFIGS = [{}, options(8, 2, BLOCK_M=128)]


def cases(root: Path) -> list[Case]:
    return [
        Case("gpt-oss-full", functools.partial(_attend, root, 2048, None), "_attn_fwd", _CONFIGS, _refit),
        Case("gpt-oss-window", functools.partial(_attend, root, 8192, 128), "_attn_fwd", _CONFIGS, _refit),
    ]
