"""The examples, for the scripts beside this file."""

import dataclasses
from pathlib import Path
from types import ModuleType
from typing import Any

from attncc.cli.problem import load_module

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name: str) -> ModuleType:
    return load_module(EXAMPLES / f"{name}.py")


def causal_at(head_dim: int, block_n: int) -> dict[str, Any]:
    """What a file must define for `attncc bench` to run the causal kernel with other sizes."""
    causal = example("causal")
    vars(causal)["HEAD_DIM"] = head_dim

    def launch(inputs: dict[str, Any]) -> tuple[Any, ...]:
        grid, (q, k, v, *rest), constants, outputs = causal.launch(inputs)
        k, v = (dataclasses.replace(desc, block_shape=[1, block_n, head_dim]) for desc in (k, v))
        return grid, (q, k, v, *rest), constants | {"BLOCK_N": block_n}, outputs

    shared = {name: getattr(causal, name) for name in ("kernel", "make_inputs", "reference", "flops")}
    return shared | {"launch": launch, "TRITON_OPTIONS": dict(num_warps=8, num_stages=2 if head_dim > 128 else 3)}
