"""The ways to put a workload's prompts to a model. Each returns how many tokens each row got."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import GenerationConfig

Caller = Callable[[Any, dict[str, Any]], Callable[[], list[int] | None]]


def generate(model: Any, arguments: dict[str, Any]) -> Callable[[], list[int] | None]:
    """Like the others, it returns the call to time. That gives None if the counts are known."""

    def call() -> list[int] | None:
        output = model.generate(**arguments)
        if not isinstance(eos := arguments.get("eos_token_id"), list):
            return None
        is_eos = torch.isin(output[:, arguments["input_ids"].shape[1] :], output.new_tensor(eos))
        return ((is_eos.cumsum(1) - is_eos.long()) == 0).sum(1).tolist()

    return call


def generate_batch(model: Any, arguments: dict[str, Any]) -> Callable[[], list[int]]:
    ids = arguments.pop("input_ids").cpu()
    mask = arguments.pop("attention_mask").cpu().bool()
    prompts = [row[own].tolist() for row, own in zip(ids, mask, strict=True)]

    def call() -> list[int]:
        results = model.generate_batch(prompts, GenerationConfig(**arguments))
        return [len(result.generated_tokens) for result in results.values()]

    return call


def threads(model: Any, arguments: dict[str, Any]) -> Callable[[], None]:
    ids = arguments.pop("input_ids").split(1)
    mask = arguments.pop("attention_mask").split(1)

    def one(row: int) -> None:
        model.generate(input_ids=ids[row], attention_mask=mask[row], **arguments)

    def call() -> None:
        with ThreadPoolExecutor(len(ids) - 1) as pool:
            others = pool.map(one, range(1, len(ids)))
            one(0)  # In this thread, which then has a report.
            list(others)

    return call


CALLERS: dict[str, Caller] = {x.__name__: x for x in (generate, generate_batch, threads)}
