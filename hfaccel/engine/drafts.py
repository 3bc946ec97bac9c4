"""Guesses a row's next tokens: what followed the longest earlier match of its last tokens.

Every guess is scored as the true token arrives, verified or not. So a call learns for free how
far to trust a match of each length. Nothing depends on the clock.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hfaccel.cache.shared_prefix import MIN_SAVED_BYTES, can_share
from hfaccel.executors.base import Executor

MIN_MATCH = 2
MAX_MATCH = 32
MAX_DRAFT = 31
MAX_VERIFIED_TOKENS = 64  # In one step. Beyond, a product costs more than reading its weights.
MAX_DRAFTING_ROWS = 16
MAX_SIBLINGS = 7
HOST_WAIT_MICROSECONDS = 1000  # The card's wait for the host, before and after a draft.
# By the match's bit length: the share of guesses that are right in ordinary text.
_PRIORS = (0.0, 0.0, 0.35, 0.6, 0.8, 0.9, 0.95)
_PRIOR_WEIGHT = 4.0
_MEMORY = 0.98


class DraftCosts(NamedTuple):
    """What verifying costs, in plain steps."""

    step: float  # The card waits while the host reads the result and drafts again.
    token: float
    context: float = 0.0  # Per draft token and token of its context.
    max_context: float = math.inf  # Of a longer one, a row's drafts read the KV only once.
    max_rows: int = MAX_DRAFTING_ROWS  # A batch that has had more drafts no more.


def draft_costs(executor: Executor) -> DraftCosts | None:
    """Estimate them from the model's size. None if it cannot verify drafts."""
    if executor.state_groups or not executor.can_skip_work or executor.ranks.are_several:
        return None
    if executor.vocab_size > sys.maxunicode:
        return None
    return _estimate_costs(executor)


def cpu_costs(has_experts: bool) -> DraftCosts:
    return DraftCosts(0.3, 0.3 if has_experts else 0.12)  # Arithmetic is the cost.


def read_microseconds(weights: Iterable[Tensor]) -> float:
    return sum(x.nbytes for x in weights) / 3e6


def _estimate_costs(executor: Executor) -> DraftCosts:
    if executor.device.type == "cpu":
        return cpu_costs(executor.has_experts)
    # Microseconds on an H100. A slower card has the same host, and so gains more.
    step_time = read_microseconds(executor.tensors) + 12 * executor.num_layers
    step_time = max(step_time, 400)  # The host's own time for a step.
    kv_time = sum(group.token_bytes for group in executor.cache_groups) / 3e6
    token = 0.2 if executor.has_experts else 0.01
    layer_bytes = max(x.token_bytes / len(x.layers) for x in executor.cache_groups)
    shares = all(map(can_share, executor.cache_groups))
    max_context = MIN_SAVED_BYTES / (8 * layer_bytes) if shares else math.inf
    extra_time = HOST_WAIT_MICROSECONDS + 11 * executor.num_layers  # Fewer kernels are fused.
    # A batch ends with its slowest row, and saves less than its verify graphs take to make.
    return DraftCosts(extra_time / step_time, token, kv_time / step_time, max_context, max_rows=1)


class Acceptance:
    """The recent share of right guesses, by the length of their match."""

    def __init__(self) -> None:
        self.rates = list(_PRIORS)
        self._weights = [_PRIOR_WEIGHT] * len(_PRIORS)

    def rate(self, match: int) -> float:
        return self.rates[min(match, MAX_MATCH).bit_length()]

    def record(self, match: int, is_right: bool) -> None:
        index = min(match, MAX_MATCH).bit_length()
        self._weights[index] = weight = self._weights[index] * _MEMORY + 1
        self.rates[index] += (is_right - self.rates[index]) / weight


class Drafter:
    """One row's tokens as a string, a character each, so that Python's own search can be used."""

    def __init__(self, ids: np.ndarray, acceptance: Acceptance) -> None:
        codes = ids.clip(0, sys.maxunicode).astype("<u4")
        self.text = codes.tobytes().decode("utf-32-le", "surrogatepass")
        self.acceptance = acceptance
        self.siblings: list[Drafter] = []  # Other samples of the same prompt.
        # The last `match` tokens also come before `_next`, in a sibling's text or in its own.
        self._sibling: Drafter | None = None
        self.match = self._next = 0
        self._search()

    def add(self, token: int) -> None:
        character = chr(token)
        source = (self._sibling or self).text
        is_right = False
        if self.match and self._next < len(source):
            is_right = source[self._next] == character
            self.acceptance.record(self.match, is_right)
        self.text += character
        if is_right:
            self.match = self.match + 1
            self._next = self._next + 1
        else:
            self._search()

    def draft(self, count: int, vocab_size: int) -> list[int]:
        guess = (self._sibling or self).text[self._next : self._next + count]
        if guess and self._sibling is None:  # It may run into the end: the text is cycling.
            guess = (guess * math.ceil(count / len(guess)))[:count]
        return [ord(x) % vocab_size for x in guess]  # A prompt's image tokens may lie beyond.

    def _search(self) -> None:
        text = self.text
        self.match = 0
        for sibling in (None, *self.siblings):
            source = (sibling or self).text
            length = max(self.match + 1, MIN_MATCH)
            while length <= min(MAX_MATCH, len(text)):
                if (start := source.rfind(text[-length:], 0, len(source) - 1)) < 0:
                    break
                self._sibling = sibling
                self._next = start + length
                most = min(MAX_MATCH, len(text), self._next)
                while length < most and source[self._next - length - 1] == text[-length - 1]:
                    length += 1
                self.match = length
                length = length + 1


def draft_lengths(
    drafters: Sequence[Drafter], limits: Sequence[float], costs: DraftCosts
) -> list[int] | None:
    """Choose how many tokens to draft for each row of a step. None if a plain step is better."""
    num_rows = len(drafters)
    gain = 0.0
    cost = costs.step
    lengths = []
    most = min(MAX_DRAFT, MAX_VERIFIED_TOKENS // num_rows - 1)
    for drafter, limit in zip(drafters, limits, strict=True):
        token_cost = costs.token + costs.context * min(len(drafter.text), costs.max_context)
        chance = 1.0
        length = 0
        while drafter.match and length < min(most, limit):
            chance *= drafter.acceptance.rate(drafter.match + length)
            if chance < 1.5 * token_cost * num_rows:
                break
            gain = gain + chance / num_rows
            cost = cost + token_cost
            length = length + 1
        lengths.append(length)
    # A batch ends with its slowest row, so the rows' mean gain promises too much.
    return lengths if gain > cost * (1.2 + math.log2(num_rows) / 2) else None
