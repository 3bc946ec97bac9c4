"""Extends sequences by tokens that the caller gives: a prompt, a draft or a beam's choice."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.kv_cache import KVCache
from hfaccel.cache.prefix_tree import PrefixTree, labels_of
from hfaccel.engine.paged_blocks import Scheduler, Step
from hfaccel.engine.paged_runner import ModelRunner
from hfaccel.engine.prefix_cache import PrefixCache
from hfaccel.engine.sequence import Sequence, Status
from hfaccel.engine.step_graph import GraphCache
from hfaccel.engine.usage import Usage
from hfaccel.executors.base import Executor
from hfaccel.kernels.runtime import joined_ranges, upload


class Prompts(NamedTuple):
    """New tokens for some sequences, packed one sequence after another."""

    tokens: np.ndarray | Tensor  # Ids on the host, or embeddings [tokens, hidden_size].
    positions: np.ndarray
    max_position: int  # In the caller's whole batch, for RoPE that depends on it.
    lengths: np.ndarray  # [sequences] May be 0.
    num_outputs: np.ndarray  # [sequences] Hidden states are wanted for so many last tokens.


class Engine:
    """Runs sequences on one executor, for one `generate()` call."""

    def __init__(
        self, executor: Executor, graph_cache: GraphCache, prefix_tree: PrefixTree | None = None
    ) -> None:
        self.executor, self.runner = executor, ModelRunner(executor, graph_cache)
        self.usage = Usage()
        self.prefix_cache: PrefixCache | None = None  # Set while every cached token's id is known.
        self._prefix_tree = prefix_tree if executor.supports_prefix_caching else None

    def scheduler(self, kv_cache: KVCache, sequences: list[Sequence]) -> Scheduler:
        return Scheduler(kv_cache, sequences, self.prefix_cache)

    def prefill(
        self, kv_cache: KVCache, sequences: list[Sequence], prompts: Prompts
    ) -> tuple[Tensor | None, np.ndarray]:
        """Compute the prompts' KV.

        Returns the wanted hidden states, packed, and how many tokens of each prompt came from the
        prefix cache.
        """
        ids = prompts.tokens if isinstance(prompts.tokens, np.ndarray) else None
        is_first = not any(sequence.seq_len for sequence in sequences)
        self.update_prefix_cache(ids is not None, prompts.positions, is_first)
        scheduler, device = self.scheduler(kv_cache, sequences), self.executor.device
        ends = prompts.lengths.cumsum()
        final_lens = np.array([sequence.seq_len for sequence in sequences]) + prompts.lengths
        # Per packed token, its place among the outputs; negative if it is not wanted.
        from_end = np.arange(ends[-1]) - ends.repeat(prompts.lengths)
        places = prompts.num_outputs.cumsum().repeat(prompts.lengths) + from_end
        places[-from_end > prompts.num_outputs.repeat(prompts.lengths)] = -1
        outputs: list[tuple[np.ndarray, Tensor]] = []

        def compute(rows: list[int]) -> None:
            missing = {row: int(final_lens[row]) - sequences[row].seq_len for row in rows}
            missing = {row: count for row, count in missing.items() if count}
            for batch in scheduler.schedule_prefill(missing, self.executor.tokens_are_independent):
                left = final_lens[batch.rows] - [x.seq_len for x in batch.sequences]
                index = joined_ranges(ends[batch.rows] - left, batch.query_lens)
                if ids is None:
                    assert isinstance(prompts.tokens, Tensor)
                    inputs = prompts.tokens[upload(index, device)]
                else:
                    inputs = upload(ids[index], device)
                wanted = np.flatnonzero(places[index] >= 0)
                hidden_states = self.runner.run_prefill(
                    batch, inputs, prompts.positions[index], prompts.max_position, wanted
                )
                outputs.append((places[index[wanted]], hidden_states))
                scheduler.advance(Step(batch, 0))
                if is_first:  # An earlier past has to survive, in case a later chunk fails.
                    scheduler.evict_unreadable()

        if self.prefix_cache and ids is not None:
            labels = labels_of(ids, prompts.positions)
            for sequence, own in zip(sequences, np.split(labels, ends[:-1]), strict=True):
                sequence.labels += own.tobytes()
        if self.prefix_cache and is_first:
            limits = prompts.lengths - prompts.num_outputs
            num_cached = self.prefix_cache.prefill(sequences, limits, compute)
        else:
            num_cached = np.zeros(len(sequences), np.int64)
            compute(list(range(len(sequences))))
        return _in_order(outputs), num_cached

    def extend(
        self,
        kv_cache: KVCache,
        sequences: list[Sequence],
        inputs: Tensor,
        positions: np.ndarray | None = None,
        host_ids: np.ndarray | None = None,
    ) -> Tensor:
        """Add a few tokens to every sequence. Returns logits [sequences, tokens, vocab_size].

        `inputs` are ids [sequences, tokens] or their embeddings. `host_ids` saves reading them.
        """
        if positions is not None:
            self.update_prefix_cache(inputs.ndim == 2, positions, is_first=False)
            for sequence, position in zip(sequences, positions[:, 0].tolist(), strict=True):
                sequence.next_position = position
        scheduler = self.scheduler(kv_cache, sequences)
        step = scheduler.schedule(query_len=inputs.shape[1])
        logits = self.run_step(step, inputs, positions)
        if self.prefix_cache and host_ids is None:
            host_ids = inputs.cpu().numpy()
        self.advance(scheduler, step, host_ids, positions)
        return logits

    def run_step(self, step: Step, inputs: Tensor, positions: np.ndarray | None = None) -> Tensor:
        """See `ModelRunner.run_step`."""
        logits = self.runner.run_step(step, inputs, positions)
        self.usage.count_step(len(step.batch.rows), self.runner.is_replaying)
        return logits

    def advance(
        self,
        scheduler: Scheduler,
        step: Step,
        ids: np.ndarray | None,
        positions: np.ndarray | None = None,
    ) -> None:
        """Accept a step that has run. `ids` [all rows, tokens] are for the prefix cache."""
        if self.prefix_cache and ids is not None:
            sequences = step.batch.sequences
            if positions is None:
                positions = np.array([[sequence.next_position] for sequence in sequences])
            labels = labels_of(ids[step.batch.rows], positions)
            for sequence, own in zip(sequences, labels, strict=True):
                if sequence.status is Status.RUNNING:
                    sequence.labels += own.tobytes()
        scheduler.advance(step)

    def max_scheduled_steps(self, tokens_left: float) -> float:
        return 1 if self.executor.rope_depends_on_length else tokens_left

    def check_ids(self, ids: np.ndarray) -> None:
        vocab_size = self.executor.vocab_size
        outside = ids[(ids < 0) | (ids >= vocab_size)]
        if len(outside):
            raise IndexError(
                f"token id {outside[0]} is out of range: the vocabulary has {vocab_size} tokens"
            )

    def close(self) -> None:
        """Stop using the prefix cache."""
        if self.prefix_cache:
            self.prefix_cache.close()
        self.prefix_cache = None

    def update_prefix_cache(self, has_ids: bool, positions: np.ndarray, is_first: bool) -> None:
        """Use the prefix tree only for KV that this call made, from ids that labels can hold."""
        if self._prefix_tree is None:
            return
        if not has_ids or abs(positions).max(initial=0) >= 1 << 30:
            self.close()
        elif is_first:
            self.close()
            self.prefix_cache = PrefixCache(self._prefix_tree, self.executor)


def _in_order(outputs: list[tuple[np.ndarray, Tensor]]) -> Tensor | None:
    """Join the chunks' hidden states by their places. None if nothing was computed."""
    if not outputs:
        return None
    places, parts = zip(*outputs, strict=True)
    joined, order = torch.cat(parts) if len(parts) > 1 else parts[0], np.concatenate(places)
    is_sorted = (order[1:] > order[:-1]).all()
    return joined if is_sorted else joined[upload(order.argsort(), joined.device)]
