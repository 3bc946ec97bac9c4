"""Each workload is one ordinary generate() call on random prompts."""

import random
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

_SAMPLED = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 0}


@dataclass(frozen=True)
class Workload:
    prompt_lengths: tuple[int, ...]
    new_tokens: int
    options: dict[str, Any] = field(default_factory=dict)
    stops: tuple[int, ...] | None = None  # New tokens per row, by a stopping criterion.
    eos_spacing: int = 0  # If set, so many token ids apart is an EOS id.
    caller: str = "generate"  # Or "generate_batch", or "threads" for a call per prompt.
    is_reloaded: bool = False  # It runs on a copy of the model that was saved and loaded.

    @property
    def copies(self) -> int:
        """Rows per prompt."""
        return max(self.options.get("num_beams", 1), self.options.get("num_return_sequences", 1))

    @property
    def row_tokens(self) -> tuple[int, ...]:
        """New tokens for each prompt's rows."""
        return self.stops or (self.new_tokens,) * len(self.prompt_lengths)

    @property
    def output_tokens(self) -> int:
        return sum(self.row_tokens) * self.options.get("num_return_sequences", 1)

    def arguments(self, vocab_size: int, device: torch.device) -> dict[str, Any]:
        """Fresh prompts, padded on the left, with every option of the call."""
        lengths, num_columns = torch.tensor(self.prompt_lengths), max(self.prompt_lengths)
        mask = (torch.arange(num_columns) >= num_columns - lengths[:, None]).long()
        arguments = {
            "input_ids": (torch.randint(1, vocab_size, mask.shape) * mask).to(device),
            "attention_mask": mask.to(device),
            "max_new_tokens": self.new_tokens,
            "do_sample": False,
            "pad_token_id": 0,
        }
        if self.stops:
            ends = (num_columns + torch.tensor(self.stops)).to(device)

            def reached_its_end(input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
                return ends <= input_ids.shape[1]

            arguments["stopping_criteria"] = StoppingCriteriaList([reached_its_end])
            arguments["eos_token_id"] = vocab_size  # Never generated, but stopped rows are padded.
        if self.eos_spacing:
            arguments["eos_token_id"] = list(range(7, vocab_size, self.eos_spacing))
        return arguments | self.options


@dataclass(frozen=True)
class ImageWorkload(Workload):
    """LlamaGen, guided: each image is two rows, and each row's prompt is one class."""

    @property
    def output_tokens(self) -> int:
        return super().output_tokens // 2

    def arguments(self, vocab_size: int, device: torch.device) -> dict[str, Any]:
        class_ids = torch.randint(1000, (len(self.prompt_lengths) // 2,), device=device)
        return {"class_ids": class_ids} | self.options


def _evenly(rows: int) -> tuple[int, ...]:
    return tuple(64 + 960 * row // (rows - 1) for row in range(rows))


def _bulk(rows: int, caller: str = "generate") -> Workload:
    """Rows end at random, after 256 tokens on average."""
    lengths = tuple(random.Random(0).sample(_evenly(rows), rows))
    return Workload(lengths, 1024, {"do_sample": True, "top_k": 0}, eos_spacing=256, caller=caller)


WORKLOADS = {
    "chat": Workload((128,), 256),
    "sampled": Workload((128,), 256, _SAMPLED),
    "batch": Workload(_evenly(32), 256),
    "ragged": Workload(
        _evenly(64), 512, stops=tuple(32 + 480 * (row * 37 % 64) // 63 for row in range(64))
    ),
    "long": Workload((16_384,), 128),
    "rollouts": Workload((512,) * 8, 256, _SAMPLED | {"num_return_sequences": 8}),
    "beam": Workload((512,), 128, {"num_beams": 4}),
}
IMAGE_WORKLOADS = {"image": ImageWorkload((1,) * 16, 576, {"cfg_scale": 4.0, "top_k": 2000})}
# Run only when asked for.
LARGE_WORKLOADS = {
    "loaded": Workload((128,), 128, is_reloaded=True),
    "batch-320": Workload(_evenly(320), 256),
    "long-120k": Workload((120_000,), 128),
    "bulk": _bulk(1024),
    "bulk-10k": _bulk(10_240),
    "bulk-batching": _bulk(1024, "generate_batch"),
    "threads": Workload((128,) * 16, 64, caller="threads"),
    "threads-as-batch": Workload((128,) * 16, 64),
}
