"""Speculation for one row whose every token passes through the decode loop and its callbacks.

A draft is verified in one pass, whose logits are kept. While the tokens that the loop samples are
the draft's, each step takes the next of those logits and runs nothing.
"""

from collections import deque

import numpy as np
from torch import Tensor

from hfaccel.engine.drafts import Acceptance, DraftCosts, Drafter, draft_lengths
from hfaccel.engine.sampler import Scores
from hfaccel.engine.scheduled_steps import ScheduledSteps
from hfaccel.engine.scheduler import Step
from hfaccel.kernels.runtime import upload


class SpeculativeSteps:
    """See `Steps`."""

    def __init__(self, plain: ScheduledSteps, prompt_ids: np.ndarray, costs: DraftCosts) -> None:
        self.plain, self.costs = plain, costs
        self._drafter = Drafter(prompt_ids, Acceptance())
        self._verified: deque[tuple[int, Tensor]] = deque()  # A token, and the logits after it.
        self._is_up_to_date = False  # The drafter has the token that `execute` is given.

    @property
    def runs_ahead(self) -> bool:
        return self.plain.runs_ahead and not (self._verified or self._draft_length(np.inf))

    def execute(self, next_inputs: Tensor, tokens_left: float) -> Scores:
        if self._is_up_to_date:
            if self._verified and self._verified[0][0] == int(next_inputs):
                return Scores(self._verified.popleft()[1], self.plain.sampler.all_rows)
            self._verified.clear()
            if length := self._draft_length(tokens_left):
                draft = self._drafter.draft(length, self.plain.engine.executor.vocab_size)
                return self._verify([int(next_inputs), *draft])
        return self.plain.execute(next_inputs, tokens_left)

    def update(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        self.plain.update(tokens, unfinished)
        self._drafter.add(int(tokens[0]))
        self._is_up_to_date = True

    def accept(self) -> None:
        self.plain.accept()
        self._is_up_to_date = False

    def _draft_length(self, tokens_left: float) -> int:
        limit = self.costs.limit(self.plain.scheduler.sequences[0].seq_len, tokens_left)
        return (draft_lengths([self._drafter], [limit], self.costs) or [0])[0]

    def _verify(self, ids: list[int]) -> Scores:
        plain, engine, tokens = self.plain, self.plain.engine, np.array([ids])
        engine.check_ids(tokens[:, :1])
        step = plain.scheduler.schedule(query_len=len(ids))
        positions = step.batch.sequences[0].next_position + np.arange(len(ids))
        logits = engine.run_step(step, upload(tokens, engine.executor.device), positions)
        first, *later = logits.unbind(1)
        self._verified.extend(zip(tokens[0, 1:].tolist(), later, strict=True))
        # Each `accept` counts one token of it.
        plain.step = Step(step.batch._replace(query_lens=np.ones(1, np.int64)), 0)
        return Scores(first, plain.sampler.all_rows)
