"""A few steps of TRL's GRPO, rewarding varied words: python examples/grpo.py [MODEL]"""

import sys
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import hfaccel


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> list[str]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    hfaccel.patch(model)

    rollouts = []

    def variety(completions: list[str], **columns: object) -> list[float]:
        rollouts.extend(completions)
        return [float(len(set(text))) for text in completions]

    prompts = ["Once upon a time", "My favourite food is", "In the morning"]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=3,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=12,
            learning_rate=1e-4,
            bf16=False,
            save_strategy="no",
            report_to="none",
        )
        dataset = Dataset.from_dict({"prompt": prompts})
        GRPOTrainer(model, variety, config, train_dataset=dataset).train()
    print(hfaccel.report(model))
    return rollouts


if __name__ == "__main__":
    print(*main(*sys.argv[1:]), sep="\n")
