"""Stands in for the model's forward during one generate() call, on stock's padded inputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.engine import Prompts
from hfaccel.executors.base import Executor
from hfaccel.kernels.runtime import upload
from hfaccel.patches.compat.outer_call import OuterCall
from hfaccel.patches.padded_batch import PaddedBatch
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.report import Report
from hfaccel.patches.state import PatchState

MAX_VERIFY_TOKENS = 64  # More than these run as prefill, without a graph.


class PaddedForward:
    def __init__(
        self,
        model: Any,
        state: PatchState,
        executor: Executor,
        prompt_columns: int,
        outer: OuterCall,
    ) -> None:
        self.model, self.state, self.prompt_columns = model, state, prompt_columns
        self.engine = state.new_engine(executor)
        # Unless it is skipped, it calls the head, and "logits" here are hidden states.
        self.outer = outer
        self.prefill_tokens = 0
        self.fallback_reason: str | None = None  # Why a wrapper's forward had to be left to stock.

    def use(self, executor: Executor) -> None:
        """Go on with another executor of the same model."""
        engine = self.state.new_engine(executor)
        self.engine.close()
        engine.runner.has_replayed = self.engine.runner.has_replayed
        self.engine = engine

    def report(self) -> Report:
        backend, replayed = self.engine.executor.backend, self.engine.runner.has_replayed
        return Report(True, None, backend, replayed, self.prefill_tokens)

    def __call__(
        self,
        cache: PagedCache,
        input_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        logits_to_keep: int = 1,
        **ignored: Any,
    ) -> Tensor:
        """Add columns to the cache. Returns the last ones' logits, [rows, kept, vocab_size]."""
        inputs, executor = (
            input_ids if inputs_embeds is None else inputs_embeds,
            self.engine.executor,
        )
        assert inputs is not None
        (num_rows, query_len), past = inputs.shape[:2], cache.get_seq_length()
        num_kept = min(max(logits_to_keep, 1), query_len)
        mask = np.ones((num_rows, past + query_len), bool)
        if attention_mask is not None:
            mask &= attention_mask.cpu().bool().numpy()
        positions = np.zeros((num_rows, query_len), np.int64)
        positions += (
            past + np.arange(query_len) if position_ids is None else position_ids.cpu().numpy()
        )
        if inputs_embeds is None and past < self.prompt_columns:
            self.engine.check_ids(inputs.cpu().numpy())

        batch = cache.open(executor.cache_groups, mask[:, :past], executor.dtype)
        if executor.has_sliding_window:
            batch.mark_gaps(mask)
        mask = mask[:, past:]
        # Two columns: an assistant model catching up with an accepted draft.
        is_draft = query_len <= max(num_kept, 2) and mask.size <= MAX_VERIFY_TOKENS
        if past and (query_len == 1 or is_draft) and mask.all():
            logits = self.engine.extend(batch.kv_cache, batch.sequences, inputs, positions)
            batch.append(mask)
            self._count_prefill_tokens(mask, past)
            logits = logits[:, -num_kept:]
        else:
            logits = self._prefill(batch, inputs, mask, positions, num_kept)
        for sequence, position in zip(batch.sequences, positions[:, -1].tolist(), strict=True):
            sequence.next_position = position + 1
        return logits

    def extend(self, cache: PagedCache, ids: np.ndarray) -> Tensor:
        """Add one token to every row, at its next position. Returns logits [rows, vocab_size]."""
        batch, engine = cache.batch, self.engine
        assert batch is not None
        engine.check_ids(ids)
        inputs = upload(ids[:, None], engine.executor.device)
        logits = engine.extend(batch.kv_cache, batch.sequences, inputs, host_ids=ids[:, None])
        batch.num_columns += 1
        return logits[:, 0]

    def _prefill(
        self,
        batch: PaddedBatch,
        inputs: Tensor,
        mask: np.ndarray,
        positions: np.ndarray,
        num_kept: int,
    ) -> Tensor:
        """Compute each distinct row once, without its padding. Its copies share its blocks."""
        engine, executor = self.engine, self.engine.executor
        if inputs.ndim == 2 and not executor.embedding_is_observed:
            contents = inputs.cpu().numpy().astype(np.int64, copy=False)
        else:  # Embeddings are compared with the row above, which is where copies are.
            inputs = inputs.to(executor.device)
            inputs = executor.embed(inputs) if inputs.ndim == 2 else inputs
            contents = (inputs != inputs.roll(1, 0)).flatten(1).any(1).cumsum(0).cpu().numpy()
        originals = _first_equal_rows(batch, contents, mask, positions)
        distinct, copies = np.unique(originals, return_inverse=True)

        computed = mask[distinct]
        rows, columns = np.nonzero(computed)
        rows = distinct[rows]
        tokens: np.ndarray | Tensor
        if inputs.ndim == 2:
            tokens = contents[rows, columns]
        else:
            tokens = inputs[tuple(upload(np.stack([rows, columns]), executor.device))]
        kept = computed[:, -num_kept:]
        prompts = Prompts(
            tokens, positions[rows, columns], int(positions.max()), computed.sum(1), kept.sum(1)
        )
        sequences = [batch.sequences[row] for row in distinct.tolist()]
        packed, num_cached = engine.prefill(batch.kv_cache, sequences, prompts)
        self._count_prefill_tokens(computed, batch.num_columns, num_cached)
        batch.select(originals)
        batch.append(mask)
        scheduler = engine.scheduler(batch.kv_cache, batch.sequences)
        scheduler.evict_outside_windows()
        scheduler.shrink_sliding_pools()

        hidden_states = self._padded(packed, kept)
        if len(distinct) == len(originals):
            return executor.compute_logits(hidden_states)
        copy_index = upload(copies, hidden_states.device)
        if executor.head_is_observed:
            return executor.compute_logits(hidden_states[copy_index])
        return executor.compute_logits(hidden_states)[copy_index]

    def _padded(self, packed: Tensor | None, mask: np.ndarray) -> Tensor:
        """Spread packed hidden states over the places that `mask` keeps, with zeros between."""
        if packed is None:
            executor = self.engine.executor
            spec = executor.cache_groups[-1].spec
            packed = torch.zeros(0, executor.hidden_size, dtype=spec.dtype, device=spec.device)
        if mask.all():
            return packed.unflatten(0, mask.shape)
        padded = packed.new_zeros(mask.size, packed.shape[1])
        padded.index_copy_(0, upload(np.flatnonzero(mask), packed.device), packed)
        return padded.unflatten(0, mask.shape)

    def _count_prefill_tokens(
        self, mask: np.ndarray, past: int, num_cached: np.ndarray | int = 0
    ) -> None:
        if past < self.prompt_columns:
            in_prompt = mask[:, : self.prompt_columns - past].sum(1)
            self.prefill_tokens += int(np.maximum(in_prompt - num_cached, 0).sum())


def _first_equal_rows(batch: PaddedBatch, *arrays: np.ndarray) -> np.ndarray:
    """For each row, find the first row that has the same past and equals it in every array."""
    first_rows: dict[tuple[Any, ...], int] = {}
    originals = []
    for row, (sequence, *parts) in enumerate(
        zip(batch.sequences, batch.mask, *arrays, strict=True)
    ):
        blocks = (tuple(table.blocks) for table in sequence.block_tables)
        key = (*blocks, *(part.tobytes() for part in parts))
        originals.append(first_rows.setdefault(key, row))
    return np.array(originals)
