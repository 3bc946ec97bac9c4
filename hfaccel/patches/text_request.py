"""Greedy and sampled text calls: stock's `_sample`, as a request to the engine's decode loop."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from hfaccel.engine.decode_loop import DecodeLoop
from hfaccel.engine.sampler import Sampler, Scores
from hfaccel.kernels.runtime import upload
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.patches.compat.stock_code import runs_user_code
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.logits_processors import fused_params, is_row_wise, split_processors
from hfaccel.patches.padded_forward import PaddedForward
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.stock_steps import StockSteps
from hfaccel.patches.stopping import Stopping


class TextRequest:
    """Calls the user's processors, criteria and streamer with stock's arguments. See `Request`."""

    def __init__(
        self,
        forward: PaddedForward,
        cache: PagedCache,
        input_ids: Tensor,
        processors: list[Any],
        criteria: list[Any],
        config: Any,
        streamer: Any,
    ) -> None:
        self.forward, self.cache, self.config, self.streamer = forward, cache, config, streamer
        returned = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returned and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returned and config.output_logits else None
        self.stopping = Stopping(criteria, config, input_ids.device)
        called, self._fused = list(processors), list[Any]()
        if self.scores is None:
            called, self._fused = split_processors(called, config.do_sample)
        self.processors = transformers.LogitsProcessorList(called)
        self.sampler = Sampler(config.do_sample, input_ids, self.stopping.pad_token_id)
        self.sampler.params = fused_params(self._fused) or SamplingParams()
        self.sampler.eos_token_ids = self.stopping.eos_token_ids()
        self.sampler.tracks_seen_tokens = any(hasattr(x, "penalty") for x in self._fused)

        def is_users(callbacks: list[Any]) -> bool:
            return any(runs_user_code(x, forward.model) for x in callbacks if x is not None)

        self._users_process, self._users_stop = is_users(called), is_users(self.stopping.called)
        self._users_stream = is_users([streamer])
        self._user_code_ran = self._is_stale = False

        self.input_ids, self._length = input_ids, input_ids.shape[1]
        self.tokens_left = max(self.stopping.max_length - self._length, 1)
        self.unfinished = np.ones(len(input_ids), np.int64)
        self.num_generated = 0
        # If no callback reads the ids, they are joined once, at the end.
        self._ids_are_read = bool(self.processors or self.stopping.called)
        self._new_tokens: list[np.ndarray] = []

    @property
    def ignores_finished_rows(self) -> bool:
        unrecorded = self.scores is None and self.logits is None
        row_wise = not self._users_process and all(map(is_row_wise, self.processors))
        return self.stopping.pad_token_id is not None and unrecorded and row_wise

    def process_logits(self, logits: Scores) -> Scores:
        if self.processors or self.scores is not None or self.logits is not None:
            raw = logits.values.to(self.sampler.device)[logits.rows].float()
            scores = self._call(self._users_process, self.processors, self.input_ids, raw)
            self.record(raw, scores)
            logits = Scores(scores, self.sampler.all_rows, scores.dtype)
        return self._with_current_settings(logits) if self.forward.watch else logits

    def check_stop(self, tokens: Tensor, unfinished: Tensor) -> Tensor:
        """Apply the criteria that the sampler, which finds EOS, has not."""
        self._length += 1
        is_last = self.stopping.reached(self._length)
        if self._ids_are_read:
            self.input_ids = torch.cat([self.input_ids, tokens[:, None]], dim=-1)
            if criteria := self.stopping.called:
                unfinished *= ~self._call(self._users_stop, criteria, self.input_ids, self.scores)
            tokens = self.input_ids[:, -1]
        self.tokens_left = 0 if is_last else max(self.stopping.max_length - self._length, 1)
        return tokens

    def emit(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        self._new_tokens.append(tokens)
        self.unfinished, self.num_generated = unfinished, self.num_generated + 1
        if self.streamer is not None:
            self._call(self._users_stream, self.streamer.put, torch.from_numpy(tokens.copy()))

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

    def record(self, logits: Tensor, scores: Tensor) -> None:
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)

    def sequences(self) -> Tensor:
        if self._ids_are_read or not self._new_tokens:
            return self.input_ids
        new_tokens = upload(np.stack(self._new_tokens, 1), self.input_ids.device)
        return torch.cat([self.input_ids, new_tokens], dim=-1)

    def _call(self, is_users: bool, callback: Callable[..., Any], *args: Any) -> Any:
        if not (is_users and self.forward.watch):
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
    request = TextRequest(
        forward, cache, input_ids, logits_processor, stopping_criteria, config, streamer
    )
    # An assistant's drafts are too short for a wasted step to pay. Ranks have to agree on a change.
    must_wait = config.is_assistant or (forward.watch and forward.engine.executor.ranks.are_several)
    loop = DecodeLoop(
        forward.engine,
        request.sampler,
        request,
        may_run_ahead=not must_wait,
        rows_may_leave=request.ignores_finished_rows and not cache_is_kept,
    )
    loop.run(
        model._prefill(input_ids, config, model_kwargs, not config.is_assistant).logits[:, -1],
        forward.batch.kv_cache,
        forward.batch.sequences,
    )
    sequences = request.sequences()
    if request.tokens_left > 0 and request.unfinished.any():
        forward.leave_own_loop(cache, config.use_cache)
        steps.catch_up(request.num_generated, config.use_cache)
        sequences = _finish_as_stock(steps, request, sequences, logits_processor, stopping_criteria)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    return GenerateDecoderOnlyOutput(
        sequences=sequences, scores=request.scores, logits=request.logits, **{CACHE_KEYWORD: cache}
    )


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
