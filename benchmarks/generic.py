"""Times the generic executor and stock in one run: python benchmarks/generic.py FILE [MODEL ...]"""

import json
import sys
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GenerationConfig

from hfaccel.bench.floor import floor_seconds, measure_ceilings
from hfaccel.bench.measure import environment, measure
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import WORKLOADS

MODELS = ("1b", "8b", "hybrid")
# cuDNN plans anew for each length, which would count against stock's only call.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def main(target: str, *names: str) -> None:
    device = torch.device("cuda", 0)
    ceilings = measure_ceilings(device)
    results = []
    for name in names or MODELS:
        model = random_model(name, device)
        model.generation_config = GenerationConfig()
        for workload in ("chat", "batch"):
            floor = floor_seconds(model, WORKLOADS[workload], ceilings)
            own = measure(model, WORKLOADS[workload], "generic", repeats=1)
            result = {"model": name, "workload": workload, "floor_seconds": floor, **own.record()}
            with sdpa_kernel(WITHOUT_CUDNN):
                stock = measure(model, WORKLOADS[workload], "stock", repeats=0)
            result["stock_seconds"] = stock.seconds
            print({key: x for key, x in result.items() if key != "report"}, flush=True)
            results.append(result)
            record = environment(device) | {"ceilings": ceilings._asdict(), "results": results}
            Path(target).write_text(json.dumps(record, indent=1) + "\n")
        del model
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
