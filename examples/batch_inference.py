"""Answers a file of prompts, one per line, in one call. Each answer is written as it ends.

python examples/batch_inference.py PROMPTS.txt ANSWERS.jsonl [MODEL]

Under `accelerate launch`, each GPU takes a part of the prompts and writes a file of its own.
"""

import json
import sys
from pathlib import Path

from accelerate import Accelerator
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import hfaccel


def main(source: str, target: str, name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    lines = enumerate(Path(source).read_text("utf-8-sig").split("\n"), 1)
    rank = Accelerator()
    path = Path(target)
    prompts = [(number, line) for number, line in lines if line.strip()]
    prompts = prompts[rank.process_index :: rank.num_processes]
    if rank.num_processes > 1:
        path = path.with_stem(f"{path.stem}-{rank.process_index}")
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = hfaccel.patch(AutoModelForCausalLM.from_pretrained(name).to(rank.device))

    with path.open("x") as answers, model.continuous_batching_context_manager() as manager:
        ids = [tokenizer(prompt).input_ids for _, prompt in prompts]
        by_request = dict(zip(manager.add_requests(ids, max_new_tokens=64), prompts, strict=True))
        for _ in tqdm(prompts, unit="prompt", disable=not rank.is_main_process):
            result = manager.get_result()
            number, prompt = by_request[result.request_id]
            answer = tokenizer.decode(result.generated_tokens, skip_special_tokens=True)
            outcome = {"error": result.error} if result.error else {"answer": answer}
            print(
                json.dumps({"line": number, "prompt": prompt, **outcome}), file=answers, flush=True
            )
    print(hfaccel.report(model))
    rank.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
