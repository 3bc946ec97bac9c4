"""The loop of every greedy or sampled call: schedule, execute, update, sample.

With graphs, the next forward pass *runs ahead*: it is queued before the host learns whether to
stop, so the GPU never waits for Python. Nothing else runs ahead, so callbacks and the random
generator see stock's calls.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.sampler import Sampler, Scores


class Request(Protocol):
    """The call that the loop serves. Its methods see every row, finished ones too."""

    tokens_left: float  # How many more each row may get. `check_stop` keeps it up to date.
    emits_first: bool  # `emit` might change weights unnoticed, so no pass is queued before it.

    def process_logits(self, logits: Scores) -> Scores:
        """Apply whatever the sampler cannot."""

    def check_stop(self, tokens: Tensor, unfinished: Tensor) -> Tensor:
        """Clear `unfinished` for rows that stop here. Returns each sequence's next input."""

    def emit(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        """Take a step's tokens, which have reached the host."""

    def can_run_ahead(self) -> bool:
        """Whether a pass can be queued harmlessly before `is_stale` is asked."""

    def is_stale(self) -> bool:
        """Whether a callback has changed the model or the cache, so that the loop has to end.

        A pass that ran ahead is then dropped, and the request's owner goes on from there.
        """

    def embed(self, next_inputs: Tensor) -> Tensor | None:
        """Return the next pass's input: these ids, [rows], or else their embeddings.

        None if embedding them has changed the model. The request's owner then finishes that pass.
        """

    def on_advance(self) -> None:
        """Note that every running sequence has one more token in the cache."""


class Steps(Protocol):
    """The forward passes of one batch."""

    @property
    def runs_ahead(self) -> bool:
        """Whether the next pass may be executed and then never accepted."""

    def execute(self, next_inputs: Tensor, tokens_left: float) -> Scores:
        """Schedule and queue the pass that follows these tokens. See `Request.embed`."""

    def update(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        """Act on sampled tokens after which generation goes on."""

    def accept(self) -> None:
        """Let the latest pass count."""


class _Sampled(NamedTuple):
    next_inputs: Tensor
    read_status: Callable[[], np.ndarray]  # Waits for the sampler's result.


class _Emitted(NamedTuple):
    tokens: np.ndarray
    unfinished: np.ndarray
    is_last: bool


class DecodeLoop:
    def __init__(self, steps: Steps, sampler: Sampler, request: Request) -> None:
        self.steps, self.sampler, self.request = steps, sampler, request

    def run(self, logits: Tensor) -> None:
        """Generate from prefill's logits, [rows, vocab_size], until the request ends."""
        steps, request = self.steps, self.request
        sampled = self._sample(Scores(logits, self.sampler.all_rows))
        del logits
        while request.tokens_left > 0:
            emitted = self._emit(sampled) if request.emits_first else None
            if emitted and emitted.is_last:
                return
            runs_ahead = steps.runs_ahead and request.can_run_ahead()
            if not runs_ahead and not self._update(emitted or self._emit(sampled)):
                return
            if (inputs := request.embed(sampled.next_inputs)) is None:
                return
            scores = steps.execute(inputs, request.tokens_left)
            if runs_ahead and not self._update(emitted or self._emit(sampled)):
                return
            steps.accept()
            request.on_advance()
            sampled = self._sample(scores)
            del scores
        self._emit(sampled)

    def _sample(self, logits: Scores) -> _Sampled:
        status = self.sampler.sample(self.request.process_logits(logits))
        next_inputs = self.request.check_stop(status[0], status[1])
        return _Sampled(next_inputs, start_reading(status))

    def _emit(self, sampled: _Sampled) -> _Emitted:
        """Wait for the sampled tokens, and hand them to the request."""
        tokens, unfinished, is_invalid = sampled.read_status()
        if is_invalid.any():
            raise self.sampler.invalid_scores()
        self.request.emit(tokens, unfinished)
        return _Emitted(tokens, unfinished, self.request.tokens_left <= 0 or not unfinished.any())

    def _update(self, emitted: _Emitted) -> bool:
        """Act on the tokens. Returns whether generation goes on."""
        tokens, unfinished, is_last = emitted
        if is_last or self.request.is_stale():
            return False
        self.sampler.note_unfinished(unfinished)
        self.steps.update(tokens, unfinished)
        return True


def start_reading(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy to the host. The result waits for that copy, not for later work."""
    if not tensor.is_cuda:
        return lambda: tensor.cpu().numpy().copy()
    host = tensor.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> np.ndarray:
        copied.synchronize()
        return host.numpy().copy()

    return wait
