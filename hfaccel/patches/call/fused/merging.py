"""Lets a vision-language model merge its towers' features into a prompt, and stops it there."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from hfaccel.executors.base import Executor
from hfaccel.executors.fused.families import decoder_of, wrapper_of
from hfaccel.guards import is_foreign
from hfaccel.patches.model.module_copies import call_around


class MergedPrompt(NamedTuple):
    """What the decoder would be given, in stock's padded columns."""

    embeds: Tensor  # [rows, columns, embedding_size]
    ids: Tensor | None = None  # [rows, columns] From before the features were merged in.
    is_visual: Tensor | None = None  # [rows, columns]
    deep_features: tuple[Tensor, ...] = ()  # Per layer from the first: [visual tokens, hidden_size]


class _Stopped(BaseException):
    """Leaves the model's forward at its decoder. No `except Exception` on the way catches it."""

    def __init__(self, prompt: MergedPrompt | None) -> None:
        self.prompt = prompt


def can_merge(model: Any, executor: Executor) -> bool:
    """Whether the model can be stopped at a decoder that is causal."""
    wrapper = wrapper_of(model)
    is_wrapped = "forward" in vars(model.model)  # That wrapper would call the real decoder.
    is_causal = wrapper is not None and not wrapper.makes_masks
    add_features = getattr(decoder_of(model), "_deepstack_process", None)
    is_replaced = add_features is not None and is_foreign(add_features)
    return is_causal and not (is_wrapped or is_replaced or executor.ranks.are_several)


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

    try:
        return call_around(model, decoder_of(model), at_decoder, kwargs)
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
    for name, value in others.items():
        is_off = value is None or (value is False and name.startswith("output_"))
        if not (is_off or value is given.get(name)):
            return None
    if any(inputs.get(x) is not given.get(x) for x in ("attention_mask", "position_ids")):
        return None
    if embeds is None or (embeds.dtype, embeds.shape[2]) != (
        executor.dtype,
        executor.embedding_size,
    ):
        return None
    return MergedPrompt(embeds, given.get("input_ids"), is_visual, tuple(deep_features))
