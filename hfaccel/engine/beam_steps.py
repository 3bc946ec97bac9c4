"""Decode steps of a beam search, which may run ahead of the host."""

import numpy as np
from torch import Tensor

from hfaccel.engine.engine import Engine
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.engine.runner import Runner, Step
from hfaccel.engine.sequence import UNKNOWN_ID, Request, Sequence
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.attention.reorder import MAX_BEAMS
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.runtime import launching_on, upload

MAX_UNSHARED_BYTES = 1 << 30  # The answers' KV, which forks would have shared in large part.


def can_reorder_in_place(runner: PagedRunner, num_beams: int, num_new_tokens: int) -> bool:
    """`num_new_tokens` is the most that all rows together may get."""
    executor = runner.executor
    token_bytes = sum(group.token_bytes for group in executor.cache_groups)
    return (
        runner.runs_ahead
        and not (executor.state_groups or executor.ranks.are_several or runner.memory.prefix_cache)
        and num_beams <= MAX_BEAMS
        and num_new_tokens * token_bytes <= MAX_UNSHARED_BYTES
    )


class BeamSteps:
    _step: Step  # The latest that was launched.

    def __init__(self, runner: Runner, sequences: list[Sequence], request: Request) -> None:
        """A prompt's sequences are neighbours, and hold the same tokens."""
        for sequence in sequences:
            sequence.request = request
        self._sequences = sequences
        self._engine = Engine(runner)
        self._engine.scheduler.add(sequences)

    def launch(self, tokens: Tensor) -> Tensor:
        """Queue the pass that follows these tokens, [rows]. Returns logits [rows, vocab_size]."""
        for sequence in self._sequences:
            sequence.ids.append(UNKNOWN_ID)
        step = self._engine.scheduler.schedule()
        assert step is not None
        self._step = step
        return self._engine.launch(step, tokens[:, None])[:, 0]

    def commit(self) -> None:
        """Let the latest pass count."""
        self._engine.commit(self._step)


class PagedBeamSteps(BeamSteps):
    """Forking block tables would need each beam's parent on the host. So a row keeps its blocks.

    The device copies into them the last few tokens in which the row differs from its parent.
    """

    def __init__(
        self, runner: PagedRunner, sequences: list[Sequence], request: Request, num_beams: int
    ) -> None:
        super().__init__(runner, sequences, request)
        self.num_beams = num_beams
        self._runner = runner
        # [rows, beams] How many last tokens of a row differ from those of each beam of its prompt.
        self._differing = np.zeros((len(sequences), num_beams), np.int64)

    def reorder(self, parents: Tensor) -> None:
        """Queue the copies that make each row its parent, [rows], a beam of its own prompt."""
        kv_cache = self._runner.memory.kv_cache
        sequences = self._sequences
        for group, pool in enumerate(kv_cache.pools):
            device = pool.layout.device
            differing = np.minimum(self._differing, kv_cache.eviction_windows.get(group, 1 << 30))
            if not (most := int(differing.max())):
                return
            seq_lens = np.array([sequence.seq_len for sequence in sequences])
            firsts = (seq_lens - most) // BLOCK_SIZE
            blocks = np.zeros((len(sequences), most // BLOCK_SIZE + 2), np.int64)
            for own, sequence, first in zip(blocks, sequences, firsts.tolist(), strict=True):
                last_blocks = sequence.block_tables[group].blocks[first : first + len(own)]
                own[: len(last_blocks)] = last_blocks
            ends = seq_lens - firsts * BLOCK_SIZE
            table = upload(np.column_stack([ends, differing, pool.addresses[blocks]]), device)
            parents = parents.to(device)
            with launching_on(device):
                backend_for(device).reorder_kv(
                    table, parents, self.num_beams, pool.layout, pool.block_size, pool.storage
                )

    def note_parents(self, parents: np.ndarray) -> None:
        """Take the rows that the latest pass was reordered by."""
        columns = (parents % self.num_beams).reshape(-1, self.num_beams).repeat(self.num_beams, 0)
        self._differing = self._differing[parents[:, None], columns] + 1
        rows = np.arange(len(parents))
        self._differing[rows, rows % self.num_beams] = 0
