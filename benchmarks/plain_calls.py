"""Times scoring and a loop written by hand, on `8b`: python benchmarks/plain_calls.py OUT.json"""

import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import hfaccel
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import WORKLOADS

DEVICE = torch.device("cuda", 0)
REPEATS = 3


def ids_of(model: Any, num_rows: int, num_columns: int) -> torch.Tensor:
    return torch.randint(1, model.config.vocab_size, (num_rows, num_columns), device=DEVICE)


def dense(model: Any) -> Callable[[], Any]:
    ids = ids_of(model, 16, 1024)
    return lambda: model(ids).logits


def ragged(model: Any) -> Callable[[], Any]:
    inputs = WORKLOADS["batch"].arguments(model.config.vocab_size, DEVICE)
    return lambda: model(inputs["input_ids"], inputs["attention_mask"]).logits


def shots(model: Any) -> Callable[[], Any]:
    ids = ids_of(model, 32, 700)
    ids[1:, :600] = ids[0, :600]
    return lambda: model(ids).logits


def by_hand(model: Any) -> Callable[[], Any]:
    def call() -> None:
        output = model(ids_of(model, 1, 128))
        for _ in range(63):
            token = output.logits[:, -1:].argmax(-1)
            output = model(token, past_key_values=output.past_key_values)

    return call


def measure(model: Any, case: Callable[[Any], Callable[[], Any]]) -> dict[str, float]:
    timed(case(model), DEVICE)
    torch.cuda.reset_peak_memory_stats(DEVICE)
    seconds = statistics.median(timed(case(model), DEVICE) for _ in range(REPEATS))
    return {"seconds": seconds, "peak_bytes": torch.cuda.max_memory_allocated(DEVICE)}


@torch.no_grad()
def main(target: str) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # Stock would plan anew at every length.
    model = random_model("8b", DEVICE)
    results = []
    for case in (dense, ragged, shots, by_hand):
        own = measure(hfaccel.patch(model, forward=True, strict=True), case)
        stock = measure(hfaccel.unpatch(model), case)
        results.append({"case": case.__name__.replace("_", "-"), "hfaccel": own, "stock": stock})
        print(results[-1], flush=True)
    record = environment(DEVICE) | {"results": results}
    Path(target).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
