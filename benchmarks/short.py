"""Times very short answers on both executors and on stock: python benchmarks/short.py OUT.json"""

import json
import sys
from pathlib import Path

import torch

from hfaccel.bench.measure import environment, measure
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import LARGE_WORKLOADS

ENGINES = ("stock", "hfaccel", "generic")
REPEATS = 21


def main(target: str, *names: str) -> None:
    device = torch.device("cuda", 0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # Stock would plan anew at every length.
    results = []
    for name in names or ("1b", "8b"):
        model = random_model(name, device)
        for workload in (LARGE_WORKLOADS["short-1"], LARGE_WORKLOADS["short-5"]):
            seconds = {x: measure(model, workload, x, REPEATS).seconds for x in ENGINES}
            results.append({"model": name, "new_tokens": workload.new_tokens, "seconds": seconds})
            print(results[-1], flush=True)
    record = environment(device) | {"results": results}
    Path(target).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
