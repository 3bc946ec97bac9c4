"""Stand-ins for those of transformers' processors that make the host wait for the device.

Each gives the very scores that its processor would, and reads that one's settings at every step.
"""

import math
from typing import Any

import torch
import transformers
from torch import Tensor


class Suppression:
    """For the processors that ban a list of tokens. With a long list, `isin` waits."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._banned: Tensor | None = None  # [vocab_size]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        processor = self._processor
        is_at_begin = type(processor) is transformers.SuppressTokensAtBeginLogitsProcessor
        if is_at_begin and input_ids.shape[-1] != processor.begin_index:
            return scores
        if self._banned is None:
            tokens = processor.begin_suppress_tokens if is_at_begin else processor.suppress_tokens
            vocabulary = torch.arange(scores.shape[-1], device=scores.device)
            self._banned = torch.isin(vocabulary, tokens.to(scores.device))
        return scores.masked_fill(self._banned, -math.inf)


class Timestamps:
    """For Whisper's rules: times come in pairs around text, and never go back."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        processor = self._processor
        first = processor.timestamp_begin
        if input_ids.shape[1] <= processor.begin_index:  # Once for each call.
            return processor(input_ids, scores)
        answer = input_ids[:, processor.begin_index :]
        is_time = answer >= first
        ends_in_time = is_time[:, -1:]
        # A lone time at the start counts as a pair.
        ends_in_pair = ends_in_time & is_time[:, -2:-1] if answer.shape[1] > 1 else ends_in_time
        is_open = ends_in_time ^ ends_in_pair  # The same time, or EOS, may follow.
        # The latest time. Without one it is some text, which bans nothing.
        latest = answer.gather(1, is_time.cumsum(1).argmax(1, keepdim=True))
        next_time = (latest + ~is_open).masked_fill(ends_in_pair, scores.shape[1])

        scores = scores.clone()
        scores[:, processor.no_timestamps_token_id].fill_(-math.inf)
        scores[:, : processor.eos_token_id].masked_fill_(is_open, -math.inf)
        times = torch.arange(first, max(scores.shape[1], first), device=scores.device)
        scores[:, first:].masked_fill_(times < next_time, -math.inf)
        if processor._detect_timestamp_from_logprob:
            logprobs = scores.float().log_softmax(-1)
            any_time = logprobs[:, first:].logsumexp(-1, keepdim=True)
            best_text = logprobs[:, :first].amax(-1, keepdim=True)
            scores[:, :first].masked_fill_(any_time > best_text, -math.inf)
        return scores


STAND_INS = {
    transformers.SuppressTokensLogitsProcessor: Suppression,
    transformers.SuppressTokensAtBeginLogitsProcessor: Suppression,
    transformers.WhisperTimeStampLogitsProcessor: Timestamps,
}


class _OwnProcessors(transformers.LogitsProcessorList):
    """Stock's list inspects each processor's signature at every step, to check users' own."""

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


def without_waits(processors: list[Any]) -> transformers.LogitsProcessorList:
    """Only for a call in which none of the user's code runs."""
    return _OwnProcessors(STAND_INS[type(x)](x) if type(x) in STAND_INS else x for x in processors)
