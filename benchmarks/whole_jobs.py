"""A GRPO step and an lm-eval run: python benchmarks/whole_jobs.py OUT.json [MODEL]

Each runs on stock, and patched as the how-tos say. The tasks are sums, so no dataset is needed.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import lm_eval
import torch
from datasets import Dataset
from lm_eval.models.huggingface import HFLM
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import hfaccel
from hfaccel.bench.floor import timed
from hfaccel.bench.measure import environment
from hfaccel.cli.common import best_device, load_model
from hfaccel.cli.generate import DEFAULT_MODEL

PROMPTS = json.loads((Path(__file__).parent / "chat_prompts.json").read_text("utf-8"))
SAMPLES_PER_PROMPT = 8


class Sizes(NamedTuple):
    rows: int = 64  # Of a GRPO step, and of lm-eval's batches.
    new_tokens: int = 256
    steps: int = 3  # After a first.
    questions: int = 512  # Of each task.
    shots: int = 25


SIZES = Sizes()


class StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def variety(completions: list[list[dict[str, str]]], **columns: object) -> list[float]:
    return [float(len(set(turns[0]["content"].split()))) for turns in completions]


def grpo(model: Any, tokenizer: Any, is_patched: bool) -> dict[str, Any]:
    if is_patched:
        hfaccel.patch(model, strict=True)
    chats = Dataset.from_dict({"prompt": [[{"role": "user", "content": x}] for x in PROMPTS]})
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=1 + SIZES.steps,
            per_device_train_batch_size=SIZES.rows,
            num_generations=SAMPLES_PER_PROMPT,
            max_completion_length=SIZES.new_tokens,
            bf16=model.dtype == torch.bfloat16,
            save_strategy="no",
            report_to="none",
        )
        parts = {"train_dataset": chats, "processing_class": tokenizer, "callbacks": [timer]}
        GRPOTrainer(model, variety, config, **parts).train()
    return {"seconds": statistics.median(end - start for start, end in pairwise(timer.ends))}


def sums(count: int, draw: random.Random) -> Dataset:
    rows = []
    for _ in range(count):
        a = draw.randrange(50)
        b = draw.randrange(50)
        choices = [str(a + b + x) for x in range(4)]
        rows.append({"question": f"What is {a} plus {b}?", "choices": choices, "sum": choices[0]})
    return Dataset.from_list(rows)


def tasks(seed: int) -> list[dict[str, Any]]:
    draw = random.Random(seed)
    splits = {"train": sums(SIZES.shots, draw), "test": sums(SIZES.questions, draw)}
    common = {
        "custom_dataset": lambda **metadata: splits,
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "doc_to_text": "Question: {{question}}\nAnswer:",
    }
    scored = {
        "task": "scored",
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    generated = {
        "task": "generated",
        "output_type": "generate_until",
        "doc_to_target": "sum",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": SIZES.new_tokens},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": [" "]}],
    }
    return [common | scored, common | generated]


def evaluation(model: Any, tokenizer: Any, is_patched: bool) -> dict[str, Any]:
    if is_patched:
        hfaccel.patch(model, strict=True, forward=True, prefix_cache="4GiB")
    harness = HFLM(model, tokenizer=tokenizer, batch_size=SIZES.rows)
    scores = {}

    def evaluate(seed: int) -> None:
        options = {"tasks": tasks(seed), "num_fewshot": SIZES.shots, "bootstrap_iters": 0}
        results = lm_eval.simple_evaluate(harness, **options)["results"]
        scores["scored"] = results["scored"]["acc,none"]
        scores["generated"] = results["generated"]["exact_match,none"]

    evaluate(0)  # It compiles kernels. Its examples are others, so the prefix cache keeps none.
    return {"seconds": timed(lambda: evaluate(1), model.device), "scores": scores}


def main(target: str, name: str = DEFAULT_MODEL) -> None:
    device = best_device()
    torch.backends.cuda.enable_cudnn_sdp(False)  # Stock would plan anew at every length.
    results = []
    for job in (grpo, evaluation):
        runs = {
            engine: job(load_model(name, device), AutoTokenizer.from_pretrained(name), is_patched)
            for engine, is_patched in {"stock": False, "hfaccel": True}.items()
        }
        results.append({"job": job.__name__} | runs)
        print(results[-1], flush=True)
    record = environment(device) | {"model": name, "sizes": SIZES._asdict(), "results": results}
    Path(target).write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
