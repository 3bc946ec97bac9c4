"""One engine's passes with drafts. Both loops make them through this."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.drafts.assistant import Assistant
from hfaccel.engine.drafts.costs import DraftCosts
from hfaccel.engine.drafts.forest import Draft, Forest, Guesser
from hfaccel.engine.drafts.sizing import TreeSizer, padded_nodes
from hfaccel.engine.engine import Engine
from hfaccel.engine.runner import TreeOutput
from hfaccel.engine.sampler import Sampler
from hfaccel.engine.sequence import Sequence
from hfaccel.kernels import runtime
from hfaccel.kernels.drafts.nodes import MAX_NODES, MAX_REACH
from hfaccel.kernels.drafts.table import CandidateTable
from hfaccel.kernels.drafts.trees import MAX_VOCAB_SIZE


class Verified(NamedTuple):
    sequences: list[Sequence]
    draft: Draft
    output: TreeOutput


class Speculation:
    def __init__(self, engine: Engine, costs: DraftCosts, assistant: Assistant | None) -> None:
        self._engine = engine
        self._costs = costs
        self._assistant = assistant
        self._sizer = TreeSizer(costs)
        self._table: CandidateTable | None = None
        self._forest: Forest | None = None
        device = engine.runner.device
        self._device = device if runtime.triton_runs_on(device) else torch.device("cpu")

    @property
    def runs_ahead(self) -> bool:
        """Whether it pays to queue a pass before the host has read the last one's tokens."""
        runner = self._engine.runner
        is_async = runner.runs_ahead and runner.queues_trees and self._device == runner.device
        return is_async and self._assistant is None

    def goes_on(self) -> bool:
        """Drop the rows that have ended. False if the running ones have to be planted anew."""
        return bool(self._forest and self._forest.narrow_to(self._engine.scheduler.running))

    def tree_size(self, host_waits: bool) -> int:
        """Choose the nodes for each running row. 1 if a plain step is better."""
        scheduler = self._engine.scheduler
        if scheduler.waiting or not scheduler.running:
            return 1
        size = self._sizer.size(scheduler.running, host_waits)
        size = 1 + self._assistant.num_drafts if self._assistant else size
        max_draft = self._engine.runner.max_draft
        return size if size > 1 and all(max_draft(x) > 0 for x in scheduler.running) else 1

    def count_plain_step(self) -> None:
        self._forest = None
        self._sizer.count_pass(has_drafts=False)

    def plant(self, texts: list[np.ndarray]) -> None:
        """Give the device the running rows. See `Forest`."""
        runner = self._engine.runner
        if self._table is None:
            self._table = runner.candidate_table(self._device)
        rates = self._sizer.acceptance.rates
        guesser = Guesser(self._table, rates, runner.vocab_size, self._costs.may_branch)
        self._forest = Forest(self._engine.scheduler.running, texts, guesser)

    def verify(
        self, size: int, sampler: Sampler | None = None, ahead: Mapping[Sequence, int] | None = None
    ) -> Verified | None:
        """Queue a pass on new trees, unless there is no room or the model cannot take them.

        With a `sampler`, its noise is drawn first. `ahead` has the nodes of a pass that is unread.
        """
        engine = self._engine
        forest = self._forest
        assert forest is not None
        sequences = forest.sequences
        tokens_left = np.array([min(x.tokens_left, MAX_REACH) for x in sequences], np.int64)
        sizes = np.array([min(size, 1 + engine.runner.max_draft(x)) for x in sequences], np.int64)
        sizes = np.minimum(sizes, tokens_left)
        reach = np.minimum(sizes + ([ahead[x] for x in sequences] if ahead else 0), tokens_left)
        if step := engine.scheduler.schedule_trees(sizes, reach):
            if sampler:
                most = min(max(self._costs.max_nodes // len(sequences), size), MAX_NODES)
                forest.draw_noise(sampler, reach, 2 * most)
            given = self._assistant.propose(sequences[0], sizes[0] - 1) if self._assistant else None
            draft = forest.draft(sizes, padded_nodes(size * len(sequences)), given)
            if output := engine.launch_trees(step, draft.trees):
                forest.learn(draft, output.logits)
                self._sizer.count_pass(has_drafts=True)
                return Verified(sequences, draft, output)
        self._sizer.rest()
        return None

    def accept(self, verified: Verified, sampler: Sampler) -> Tensor:
        """Queue the choice of each row's path. See `Forest.accept`."""
        assert self._forest is not None
        return self._forest.accept(verified.draft, verified.output.logits, sampler)

    def record(self, size: int, num_tokens: int) -> None:
        """Note that a row's tree of this size has given so many tokens."""
        self._sizer.record(size, num_tokens - 1)
        if self._assistant:
            self._assistant.record(size - 1, num_tokens - 1)

    def keep(self, verified: Verified, accepted: Tensor) -> None:
        """Queue what makes these nodes' KV and state the rows' own. See `Accepted`."""
        memory = self._engine.runner.memory
        sequences = verified.sequences
        if self._costs.may_branch:
            memory.move_kv(sequences, accepted)
        memory.keep_states(sequences, accepted, verified.output.states, verified.draft.sizes)


def speculation_for(engine: Engine, assistant: Assistant | None = None) -> Speculation | None:
    """Return None if the engine's runner cannot verify drafts."""
    runner = engine.runner
    costs = runner.draft_costs() if 0 < runner.vocab_size <= MAX_VOCAB_SIZE else None
    return costs and Speculation(engine, costs, assistant)
