"""Answers a file of prompts, one per line, with a whole model on every GPU.

accelerate launch examples/batch_inference.py PROMPTS.txt ANSWERS.jsonl [MODEL]
"""

import json
import sys
from itertools import chain
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import AutoModelForCausalLM, AutoTokenizer

import hfaccel

BATCH = 64


def main(source: str, target: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    prompts = [line for line in Path(source).read_text("utf-8-sig").split("\n") if line.strip()]
    accelerator = Accelerator()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name).to(accelerator.device)
    hfaccel.patch(model)

    answers = []
    with accelerator.split_between_processes(prompts) as own:
        for start in range(0, len(own), BATCH):
            inputs = tokenizer(own[start : start + BATCH], padding=True, return_tensors="pt")
            output = model.generate(**inputs.to(model.device), max_new_tokens=64)
            new = output[:, inputs.input_ids.shape[1] :]
            answers += tokenizer.batch_decode(new, skip_special_tokens=True)
    print(hfaccel.report(model))

    # Each rank had one stretch of the file, so rank order is input order.
    pairs = zip(prompts, chain.from_iterable(gather_object([answers])), strict=False)
    if accelerator.is_main_process:
        lines = (json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in pairs)
        Path(target).write_text("".join(line + "\n" for line in lines))
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
