"""A long conversation with and without the prefix cache: python benchmarks/agent.py OUT.json"""

import json
import sys
from pathlib import Path
from typing import Any

import torch

import hfaccel
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment
from hfaccel.bench.models import random_model

FIRST_TOKENS = 4000
TURNS = 12
GIVEN_TOKENS = 300
NEW_TOKENS = 40


def converse(model: Any, prefix_cache: str | None) -> dict[str, float]:
    """Time a conversation of fresh random tokens, and count the prompt tokens that it computes."""
    hfaccel.patch(model, strict=True, speculate=False, prefix_cache=prefix_cache)
    counts = []

    def given(count: int) -> torch.Tensor:
        return torch.randint(1, model.config.vocab_size, (1, count), device=model.device)

    def turns() -> None:
        ids = given(FIRST_TOKENS)
        for _ in range(TURNS):
            ids = torch.cat([ids, given(GIVEN_TOKENS)], 1)
            mask = torch.ones_like(ids)
            ids = model.generate(ids, attention_mask=mask, max_new_tokens=NEW_TOKENS)
            counts.append(hfaccel.report(model).prefill_tokens)

    seconds = timed(turns, model.device)
    return {"seconds": seconds, "prefill_tokens": sum(counts)}


def main(target: str) -> None:
    device = torch.device("cuda", 0)
    results = []
    for name in ("8b", "hybrid"):
        model = random_model(name, device)
        for prefix_cache in (None, "8GiB"):
            converse(model, prefix_cache)  # It compiles kernels and captures graphs.
            case = {"model": name, "prefix_cache": prefix_cache}
            results.append(case | converse(model, prefix_cache))
            print(results[-1], flush=True)
    Path(target).write_text(json.dumps(environment(device) | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
