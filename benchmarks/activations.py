"""Record q, k and v from real models, for the "real" cases of `models.py`. It downloads them, and runs on the CPU.

Normal noise has no attention sinks and no huge logits. Each model reads Python's documentation, and one head is kept
from each of eight layers.
"""

import os
from pathlib import Path
from pydoc_data.topics import topics

import torch

FILE = Path(os.environ.get("ACTIVATIONS", Path(__file__).with_name("activations.pt")))
SMOLLM2, PYTHIA = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-1.4b"
KEPT_HEADS = 8


def record(name: str, length: int) -> torch.Tensor:
    """[3, `KEPT_HEADS`, length, head dim], in bfloat16."""
    import transformers  # only recording needs it

    by_layer = []

    def attend(_, q, k, v, attention_mask, scaling, **__):
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        by_layer.append(torch.stack([q, k, v])[:, 0, len(by_layer) % q.shape[1]].bfloat16())
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling)
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("recorded", attend)
    text = "\n".join(topics.values())[: 10 * max(length, 4000)]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :length]
    with torch.inference_mode():
        transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="recorded")(tokens)
    return torch.stack(by_layer[1 :: len(by_layer) // KEPT_HEADS][:KEPT_HEADS], 1)


if __name__ == "__main__":
    torch.save({SMOLLM2: record(SMOLLM2, 4096), PYTHIA: record(PYTHIA, 2048)}, FILE)
