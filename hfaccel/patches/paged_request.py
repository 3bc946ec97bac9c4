"""A request on the fused executor, which the user's callbacks may change."""

from collections.abc import Callable
from typing import Any

import transformers

from hfaccel.engine.sampler import Scores
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.patches.compat.stock_code import runs_user_code
from hfaccel.patches.in_step import why_rows_stay
from hfaccel.patches.logits_processors import fused_params, ignored_columns
from hfaccel.patches.padded_forward import PaddedForward
from hfaccel.patches.paged_cache import PagedCache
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

    def why_rows_stay(self) -> str | None:
        executor = self.forward.engine.executor
        return why_rows_stay(self, executor.vocab_size, id(self.processors) in self._users)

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
        is_same = ignored_columns(self._fused) is self.ignored_columns
        params = fused_params(self._fused) if is_same else None
        self.sampler.params = params or SamplingParams()
        if params:
            return scores
        values = scores.values.to(self.sampler.device)[scores.rows].to(scores.noise_dtype)
        values = transformers.LogitsProcessorList(self._fused)(self.sequences(), values)
        return Scores(values, self.sampler.all_rows, values.dtype)
