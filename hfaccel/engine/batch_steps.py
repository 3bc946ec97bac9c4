"""The passes of a batch whose rows keep in step, on an engine of its own. See `Steps`.

For a lone row, a tree of drafts is verified in one pass, whose logits are kept. While the tokens
that the loop samples follow a path of it, each step takes that node's logits and runs nothing.
"""

import sys

import numpy as np
from torch import Tensor

from hfaccel.engine.drafts.speculation import Speculation
from hfaccel.engine.drafts.walk import TreeWalk
from hfaccel.engine.engine import Engine
from hfaccel.engine.runner import Step
from hfaccel.engine.sampler import Scores
from hfaccel.engine.sequence import Sequence
from hfaccel.kernels.runtime import upload


class BatchSteps:
    def __init__(
        self,
        engine: Engine,
        sequences: list[Sequence],
        may_run_ahead: bool,
        rows_leave: bool,
        speculation: Speculation | None = None,
    ) -> None:
        """The sequences have their prompts' KV, and one request, whose sampler has begun."""
        self.engine = engine
        self.rows_leave = rows_leave
        self._sequences = sequences
        self._request = sequences[0].request
        assert self._request.sampler is not None
        self._sampler = self._request.sampler
        self._may_run_ahead = (
            may_run_ahead and self._sampler.device.type == engine.runner.device.type
        )
        self._step: Step | None = None  # The latest that was launched, unless a draft stood in.
        self._tokens = np.zeros(0, np.int64)  # The latest that reached the host.
        self._has_tokens = False  # They are those that the next pass is given.
        self._unfinished = np.ones(len(self._sampler.all_rows), bool)
        self._running: Tensor | None = None  # The running rows on the device, once some have left.
        self._logit_rows = self._sampler.all_rows
        self._speculation = speculation
        self._walk: TreeWalk | None = None
        for sequence in sequences:
            sequence.slot = sequence.row  # A token reaches `ids` only with its pass's commit.
        engine.scheduler.add(sequences)
        self._tree_size()  # The row's repeats are followed from its first token on.

    @property
    def has_finished_rows(self) -> bool:
        return not self._unfinished.all()

    @property
    def runs_ahead(self) -> bool:
        can = self._may_run_ahead and self.engine.runner.runs_ahead
        return can and not self._walk and self._tree_size() == 1

    def launch(self, next_inputs: Tensor, tokens_left: float) -> Scores:
        scheduler = self.engine.scheduler
        self._request.max_new_tokens = scheduler.running[0].num_answered + tokens_left
        self._step = None
        if (logits := self._verified_logits(next_inputs)) is not None:
            return Scores(logits, self._logit_rows)
        self._step = scheduler.schedule()
        assert self._step is not None
        if self._speculation:
            self._speculation.count_plain_step()
        if self._running is not None:
            next_inputs = next_inputs.index_select(0, self._running)
        return Scores(self.engine.launch(self._step, next_inputs[:, None])[:, 0], self._logit_rows)

    def update(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        self._tokens = tokens
        self._has_tokens = True
        if self._sampler.pad_token_id is not None:  # Otherwise stopped rows go on generating.
            self._finish(np.flatnonzero(self._unfinished > unfinished).tolist())
        if not self._may_run_ahead:
            self.engine.runner.check_ids(tokens)
        if repeats := self._sequences[0].repeats_itself:
            repeats.add(int(tokens[0]))

    def commit(self) -> None:
        tokens = self._tokens.tolist()
        self._has_tokens = False
        for sequence in self.engine.scheduler.running:  # With guidance, two have the same token.
            sequence.ids.append(tokens[sequence.row % len(tokens)])
        if self._step:
            self.engine.commit(self._step)
        elif self._walk:
            self._walk.keep(self.engine.runner.memory)

    def _verified_logits(self, next_inputs: Tensor) -> Tensor | None:
        """Take the logits after this token from a draft's pass, if there is or should be one."""
        speculation = self._speculation
        if not (speculation and self._has_tokens and (self._walk or self._tree_size() > 1)):
            return None
        token = int(next_inputs)  # A criterion may have changed it.
        if self._walk and self._walk.follow(token):
            return self._walk.logits
        self._walk = None
        if (size := self._tree_size()) > 1 and 0 <= token < self.engine.runner.vocab_size:
            speculation.plant([np.append(self._sequences[0].shown_ids(), token)])
            if verified := speculation.verify(size):
                self._walk = TreeWalk(speculation, verified)
        return self._walk.logits if self._walk else None

    def _tree_size(self) -> int:
        return self._speculation.tree_size(host_waits=True) if self._speculation else 1

    def _finish(self, rows: list[int]) -> None:
        if not rows:
            return
        scheduler = self.engine.scheduler
        self._unfinished[rows] = False
        finished = [self._sequences[row] for row in rows]
        if not self.rows_leave:
            for sequence in finished:
                scheduler.memory.offer(sequence)
                sequence.num_stored = sys.maxsize  # Only pad tokens follow.
            return
        for sequence in finished:
            sequence.is_done = True
        scheduler.remove(finished)
        device = self._sampler.device
        self._running = upload(np.flatnonzero(self._unfinished), device)
        self._logit_rows = upload(np.maximum(self._unfinished.cumsum() - 1, 0), device)
