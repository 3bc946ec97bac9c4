"""Sorts a call's logits processors: those that the sampler fuses, and those that are called."""

import math
from typing import Any

import transformers

from hfaccel.kernels.sampling.sampler import SamplingParams

# In the order that the sampler applies them. Each setting has the same name on both sides.
_FUSABLE = (
    (transformers.RepetitionPenaltyLogitsProcessor, "penalty"),
    (transformers.TemperatureLogitsWarper, "temperature"),
    (transformers.TopKLogitsWarper, "top_k"),
    (transformers.TopPLogitsWarper, "top_p"),
    (transformers.MinPLogitsWarper, "min_p"),
)
_ROW_WISE = (
    *(cls for cls, _ in _FUSABLE),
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
)


def split_processors(processors: list[Any], do_sample: bool) -> tuple[list[Any], SamplingParams]:
    """Take from the end of the list what the sampler can do itself. Returns the rest, and that."""
    called, settings = list(processors), {}
    for cls, name in reversed(_FUSABLE if do_sample else _FUSABLE[:1]):
        if called and type(called[-1]) is cls and _has_default_options(called[-1]):
            settings[name] = getattr(called.pop(), name)
    return called, SamplingParams(**settings)


def is_row_wise(processor: Any) -> bool:
    """Whether it treats each row alone and remembers nothing, so finished rows do not matter."""
    return type(processor) in _ROW_WISE


def _has_default_options(processor: Any) -> bool:
    return (
        getattr(processor, "filter_value", -math.inf) == -math.inf
        and getattr(processor, "min_tokens_to_keep", 1) == 1
        and getattr(processor, "prompt_ignore_length", None) is None
    )
