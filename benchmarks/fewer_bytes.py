"""FP8 KV and the prefix cache: python benchmarks/fewer_bytes.py OUT.json"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import StoppingCriteriaList

import hfaccel
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import Workload

DEVICE = torch.device("cuda", 0)


def decode_step(model: Any, kv_cache: str | None) -> dict[str, float]:
    """32 prompts of 8192 tokens: the card's time from the 8th new token to the 64th."""
    events = []

    def record(input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(True)))
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    hfaccel.patch(model, kv_cache=kv_cache, strict=True, speculate=False)
    arguments = Workload((8192,) * 32, 64).arguments(model.config.vocab_size, DEVICE)
    torch.cuda.reset_peak_memory_stats()
    model.generate(**arguments, stopping_criteria=StoppingCriteriaList([record]))
    seconds = events[7].elapsed_time(events[63]) / 56 / 1000
    return {"step_seconds": seconds, "peak_bytes": torch.cuda.max_memory_allocated()}


def first_token(model: Any) -> dict[str, float]:
    """8192 shared tokens and 32 of a call's own. The median of three, after one."""

    def seconds(prefix: torch.Tensor) -> float:
        ids = torch.cat([prefix, torch.randint(1000, (1, 32), device=DEVICE)], 1)
        return timed(lambda: model.generate(ids, max_new_tokens=1), DEVICE)

    rounds = []
    for prefix in torch.randint(1000, (4, 1, 8192), device=DEVICE):
        hfaccel.patch(model, prefix_cache="4GiB", strict=True)
        rounds.append({"first": seconds(prefix), "second": seconds(prefix)})
        assert hfaccel.report(model).prefill_tokens <= 32
    hfaccel.patch(model)
    uncached = statistics.median(seconds(prefix) for _ in range(3))
    medians = {call: statistics.median(x[call] for x in rounds[1:]) for call in rounds[0]}
    return medians | {"uncached": uncached}


def main(target: str) -> None:
    model = random_model("8b", DEVICE)
    result = environment(DEVICE) | {"first_token": first_token(model)}
    result["kv"] = {str(name): decode_step(model, name) for name in (None, "fp8")}
    Path(target).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
