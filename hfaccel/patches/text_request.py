"""Greedy and sampled text calls: stock's `_sample`, as a request to the engine's decode loop."""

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
from hfaccel.patches.compat.versions import CACHE_KEYWORD
from hfaccel.patches.logits_processors import is_row_wise, split_processors
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.stopping import Stopping


class TextRequest:
    """Calls the user's processors, criteria and streamer with stock's arguments. See `Request`."""

    def __init__(
        self,
        cache: PagedCache,
        input_ids: Tensor,
        processors: list[Any],
        criteria: list[Any],
        config: Any,
        streamer: Any,
    ) -> None:
        self.cache, self.streamer = cache, streamer
        returned = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returned and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returned and config.output_logits else None
        self.stopping = Stopping(criteria, config, input_ids.device)
        called, params = list(processors), SamplingParams()
        if self.scores is None:
            called, params = split_processors(called, config.do_sample)
        self.processors = transformers.LogitsProcessorList(called)
        self.sampler = Sampler(
            params,
            config.do_sample,
            input_ids,
            self.stopping.eos_token_ids,
            self.stopping.pad_token_id,
        )

        self.input_ids, self._length = input_ids, input_ids.shape[1]
        self.tokens_left = self.stopping.max_length - self._length
        # If no callback reads the ids, they are joined once, at the end.
        self._ids_are_read = bool(self.processors or self.stopping.called)
        self._new_tokens: list[np.ndarray] = []

    @property
    def ignores_finished_rows(self) -> bool:
        unrecorded = self.scores is None and self.logits is None
        row_wise = all(map(is_row_wise, self.processors))
        return self.stopping.pad_token_id is not None and unrecorded and row_wise

    def process_logits(self, logits: Scores) -> Scores:
        if not self.processors and self.scores is None and self.logits is None:
            return logits
        raw = logits.values.to(self.sampler.device)[logits.rows].float()
        scores = self.processors(self.input_ids, raw)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (raw,)
        return Scores(scores, self.sampler.all_rows, scores.dtype)

    def check_stop(self, tokens: Tensor, unfinished: Tensor) -> Tensor:
        """Apply the criteria that the sampler, which finds EOS, has not."""
        if self._ids_are_read:
            self.input_ids = torch.cat([self.input_ids, tokens[:, None]], dim=-1)
            if self.stopping.called:
                unfinished *= ~self.stopping.called(self.input_ids, self.scores)
            tokens = self.input_ids[:, -1]
        self._length += 1
        self.tokens_left = 0 if self.stopping.reached(self._length) else self.tokens_left - 1
        return tokens

    def emit(self, tokens: np.ndarray) -> None:
        self._new_tokens.append(tokens)
        if self.streamer is not None:
            self.streamer.put(torch.from_numpy(tokens.copy()))

    def on_advance(self) -> None:
        assert self.cache.batch is not None
        self.cache.batch.num_columns += 1

    def sequences(self) -> Tensor:
        if self._ids_are_read:
            return self.input_ids
        new_tokens = upload(np.stack(self._new_tokens, 1), self.input_ids.device)
        return torch.cat([self.input_ids, new_tokens], dim=-1)


def generate_text(
    model: Any,
    input_ids: Tensor,
    logits_processor: list[Any],
    stopping_criteria: list[Any],
    generation_config: Any,
    *,
    cache_is_kept: bool,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Stand in for stock's `_sample`."""
    config, cache = generation_config, model_kwargs[CACHE_KEYWORD]
    request = TextRequest(cache, input_ids, logits_processor, stopping_criteria, config, streamer)
    loop = DecodeLoop(
        cache.forward.engine,
        request.sampler,
        request,
        may_run_ahead=not config.is_assistant,  # Its drafts are too short for a wasted step to pay.
        rows_may_leave=request.ignores_finished_rows and not cache_is_kept,
    )
    loop.run(
        model._prefill(input_ids, config, model_kwargs, not config.is_assistant).logits[:, -1],
        cache.batch.kv_cache,
        cache.batch.sequences,
    )
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return request.sequences()
    return GenerateDecoderOnlyOutput(
        sequences=request.sequences(),
        scores=request.scores,
        logits=request.logits,
        **{CACHE_KEYWORD: cache},
    )
