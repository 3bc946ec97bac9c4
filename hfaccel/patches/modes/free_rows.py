"""A call's rows in the free loop: their request, their streamer, and the padded result."""

import copy
import functools
import queue
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.noise import StockNoise, borrow_generator
from hfaccel.engine.sequence import Request, Sequence, StopRule
from hfaccel.kernels.runtime import upload
from hfaccel.patches.call.callbacks import TextCallbacks
from hfaccel.patches.call.context import CallContext
from hfaccel.patches.call.logits_processors import for_rows


class FreeRows:
    """While it is entered, it has borrowed the random generator."""

    def __init__(
        self, context: CallContext, callbacks: TextCallbacks, sequences: list[Sequence]
    ) -> None:
        self._context = context
        self._callbacks = callbacks
        self._sequences = sequences
        self._noise: StockNoise | None = None
        self._arrived = queue.SimpleQueue[tuple[Sequence, int, bool]]()
        self._num_streamed = 0
        self._num_reminded = 0
        stopping = callbacks.stopping
        eos_token_ids = stopping.eos_token_ids()
        # Copies, since a criterion moves its own tensors to the device of its input.
        rules = (
            StopRule(copy.copy(x), getattr(x, "maximum_token_len", 1)) for x in stopping.called
        )
        self.request = Request(
            context.usage,
            callbacks.sampler,
            max_new_tokens=callbacks.tokens_left,
            eos_token_ids=frozenset(() if eos_token_ids is None else eos_token_ids.tolist()),
            stop_rules=tuple(rules),
            notify=lambda sequence: self._take(sequence, sequence.answer_len),
            streams=callbacks.streamer is not None,
            keeps_kv=context.arguments.cache_is_kept,
        )

    def __enter__(self) -> Self:
        sampler = self._callbacks.sampler
        if processors := self._callbacks.processors:
            sampler.processors = functools.partial(for_rows, processors)
        if sampler.do_sample:
            sampler.noise = self._noise = borrow_generator(sampler.device, len(self._sequences))
        for sequence in self._sequences:
            sequence.request = self.request
        return self

    def __exit__(self, *exception: Any) -> None:
        self.request.notify = None  # It would keep the model in a cycle.
        self._give_back_noise()

    def post(self, sequence: Sequence) -> None:
        """Stand in for the request's `notify` on a worker's thread."""
        self._arrived.put((sequence, sequence.answer_len, sequence.is_done))

    def wait(self) -> None:
        """Act on what is posted until all sequences have ended."""
        num_left = len(self._sequences)
        while num_left:
            sequence, num_tokens, is_done = self._arrived.get()
            self._take(sequence, num_tokens)
            num_left -= is_done

    def remind(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._remind(sequence.answer_len)

    def finish(self) -> Tensor:
        """Complete any cache that is kept, and return all ids, padded as stock pads them."""
        self._give_back_noise()
        callbacks = self._callbacks
        shape = (len(self._sequences), max(x.answer_len for x in self._sequences))
        tokens = np.full(shape, callbacks.stopping.pad_token_id or 0)
        for sequence in self._sequences:
            tokens[sequence.row, : sequence.answer_len] = sequence.answer
        if self._context.arguments.cache_is_kept:
            self._context.complete_cache(tokens[:, :-1], may_wait=True)
        return torch.cat([callbacks.input_ids, upload(tokens, callbacks.sampler.device)], dim=-1)

    def _take(self, sequence: Sequence, num_tokens: int) -> None:
        if (streamer := self._callbacks.streamer) is not None:
            while self._num_streamed < num_tokens:
                token = sequence.ids[sequence.prompt_len + self._num_streamed]
                self._num_streamed += 1
                self._remind(self._num_streamed)
                streamer.put(torch.tensor([token], device="cpu"))
        self._remind(num_tokens)
        if sequence.error and num_tokens == sequence.answer_len:
            raise sequence.error

    def _remind(self, num_tokens: int) -> None:
        """Note that a row has so many new tokens, as stock's batch would have had in turn."""
        if num_tokens > self._num_reminded:
            columns = self._callbacks.input_ids.shape[1]
            self._callbacks.stopping.remind(columns + self._num_reminded + 1, columns + num_tokens)
            self._num_reminded = num_tokens

    def _give_back_noise(self) -> None:
        """Leave the generator where stock does: at the end, or at the first error."""
        if self._noise is None:
            return
        failed = [x.answer_len for x in self._sequences if x.error]
        num_steps = min(failed) if failed else max(x.answer_len for x in self._sequences)
        self._noise.give_back(self._num_streamed if self.request.streams else num_steps)
        self._noise = None
