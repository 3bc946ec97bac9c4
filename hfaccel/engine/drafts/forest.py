"""The rows that draft together, as the device has them. It may be a pass ahead of the host."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.sampler import NO_PENALTY, Sampler, Scores
from hfaccel.engine.sequence import Sequence
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.drafts.nodes import CERTAIN, MAX_REACH, Rows, Trees
from hfaccel.kernels.drafts.table import CandidateTable
from hfaccel.kernels.drafts.trees import Drafting, DraftNoise
from hfaccel.kernels.runtime import joined_ranges, launching_on, upload

MAX_GROWTH = 1024  # The tokens that each row has room for. Then it is planted again.


class Draft(NamedTuple):
    trees: Trees
    sizes: np.ndarray  # Each row's nodes, at most.
    cu_nodes: Tensor


class Guesser(NamedTuple):
    """What a model's trees are drafted from."""

    table: CandidateTable
    rates: list[float]  # See `Acceptance`.
    vocab_size: int
    may_branch: bool


class Forest:
    def __init__(
        self, sequences: list[Sequence], texts: list[np.ndarray], guesser: Guesser
    ) -> None:
        """Each text ends in its sequence's newest token, which has no KV yet."""
        self.sequences = sequences.copy()
        self._guesser = guesser
        self._device = device = guesser.table.tags.device
        self._limits = {x: len(x.ids) + MAX_GROWTH - MAX_REACH for x in sequences}
        growth = int(min(max(x.tokens_left for x in sequences), MAX_GROWTH))
        text = np.full((len(texts), max(map(len, texts)) + growth), NO_PENALTY, np.int32)
        counters = []
        for row, (sequence, own) in enumerate(zip(sequences, texts, strict=True)):
            text[row, : len(own)] = own
            tokens_left = int(min(sequence.tokens_left, MAX_GROWTH))
            counters.append([len(own), sequence.seq_len, sequence.num_answered, tokens_left])
        self._rows = Rows(upload(text, device), upload(np.array(counters), device))
        self._noise = DraftNoise(None)
        self._num_drawn = np.zeros(0, np.int64)  # Each row's steps of noise.

    def narrow_to(self, sequences: list[Sequence]) -> bool:
        """Let the other rows go, with no wait. False if it cannot go on with these."""
        if not all(len(x.ids) < self._limits.get(x, 0) for x in sequences):
            return False
        if sequences == self.sequences:
            return True
        if self._noise.values is not None:  # Fewer rows have larger trees, and need more of it.
            return False
        rows = upload(np.array([*map(self.sequences.index, sequences)]), self._device)
        self._rows = Rows._make(x[rows] for x in self._rows)
        self.sequences = sequences.copy()
        return True

    def draw_noise(self, sampler: Sampler, reach: np.ndarray, max_reach: int) -> None:
        """Have stock's noise ready for so many more tokens of each row."""
        if sampler.noise is None:
            return
        if (values := self._noise.values) is None:
            shape = (len(self.sequences), max_reach, sampler.vocab_size)
            values = torch.ones(shape, dtype=torch.float32, device=sampler.device)
            self._noise = DraftNoise(values, max_reach, sampler.params.temperature)
            self._num_drawn = np.array([x.num_answered for x in self.sequences])
        wanted = reach + [x.num_answered for x in self.sequences]
        counts = (wanted - self._num_drawn).clip(min=0)
        if not counts.any():
            return
        steps = joined_ranges(self._num_drawn, counts)
        rows = np.array([x.row for x in self.sequences]).repeat(counts)
        places = np.arange(len(counts)).repeat(counts) * max_reach + steps % max_reach
        drawn = sampler.noise.draw(steps, rows, sampler.vocab_size)
        values.flatten(0, 1).index_copy_(0, upload(places, sampler.device), drawn)
        self._num_drawn += counts

    def draft(self, sizes: np.ndarray, num_padded: int, given: Tensor | None) -> Draft:
        """Queue the next trees. A node's place is its distance from `seq_len`, by `MAX_REACH`."""
        device = self._device
        table, rates, vocab_size, may_branch = self._guesser
        origins = [row * MAX_REACH - x.seq_len for row, x in enumerate(self.sequences)]
        parts = ([0, *sizes.cumsum().tolist()], origins, [int(x * int(CERTAIN)) for x in rates])
        joined = upload(np.array([x for part in parts for x in part]), device)
        cu_nodes, *others = joined.split(list(map(len, parts)))
        noise = self._noise
        if noise.values is not None and noise.values.device != device:
            noise = noise._replace(values=None)
        given = None if given is None else given.to(device)
        drafting = Drafting(cu_nodes, *others, vocab_size, may_branch, noise, given)  # type: ignore[call-arg]
        trees = Trees.empty(num_padded, device)
        with launching_on(device):
            backend_for(device).draft_trees(trees, self._rows, table, drafting)
        return Draft(trees, sizes, cu_nodes)

    def learn(self, draft: Draft, logits: Tensor) -> None:
        device = self._device
        logits = logits if device.type == "cpu" else logits.to(device).contiguous()
        with launching_on(device):
            backend_for(device).learn_candidates(self._guesser.table, draft.trees, logits)

    def accept(self, draft: Draft, logits: Tensor, sampler: Sampler) -> Tensor:
        """Sample after every node, and move each row along its path. See `accept_paths`."""
        trees = Trees(draft.trees.records[: len(logits)])
        rows = np.array([x.row for x in self.sequences]).repeat(draft.sizes).tolist()
        has_penalty = sampler.params.penalty != 1
        if has_penalty or rows != sampler.rows:
            sampler.start(rows, self._shown_ids(draft, trees, sampler) if has_penalty else None)
        noise = None
        if (values := self._noise.values) is not None:
            noise = values.flatten(0, 1).index_select(0, trees.noise_rows.to(values.device))
        status = sampler.sample(Scores(logits, sampler.all_rows), noise).to(self._device)
        if has_penalty:
            sampler.rows = None
        with launching_on(self._device):
            return backend_for(self._device).accept_paths(trees, self._rows, draft.cu_nodes, status)

    def _shown_ids(self, draft: Draft, trees: Trees, sampler: Sampler) -> Tensor:
        """Return the ids up to each node, in any order."""
        rows = upload(np.arange(len(draft.sizes)).repeat(draft.sizes), self._device)
        return torch.cat([self._rows.text[rows], trees.tokens[trees.paths]], 1).to(sampler.device)
