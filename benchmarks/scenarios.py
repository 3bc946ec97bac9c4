"""What the workload table leaves out, on `8b`: python benchmarks/scenarios.py OUT.json [PART...]

Run `hfaccel bench --model 8b` first, to fill Triton's cache. Naming parts replaces only those.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch

import hfaccel
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import WORKLOADS, Workload

DEVICE = torch.device("cuda", 0)


def seconds(model: Any, workload: Workload, **changes: Any) -> float:
    arguments = workload.arguments(model.config.vocab_size, DEVICE) | changes
    return timed(lambda: model.generate(**arguments), DEVICE)


def warm_seconds(model: Any, workload: Workload, **changes: Any) -> float:
    return statistics.median([seconds(model, workload, **changes) for _ in range(4)][1:])


def first_call(model: Any) -> dict[str, float]:
    """`chat` in a new process with default options: Triton's cache is empty, and then filled."""

    def in_new_process(cache: str) -> float:
        command = [sys.executable, __file__, "--first-call"]
        return float(subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": cache}))

    with tempfile.TemporaryDirectory() as cache:
        return {"empty_cache": in_new_process(cache), "filled_cache": in_new_process(cache)}


def random_calls(model: Any) -> dict[str, float]:
    """Thirty calls of 1 to 64 prompts of up to 512 tokens, with no graph yet; then again."""
    draw = random.Random(0).randint
    calls = [Workload(tuple(draw(1, 512) for _ in range(draw(1, 64))), 64) for _ in range(30)]
    weights = torch.cuda.memory_allocated()
    times = {turn: sum(seconds(model, call) for call in calls) for turn in ("first", "repeated")}
    return times | {"kept_bytes": torch.cuda.memory_allocated() - weights}


def early_end(model: Any) -> dict[str, float]:
    """A call whose first token is an EOS, under two limits."""
    every_id = torch.arange(model.config.vocab_size)
    chosen = model.generate(every_id[None, :128].to(DEVICE), max_new_tokens=1)
    changes = {"input_ids": chosen[:, :128], "eos_token_id": int(chosen[0, -1])}
    return {
        str(limit): warm_seconds(model, WORKLOADS["chat"], max_new_tokens=limit, **changes)
        for limit in (16, 100_000)
    }


def lora(model: Any) -> dict[str, float]:
    without = warm_seconds(model, WORKLOADS["chat"])
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    return {"without": without, "with": warm_seconds(adapted, WORKLOADS["chat"])}


PARTS = {part.__name__: part for part in (random_calls, early_end, lora, first_call)}


def main(target: str, *parts: str) -> None:
    model = hfaccel.patch(random_model("8b", DEVICE), strict=True, speculate=False)
    result = json.loads(Path(target).read_text()) if parts else environment(DEVICE)
    result |= {name: PARTS[name](model) for name in parts or PARTS}
    Path(target).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    if sys.argv[1] == "--first-call":
        patched = hfaccel.patch(random_model("8b", DEVICE), strict=True)
        print(seconds(patched, WORKLOADS["chat"]))
    else:
        main(*sys.argv[1:])
