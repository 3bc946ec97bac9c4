"""A greedy or sampled call on the fused executor: its rows in step, or each by itself."""

import functools
import math
from typing import Any

import numpy as np
from torch import Tensor

from hfaccel.engine import drafts, memory, scheduler
from hfaccel.engine.batch_steps import ScheduledSteps
from hfaccel.engine.free_loop import ContinuousLoop
from hfaccel.engine.in_step import DecodeLoop, Steps
from hfaccel.engine.request import Prompt, Row
from hfaccel.engine.shared import SharedSteps
from hfaccel.engine.speculative_steps import SpeculativeSteps
from hfaccel.patches.cache.deferred_kv import complete_cache
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.fused.callbacks import PagedRequest
from hfaccel.patches.call.fused.padded_forward import PaddedForward, host_mask
from hfaccel.patches.call.fused.passes import finish_pass
from hfaccel.patches.call.plan import why_in_step
from hfaccel.patches.call.stock_steps import StockSteps, finish_as_stock
from hfaccel.patches.compat.stock_code import has_own_steps
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.modes.independent_rows import (
    IndependentRows,
    fetch_rows,
    join_worker,
    prompts_of,
    waiting_loop,
)


def generate_text(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    cache_is_kept: bool,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Stand in for stock's `_sample`."""
    config, cache = generation_config, model_kwargs[CACHE_KEYWORD]
    forward, steps = cache.forward, StockSteps(model, model_kwargs)
    request = PagedRequest(
        forward, cache, input_ids, logits_processor, stopping_criteria, config, streamer
    )
    if (sequences := TextCall(request, model_kwargs, cache_is_kept).run()) is None:
        sequences = request.sequences()
        if request.tokens_left > 0 and request.unfinished.any():
            forward.leave_own_loop(cache, config.use_cache)
            steps.catch_up(request.num_generated, config.use_cache)
            if request.embeds is not None:
                steps.finish_pass = functools.partial(finish_pass, forward, model, request.embeds)
            callbacks = (logits_processor, stopping_criteria)
            sequences = finish_as_stock(steps, request, sequences, *callbacks)
    if streamer is not None:  # Its reader may ask as soon as the stream ends.
        forward.state.latest.report = forward.report()
    return request.finish(sequences, cache)


class TextCall:
    def __init__(self, request: PagedRequest, kwargs: dict[str, Any], cache_is_kept: bool) -> None:
        self.request, self.kwargs, self.cache_is_kept = request, kwargs, cache_is_kept
        self.forward: PaddedForward = request.forward
        self.cache: PagedCache = request.cache
        self.state, self.engine = self.forward.state, self.forward.engine
        self.executor, self.num_rows = self.engine.executor, len(request.input_ids)

    def run(self) -> Tensor | None:
        """Generate. Returns the sequences, or None if the request has them."""
        forward, state, request = self.forward, self.state, self.request
        fixed = self._why_batch_is_fixed()
        in_step = fixed or why_in_step(request, self.executor.vocab_size)
        if forward.watch and not in_step:
            in_step = "a callback or a hook of yours may change the model; leave it out"
        not_queued = fixed or self._why_prompts_cannot_wait()
        forward.why_whole_batch = in_step or not_queued

        if state.batch_threads and not_queued:
            forward.notes.append(f"batch_threads was not used: {not_queued}")
        elif state.batch_threads and in_step:
            self._share_in_step()
            return None
        elif state.batch_threads:
            return self._run_apart(is_shared=True)
        if not forward.why_whole_batch and (budget := self._budget_if_exceeded()):
            return self._run_apart(budget=budget)
        costs = None if in_step or request.processors else self._draft_costs()
        may_draft = costs is not None and self.num_rows <= costs.max_rows
        # In step, rows cannot leave a cache that is kept.
        may_leave = self.num_rows > 1 and request.stopping.pad_token_id is not None
        if may_draft or (not in_step and may_leave and self.cache_is_kept):
            return self._run_apart()
        self._run_in_step()
        return None

    def _why_batch_is_fixed(self) -> str | None:
        """Name what needs stock's very passes or stock's cache, with its remedy."""
        executor, cache = self.executor, self.cache
        if executor.ranks.are_several:
            return "the model is split over ranks"
        if executor.runs_user_code:
            return "a hook or a module of yours is shown every row at every step; remove it"
        if executor.rope_depends_on_length:
            return "this kind of RoPE depends on the batch's longest row"
        if self.request.config.is_assistant:
            return "the model is an assistant"
        is_given = getattr(cache, "_is_user_defined", False) or cache.get_seq_length()
        if is_given or getattr(cache.dense, "_is_user_defined", False):
            return "`past_key_values` has to be filled; leave it out"
        if self.cache_is_kept and cache.dense.is_compileable:
            return "a static cache is returned; leave `cache_implementation` out"
        return None

    def _why_prompts_cannot_wait(self) -> str | None:
        if self.forward.uses_own_prefill or self.kwargs.get("inputs_embeds") is not None:
            return "images and `inputs_embeds` cannot be computed again; pass fewer rows"
        if has_own_steps(self.forward.model):
            return "the model has a `_prefill` of yours; remove it"
        return None

    def _budget_if_exceeded(self) -> int | None:
        """Return the budget, unless all rows are sure to fit in it at once."""
        request, forward = self.request, self.forward
        evicts = any(self.cache.is_sliding)
        final_lens = np.full(self.num_rows, forward.prompt_columns + request.tokens_left)
        is_many = self.num_rows > scheduler.MAX_RUNNING_ROWS
        limit = self.state.kv_memory or memory.SURELY_FREE_BYTES
        if not (self.num_rows > 1 or self.state.kv_memory):
            return None
        if not is_many and memory.most_bytes(self.executor, final_lens, evicts) <= limit:
            return None
        prompt_lens = self._mask().sum(1)
        budget = self.state.kv_budget(self.executor, self.num_rows)
        memory.check_one_row(self.executor, int(prompt_lens.max()), budget)
        # A lone row gains nothing from waiting, except that its prompt can be cut finer.
        final_lens = prompt_lens + (request.tokens_left if self.num_rows > 1 else 0)
        exceeds = is_many or memory.most_bytes(self.executor, final_lens, evicts) > budget
        return budget if exceeds else None

    def _draft_costs(self) -> drafts.DraftCosts | None:
        speculates = self.state.speculate and self.request.tokens_left > 2
        return drafts.draft_costs(self.executor) if speculates else None

    def _run_in_step(self) -> None:
        request, forward, config = self.request, self.forward, self.request.config
        # An assistant's drafts are too short for a wasted step to pay. Ranks agree on changes.
        must_wait = config.is_assistant or (forward.watch and self.executor.ranks.are_several)
        logits, why_rows_stay = self._prefill(), self._why_rows_stay()
        steps: Steps
        steps = scheduled = ScheduledSteps(
            forward.engine,
            request.sampler,
            forward.batch.kv_cache,
            forward.batch.sequences,
            may_run_ahead=not must_wait,
            rows_may_leave=request.stopping.pad_token_id is not None and not why_rows_stay,
        )
        may_draft = not (forward.has_changed or forward.path_to_model)
        costs = self._draft_costs() if may_draft else None
        if costs and self.num_rows == 1 and not config.is_assistant:
            steps = SpeculativeSteps(scheduled, request.input_ids[0].cpu().numpy(), costs)
        DecodeLoop(steps, request.sampler, request).run(logits)
        if not scheduled.rows_leave and scheduled.has_finished_rows:
            cause = why_rows_stay or self._why_batch_is_fixed()
            forward.notes.append(f"finished rows kept running: {cause}")

    def _why_rows_stay(self) -> str | None:
        if self.cache_is_kept and not self.request.why_rows_stay():
            return f"the cache is kept, and {self.forward.why_whole_batch}"
        return self.request.why_rows_stay()

    def _run_apart(self, budget: float | None = None, is_shared: bool = False) -> Tensor:
        """Run in waves within `budget`, or on the shared worker, or else all rows at once."""
        forward, device = self.forward, self.request.sampler.device
        prompts = self._prompts(are_computed_later=is_shared or budget is not None)
        apart = IndependentRows(forward, self.request, prompts)
        if is_shared or budget is not None:
            self._open_empty_batch()
            for row in apart.rows:
                row.keeps_blocks = self.cache_is_kept
        if is_shared:
            apart.run_shared()
        elif budget is None:
            logits, batch = self._prefill(), forward.batch
            for row, sequence in zip(apart.rows, batch.sequences, strict=True):
                row.sequence = sequence
            loop = ContinuousLoop(
                self.engine,
                batch.kv_cache,
                device,
                speculate=self.state.speculate,
                keeps_blocks=True,
            )
            apart.run(loop, logits)
        else:
            batch = forward.batch
            max_len = int(max(len(x.tokens) for x in prompts) + self.request.tokens_left)
            speculate = self.state.speculate
            apart.run(waiting_loop(self.engine, device, budget, max_len, speculate, batch.kv_cache))
            batch.sequences = [row.sequence for row in apart.rows]
            if self.cache_is_kept and not any(x.seq_len for x in batch.sequences):
                self.cache.drop_blocks()  # They suit the longest answer that there might have been.
                self._open_empty_batch()
        new_tokens = apart.new_tokens()
        if self.cache_is_kept:
            complete_cache(forward, self.cache, apart.rows, new_tokens[:, :-1], may_wait=True)
        return apart.sequences(new_tokens)

    def _share_in_step(self) -> None:
        """Call the callbacks in this thread, on logits from the shared worker."""
        request, forward, usage = self.request, self.forward, self.engine.usage
        prompts = self._prompts(are_computed_later=True)
        rows = [Row(prompt, None, usage, index=index) for index, prompt in enumerate(prompts)]
        may_leave = request.stopping.pad_token_id is not None and not self._why_rows_stay()
        steps = SharedSteps(rows, request.sampler, may_leave)
        self._open_empty_batch()
        with join_worker(forward, request.sampler.device, rows) as steps.worker:
            DecodeLoop(steps, request.sampler, request).run(steps.logits().values)
            is_stale = request.tokens_left > 0 and request.unfinished.any()
            if not (is_stale or self.cache_is_kept):
                return
            # Callbacks may have changed the model, so that nothing can be left for later.
            forward.batch.kv_cache.budget.limit = math.inf
            fetch_rows(forward, steps.worker, rows)
        new_tokens = request.sequences()[:, prompts[0].history.size : -1].cpu().numpy()
        complete_cache(forward, self.cache, rows, new_tokens, may_wait=False)

    def _prefill(self) -> Tensor:
        request, config = self.request, self.request.config
        output = self.forward.model._prefill(
            request.input_ids, config, self.kwargs, not config.is_assistant
        )
        return output.logits[:, -1]

    def _prompts(self, are_computed_later: bool) -> list[Prompt]:
        prompts = prompts_of(self.forward, self.request.input_ids, self.kwargs)
        if are_computed_later:
            self.engine.check_ids(self.request.input_ids.cpu().numpy())
        return prompts

    def _open_empty_batch(self) -> None:
        """Give the cache the prompt's columns, with sequences that have yet to get their tokens."""
        mask = self._mask()
        self.forward.batch = batch = self.cache.open(self.executor, mask[:, :0])
        batch.kv_cache.budget.renew(self.state.kv_memory or math.inf)
        batch.append(mask)
        self.forward.note_columns()

    def _mask(self) -> np.ndarray:
        given = self.kwargs.get("attention_mask")
        return host_mask(given, self.num_rows, self.forward.prompt_columns)
