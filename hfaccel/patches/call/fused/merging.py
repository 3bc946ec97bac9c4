"""Lets a vision-language model merge its towers' features into a prompt, and stops it there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.errors import Unsupported
from hfaccel.executors.base import Executor
from hfaccel.executors.fused.families import decoder_of, wrapper_of
from hfaccel.guards import is_foreign
from hfaccel.patches.call.fused.towers import feed_in_parts
from hfaccel.patches.call.fused.two_way import lookaheads
from hfaccel.patches.call.prompts import host_mask
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.module_copies import call_around


class MergedPrompt(NamedTuple):
    """What the decoder would be given, in stock's padded columns."""

    embeds: Tensor  # [rows, columns, embedding_size]
    ids: Tensor | None = None  # [rows, columns] From before the features were merged in.
    is_visual: Tensor | None = None  # [rows, columns]
    deep_features: tuple[Tensor, ...] = ()  # Per layer from the first: [visual tokens, hidden_size]
    lookaheads: np.ndarray | None = None  # See `lookaheads`.


class _Stopped(BaseException):
    """Leaves the model's forward at its decoder. No `except Exception` on the way catches it."""

    def __init__(self, prompt: MergedPrompt | None) -> None:
        self.prompt = prompt


def can_merge(model: Any, executor: Executor) -> bool:
    """Whether the model can be stopped at its decoder."""
    is_wrapped = "forward" in vars(model.model)  # That wrapper would call the real decoder.
    add_features = getattr(decoder_of(model), "_deepstack_process", None)
    is_replaced = add_features is not None and is_foreign(add_features)
    is_hidden = is_wrapped or is_replaced or executor.ranks.are_several
    return wrapper_of(model) is not None and not is_hidden


def run_towers(
    model: Any,
    executor: Executor,
    kwargs: dict[str, Any],
    may_stop: Callable[[], bool],
    otherwise: Callable[[dict[str, Any]], Any],
) -> Any:
    """Return the merged prompt; or the model's output, with `otherwise` as its decoder."""

    def at_decoder(**inputs: Any) -> Any:
        prompt = _prompt_of(inputs, kwargs, executor)
        if prompt is not None and may_stop():
            raise _Stopped(prompt)
        return otherwise(inputs)

    def in_parts(copy: Any) -> None:
        feed_in_parts(model, copy.model)

    try:
        return call_around(model, decoder_of(model), at_decoder, kwargs, in_parts)
    except _Stopped as stopped:
        return stopped.prompt


def merged_prompt(model: Any, executor: Executor, kwargs: dict[str, Any]) -> MergedPrompt | None:
    """Run only the towers. None if the model's own decoder would have to go on from there."""

    def stop(inputs: dict[str, Any]) -> None:
        raise _Stopped(None)

    return run_towers(model, executor, kwargs, lambda: True, stop)


def _prompt_of(
    inputs: dict[str, Any], given: dict[str, Any], executor: Executor
) -> MergedPrompt | None:
    """None unless the decoder's `inputs` differ from the model's own only by the features."""
    others = inputs.copy()
    embeds = others.pop("inputs_embeds", None)
    is_visual = others.pop("visual_pos_masks", None)
    deep_features = others.pop("deepstack_visual_embeds", None) or ()
    layer_inputs = others.pop("per_layer_inputs", None)
    masks = others.pop("attention_mask") if isinstance(inputs.get("attention_mask"), dict) else None
    others.pop("return_dict", None)
    for name, value in others.items():
        is_off = value is None or (value is False and name.startswith("output_"))
        if not (is_off or value is given.get(name)):
            return None
    own = ("position_ids",) if masks else ("attention_mask", "position_ids")
    if embeds is None or any(inputs.get(x) is not given.get(x) for x in own):
        return None
    if layer_inputs is not None:
        embeds = torch.cat([embeds, layer_inputs.flatten(2).to(embeds.device)], 2)
    if (embeds.dtype, embeds.shape[2]) != (executor.dtype, executor.embedding_size):
        return None
    prompt = MergedPrompt(embeds, given.get("input_ids"), is_visual, tuple(deep_features))
    if not masks:
        return prompt
    num_rows, count = embeds.shape[:2]
    num_columns = given[CACHE_KEYWORD].get_seq_length() + count
    is_token = host_mask(given.get("attention_mask"), num_rows, num_columns)
    try:
        ahead = lookaheads(masks, is_token, count, executor)
    except Unsupported:
        return None
    return prompt._replace(lookaheads=ahead) if ahead.any() else prompt
