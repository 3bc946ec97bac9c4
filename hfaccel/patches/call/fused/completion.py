"""Completes a returned cache whose rows left early, or gave their blocks to other rows.

Stock goes on feeding a finished row its pad token, so its cache has those columns too. They are
computed before the call returns. Only a cache that is too large to hold waits until it is read.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch

from hfaccel.engine import memory, scheduler
from hfaccel.engine.engine import Engine
from hfaccel.engine.graphs import Graphs
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.errors import Unsupported
from hfaccel.executors.base import Executor
from hfaccel.patches.cache.padded_batch import PaddedBatch
from hfaccel.patches.call.fused.examination import new_executor
from hfaccel.patches.call.fused.passes import Passes
from hfaccel.patches.model.kept import Look
from hfaccel.patches.model.module_copies import copy_modules, without_hooks
from hfaccel.patches.model.state import Options, PatchState


def complete_cache(
    passes: Passes, state: PatchState, options: Options, new_tokens: np.ndarray, may_wait: bool
) -> None:
    """Give the cache the columns of `new_tokens`. If they do not fit, that `may_wait`."""
    batch = passes.forward.batch
    batch.num_columns = passes.forward.prompt_columns + new_tokens.shape[1]
    for sequence, tokens in zip(batch.sequences, new_tokens, strict=True):
        num_known = min(sequence.answer_len, len(tokens))
        sequence.end_request()
        sequence.truncate(sequence.prompt_len + num_known)
        sequence.give(tokens[num_known:])
        sequence.num_outputs = 0
    if not may_wait:
        return _compute(passes.executor, state.graphs, batch)
    if not _lacks_tokens(batch):
        return
    budget = batch.kv_cache.budget
    size = memory.final_bytes(batch.kv_cache, batch.sequences)
    if not options.kv_memory and size - budget.held > memory.SURELY_FREE_BYTES:
        budget.limit = min(budget.limit, budget.held + memory.default_budget(passes.executor, 1))
    if size <= budget.limit:
        with suppress(torch.OutOfMemoryError):  # The call's tokens are worth keeping.
            _compute(passes.executor, state.graphs, batch)
    if _lacks_tokens(batch):
        batch.kv_cache.shrink()
        passes.cache.complete = _computation_for_later(passes, options, batch)


def _lacks_tokens(batch: PaddedBatch) -> bool:
    return any(sequence.num_missing for sequence in batch.sequences)


def _computation_for_later(
    passes: Passes, options: Options, batch: PaddedBatch
) -> Callable[[], None]:
    """Return a function that computes the missing tokens on the model as it is now."""
    executor = passes.executor
    model = copy_modules(passes.model)
    with suppress(Unsupported):  # Another thread has just changed it.
        autocast = None if executor.compute_dtype == executor.dtype else executor.compute_dtype
        executor = new_executor(Look(model), options, executor.ranks, autocast, with_head=True)
    checksum = executor.kv_checksum()

    def complete() -> None:
        is_same_code = all(guard.is_current() for guard in executor.guards)
        if not is_same_code or executor.kv_checksum() != checksum:
            raise RuntimeError(
                f"the model's {'weights have' if is_same_code else 'code has'} changed since"
                " generate() returned this cache, which was too large to hold and has yet to be"
                " computed; read `past_key_values.layers` before the change, or pass fewer rows"
            )
        batch.kv_cache.budget.limit = math.inf  # The caller holds the cache, and wants all of it.
        with without_hooks(model.modules()):
            _compute(executor, Graphs(), batch)

    return complete


@torch.no_grad()
def _compute(executor: Executor, graphs: Graphs, batch: PaddedBatch) -> None:
    """Compute what the sequences lack. After an error, they keep what has been computed."""
    runner = PagedRunner(executor, graphs, None, {})
    runner.memory.kv_cache = batch.kv_cache
    max_tokens = scheduler.MAX_PREFILL_TOKENS
    while incomplete := [x for x in batch.sequences if x.num_missing]:
        engine = Engine(runner)
        engine.scheduler.max_tokens = max_tokens
        try:
            engine.compute(incomplete)
        except BaseException as error:
            for sequence in incomplete:
                sequence.drop_kv(sequence.seq_len)  # Frees what the failed pass reserved.
            if max_tokens == 1 or not isinstance(error, torch.OutOfMemoryError):
                raise
            # Until a pass ends, sliding and recurrent layers hold more than they will keep.
            max_tokens //= 2
            batch.kv_cache.shrink()
