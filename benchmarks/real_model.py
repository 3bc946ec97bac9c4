"""Speed and accuracy on trained weights: python benchmarks/real_model.py OUT.json [MODEL]"""

import copy
import json
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import hfaccel
from hfaccel.bench.accuracy import logits_along
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment
from hfaccel.bench.workloads import Workload
from hfaccel.cli.common import best_device, load_model
from hfaccel.cli.generate import DEFAULT_MODEL

PROMPT = "Explain why the sky is blue."
CPU_ROUNDS = 9  # A shared CPU's times vary.


def compare(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The median of the calls after a first. The two take turns, since load varies."""
    models = {"stock": copy.deepcopy(model), "hfaccel": hfaccel.patch(model)}
    calls = {engine: partial(own.generate, **arguments) for engine, own in models.items()}
    same = torch.equal(*(call() for call in calls.values()))
    rounds = [
        {engine: timed(call, model.device) for engine, call in calls.items()}
        for _ in range(3 if model.device.type == "cuda" else CPU_ROUNDS)
    ]
    medians = {
        f"{engine}_seconds": statistics.median(x[engine] for x in rounds) for engine in calls
    }
    return medians | {"same_tokens": same, "report": vars(hfaccel.report(model))}


def logit_errors(model: Any, arguments: dict[str, Any]) -> dict[str, float]:
    """Mean absolute errors against fp32, each along the tokens that hfaccel chose."""
    ids = hfaccel.patch(model, strict=True).generate(**arguments)
    inputs = {name: arguments[name] for name in ("input_ids", "attention_mask")}
    return logits_along(model, inputs, ids).mean_errors()


def main(target: str, name: str = DEFAULT_MODEL) -> None:
    device = best_device()
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for every length that stock meets.
    model = load_model(name, device)
    on_gpu = device.type == "cuda"
    model.generation_config.eos_token_id = None
    chat = AutoTokenizer.from_pretrained(name).apply_chat_template(
        [{"role": "user", "content": PROMPT}], add_generation_prompt=True, return_tensors="pt"
    )
    one = dict(chat.to(device), max_new_tokens=128 if on_gpu else 32, do_sample=False)
    torch.manual_seed(0)
    eight = Workload(tuple(16 + 240 * row // 7 for row in range(8)), 32)
    result = environment(device) | {
        "dtype": str(model.dtype),
        "threads": torch.get_num_threads(),
        "one_prompt": compare(model, one),
        "eight_prompts": compare(model, eight.arguments(model.config.vocab_size, device)),
    }
    if on_gpu:
        result["logit_error"] = logit_errors(model, one)
    Path(target).write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
