"""Speculation for one row whose every token passes through the decode loop and its callbacks.

A draft is verified in one pass, whose logits are kept. While the tokens that the loop samples are
the draft's, each step takes the next of those logits and runs nothing.
"""

from collections import deque
from typing import Protocol

import numpy as np
from torch import Tensor

from hfaccel.engine.drafts import Acceptance, DraftCosts, Drafter, draft_lengths
from hfaccel.engine.in_step import Steps
from hfaccel.engine.sampler import Scores


class VerifyingSteps(Steps, Protocol):
    @property
    def vocab_size(self) -> int: ...

    def max_draft(self, costs: DraftCosts, tokens_left: float) -> float:
        """Return the longest draft that may follow the next token."""

    def verify(self, ids: list[int]) -> list[Tensor]:
        """Run the next token and its draft. Returns the logits after each, or after only some."""

    def take(self, next_inputs: Tensor, logits: Tensor) -> Scores | None:
        """Stand in for `execute`, with a verified token's logits. None if they cannot be used."""


class SpeculativeSteps:
    """See `Steps`."""

    def __init__(self, plain: VerifyingSteps, prompt_ids: np.ndarray, costs: DraftCosts) -> None:
        self.plain, self.costs = plain, costs
        self._drafter = Drafter(prompt_ids, Acceptance())
        self._verified: deque[tuple[int, Tensor]] = deque()  # A token, and the logits after it.
        self._is_up_to_date = False  # The drafter has the token that `execute` is given.

    @property
    def runs_ahead(self) -> bool:
        return self.plain.runs_ahead and not (self._verified or self._draft_length(np.inf))

    def execute(self, next_inputs: Tensor, tokens_left: float) -> Scores:
        if self._is_up_to_date:
            token = int(next_inputs)  # A criterion may have changed it.
            if self._verified and self._verified[0][0] != token:
                self._verified.clear()
            if not self._verified and (length := self._draft_length(tokens_left)):
                ids = [token, *self._drafter.draft(length, self.plain.vocab_size)]
                self._verified.extend(zip(ids, self.plain.verify(ids), strict=False))
            if self._verified:
                if scores := self.plain.take(next_inputs, self._verified.popleft()[1]):
                    return scores
                self._verified.clear()
        return self.plain.execute(next_inputs, tokens_left)

    def update(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        self.plain.update(tokens, unfinished)
        self._drafter.add(int(tokens[0]))
        self._is_up_to_date = True

    def accept(self) -> None:
        self.plain.accept()
        self._is_up_to_date = False

    def _draft_length(self, tokens_left: float) -> int:
        if not self._drafter.match:
            return 0
        limit = self.plain.max_draft(self.costs, tokens_left)
        return (draft_lengths([self._drafter], [limit], self.costs) or [0])[0]
