"""A row of the continuous batch: its prompt, how it samples and stops, and how far it has got."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hfaccel.engine.drafts import Drafter
from hfaccel.engine.noise import Noise
from hfaccel.engine.sequence import Sequence
from hfaccel.engine.usage import Usage
from hfaccel.kernels.sampling.sampler import SamplingParams


class Prompt(NamedTuple):
    """Rows that hold the same object are computed once, and share its blocks."""

    tokens: np.ndarray
    positions: np.ndarray
    history: np.ndarray  # What processors and criteria are shown of it, which may have padding.
    gaps: tuple[tuple[int, int], ...] = ()  # See `Sequence`.


@dataclass(eq=False, frozen=True)
class Sampling:
    """How tokens are chosen. Rows that hold the same object are sampled in one launch."""

    params: SamplingParams = SamplingParams()
    noise: Noise | None = None  # None for greedy rows.
    # Given rows' indices, it returns their logits processors, which come before `params`.
    processors: Callable[[np.ndarray], Callable[[Tensor, Tensor], Tensor]] | None = None
    with_logprobs: bool = False


GREEDY = Sampling()


@dataclass(eq=False, frozen=True)
class StopRule:
    """A criterion that treats each row alone, and reads only its last tokens."""

    criterion: Callable[[Tensor, Any], Tensor]
    num_tokens: int


@dataclass(eq=False, slots=True)
class Row:
    prompt: Prompt
    # If None, the owner samples: it is given `logits`, and adds each token through the loop.
    sampling: Sampling | None
    usage: Usage
    max_new_tokens: float = math.inf
    eos_token_ids: frozenset[int] = frozenset()
    stop_rules: tuple[StopRule, ...] = ()
    index: int = 0  # Its row in the caller's batch.
    penalty_start: int = 0  # A repetition penalty leaves out the history before it.
    # Called when the row ends or has `logits`, and if it `streams`, whenever it has new tokens.
    notify: Callable[[Row], None] | None = None
    streams: bool = False
    # Its owner wants its KV after it ends. The scheduler clears this if it needs the room.
    keeps_blocks: bool = False

    answer: array[int] = field(default_factory=lambda: array("q"))
    logprobs: list[float] = field(default_factory=list)
    logits: Tensor | None = None  # `notify` has to take them. They stay while the owner is awaited.
    is_done: bool = False
    error: BaseException | None = None

    sequence: Sequence = field(default_factory=lambda: Sequence([]))
    slot: int = -1  # Where the device has its newest token, until that reaches `answer`.
    drafter: Drafter | None = None

    @property
    def num_answered(self) -> int:
        return len(self.answer) + (self.slot >= 0)

    @property
    def num_missing(self) -> int:
        """How many of its tokens have no KV yet. For a row that is decoding, one."""
        return len(self.prompt.tokens) + len(self.answer) + (self.slot >= 0) - self.sequence.seq_len

    def tokens(self) -> np.ndarray:
        return np.concatenate([self.prompt.tokens, self.answer])

    def positions(self) -> np.ndarray:
        given = self.prompt.positions
        return np.concatenate([given, given[-1] + 1 + np.arange(len(self.answer))])

    def position_of(self, token: int) -> int:
        given = self.prompt.positions
        return given.item(token) if token < len(given) else given.item(-1) + 1 + token - len(given)

    def history(self, num_tokens: int = 0) -> np.ndarray:
        """Return what processors and criteria are shown, or only its last `num_tokens`."""
        parts = (self.prompt.history[-num_tokens:], self.answer[-num_tokens:])
        return np.concatenate(parts)[-num_tokens:]
