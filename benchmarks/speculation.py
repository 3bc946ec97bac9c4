"""Speculation on trained weights: python benchmarks/speculation.py OUT.json [MODEL]

The model runs as it is, and grown to the cost of `8b`. Each prompt is answered once with
`speculate` off and once with it on. Each case begins with an empty table of candidates.
"""

import json
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from grown_model import grow
from transformers import AutoTokenizer

import hfaccel
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment
from hfaccel.bench.models import random_model
from hfaccel.bench.workloads import WORKLOADS
from hfaccel.cli.common import load_model
from hfaccel.cli.generate import DEFAULT_MODEL
from hfaccel.patches.model.state import PATCH_STATES

HERE = Path(__file__).parent
FREE_PROMPTS = json.loads((HERE / "chat_prompts.json").read_text("utf-8"))[:24]
REPEATING_PROMPTS = json.loads((HERE / "speculation_prompts.json").read_text("utf-8"))
NEW_TOKENS = 160
GREEDY = {"do_sample": False}


class Case(NamedTuple):
    batches: list[list[str]]
    options: dict[str, Any] = GREEDY


def in_batches(size: int) -> list[list[str]]:
    return [FREE_PROMPTS[start : start + size] for start in range(0, len(FREE_PROMPTS), size)]


CASES = {
    "free": Case(in_batches(1)),
    "sampled": Case(in_batches(1), {"do_sample": True, "temperature": 0.7}),
    "batches": Case(in_batches(8)),
    "edit": Case([[REPEATING_PROMPTS["edit"]]]),
    "proofread": Case([[REPEATING_PROMPTS["proofread"]]]),
}


class Answer(NamedTuple):
    seconds: float
    ids: list[list[int]]
    steps: int


def answers(model: Any, tokenizer: Any, case: Case, speculate: bool) -> Iterator[Answer]:
    PATCH_STATES[hfaccel.patch(model)].candidates.clear()
    for seed, prompts in enumerate(case.batches):
        hfaccel.patch(model, strict=True, speculate=speculate)
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(model.device)
        call = partial(model.generate, **inputs, max_new_tokens=NEW_TOKENS, **case.options)
        outputs = []
        torch.manual_seed(seed)
        seconds = timed(lambda call=call, found=outputs: found.append(call()), model.device)
        ids = outputs[0][:, inputs["input_ids"].shape[1] :].tolist()
        yield Answer(seconds, ids, hfaccel.report(model).steps)


def compare(model: Any, tokenizer: Any, case: Case) -> dict[str, Any]:
    def in_turn(case: Case) -> list[tuple[Answer, ...]]:  # Since the host's load varies.
        return list(zip(*(answers(model, tokenizer, case, x) for x in (False, True)), strict=True))

    # Each size of tree has a graph, and long repeats get the largest.
    for_graphs = [*case.batches[:3], *CASES["edit"].batches, *CASES["proofread"].batches]
    in_turn(case._replace(batches=for_graphs))
    plain, speculating = zip(*in_turn(case), strict=True)
    return {
        "plain_seconds": sum(x.seconds for x in plain),
        "speculating_seconds": sum(x.seconds for x in speculating),
        "plain_steps": sum(x.steps for x in plain),
        "steps": sum(x.steps for x in speculating),
        "same_tokens": [x.ids for x in plain] == [x.ids for x in speculating],
    }


def compare_assisted(device: torch.device) -> dict[str, Any]:
    """`1b` `chat`, with an equal model as its assistant and four drafts a pass."""
    model = random_model("1b", device)
    assistant = random_model("1b", device)
    assistant.load_state_dict(model.state_dict())
    assistant.generation_config.num_assistant_tokens = 4
    hfaccel.patch(model, strict=True, speculate=False)
    arguments = WORKLOADS["chat"].arguments(model.config.vocab_size, device)
    calls = [partial(model.generate, **arguments, assistant_model=x) for x in (None, assistant)]
    plain, assisted = (call() for call in calls)
    seconds = [statistics.median(timed(call, device) for _ in range(3)) for call in calls]
    return {
        "plain_seconds": seconds[0],
        "speculating_seconds": seconds[1],
        "plain_steps": arguments["max_new_tokens"] - 1,
        "steps": hfaccel.report(model).steps,
        "same_tokens": torch.equal(plain, assisted),
    }


def main(target: str, name: str = DEFAULT_MODEL) -> None:
    device = torch.device("cuda", 0)
    small = load_model(name, device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    results = []
    for size, model in {"grown": grow(small), "small": small}.items():
        for case_name, case in CASES.items():
            results.append({"model": size, "case": case_name} | compare(model, tokenizer, case))
            print(results[-1], flush=True)
    results.append({"model": "1b", "case": "assist"} | compare_assisted(device))
    print(results[-1], flush=True)
    record = environment(device) | {"results": results}
    Path(target).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
