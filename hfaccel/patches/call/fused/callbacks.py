"""A request on the fused executor, which the user's callbacks may change."""

from collections.abc import Callable
from typing import Any

import transformers
from torch import Tensor

from hfaccel.engine.sampler import Scores
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.callbacks import TextRequest
from hfaccel.patches.call.fused.padded_forward import PaddedForward
from hfaccel.patches.call.logits_processors import fused_params, ignored_columns
from hfaccel.patches.call.plan import why_rows_stay
from hfaccel.patches.compat.stock_code import runs_user_code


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
        self.emits_first = bool(forward.path_to_model) and id(self.streamer) in self._users
        # Set if the loop has ended after a pass's embedding: [rows, 1, hidden_size].
        self.embeds: Tensor | None = None

    def why_rows_stay(self) -> str | None:
        forward = self.forward
        users = [x for x in self.processors if runs_user_code(x, forward.model)]
        cause = why_rows_stay(self, forward.engine.executor.vocab_size, users)
        if forward.path_to_model and not cause:
            return f"your callback could hook the model, since it uses {forward.path_to_model}"
        return cause

    def process_logits(self, logits: Scores) -> Scores:
        scores = super().process_logits(logits)
        return self._with_current_settings(scores) if self.forward.watch else scores

    def can_run_ahead(self) -> bool:
        forward = self.forward
        if not (forward.watch and self._user_code_ran):
            return not forward.has_changed
        if forward.is_unsafe(self.cache):
            return False
        if forward.path_to_model:
            forward.watch.start_reading_buffers()
        return True

    def is_stale(self) -> bool:
        forward = self.forward
        executor = forward.engine.executor
        # Hooks run in every pass, and other ranks may have callbacks that this one lacks.
        is_due = self._user_code_ran or executor.runs_user_code or executor.ranks.are_several
        if forward.watch and (is_due or forward.has_changed) and not self._is_stale:
            self._user_code_ran = False
            is_unwatched = executor.runs_user_code or bool(forward.path_to_model)
            self._is_stale = forward.is_stale(self.cache, is_unwatched)
        return self._is_stale

    def embed(self, next_inputs: Tensor) -> Tensor | None:
        executor = self.forward.engine.executor
        if not executor.embedding_is_observed:
            return next_inputs
        embeds = executor.embed(next_inputs[:, None].to(executor.device))
        if self.is_stale():
            self.embeds = embeds
            return None
        return embeds[:, 0]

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
        is_same = ignored_columns(self._fused) is self.ignored_columns
        params = fused_params(self._fused) if is_same else None
        self.sampler.params = params or SamplingParams()
        if params:
            return scores
        values = scores.values.to(self.sampler.device)[scores.rows].to(scores.noise_dtype)
        values = transformers.LogitsProcessorList(self._fused)(self.sequences(), values)
        return Scores(values, self.sampler.all_rows, values.dtype)
