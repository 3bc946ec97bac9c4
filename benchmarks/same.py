"""Counts answers that change with the schedule: python benchmarks/same.py OUT.json [MODEL]"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import hfaccel
from hfaccel.bench.measure import environment
from hfaccel.cli.common import best_device, load_model
from hfaccel.cli.generate import DEFAULT_MODEL

PROMPTS = Path(__file__).with_name("chat_prompts.json")
REPEATING_PROMPTS = Path(__file__).with_name("speculation_prompts.json")
NEW_TOKENS = 200


def answers(model: Any, tokenizer: Any, prompts: list[str], **options: Any) -> list[str]:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(model.device)
    torch.manual_seed(0)
    ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, **{"do_sample": False} | options)
    return tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main(target: str, name: str = DEFAULT_MODEL) -> None:
    device = best_device()
    model = load_model(name, device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = json.loads(PROMPTS.read_text("utf-8"))
    prompts += json.loads(REPEATING_PROMPTS.read_text("utf-8")).values()

    def alone(speculate: bool) -> list[str]:
        hfaccel.patch(model, strict=True, speculate=speculate)
        return [answers(model, tokenizer, [prompt])[0] for prompt in prompts]

    def together(kv_memory: str | None = None, **options: Any) -> list[str]:
        hfaccel.patch(model, strict=True, kv_memory=kv_memory)
        return answers(model, tokenizer, prompts, **options)

    plain = alone(speculate=False)
    pairs = {
        "batch": (plain, together()),
        "speculation": (plain, alone(speculate=True)),
        "kv_memory": (together(do_sample=True), together("32MiB", do_sample=True)),
    }
    results = [
        {"change": change, "answers": len(prompts), "differ": sum(map(str.__ne__, *pair))}
        for change, pair in pairs.items()
    ]
    print(results)
    record = environment(device) | {"model": name, "results": results}
    Path(target).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
