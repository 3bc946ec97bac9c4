"""Vision-language models: which prompts have more than text, and their positions."""

import functools
import inspect
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hfaccel.executors.fused.families import family_of, wrapper_of
from hfaccel.patches.compat.versions import CACHE_KEYWORD

TEXT_ARGUMENTS = {
    *("self", "kwargs", "input_ids", "inputs_embeds", "attention_mask", "position_ids"),
    *(CACHE_KEYWORD, "past_key_values", "use_cache", "logits_to_keep", "return_dict", "labels"),
    *("output_attentions", "output_hidden_states"),
}
# The first is passed to every step, and the second replaces a part of the decoder.
_NOT_ONLY_FOR_PREFILL = {"image_hidden_states", "per_layer_inputs"}


class HostPositions(NamedTuple):
    positions: np.ndarray  # [rows, columns] Those of the first axis.
    axes: np.ndarray | None = None  # [3, rows, columns] If they differ anywhere.


def media_arguments(model: Any) -> frozenset[str]:
    """Name the arguments of the model's forward that describe a prompt's images and sounds."""
    return _media_arguments(family_of(model)[1]) if wrapper_of(model) else frozenset()


def takes_three_positions(model: Any) -> bool:
    """Whether `position_ids` may be [axes, rows, columns], as multimodal RoPE has them."""
    return family_of(model)[0].multimodal_rope


def host_positions(position_ids: Tensor, shape: tuple[int, ...]) -> HostPositions:
    axes = position_ids.cpu().numpy().astype(np.int64)
    axes = axes[-3:] if axes.ndim == 3 else axes[None]
    axes = np.broadcast_to(axes, (len(axes), *shape))
    return HostPositions(axes[0], None if (axes == axes[0]).all() else axes)


def rope_positions(position_ids: Tensor) -> Tensor | None:
    """Return [rows, columns], or None if the axes differ, as they do in an image.

    Of four axes, the first counts the text's tokens, and RoPE does not read it.
    """
    if position_ids.ndim == 2:
        return position_ids
    axes = position_ids[-3:]
    return axes[0] if (axes == axes[0]).all() else None


def has_media(model: Any, input_ids: Tensor, kwargs: dict[str, Any], vocab_size: int) -> bool:
    """Whether the prompt has more than text, which only the model's own forward can read."""
    if wrapper_of(model) is None:
        return False
    for name in media_arguments(model) & kwargs.keys():
        value = kwargs[name]
        if name.endswith("token_type_ids") and isinstance(value, Tensor):
            value = value if value.any() else None
        if value is not None and not (isinstance(value, dict) and not value):
            return True
    # An image's token may lie beyond the vocabulary.
    return bool((input_ids >= vocab_size).any()) or rope_positions(kwargs["position_ids"]) is None


@functools.cache
def _media_arguments(cls: Any) -> frozenset[str]:
    names = inspect.signature(cls.forward).parameters
    return frozenset(names) - TEXT_ARGUMENTS - _NOT_ONLY_FOR_PREFILL
