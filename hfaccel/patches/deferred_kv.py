"""Completes a returned cache whose rows left early, or gave their blocks to other rows.

Stock goes on feeding a finished row its pad token, so its cache has those columns too. Where they
are many, they are computed only if the cache is read.
"""

import weakref

import numpy as np
import torch

from hfaccel.engine.continuous.rows import Row
from hfaccel.engine.cuda_graphs import GraphCache
from hfaccel.engine.engine import Engine, Prompts
from hfaccel.errors import Unsupported, warn
from hfaccel.executors.base import Executor
from hfaccel.patches.padded_batch import PaddedBatch
from hfaccel.patches.padded_forward import PaddedForward
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.state import PatchState

MAX_TOKENS_AT_ONCE = 2048  # So few take less time than a few decode steps.


def complete_cache(
    forward: PaddedForward, cache: PagedCache, rows: list[Row], new_tokens: np.ndarray, now: bool
) -> None:
    """Give the cache the columns of `new_tokens`. Unless `now`, it may put that off."""
    batch, executor = forward.batch, forward.engine.executor
    batch.num_columns = forward.prompt_columns + new_tokens.shape[1]
    lacks_prompts = not all(sequence.seq_len for sequence in batch.sequences)
    prompts = _missing_tokens(batch, rows, new_tokens)
    if not len(prompts.positions):
        return
    if now or (len(prompts.positions) <= MAX_TOKENS_AT_ONCE and not forward.state.kv_memory):
        return _compute(executor, batch, prompts)

    model, checksum = weakref.ref(forward.model), executor.kv_checksum()
    state = PatchState(fp8_kv=forward.state.fp8_kv, kv_scales=forward.state.kv_scales)
    ranks, autocast = executor.ranks, executor.compute_dtype

    def complete() -> bool:
        try:
            found = model()
            later = None if found is None else state.new_executor(found, ranks, autocast, True)
        except Unsupported:
            later = None
        if later and later.kv_checksum() == checksum:
            _compute(later, batch, prompts)
            return True
        problem = "the model has changed since generate() returned this cache"
        remedy = "read `past_key_values.layers` before changing it"
        if lacks_prompts:
            raise RuntimeError(f"{problem}, which had no room to keep its rows; {remedy}")
        warn(f"hfaccel: {problem}, so the padding after finished rows is zeros; {remedy}")
        return False

    cache.complete = complete


def _missing_tokens(batch: PaddedBatch, rows: list[Row], new_tokens: np.ndarray) -> Prompts:
    tokens, positions = [], []
    for row, sequence, new in zip(rows, batch.sequences, new_tokens, strict=True):
        given, missing = row.prompt.positions, slice(sequence.seq_len, None)
        tokens.append(np.concatenate([row.prompt.tokens, new])[missing])
        positions.append(np.concatenate([given, given[-1] + 1 + np.arange(len(new))])[missing])
        sequence.next_position, sequence.gaps = int(given[-1]) + 1 + len(new), row.prompt.gaps
    lengths, packed = np.array([len(x) for x in tokens]), np.concatenate(positions)
    return Prompts(np.concatenate(tokens), packed, packed.max(initial=0), lengths, 0 * lengths)


def _compute(executor: Executor, batch: PaddedBatch, prompts: Prompts) -> None:
    lengths = [sequence.seq_len for sequence in batch.sequences]
    batch.kv_cache.budget.limit = np.inf  # The caller holds the cache, and wants all of it.
    try:
        with torch.no_grad():
            Engine(executor, GraphCache()).prefill(batch.kv_cache, batch.sequences, prompts)
    except BaseException:
        for sequence, length in zip(batch.sequences, lengths, strict=True):
            sequence.truncate(length)
        raise
