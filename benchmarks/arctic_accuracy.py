"""Logit error of 128 full-width experts (53 GB): python benchmarks/arctic_accuracy.py OUT.json"""

import json
import sys
from pathlib import Path

import torch
from real_model import logit_errors

from hfaccel.bench.measure import environment
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import Workload

DEVICE = torch.device("cuda", 0)


def errors(workload: Workload) -> dict[str, float]:
    model = random_model("arctic-2l", DEVICE)
    arguments = workload.arguments(model.config.vocab_size, DEVICE)
    return logit_errors(model, arguments)


def main(target: str) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)
    result = environment(DEVICE) | {
        "one_row": errors(Workload((64,), 256)),
        "32_rows": errors(Workload((64,) * 32, 32)),
    }
    Path(target).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
