"""The model's forward on stock's padded inputs: gives each row's tokens to a sequence."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.engine import Engine
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.engine.scoring import compute_all
from hfaccel.engine.sequence import UNKNOWN_ID, Embedded, Request
from hfaccel.engine.usage import Usage
from hfaccel.kernels.runtime import upload
from hfaccel.patches.cache.padded_batch import PaddedBatch
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.fused.labelling import labelled
from hfaccel.patches.call.fused.merging import MergedPrompt
from hfaccel.patches.call.fused.multimodal import HostPositions, host_positions
from hfaccel.patches.call.prompts import host_mask

MAX_VERIFY_TOKENS = 64  # More than these run as prefill, without a graph.
MAX_LABELLED_POSITION = 1 << 30  # The prefix cache's labels have room for no larger one.


class PaddedForward:
    batch: PaddedBatch  # The one that it last ran.

    def __init__(
        self,
        runner: PagedRunner,
        cache: PagedCache,
        usage: Usage,
        kv_memory: int | None,
        prompt_columns: int,
        is_scoring: bool = False,
        keeps_kv: bool = True,
    ) -> None:
        """If it `is_scoring`, it gives every column's output, and no callback follows."""
        self._is_scoring = is_scoring
        self._keeps_kv = keeps_kv
        self.runner = runner
        self.cache = cache
        self.prompt_columns = prompt_columns
        self._kv_memory = kv_memory or math.inf
        self._request = Request(usage)
        self._left_as: tuple[Any, ...] = ()  # The batch's state after the latest pass.

    @property
    def has_run(self) -> bool:
        return bool(self._left_as)

    def cache_has_changed(self) -> bool:
        """Whether somebody else has changed the cache since the latest pass."""
        batch = self.batch
        return (
            self.cache.batch is not batch or (batch.sequences, batch.num_columns) != self._left_as
        )

    def count_columns(self, count: int = 1) -> None:
        """Note columns without padding, whose tokens the engine has computed."""
        self.batch.num_columns += count
        self._left_as = (self.batch.sequences, self.batch.num_columns)

    def open(self, mask: np.ndarray, past: int) -> PaddedBatch:
        """Take the cache's batch, whose first `past` columns of `mask` it has."""
        memory = self.runner.memory
        batch = self.cache.open(self.runner.executor, mask[:, :past])
        if not self.has_run or batch is not self.batch:
            batch.kv_cache.budget.renew(self._kv_memory)
            if past:  # Its tokens' ids are unknown.
                memory.close_prefix_cache()
        if self.runner.executor.has_sliding_window:
            batch.mark_gaps(mask)
        self.batch = batch
        memory.kv_cache = batch.kv_cache
        return batch

    def __call__(
        self,
        input_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        logits_to_keep: int = 1,
        merged: MergedPrompt | None = None,
        **ignored: Any,
    ) -> Tensor:
        """Add columns to the cache. Returns the last ones' logits, [rows, kept, vocab_size]."""
        if merged is None and inputs_embeds is not None:
            merged = MergedPrompt(inputs_embeds)
        inputs = merged.embeds if merged else input_ids
        assert inputs is not None
        runner = self.runner
        num_rows, query_len = inputs.shape[:2]
        past = self.cache.get_seq_length()
        num_kept = min(max(logits_to_keep, 1), query_len)
        mask = host_mask(attention_mask, num_rows, past + query_len)
        shape = (num_rows, query_len)
        positions, axes = (
            HostPositions(np.broadcast_to(past + np.arange(query_len), shape))
            if position_ids is None
            else host_positions(position_ids, shape)
        )
        # Two columns: an assistant model catching up with an accepted draft.
        is_draft = query_len <= max(num_kept, 2) and num_rows * query_len <= MAX_VERIFY_TOKENS
        is_draft &= not runner.executor.state_groups
        is_step = bool(past and (query_len == 1 or is_draft) and mask[:, past:].all())
        is_step &= axes is None and not (
            merged and (merged.deep_features or merged.lookaheads is not None)
        )
        in_prompt = max(self.prompt_columns - past, 0)
        needs_ids = in_prompt or runner.memory.prefix_cache or not is_step
        ids = np.full(shape, UNKNOWN_ID)
        embedded: list[Embedded | None] = [None] * num_rows
        if merged and not is_step:
            ids, embedded = labelled(merged, mask[:, past:], axes, runner.executor)
        elif needs_ids and not merged:
            ids = inputs.cpu().numpy().astype(np.int64, copy=False)
            if in_prompt:
                runner.check_ids(ids)

        batch = self.open(mask, past)
        mask = mask[:, past:]
        if (merged and is_step) or abs(positions).max() >= MAX_LABELLED_POSITION:
            runner.memory.close_prefix_cache()
        elif not (self._is_scoring or any(sequence.seq_len for sequence in batch.sequences)):
            runner.memory.open_prefix_cache()
        usage = self._request.usage
        if is_step:
            logits = self._step(inputs, ids, positions)[:, -num_kept:]
            usage.prefill_tokens += int(mask[:, :in_prompt].sum())
        else:
            runner.max_position = int((positions if axes is None else axes).max())
            logits = self._prefill(embedded, ids, mask, positions, num_kept, in_prompt)
        batch.append(mask)
        self.count_columns(0)
        return logits

    def extend(self, ids: np.ndarray) -> Tensor:
        """Add one token to every row, at its next position. Returns logits [rows, vocab_size]."""
        self.runner.check_ids(ids)
        logits = self._step(upload(ids[:, None], self.runner.device), ids[:, None], None)
        self.count_columns()
        return logits[:, 0]

    def page_prompt(self, mask: np.ndarray, position_ids: Tensor) -> None:
        """Take a prompt that the model's own forward has computed into the dense cache."""
        batch = self.open(mask, mask.shape[1])
        batch.kv_cache.budget.check(0)
        last = host_positions(position_ids[..., -1:], (len(batch), 1)).positions[:, 0]
        for sequence, position in zip(batch.sequences, last.tolist(), strict=True):
            sequence.positions = np.full(sequence.seq_len, position)  # Only the last is read.
        self.count_columns(0)

    def _step(self, inputs: Tensor, ids: np.ndarray, positions: np.ndarray | None) -> Tensor:
        sequences = self.batch.sequences
        for row, sequence in enumerate(sequences):
            sequence.request = self._request
            sequence.give(ids[row], None if positions is None else positions[row])
        return Engine(self.runner).extend(sequences, inputs)

    def _prefill(
        self,
        embedded: list[Embedded | None],
        ids: np.ndarray,
        mask: np.ndarray,
        positions: np.ndarray,
        num_kept: int,
        in_prompt: int,
    ) -> Tensor:
        """Compute each distinct row once, without its padding. Its copies share its blocks."""
        batch = self.batch
        executor = self.runner.executor
        memory = self.runner.memory
        originals = np.arange(len(mask))
        if executor.tokens_are_independent and len(mask) > 1:
            originals = _first_equal_rows(batch, ids, mask, positions)
        distinct, copies = np.unique(originals, return_inverse=True)
        kept = mask[distinct, -num_kept:]

        sequences = [batch.sequences[row] for row in distinct.tolist()]
        for row, sequence, count in zip(distinct, sequences, kept.sum(1).tolist(), strict=True):
            own = mask[row]
            sequence.request = self._request
            sequence.num_outputs = count
            if given := embedded[row]:
                sequence.embedded = given.moved(len(sequence.ids))
            sequence.give(ids[row, own], positions[row, own])
        engine = Engine(self.runner)
        # An earlier past has to survive, in case a later chunk fails.
        engine.scheduler.evicts = is_first = not any(x.seq_len for x in sequences)
        has_labels = abs(positions).max() < MAX_LABELLED_POSITION
        may_share = is_first and has_labels and executor.supports_prefix_caching
        if self._is_scoring and may_share and not executor.state_groups and mask.any():
            filled = [sequence for sequence in sequences if sequence.ids]
            states = memory.kept_states()
            packed: Tensor | None = compute_all(self.runner, filled, states, self._keeps_kv)
        else:
            with memory.trusting_weights(is_first):
                packed = engine.compute(sequences)
        self._request.usage.prefill_tokens -= int(mask[distinct, in_prompt:].sum())
        for sequence in sequences:
            sequence.embedded = None
        batch.select(originals)
        memory.evict(batch.sequences)
        memory.shrink_sliding_pools()

        hidden_states = self._padded(packed, kept)
        if len(distinct) == len(originals):
            return executor.compute_logits(hidden_states)
        if executor.head_is_observed:
            return executor.compute_logits(hidden_states[upload(copies, hidden_states.device)])
        logits = executor.compute_logits(hidden_states)
        return logits[upload(copies, logits.device)]

    def _padded(self, packed: Tensor | None, mask: np.ndarray) -> Tensor:
        """Spread packed hidden states over the places that `mask` keeps, with zeros between."""
        if packed is None:
            executor = self.runner.executor
            spec = executor.cache_groups[-1].spec
            packed = torch.zeros(0, executor.output_size, dtype=spec.dtype, device=spec.device)
        if mask.all():
            return packed.unflatten(0, mask.shape)
        padded = packed.new_zeros(mask.size, packed.shape[1])
        padded.index_copy_(0, upload(np.flatnonzero(mask), packed.device), packed)
        return padded.unflatten(0, mask.shape)


def _first_equal_rows(batch: PaddedBatch, *arrays: np.ndarray) -> np.ndarray:
    """For each row, find the first row that has the same past and equals it in every array."""
    first_rows: dict[tuple[Any, ...], int] = {}
    originals: list[int] = []
    for sequence, *parts in zip(batch.sequences, batch.mask, *arrays, strict=True):
        blocks = (tuple(table.blocks) for table in sequence.block_tables)
        key = (*blocks, *(part.tobytes() for part in parts))
        originals.append(first_rows.setdefault(key, len(originals)))
    return np.array(originals)
