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
    purpose: str = ""  # For `hfaccel bench --help`, which adds the sizes.

    def description(self) -> str:
        count = len(self.prompt_lengths)
        prompts = "1 prompt" if count == 1 else f"{count:,} prompts"
        answer = f"up to {self.new_tokens:,}" if self.eos_spacing else _span(self.row_tokens)
        return f"{self.purpose}: {prompts} of {_span(self.prompt_lengths)} tokens, {answer} new"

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
        lengths = torch.tensor(self.prompt_lengths)
        num_columns = max(self.prompt_lengths)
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

    def description(self) -> str:
        return f"{self.purpose}: {len(self.prompt_lengths) // 2} of {self.new_tokens} codes each"

    @property
    def output_tokens(self) -> int:
        return super().output_tokens // 2

    def arguments(self, vocab_size: int, device: torch.device) -> dict[str, Any]:
        class_ids = torch.randint(1000, (len(self.prompt_lengths) // 2,), device=device)
        return {"class_ids": class_ids} | self.options


def _span(lengths: tuple[int, ...]) -> str:
    return " to ".join(f"{length:,}" for length in sorted({min(lengths), max(lengths)}))


def _evenly(rows: int) -> tuple[int, ...]:
    return tuple(64 + 960 * row // (rows - 1) for row in range(rows))


def _bulk(rows: int, purpose: str, caller: str = "generate") -> Workload:
    """Rows end at random, after 256 tokens on average."""
    lengths = tuple(random.Random(0).sample(_evenly(rows), rows))
    options = {"do_sample": True, "top_k": 0}
    return Workload(lengths, 1024, options, eos_spacing=256, caller=caller, purpose=purpose)


WORKLOADS = {
    "chat": Workload((128,), 256, purpose="One greedy answer"),
    "sampled": Workload((128,), 256, _SAMPLED, purpose="One answer, sampled with top-p"),
    "batch": Workload(_evenly(32), 256, purpose="A padded batch"),
    "ragged": Workload(
        _evenly(64),
        512,
        stops=tuple(32 + 480 * (row * 37 % 64) // 63 for row in range(64)),
        purpose="A batch whose answers end at different times",
    ),
    "long": Workload((16_384,), 128, purpose="A long document"),
    "rollouts": Workload(
        (512,) * 8,
        256,
        _SAMPLED | {"num_return_sequences": 8},
        purpose="Eight sampled answers to each prompt, as in reinforcement learning",
    ),
    "beam": Workload((512,), 128, {"num_beams": 4}, purpose="Beam search with four beams"),
}
IMAGE_WORKLOADS = {
    "image": ImageWorkload(
        (1,) * 16, 576, {"cfg_scale": 4.0, "top_k": 2000}, purpose="Pictures of ImageNet classes"
    )
}
# Run only when asked for.
LARGE_WORKLOADS = {
    "loaded": Workload(
        (128,), 128, is_reloaded=True, purpose="One answer from a model that was saved and loaded"
    ),
    "short-1": Workload((128,), 1, purpose="A single token, as in classification"),
    "short-5": Workload((128,), 5, purpose="A few tokens, as in a multiple-choice test"),
    "batch-320": Workload(_evenly(320), 256, purpose="A large padded batch"),
    "long-120k": Workload((120_000,), 128, purpose="A very long document"),
    "bulk": _bulk(1024, "A data set in one call, with sampled answers that end at random"),
    "bulk-10k": _bulk(10_240, "As bulk, but larger"),
    "bulk-batching": _bulk(1024, "As bulk, through generate_batch()", "generate_batch"),
    "threads": Workload(
        (128,) * 16, 64, caller="threads", purpose="A thread for each prompt, as in a server"
    ),
    "threads-as-batch": Workload((128,) * 16, 64, purpose="As threads, but in one call"),
}
