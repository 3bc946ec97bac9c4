"""What the lossy options cost: python benchmarks/perplexity.py OUT.json [MODEL]

The text is the Python language reference, as the standard library ships it. Every scored token
is predicted by a decode step of generate(), which is made to follow the text.
"""

import json
import platform
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

import hfaccel
from hfaccel.bench.measure import environment
from hfaccel.cli.common import best_device, load_model
from hfaccel.cli.generate import DEFAULT_MODEL

ROWS = 32
LENGTH = 512
CASES = {
    "unquantised": (None, None),
    "fp8": ("fp8", None),
    "int8": ("int8", None),
    "fp8-dynamic": ("fp8-dynamic", None),
    "int4": ("int4", None),
    "fp8 KV": (None, "fp8"),
    "fp8 and fp8 KV": ("fp8", "fp8"),
}


def perplexity(model: Any, ids: Tensor) -> float:
    losses = []

    def follow(so_far: Tensor, scores: Tensor) -> Tensor:
        true = ids[:, so_far.shape[1], None]
        losses.append(-scores.log_softmax(1).gather(1, true))
        return torch.zeros_like(scores).scatter_(1, true, 1)

    model.generation_config = GenerationConfig()
    model.generate(ids[:, :1], max_length=LENGTH, logits_processor=[follow])
    return float(torch.cat(losses[1:]).mean().exp())  # The first came from prefill.


def main(target: str, name: str = DEFAULT_MODEL) -> None:
    device = best_device()
    text = "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    passages = torch.stack([part[:LENGTH] for part in ids.tensor_split(ROWS)]).to(device)
    result = environment(device) | {"python": platform.python_version(), "perplexity": {}}
    for case, (weights, kv_cache) in CASES.items():
        model = load_model(name, device)
        if weights:
            hfaccel.quantize(model, weights)
        hfaccel.patch(model, kv_cache=kv_cache, strict=True)
        result["perplexity"][case] = perplexity(model, passages)
        result |= {"model": name, "dtype": str(model.dtype)}
        Path(target).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
