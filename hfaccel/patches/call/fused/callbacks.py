"""Callbacks on the fused executor, which has to notice whatever they change."""

import functools
from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

from hfaccel.engine.sampler import Scores
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.callbacks import TextCallbacks
from hfaccel.patches.call.fused.passes import Passes
from hfaccel.patches.call.fused.stock_steps import StockSteps, finish_as_stock
from hfaccel.patches.call.logits_processors import fused_params, ignored_columns


class WatchedCallbacks(TextCallbacks):
    def __init__(self, call: Call, passes: Passes, may_reach_model: bool) -> None:
        super().__init__(call)
        self._given = call
        self._passes = passes
        self._stock_steps = StockSteps(call.model, call.model_kwargs)
        self._may_reach_model = may_reach_model
        lists = (self.processors, self.stopping.called)
        self._users = {id(x) for x in lists if any(map(call.is_users, x))}
        if call.is_users(self.streamer):
            self._users.add(id(self.streamer))
            self.emits_first = may_reach_model
        self._user_code_ran = False
        self._is_stale = False

    def process_logits(self, logits: Scores) -> Scores:
        scores = super().process_logits(logits)
        return self._with_current_settings(scores) if self._passes.watch else scores

    def can_run_ahead(self) -> bool:
        passes = self._passes
        if passes.watch and passes.executor.ranks.are_several:  # They first agree on any change.
            return False
        if not (passes.watch and self._user_code_ran):
            return not passes.has_changed
        if passes.is_unsafe():
            return False
        if self._may_reach_model:
            passes.watch.start_reading_buffers()
        return True

    def is_stale(self) -> bool:
        passes = self._passes
        executor = passes.executor
        # Hooks run in every pass, and other ranks may have callbacks that this one lacks.
        is_due = self._user_code_ran or executor.runs_user_code or executor.ranks.are_several
        if passes.watch and (is_due or passes.has_changed) and not self._is_stale:
            self._user_code_ran = False
            self._is_stale = passes.is_stale(executor.runs_user_code or self._may_reach_model)
        return self._is_stale

    def embed(self, next_inputs: Tensor) -> Tensor | None:
        passes = self._passes
        if not passes.executor.embedding_is_observed:
            return next_inputs
        embeds = passes.executor.embed(next_inputs[:, None].to(passes.executor.device))
        if not self.is_stale():
            return embeds[:, 0]
        self._stock_steps.finish_pass = functools.partial(passes.finish_pass, passes.model, embeds)
        return None

    def on_commit(self) -> None:
        self._passes.forward.count_columns()

    def after_loop(self) -> Tensor:
        """If a change has ended the loop, go on in stock's way."""
        if self.has_ended:
            return self.sequences()
        self._passes.leave_own_loop(self.config.use_cache)
        self._stock_steps.catch_up(self.num_generated, self.config.use_cache)
        return finish_as_stock(self._stock_steps, self, self._given)

    def _call(self, callback: Callable[..., Any], owner: Any, *args: Any) -> Any:
        if not (self._passes.watch and id(owner) in self._users):
            return callback(*args)
        self._user_code_ran = True
        # Without a cache, stock reads all the ids again at every step.
        ids = None if self.config.use_cache else self.input_ids
        return self._passes.watch.call(callback, *args, also=ids)

    def _with_current_settings(self, scores: Scores) -> Scores:
        """Read the fused processors' settings again. If the sampler lacks one, call them."""
        self.sampler.eos_token_ids = self.stopping.eos_token_ids()
        is_same = ignored_columns(self._fused) is self.ignored_columns
        params = fused_params(self._fused) if is_same else None
        self.sampler.params = params or SamplingParams()
        if params:
            return scores
        values = scores.values.to(self.sampler.device)[scores.rows].to(scores.noise_dtype)
        values = transformers.LogitsProcessorList(self._fused)(self.sequences(), values)
        return Scores(values, self.sampler.all_rows, values.dtype)
