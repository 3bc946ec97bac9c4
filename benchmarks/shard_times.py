"""A rank's share of a Llama 70B decode step: python benchmarks/shard_times.py OUT.json

It runs on one card, with the kernels of a sharded model and its all-reduces left out.
"""

import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from hfaccel.bench.measure import environment, measure
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import Workload
from hfaccel.kernels.layer_ops import LayerOps

DEVICE = torch.device("cuda", 0)
DEPTHS = (4, 12)


def step_seconds(ranks: int, layers: int) -> float:
    """For one row, after 128 tokens. The difference of two calls leaves out their prefill."""
    shard = {
        "hidden_size": 8192,
        "intermediate_size": 28672 // ranks,
        "num_attention_heads": 64 // ranks,
        "num_key_value_heads": 8 // ranks,
        "head_dim": 128,
        "vocab_size": 128_256 // ranks,
    }
    model = random_model("8b", DEVICE, num_hidden_layers=layers, **shard)
    short, long = (measure(model, Workload((128,), new), "hfaccel", 1).seconds for new in (8, 136))
    return (long - short) / 128


def main(target: str) -> None:
    add_linear = LayerOps.add_linear
    results = []

    def as_a_shard(ops: LayerOps, residual: Any, x: Any, linear: Any, *rest: Any) -> None:
        add_linear(ops, residual, x, linear._replace(all_reduce=id), *rest)

    with mock.patch.object(LayerOps, "add_linear", as_a_shard):
        for ranks in (2, 4, 8):
            shallow, deep = (step_seconds(ranks, layers) for layers in DEPTHS)
            layer = (deep - shallow) / (DEPTHS[1] - DEPTHS[0])
            rest = shallow - DEPTHS[0] * layer
            results.append({"ranks": ranks, "layer_seconds": layer, "other_seconds": rest})
    Path(target).write_text(json.dumps(environment(DEVICE) | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
