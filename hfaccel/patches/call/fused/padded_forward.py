"""Stands in for the model's forward during one generate() call, on stock's padded inputs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from hfaccel.engine.engine import Prompts
from hfaccel.engine.sequence import Status
from hfaccel.errors import Unsupported
from hfaccel.guards import Guard
from hfaccel.kernels.runtime import upload
from hfaccel.patches.cache.eligibility import check_cache
from hfaccel.patches.cache.padded_batch import PaddedBatch
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.fused.eligibility import check_forward
from hfaccel.patches.call.fused.multimodal import rope_positions
from hfaccel.patches.compat.outer_call import OuterCall, autocast_on
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.model.examination import Examined, examine
from hfaccel.patches.model.in_flight import state_of
from hfaccel.patches.model.report import Report
from hfaccel.patches.model.state import PatchState
from hfaccel.patches.model.watch import ModelWatch

MAX_VERIFY_TOKENS = 64  # More than these run as prefill, without a graph.


class PaddedForward:
    batch: PaddedBatch  # The one that it last ran.

    def __init__(
        self,
        model: Any,
        state: PatchState,
        examined: Examined,
        prompt_columns: int,
        max_columns: int,
    ) -> None:
        self.model, self.state = model, state
        self.prompt_columns, self.max_columns = prompt_columns, max_columns
        self.examined, self.engine = examined, state.new_engine(examined.executor)
        self.watch: ModelWatch | None = None  # Set if the user's code runs between passes.
        self.path_to_model: str | None = None  # That of the user's callbacks; see `reach`.
        # Set if any write to a weight matters, seen or not: stock would compute all tokens anew.
        self.checksum: bytes | None = None
        self.has_changed = False  # The model is no longer as the call found it.
        self.uses_own_prefill = False  # The prompt has images; see `own_prefill`.
        self.notes: list[str] = []
        self.why_whole_batch: str | None = "beams and drafts need all their rows at once"
        self.fallback_reason: str | None = None  # Why stock had to take over during the call.
        self._left_as: tuple[Any, ...] = ()  # The batch's state after the latest pass.

    @property
    def outer(self) -> OuterCall:
        """Unless it is skipped, it calls the head, and "logits" here are hidden states."""
        return self.examined.outer

    def report(self) -> Report:
        if self.fallback_reason:
            return Report(False, self.fallback_reason)
        if self._left_as:
            self.engine.usage.count_kv(self.batch.kv_cache.budget.peak)
        notes = list(self.notes)
        if self.state.prefix_tree and self.uses_own_prefill:
            notes.append("prefix_cache was not used: the prompt has more than text")
        return self.state.report_on(self.engine.executor, self.engine.usage, notes)

    def start_watching(self, loop_guard: Guard | None = None) -> None:
        guards = [*self.examined.guards, *([loop_guard] if loop_guard else [])]
        self.watch = ModelWatch(self.model, self.engine.executor, guards)

    def for_another_batch(self, prompt_columns: int, max_columns: int) -> "PaddedForward":
        examined = self.examined._replace(executor=self.engine.executor.clone())
        other = PaddedForward(self.model, self.state, examined, prompt_columns, max_columns)
        other.watch = self.watch
        return other

    def is_unsafe(self, cache: PagedCache) -> bool:
        """Whether a graph might now read freed memory. Quick, since the GPU may be waiting."""
        assert self.watch is not None
        executor = self.engine.executor
        if not (executor.embedding_is_lookup and executor.head_is_capturable):
            return self.is_stale(cache, False)  # Those modules are called, with any new hook.
        return self.has_changed or self._cache_has_changed(cache) or self.watch.weights_have_moved()

    def is_stale(self, cache: PagedCache, ran_unwatched_code: bool) -> bool:
        """Whether, on any rank, the model or the cache has changed since the latest pass."""
        is_stale = (
            self.has_changed
            or self._cache_has_changed(cache)
            or self._model_has_changed(cache, ran_unwatched_code)
        )
        return any(self.engine.executor.ranks.gather(is_stale))

    def leave_own_loop(self, cache: PagedCache, use_cache: bool = True) -> None:
        """Prepare for passes that come through the model's own call, after `is_stale`."""
        self.engine.close()
        if not use_cache:
            self.fall_back(cache, "with use_cache=False, a callback changed the model or the ids")
        elif cache.batch and any(x.status is Status.LEFT for x in cache.batch.sequences):
            cache.unpage()  # Rows that left come back as zeros, which no callback can see.

    def accepts(self, args: tuple, kwargs: dict[str, Any], is_beneath_wrappers: bool) -> bool:
        """Follow any change to the model. False if stock has to take the cache over from here."""
        cache, executor = kwargs[CACHE_KEYWORD], self.engine.executor
        if not (self.watch or is_beneath_wrappers):
            return True
        try:
            has_changed = self._model_has_changed(cache, ran_unwatched_code=True)
            if is_beneath_wrappers:
                autocast = autocast_on(executor.device) or executor.dtype
                has_changed |= autocast != executor.compute_dtype
            was_unpaged = cache.batch is None and bool(self._left_as)
            if any(executor.ranks.gather(has_changed or was_unpaged)):
                self._examine_again(cache, is_beneath_wrappers)
            if self.outer.skipped or is_beneath_wrappers:
                check_forward(self.model, self.engine.executor, args, kwargs, is_beneath_wrappers)
            if cache.get_seq_length() >= self.max_columns:
                raise Unsupported("the call went on beyond its max_length")
        except Unsupported as unsupported:
            self.fall_back(cache, str(unsupported))
            return False
        return True

    def count_column(self) -> None:
        """Note a column without padding, whose tokens the engine has computed."""
        self.batch.num_columns += 1
        self.note_columns()

    def note_columns(self) -> None:
        """Remember the batch as it is, so that a callback's change to it shows."""
        self._left_as = (self.batch.sequences, self.batch.num_columns)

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
        mask = host_mask(attention_mask, num_rows, past + query_len)
        positions = np.zeros((num_rows, query_len), np.int64)
        positions += (
            past + np.arange(query_len) if position_ids is None else host_positions(position_ids)
        )
        if inputs_embeds is None and past < self.prompt_columns:
            self.engine.check_ids(inputs.cpu().numpy())

        batch = cache.open(executor, mask[:, :past])
        if not self._left_as or batch is not self.batch:
            batch.kv_cache.budget.renew(self.state.kv_memory or math.inf)
        if past and self._left_as and batch is not self.batch:  # Its tokens' ids are unknown.
            self.engine.close()
        self.batch = batch
        if executor.has_sliding_window:
            batch.mark_gaps(mask)
        mask = mask[:, past:]
        # Two columns: an assistant model catching up with an accepted draft.
        is_draft = query_len <= max(num_kept, 2) and mask.size <= MAX_VERIFY_TOKENS
        is_draft &= not executor.state_groups
        if past and (query_len == 1 or is_draft) and mask.all():
            logits = self.engine.extend(batch.kv_cache, batch.sequences, inputs, positions)
            batch.append(mask)
            self._count_prefill_tokens(mask, past)
            logits = logits[:, -num_kept:]
        else:
            logits = self._prefill(batch, inputs, mask, positions, num_kept)
        self._end_pass(positions)
        return logits

    def own_prefill(
        self, call_model: Callable[..., Any], cache: PagedCache, kwargs: dict[str, Any]
    ) -> Tensor:
        """Run some of the prompt through the model's own forward, and page it once it is whole."""
        dense, executor = cache.unpage(), self.engine.executor
        past = cache.get_seq_length()
        logits = call_model(**kwargs, **{CACHE_KEYWORD: dense}).logits
        self.has_changed |= self.watch is not None and self.watch.has_changed(compare_buffers=True)
        mask = host_mask(kwargs.get("attention_mask"), len(logits), cache.get_seq_length())
        self._count_prefill_tokens(mask[:, past:], past)
        if mask.shape[1] >= self.prompt_columns:
            self.batch = cache.open(executor, mask)
            self.batch.kv_cache.budget.renew(self.state.kv_memory or math.inf)
            self.batch.kv_cache.budget.check(0)
            if executor.has_sliding_window:
                self.batch.mark_gaps(mask)
            self._end_pass(host_positions(kwargs["position_ids"][..., -1:]))
            if type(dense) is DynamicCache and not getattr(dense, "_is_user_defined", False):
                cache.empty_dense(self.model.config)
        return logits

    def extend(self, ids: np.ndarray) -> Tensor:
        """Add one token to every row, at its next position. Returns logits [rows, vocab_size]."""
        batch, engine = self.batch, self.engine
        engine.check_ids(ids)
        inputs = upload(ids[:, None], engine.executor.device)
        logits = engine.extend(batch.kv_cache, batch.sequences, inputs, host_ids=ids[:, None])
        self.count_column()
        return logits[:, 0]

    def _end_pass(self, positions: np.ndarray) -> None:
        sequences = self.batch.sequences
        last = np.broadcast_to(positions[:, -1], len(sequences))
        for sequence, position in zip(sequences, last.tolist(), strict=True):
            sequence.next_position = position + 1
        self.note_columns()

    def _cache_has_changed(self, cache: PagedCache) -> bool:
        batch = self.batch
        is_same = cache.batch is batch and (batch.sequences, batch.num_columns) == self._left_as
        return not is_same or batch.num_columns >= self.max_columns

    def _model_has_changed(self, cache: PagedCache, ran_unwatched_code: bool) -> bool:
        """Ask the watch. Unwatched code is any of the user's that ran outside `ModelWatch.call`."""
        if self.watch is None:
            return False
        if ran_unwatched_code and cache.get_seq_length() >= self.prompt_columns:
            self.engine.close()  # It may edit weights and undo that, unseen by the prefix cache.
        if self.watch.has_changed(compare_buffers=ran_unwatched_code):
            return True
        return self.checksum is not None and self.checksum != self.engine.executor.kv_checksum()

    def _examine_again(self, cache: PagedCache, is_beneath_wrappers: bool) -> None:
        if state_of(self.model) is not self.state:
            raise Unsupported("the model was unpatched during the call")

        def check(examined: Examined) -> None:
            if cache.batch is not None and not cache.batch.suits(examined.executor):
                cache.unpage()
            num_rows = len(self.batch) if self._left_as else None
            check_cache(cache, examined.executor, num_rows, self.max_columns)

        self.engine.close()
        self.has_changed = True
        ranks, usage = self.engine.executor.ranks, self.engine.usage
        self.examined = examine(
            self.state,
            self.model,
            ranks,
            cache.dense,
            check,
            is_beneath_wrappers=is_beneath_wrappers,
        )
        self.engine = self.state.new_engine(self.examined.executor)
        self.engine.usage = usage
        if self.watch:
            self.start_watching()

    def fall_back(self, cache: PagedCache, reason: str) -> None:
        self.engine.close()
        self.has_changed = True
        self.fallback_reason = reason
        cache.forward = None
        if state_of(self.model) is self.state:
            self.state.decline(reason)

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
        if inputs.ndim == 2:
            contents = inputs.cpu().numpy().astype(np.int64, copy=False)
        else:  # Embeddings are compared with the row above, which is where copies are.
            inputs = inputs.to(executor.device)
            contents = (inputs != inputs.roll(1, 0)).flatten(1).any(1).cumsum(0).cpu().numpy()
        originals = np.arange(len(mask))
        if executor.tokens_are_independent:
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
        scheduler.evict_unreadable()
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
            self.engine.usage.prefill_tokens += int(np.maximum(in_prompt - num_cached, 0).sum())


def host_mask(attention_mask: Tensor | None, num_rows: int, num_columns: int) -> np.ndarray:
    mask = np.ones((num_rows, num_columns), bool)
    if attention_mask is not None:
        mask &= attention_mask.cpu().bool().numpy()
    return mask


def host_positions(position_ids: Tensor) -> np.ndarray:
    positions = rope_positions(position_ids.cpu())
    assert positions is not None
    return positions.numpy()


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
