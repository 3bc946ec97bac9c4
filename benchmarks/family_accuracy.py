"""bf16 logit errors on five families: python benchmarks/family_accuracy.py OUT.json"""

import json
import sys
from pathlib import Path

import torch
from transformers import GenerationConfig

import hfaccel
from hfaccel.bench.accuracy import logits_along
from hfaccel.bench.measure import environment
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import Workload

MODELS = ("gemma", "hybrid", "oss", "mla", "olmo")
CASES = {"8 rows": Workload((64, 128) * 4, 16), "after 4,000 tokens": Workload((4000,), 32)}


def errors_of(model: torch.nn.Module, workload: Workload) -> dict[str, float]:
    """Mean absolute errors against fp32, along the tokens that hfaccel chose."""
    arguments = workload.arguments(model.config.vocab_size, model.device)
    ids = hfaccel.patch(model, strict=True, executor="fused").generate(**arguments)
    inputs = {name: arguments[name] for name in ("input_ids", "attention_mask")}
    return logits_along(model, inputs, ids).mean_errors()


def main(target: str, *names: str) -> None:
    device = torch.device("cuda", 0)
    results = []
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for every length that stock meets.
    for name in names or MODELS:
        model = random_model(name, device)
        model.generation_config = GenerationConfig()
        for case, workload in CASES.items():
            results.append({"model": name, "case": case, **errors_of(model, workload)})
            print(results[-1], flush=True)
        del model
        torch.cuda.empty_cache()
    Path(target).write_text(json.dumps(environment(device) | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
