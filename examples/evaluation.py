"""lm-eval on a local generation task: python examples/evaluation.py [MODEL]"""

import sys

import lm_eval
import torch
from datasets import Dataset
from lm_eval.models.huggingface import HFLM

import hfaccel

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "the United Kingdom": "London", "Italy": "Rome"}
QUESTIONS = Dataset.from_dict({"country": list(CAPITALS), "capital": list(CAPITALS.values())})
TASK = {
    "task": "capitals",
    "custom_dataset": lambda **metadata: {"test": QUESTIONS},
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "The capital of {{country}} is",
    "doc_to_target": " {{capital}}",
    "generation_kwargs": {"until": [".", ","], "max_gen_toks": 12, "do_sample": False},
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> list[str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    harness = HFLM(name, dtype="float32", device=device, batch_size=4)
    hfaccel.patch(harness.model)

    results = lm_eval.simple_evaluate(harness, tasks=[TASK], bootstrap_iters=0)
    print("exact match:", results["results"]["capitals"]["exact_match,none"])
    print(hfaccel.report(harness.model))
    return [sample["filtered_resps"][0] for sample in results["samples"]["capitals"]]


if __name__ == "__main__":
    print(*main(*sys.argv[1:]), sep="\n")
