"""Greedy and sampled calls on the fused executor, which the user's callbacks may change."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from hfaccel.engine.decode_loop import DecodeLoop
from hfaccel.engine.sampler import Scores
from hfaccel.engine.scheduled_steps import ScheduledSteps
from hfaccel.kernels.runtime import upload
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.patches.compat.stock_code import runs_user_code
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.logits_processors import fused_params, is_row_wise
from hfaccel.patches.padded_forward import PaddedForward
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.stock_steps import StockSteps
from hfaccel.patches.text_request import TextRequest


class PagedRequest(TextRequest):
    def __init__(self, forward: PaddedForward, cache: PagedCache, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.forward, self.cache = forward, cache
        owners = [(x, x) for x in (self.processors, self.stopping.called)]
        owners += [] if self.streamer is None else [(self.streamer, [self.streamer])]
        self._users = {
            id(owner)
            for owner, members in owners
            if any(runs_user_code(x, forward.model) for x in members)
        }
        self._user_code_ran = self._is_stale = False

    @property
    def ignores_finished_rows(self) -> bool:
        unrecorded = self.scores is None and self.logits is None
        row_wise = id(self.processors) not in self._users and all(map(is_row_wise, self.processors))
        return self.stopping.pad_token_id is not None and unrecorded and row_wise

    def process_logits(self, logits: Scores) -> Scores:
        scores = super().process_logits(logits)
        return self._with_current_settings(scores) if self.forward.watch else scores

    def can_run_ahead(self) -> bool:
        return not (self._user_code_ran and self.forward.is_unsafe(self.cache))

    def is_stale(self) -> bool:
        executor = self.forward.engine.executor
        # Hooks run in every pass, and other ranks may have callbacks that this one lacks.
        is_due = self._user_code_ran or executor.runs_user_code or executor.ranks.are_several
        if self.forward.watch and is_due and not self._is_stale:
            self._user_code_ran = False
            self._is_stale = self.forward.is_stale(self.cache, executor.runs_user_code)
        return self._is_stale

    def on_advance(self) -> None:
        self.forward.count_column()

    def _call(self, callback: Callable[..., Any], owner: Any, *args: Any) -> Any:
        if not (self.forward.watch and id(owner) in self._users):
            return callback(*args)
        self._user_code_ran = True
        # Without a cache, stock reads all the ids again at every step.
        ids = None if self.config.use_cache else self.input_ids
        return self.forward.watch.call(callback, *args, also=ids)

    def _with_current_settings(self, scores: Scores) -> Scores:
        """Read the fused processors' settings again. If the sampler lacks one, call them."""
        self.sampler.eos_token_ids = self.stopping.eos_token_ids()
        params = fused_params(self._fused)
        self.sampler.params = params or SamplingParams()
        if params:
            return scores
        values = scores.values.to(self.sampler.device)[scores.rows].to(scores.noise_dtype)
        values = transformers.LogitsProcessorList(self._fused)(self.sequences(), values)
        return Scores(values, self.sampler.all_rows, values.dtype)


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
    # An assistant's drafts are too short for a wasted step to pay. Ranks have to agree on a change.
    must_wait = config.is_assistant or (forward.watch and forward.engine.executor.ranks.are_several)
    logits = model._prefill(input_ids, config, model_kwargs, not config.is_assistant).logits[:, -1]
    scheduled = ScheduledSteps(
        forward.engine,
        request.sampler,
        forward.batch.kv_cache,
        forward.batch.sequences,
        may_run_ahead=not must_wait,
        rows_may_leave=request.ignores_finished_rows and not cache_is_kept,
    )
    DecodeLoop(scheduled, request.sampler, request).run(logits)
    sequences = request.sequences()
    if request.tokens_left > 0 and request.unfinished.any():
        forward.leave_own_loop(cache, config.use_cache)
        steps.catch_up(request.num_generated, config.use_cache)
        sequences = _finish_as_stock(steps, request, sequences, logits_processor, stopping_criteria)
    return request.finish(sequences, cache)


def _finish_as_stock(
    steps: StockSteps, request: TextRequest, input_ids: Tensor, processors: Any, criteria: Any
) -> Tensor:
    """Generate the remaining tokens with nothing fused and nothing run ahead."""
    device, pad_token_id = input_ids.device, request.stopping.pad_token_id
    unfinished = upload(request.unfinished, device)
    while steps.model._has_unfinished_sequences(not unfinished.any(), False, device=device):
        logits = steps.next_logits(input_ids)
        scores = processors(input_ids, logits)
        request.record(logits, scores)
        if request.config.do_sample:
            tokens = torch.multinomial(torch.nn.functional.softmax(scores, dim=-1), 1)[:, 0]
        else:
            tokens = torch.argmax(scores, dim=-1)
        if pad_token_id is not None:
            tokens = torch.where(unfinished == 1, tokens, pad_token_id)
        input_ids = torch.cat([input_ids, tokens[:, None]], dim=-1)
        unfinished = unfinished & ~criteria(input_ids, request.scores)
        if request.streamer is not None:
            request.streamer.put(tokens.cpu())
    return input_ids
