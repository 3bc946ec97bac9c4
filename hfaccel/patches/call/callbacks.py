"""A greedy or sampled call's processors, criteria and streamer, called as stock calls them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.in_step import Callbacks
from hfaccel.engine.sampler import Sampler, Scores
from hfaccel.kernels.runtime import upload
from hfaccel.kernels.sampling.sampler import SamplingParams
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.logits_processors import fused_params, ignored_columns, split_processors
from hfaccel.patches.call.outputs import StepOutputs
from hfaccel.patches.call.stopping import Stopping


class TextCallbacks(Callbacks):
    def __init__(self, call: Call, fuses: bool = True) -> None:
        """Unless it `fuses`, it calls every processor and criterion, even transformers' own."""
        self.config = config = call.config
        self.streamer = call.streamer
        self.input_ids = call.input_ids
        self.outputs = StepOutputs(call)
        self.stopping = Stopping(call.criteria, config, call.input_ids.device, fuses)
        called = list(call.processors)
        self._fused: list[Any] = []  # The sampler does their work.
        if fuses and self.outputs.scores is None and _ignores_only_prompts(called, self.input_ids):
            called, self._fused = split_processors(called, config.do_sample)
        self.processors = call.called(called)
        self.ignored_columns = ignored_columns(self._fused)
        params = fused_params(self._fused) or SamplingParams()
        self.sampler = Sampler(call.input_ids.device, params, bool(config.do_sample))
        if self.ignored_columns is not None:
            self.sampler.ignored_columns = self.ignored_columns.cpu().numpy()

        self._length = call.input_ids.shape[1]
        self.tokens_left = max(self.stopping.max_length - self._length, 1)
        self.unfinished = np.ones(len(call.input_ids), np.int64)
        self.num_generated = 0
        # If no callback reads the ids, they are joined once, at the end.
        self._ids_are_read = bool(self.processors or self.stopping.called)
        self._new_tokens: list[np.ndarray] = []

    @property
    def has_ended(self) -> bool:
        return self.tokens_left <= 0 or not self.unfinished.any()

    def start_in_step(self) -> None:
        """Let the sampler take the whole batch at every step, and find EOS on the device."""
        sampler = self.sampler
        has_penalty = any(hasattr(x, "penalty") for x in self._fused)
        sampler.pad_token_id = self.stopping.pad_token_id
        sampler.eos_token_ids = self.stopping.eos_token_ids()
        sampler.start(
            list(range(len(self.input_ids))), self.input_ids.clone() if has_penalty else None
        )

    def process_logits(self, logits: Scores) -> Scores:
        if self.processors or self.outputs.has_scores:
            raw = logits.values.to(self.sampler.device)[logits.rows].float()
            scores = self._call(self.processors, self.processors, self.input_ids, raw)
            self.outputs.add_scores(raw, scores)
            logits = Scores(scores, self.sampler.all_rows, scores.dtype)
        return logits

    def check_stop(self, tokens: Tensor, unfinished: Tensor) -> Tensor:
        """Apply the criteria that the sampler, which finds EOS, has not."""
        self._length += 1
        is_last = self.stopping.reached(self._length)
        if self._ids_are_read:
            self.input_ids = torch.cat([self.input_ids, tokens[:, None]], dim=-1)
            if criteria := self.stopping.called:
                shown = (self.input_ids, self.outputs.scores)
                unfinished *= ~self._call(self.stopping.find_stopped, criteria, *shown)
            tokens = self.input_ids[:, -1]
        self.tokens_left = 0 if is_last else max(self.stopping.max_length - self._length, 1)
        return tokens

    def emit(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        self._new_tokens.append(tokens)
        self.unfinished = unfinished
        self.num_generated += 1
        if self.streamer is not None:
            self._call(self.streamer.put, self.streamer, torch.from_numpy(tokens.copy()))

    def sequences(self) -> Tensor:
        """Return the ids so far, of a call that runs in step."""
        if self._ids_are_read or not self._new_tokens:
            return self.input_ids
        new_tokens = upload(np.stack(self._new_tokens, 1), self.input_ids.device)
        return torch.cat([self.input_ids, new_tokens], dim=-1)

    def after_loop(self) -> Tensor:
        """Return all the ids, once the in-step loop has ended."""
        return self.sequences()

    def finish(self, sequences: Tensor, cache: Any) -> Any:
        """End the stream, and return what stock's `_sample` returns."""
        if self.streamer is not None:
            self.streamer.end()
        return self.outputs.result(sequences, cache)

    def _call(self, callback: Callable[..., Any], owner: Any, *args: Any) -> Any:
        """Call a method of `owner`: the processors, the criteria or the streamer."""
        return callback(*args)


def _ignores_only_prompts(processors: list[Any], input_ids: Tensor) -> bool:
    """Whether a penalty counts every new token. With embeddings alone, stock skips the first."""
    ignored = ignored_columns(processors)
    if ignored is None:
        return True
    return len(ignored) == len(input_ids) and int(ignored.max()) <= input_ids.shape[1]
