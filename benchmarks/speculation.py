"""Speculation on trained weights: python benchmarks/speculation.py OUT.json [MODEL]

Each prompt is answered greedily, with `speculate` off and on in turn.
"""

import json
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import hfaccel
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment
from hfaccel.cli.common import best_device, load_model
from hfaccel.cli.generate import DEFAULT_MODEL

PROMPTS = Path(__file__).with_name("speculation_prompts.json")
MAX_NEW_TOKENS = 256


def compare(model: Any, inputs: Any, repeats: int) -> dict[str, Any]:
    """The median of some calls after a first one. The two take turns, since load varies."""
    call = partial(model.generate, **inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    outputs, steps, seconds = {}, {}, {False: [], True: []}
    for _ in range(1 + repeats):
        for speculate in (False, True):
            hfaccel.patch(model, strict=True, speculate=speculate)
            time = timed(lambda key=speculate: outputs.update({key: call()}), model.device)
            seconds[speculate].append(time)
            steps[speculate] = hfaccel.report(model).steps
    plain, speculating = (statistics.median(x[1:] or x) for x in seconds.values())
    return {
        "tokens": outputs[True].shape[1] - inputs["input_ids"].shape[1],
        "same_tokens": torch.equal(*outputs.values()),
        "steps": steps[True],
        "plain_seconds": plain,
        "speculating_seconds": speculating,
    }


def main(target: str, name: str = DEFAULT_MODEL) -> None:
    device, results = best_device(), []
    model, tokenizer = load_model(name, device), AutoTokenizer.from_pretrained(name)
    for case, prompt in json.loads(PROMPTS.read_text("utf-8")).items():
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        repeats = 5 if device.type == "cuda" else 0
        results.append({"prompt": case, **compare(model, inputs.to(device), repeats)})
        print(results[-1], flush=True)
    record = environment(device) | {"threads": torch.get_num_threads(), "results": results}
    Path(target).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
