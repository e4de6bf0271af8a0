"""Where the host bounds the speed: a warm call, and a small Llama's training step and generation, beside SDPA.

A ratio is SDPA's time over ours. Each time is the median of rounds in which the two take turns.
"""

import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from harness import Measure, main

import attncc

Run = Callable[[], Sequence[torch.Tensor]]
OURS, PEER, DEVICE = "attncc", "sdpa", "cuda"

LLAMA: dict[str, Any] = dict(
    vocab_size=1024,
    hidden_size=1024,
    intermediate_size=2048,
    num_hidden_layers=8,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=128,
    pad_token_id=0,
    eos_token_id=None,
)
PADDING, PROMPT, NEW_TOKENS = 100, 1025, 15

RIGHT = 0.03
"""The relative distance from SDPA's results within which ours are right. Both round to bfloat16 in every layer."""


def distance(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The largest, or NaN if any is."""
    pairs = [(x.detach().float(), y.detach().float()) for x, y in zip(found, expected, strict=True)]
    return float(torch.stack([(x - y).norm() / y.norm() for x, y in pairs]).max())


def seconds(run: Run, count: int, with_gpu: bool) -> float:
    """Of one in `count` runs. Without `with_gpu` it is the host's time alone."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        run()
    if with_gpu:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def compare(timers: Mapping[str, Callable[[], float]], rounds: int, gap: float) -> dict[str, Any]:
    taken: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds):
        for name in sorted(timers, reverse=turn % 2 == 1):
            taken[name].append(timers[name]())
    us = {name: statistics.median(times) * 1e6 for name, times in taken.items()}
    ratios = {name: us[PEER] / us[name] for name in us if name != PEER}
    return {"us": us, "ratio": ratios, "gap": gap} | ({} if gap <= RIGHT else {"failed": "wrong"})


def warm_call(q_len: int, kv_len: int, trains: bool = False) -> Measure:
    shapes = (1, q_len, 8, 128), *[(1, kv_len, 2, 128)] * 2
    inputs = [
        torch.randn(x, device=DEVICE, dtype=torch.bfloat16).transpose(1, 2).requires_grad_(trains) for x in shapes
    ]
    (q, k, v), upstream, sdpa = inputs, torch.randn_like(inputs[0]), torch.nn.functional.scaled_dot_product_attention
    runs: dict[str, Run] = {
        OURS: lambda: [attncc.attention(q, k, v, causal=True)],
        PEER: lambda: [sdpa(q, k, v, is_causal=q_len > 1, enable_gqa=True)],
    }
    if trains:
        runs = {name: lambda run=run: torch.autograd.grad(run(), inputs, upstream) for name, run in runs.items()}
    for run in [*runs.values()] * 3:
        run()
    timers = {name: functools.partial(seconds, run, 50, with_gpu=False) for name, run in runs.items()}
    return lambda _: {"call": compare(timers, 31, distance(runs[OURS](), runs[PEER]()))}


def llamas() -> dict[str, Any]:
    """The same random weights, on each attention."""
    import transformers  # which takes seconds, and so only where it is needed

    attncc.register_transformers()
    models = {}
    for name in (OURS, PEER):
        torch.manual_seed(0)
        with torch.device(DEVICE):
            config, options = transformers.LlamaConfig(**LLAMA), dict(attn_implementation=name, dtype=torch.bfloat16)
            models[name] = transformers.AutoModelForCausalLM.from_config(config, **options)
    return models


def batch_of(size: int, length: int, padding: int) -> dict[str, torch.Tensor]:
    """As a tokenizer gives it. The first sequence is padded on the left."""
    tokens = torch.randint(1, LLAMA["vocab_size"], (size, length), device=DEVICE)
    mask = torch.ones_like(tokens)
    mask[0, :padding] = 0
    return dict(input_ids=tokens * mask, attention_mask=mask)


def training(padding: int) -> Measure:
    """Both passes on 8 sequences of 512 tokens, with no optimiser."""
    batch = batch_of(8, 512, padding)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"].cumsum(1) < 2, -100)

    def step(model: Any) -> Sequence[torch.Tensor]:
        model.zero_grad()
        (loss := model(**batch, labels=labels, use_cache=False).loss).backward()
        return loss, *(weight.grad for weight in model.model.layers[0].self_attn.parameters())

    runs = {name: functools.partial(step, model.train()) for name, model in llamas().items()}
    for run in [*runs.values()] * 2:
        run()
    timers = {name: functools.partial(seconds, run, 2, with_gpu=True) for name, run in runs.items()}
    return lambda _: {"step": compare(timers, 15, distance(runs[OURS](), runs[PEER]()))}


def generation(padding: int) -> Measure:
    """The time for each token of two sequences, at lengths that have been seen before, and at new ones.

    Both sides plan for each length that is new to them.
    """
    models, seen = llamas(), batch_of(2, PROMPT, padding)
    lengths = {name: itertools.count(PROMPT + NEW_TOKENS, NEW_TOKENS) for name in models}

    def generate(name: str, batch: dict[str, torch.Tensor], **options: Any) -> Any:
        return models[name].eval().generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False, **options)

    def token_seconds(name: str, is_new: bool) -> float:
        batch = batch_of(2, next(lengths[name]), padding) if is_new else seen
        return seconds(lambda: generate(name, batch), 1, with_gpu=True) / NEW_TOKENS

    @torch.no_grad()
    def gap() -> float:
        """Greedy tokens may part ways by rounding, so SDPA is given ours, and the logits are compared."""
        ours = generate(OURS, seen, output_logits=True, return_dict_in_generate=True)
        mask = torch.nn.functional.pad(seen["attention_mask"], (0, NEW_TOKENS), value=1)
        logits = models[PEER](ours.sequences, mask, (mask.cumsum(1) - 1).clamp(min=0)).logits
        return distance([torch.stack(ours.logits, 1)], [logits[:, PROMPT - 1 : -1]])

    def race(is_new: bool, rounds: int) -> dict[str, Any]:
        return compare({name: functools.partial(token_seconds, name, is_new) for name in models}, rounds, gap())

    # A padding mask whose length is a multiple of 16 has kernels of its own, which the new lengths soon meet.
    for name, is_new in itertools.product(models, (False, True, True)):
        token_seconds(name, is_new)
    return lambda _: {"token": race(is_new=False, rounds=7), "token at a new length": race(is_new=True, rounds=3)}


CASES = {
    "forward": functools.partial(warm_call, 128, 128),
    "decoding": functools.partial(warm_call, 1, 2048),
    "both passes": functools.partial(warm_call, 128, 128, trains=True),
    "training": functools.partial(training, 0),
    "padded training": functools.partial(training, PADDING),
    "generation": functools.partial(generation, 0),
    "padded generation": functools.partial(generation, PADDING),
}

if __name__ == "__main__":
    sys.exit(main(CASES, __doc__, __file__))
