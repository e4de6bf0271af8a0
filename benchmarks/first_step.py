"""The first training step of two-layer transformers models, with empty caches. It needs a GPU.

Each time is the best of some new processes. The step on PyTorch's own attention shows how much of that is not ours.
Only attncc's public interface is used, so `PYTHONPATH` can name another checkout to measure.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers

import attncc

SIZES = dict(
    vocab_size=1024,
    hidden_size=1024,
    intermediate_size=2048,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=128,
)
BATCH, LENGTH = 2, 1024

MODELS = {
    "llama": (transformers.LlamaConfig(**SIZES), 0),
    "llama-padded": (transformers.LlamaConfig(**SIZES), 100),
    "gemma2-padded": (transformers.Gemma2Config(**SIZES, sliding_window=256), 100),
}
"""A configuration, and the padding of the second sequence. Gemma 2's layers have different masks."""


def first_step_seconds(name: str, attention: str, device: str = "cuda") -> float:
    config, padding = MODELS[name]
    attncc.register_transformers()
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    model.to(device, torch.bfloat16).train()
    tokens = torch.randint(SIZES["vocab_size"], (BATCH, LENGTH), device=device)
    real = torch.arange(LENGTH, device=device) >= torch.tensor([[0], [padding]], device=device)
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(ATTNCC_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        start = time.perf_counter()
        model(tokens, attention_mask=real.long() if padding else None, labels=tokens).loss.backward()
        assert model.get_input_embeddings().weight.grad.isfinite().all()  # this waits for the GPU
        return time.perf_counter() - start


def best_of(runs: int, name: str, attention: str) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        return min(processes.submit(first_step_seconds, name, attention).result() for _ in range(runs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    print(attncc.__file__)
    for name in args.models:
        ours, theirs = best_of(args.runs, name, "attncc"), best_of(1, name, "sdpa")
        print(f"{name}: first step {ours:.1f} s, on SDPA {theirs:.1f} s", flush=True)
