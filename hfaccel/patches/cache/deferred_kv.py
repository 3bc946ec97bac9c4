"""Completes a returned cache whose rows left early, or gave their blocks to other rows.

Stock goes on feeding a finished row its pad token, so its cache has those columns too. They are
computed before the call returns. Only a cache that is too large to hold waits until it is read.
"""

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from hfaccel.cache.kv_cache import KVCache
from hfaccel.engine import memory
from hfaccel.engine import paged_blocks as scheduler
from hfaccel.engine.engine import Engine, Prompts
from hfaccel.engine.request import Prompt, Row
from hfaccel.engine.sequence import Sequence
from hfaccel.engine.step_graph import GraphCache
from hfaccel.errors import Unsupported
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.fused.padded_forward import PaddedForward
from hfaccel.patches.model.module_copies import snapshot, without_hooks


class _Incomplete(NamedTuple):
    """A sequence, with all the tokens that it should have."""

    sequence: Sequence
    prompt: Prompt
    new_tokens: np.ndarray

    @property
    def final_len(self) -> int:
        return len(self.prompt.tokens) + len(self.new_tokens)

    @property
    def num_missing(self) -> int:
        return self.final_len - self.sequence.seq_len

    def missing(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and the positions of the next tokens that the sequence lacks."""
        given = self.prompt.positions
        tokens = np.concatenate([self.prompt.tokens, self.new_tokens])
        positions = np.concatenate([given, given[-1] + 1 + np.arange(len(self.new_tokens))])
        part = slice(self.sequence.seq_len, self.sequence.seq_len + count)
        return tokens[part], positions[part]


def complete_cache(
    forward: PaddedForward,
    cache: PagedCache,
    rows: list[Row],
    new_tokens: np.ndarray,
    may_wait: bool,
) -> None:
    """Give the cache the columns of `new_tokens`. If they do not fit, that `may_wait`."""
    batch = forward.batch
    kv_cache = batch.kv_cache
    executor = forward.engine.executor
    batch.num_columns = forward.prompt_columns + new_tokens.shape[1]
    prompts = (row.prompt for row in rows)
    wanted = [_Incomplete(*x) for x in zip(batch.sequences, prompts, new_tokens, strict=True)]
    for sequence, prompt, new in wanted:
        sequence.next_position = int(prompt.positions[-1]) + 1 + len(new)
    queue = deque(row for row in wanted if row.num_missing)
    if not queue:
        return
    engine = Engine(executor, forward.state.graphs)
    if not may_wait:
        return _compute(engine, kv_cache, queue)

    budget = kv_cache.budget
    size = memory.final_bytes(kv_cache, batch.sequences, [row.final_len for row in wanted])
    if not forward.state.kv_memory and size - budget.held > memory.SURELY_FREE_BYTES:
        budget.limit = min(budget.limit, budget.held + memory.default_budget(executor, 1))
    if size <= budget.limit:
        with suppress(torch.OutOfMemoryError):  # The call's tokens are worth keeping.
            _compute(engine, kv_cache, queue)
    if queue:
        kv_cache.shrink()
        cache.complete = _computation_for_later(forward, kv_cache, queue)


def _computation_for_later(
    forward: PaddedForward, kv_cache: KVCache, queue: deque[_Incomplete]
) -> Callable[[], None]:
    """Return a function that computes the missing tokens on the model as it is now."""
    executor = forward.engine.executor
    model = snapshot(forward.model)
    with suppress(Unsupported):  # Another thread has just changed it.
        autocast = None if executor.compute_dtype == executor.dtype else executor.compute_dtype
        executor = forward.state.new_executor(model, executor.ranks, autocast, with_head=True)
    checksum = executor.kv_checksum()

    def complete() -> None:
        is_same_code = all(guard.is_current() for guard in executor.guards)
        if not is_same_code or executor.kv_checksum() != checksum:
            raise RuntimeError(
                f"the model's {'weights have' if is_same_code else 'code has'} changed since"
                " generate() returned this cache, which was too large to hold and has yet to be"
                " computed; read `past_key_values.layers` before the change, or pass fewer rows"
            )
        kv_cache.budget.limit = math.inf  # The caller holds the cache, and wants all of it.
        with without_hooks(model.modules()):
            _compute(Engine(executor, GraphCache()), kv_cache, queue)

    return complete


@torch.no_grad()
def _compute(engine: Engine, kv_cache: KVCache, queue: deque[_Incomplete]) -> None:
    """Empty the queue, a pass at a time. After an error, it has what is still missing."""
    max_tokens = scheduler.MAX_PREFILL_TOKENS
    while queue:
        try:
            _run_pass(engine, kv_cache, queue, max_tokens)
        except torch.OutOfMemoryError:
            if max_tokens == 1:
                raise
            # Until a pass ends, sliding and recurrent layers hold more than they will keep.
            max_tokens //= 2
            kv_cache.shrink()
        while queue and not queue[0].num_missing:
            queue.popleft()


def _run_pass(
    engine: Engine, kv_cache: KVCache, queue: deque[_Incomplete], max_tokens: int
) -> None:
    sequences: list[Sequence] = []
    parts = []
    for row in queue:
        if sequences and row.num_missing > max_tokens:
            break
        row.sequence.gaps = row.prompt.gaps
        sequences.append(row.sequence)
        parts.append(row.missing(max_tokens))
        max_tokens -= row.num_missing
    tokens, positions = map(np.concatenate, zip(*parts, strict=True))
    lengths = np.array([len(ids) for ids, _ in parts])
    next_positions = [sequence.next_position for sequence in sequences]
    try:
        prompts = Prompts(tokens, positions, positions.max(initial=0), lengths, 0 * lengths)
        engine.prefill(kv_cache, sequences, prompts)
        engine.scheduler(kv_cache, sequences).evict_unreadable()
    finally:
        for sequence, position in zip(sequences, next_positions, strict=True):
            sequence.truncate(sequence.seq_len)  # Frees what a failed pass reserved.
            sequence.next_position = position
