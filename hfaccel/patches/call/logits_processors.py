"""Sorts a call's logits processors: those that the sampler fuses, and those that are called."""

import copy
import math
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from hfaccel.guards import is_foreign
from hfaccel.kernels.runtime import upload
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.patches.compat.stock_code import FUSABLE_PROCESSORS

_ROW_WISE = (
    *FUSABLE_PROCESSORS,
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.ForcedEOSTokenLogitsProcessor,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.NoRepeatNGramLogitsProcessor,
    transformers.SequenceBiasLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.TypicalLogitsWarper,
    transformers.WhisperTimeStampLogitsProcessor,
)


def is_row_wise(processor: Any) -> bool:
    """Whether it treats each row alone and remembers nothing, so finished rows do not matter."""
    return type(processor) in _ROW_WISE


def split_processors(processors: list[Any], do_sample: bool) -> tuple[list[Any], list[Any]]:
    """Split the list in two: the processors to call, then those that the sampler can do itself."""
    count = len(processors)
    for cls in reversed([*FUSABLE_PROCESSORS][: None if do_sample else 1]):
        if count and type(processors[count - 1]) is cls and fused_params([processors[count - 1]]):
            count -= 1
    return processors[:count], processors[count:]


def fused_params(processors: list[Any]) -> SamplingParams | None:
    """Read fusable processors' settings as they are now. None if the sampler lacks any of them."""
    settings: dict[str, Any] = {}
    for processor in processors:
        name = FUSABLE_PROCESSORS.get(type(processor))
        if name is None or is_foreign(type(processor).__call__) or not _is_plain(processor, name):
            return None
        value = getattr(processor, name)
        settings[name] = value if name == "top_k" else float(value)  # Not numpy's subclass.
    return SamplingParams(**settings)


def _is_plain(processor: Any, name: str) -> bool:
    value = getattr(processor, name)
    if name in ("top_p", "min_p"):
        in_range = isinstance(value, int | float) and 0 <= value <= 1
    elif name == "top_k":
        in_range = type(value) is int and value > 0
    else:
        in_range = isinstance(value, int | float) and value > 0
    return (
        in_range
        and getattr(processor, "filter_value", -math.inf) == -math.inf
        and getattr(processor, "min_tokens_to_keep", 1) == 1
        and not isinstance(getattr(processor, "prompt_ignore_length", None), int)
    )


def ignored_columns(processors: list[Any]) -> Tensor | None:
    """Return, per row, how many first columns a repetition penalty leaves out: its padding."""
    found = (getattr(processor, "prompt_ignore_length", None) for processor in processors)
    return next((x for x in found if isinstance(x, Tensor)), None)


def for_rows(processors: list[Any], rows: np.ndarray) -> Any:
    """Return row-wise processors for a part of their batch, in the same kind of list."""
    parts = list(processors)
    for index, processor in enumerate(parts):
        if (ignored := ignored_columns([processor])) is not None:
            parts[index] = copy.copy(processor)
            parts[index].prompt_ignore_length = ignored[upload(rows, ignored.device)]
    return type(processors)(parts)
