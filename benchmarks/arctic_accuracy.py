"""Logit error of 128 full-width experts (53 GB): python benchmarks/arctic_accuracy.py OUT.json"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from real_model import logit_errors

from hfaccel.bench.measure import environment
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import Workload

DEVICE = torch.device("cuda", 0)


def widen_an_expert_at_a_time(model: Any) -> Any:
    """In fp32 all at once, the model would not fit the card."""
    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            parameter.data = parameter.data.float()

    def widen(expert: Any, *_: Any) -> None:
        expert.float()

    def narrow(expert: Any, *_: Any) -> None:
        expert.bfloat16()

    for layer in model.model.layers:
        for expert in layer.block_sparse_moe.experts:
            expert.register_forward_pre_hook(widen)
            expert.register_forward_hook(narrow)
    return model


def errors(workload: Workload) -> dict[str, float]:
    model = random_model("arctic-2l", DEVICE)
    arguments = workload.arguments(model.config.vocab_size, DEVICE)
    return logit_errors(model, arguments, widen_an_expert_at_a_time)


def main(target: str) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)
    result = environment(DEVICE) | {
        "one_row": errors(Workload((64,), 256)),
        "32_rows": errors(Workload((64,) * 32, 32)),
    }
    Path(target).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
