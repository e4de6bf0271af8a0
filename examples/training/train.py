"""Train a small transformer twice from the same start, on attncc and on eager attention, and plot both losses.

Its attention caps the scores, adds a learned bias for each distance, and has a window and learned sinks. It learns
the bytes of some of Python's own source. Without a GPU, attncc runs in the simulator, so the model is smaller.
"""

import argparse
import inspect
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import attncc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH, HEADS, LAYERS = (32, 512, 4, 4) if DEVICE == "cuda" else (2, 128, 1, 1)
HEAD_DIM, WINDOW, DISTANCES, CAP = 64, 100, 32, 20.0
WIDTH = HEADS * HEAD_DIM


def eager_attention(q, k, v, *, window, sinks, score_mod):
    h, position = (torch.arange(size, device=q.device) for size in q.shape[1:3])
    distance = position[:, None] - position
    scores = score_mod((q @ k.mT).float() * HEAD_DIM**-0.5, 0, h[:, None, None], position[:, None], position)
    scores = scores.masked_fill((distance < 0) | (distance >= window), -math.inf)
    scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., :-1].to(v.dtype) @ v


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.bias, self.sinks = nn.Parameter(torch.zeros(HEADS, DISTANCES)), nn.Parameter(torch.zeros(HEADS))

    def score_mod(self, score, b, h, q_idx, kv_idx):
        """The model has no other sense of position. The factor lets the bias learn faster than the weights."""
        return CAP * torch.tanh(score / CAP) + 10.0 * self.bias[h, (q_idx - kv_idx).clamp(0, DISTANCES - 1)]

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        attended = self.attention(q, k, v, window=WINDOW, sinks=self.sinks, score_mod=self.score_mod)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, attention, checkpointed):
        super().__init__()
        self.embed, self.checkpointed = nn.Embedding(256, WIDTH), checkpointed
        self.blocks = nn.ModuleList(Block(attention) for _ in range(LAYERS))
        self.predict = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        with torch.autocast(DEVICE, torch.bfloat16):
            x = self.embed(tokens[:, :-1])
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
            return F.cross_entropy(self.predict(x).flatten(0, 1), tokens[:, 1:].flatten())


def train(name, steps, compiled=False, checkpointed=False):
    """The loss at each step, on `attncc` or on `eager` attention."""
    torch.manual_seed(0)
    text = torch.tensor(list("".join(map(inspect.getsource, (argparse, inspect))).encode()))
    model = Model({"attncc": attncc.attention, "eager": eager_attention}[name], checkpointed).to(DEVICE)
    optimiser, losses = torch.optim.AdamW(model.parameters(), 2e-3), []
    batches = torch.randint(len(text) - LENGTH, (steps, BATCH, 1))
    if compiled:  # on the CPU, Inductor would need a C++ compiler
        model = torch.compile(model, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    for starts in (bar := tqdm(batches, desc=name)):
        loss = model(text[starts + torch.arange(LENGTH + 1)].to(DEVICE))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def plot(curves, path):
    from matplotlib.figure import Figure

    axes = Figure((6, 3.2), layout="constrained").subplots()
    for (name, losses), width in zip(curves.items(), (2.5, 0.8), strict=True):
        axes.plot(losses, label=name, linewidth=width)
    axes.set(xlabel="step", ylabel="loss, nats per byte")
    axes.legend()
    axes.figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--compile", action="store_true", help="run attncc's model under torch.compile")
    parser.add_argument("--checkpoint", action="store_true", help="recompute each block in the backward pass")
    parser.add_argument("-o", "--output", type=Path, default=Path("loss.png"))
    options = parser.parse_args(argv)
    if options.steps < 1 or not options.output.parent.is_dir():
        parser.error("--steps must be at least 1, and --output must be in a folder that exists")
    curves = {"attncc": train("attncc", options.steps, options.compile, options.checkpoint)}
    curves["eager"] = train("eager", options.steps)
    plot(curves, options.output)
    gap = max(abs(ours - theirs) for ours, theirs in zip(*curves.values(), strict=True))
    print(f"The losses differ by at most {gap:.4f}. Wrote {options.output}")


if __name__ == "__main__":
    main()
