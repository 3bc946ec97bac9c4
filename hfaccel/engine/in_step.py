"""The loop for calls whose callbacks see the whole batch at every step.

The next pass may *run ahead*: it is queued before the host learns whether to stop, so the GPU
never waits for Python. Nothing else does, so callbacks and the random generator see stock's calls.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

import numpy as np
from torch import Tensor

from hfaccel.engine.sampler import Sampler, Scores
from hfaccel.kernels.runtime import start_reading


class Callbacks(ABC):
    """The call that the loop serves. Its methods see every row, finished ones too."""

    sampler: Sampler
    tokens_left: float  # How many more each row may get. `check_stop` keeps it up to date.
    emits_first = False  # `emit` might change weights unnoticed, so no pass is queued before it.

    @abstractmethod
    def process_logits(self, logits: Scores) -> Scores:
        """Apply whatever the sampler cannot."""

    @abstractmethod
    def check_stop(self, tokens: Tensor, unfinished: Tensor) -> Tensor:
        """Clear `unfinished` for rows that stop here. Returns each sequence's next input."""

    @abstractmethod
    def emit(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        """Take a step's tokens, which have reached the host."""

    def can_run_ahead(self) -> bool:
        """Whether a pass can be queued harmlessly before `is_stale` is asked."""
        return True

    def is_stale(self) -> bool:
        """Whether a callback has changed the model or the cache, so that the loop has to end.

        A pass that ran ahead is then dropped, and the loop's caller goes on from there.
        """
        return False

    def embed(self, next_inputs: Tensor) -> Tensor | None:
        """Return the next pass's input: these ids, [rows], or else their embeddings.

        None if embedding them has changed the model. The loop's caller then finishes that pass.
        """
        return next_inputs

    def on_commit(self) -> None:
        """Note that every running sequence has one more token in the cache."""


class Steps(Protocol):
    """The forward passes of one batch: on an engine of its own, or on a shared one."""

    @property
    def runs_ahead(self) -> bool:
        """Whether the next pass may be launched and then never committed."""

    def launch(self, next_inputs: Tensor, tokens_left: float) -> Scores:
        """Queue the pass that follows these tokens. See `Callbacks.embed`."""

    def update(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        """Act on sampled tokens after which generation goes on."""

    def commit(self) -> None:
        """Let the latest pass count."""


def run_in_step(steps: Steps, callbacks: Callbacks, logits: Tensor) -> None:
    """Generate from prefill's logits, [rows, vocab_size], until the call ends."""
    sampler = callbacks.sampler

    def sample(scores: Scores) -> tuple[Tensor, Callable[[], np.ndarray]]:
        status = sampler.sample(callbacks.process_logits(scores))
        return callbacks.check_stop(status[0], status[1]), start_reading(status)

    def emit() -> np.ndarray:
        tokens, unfinished, is_invalid = status = read_status()
        if is_invalid.any():
            raise sampler.invalid_scores()
        callbacks.emit(tokens, unfinished)
        return status

    def goes_on(status: np.ndarray | None) -> bool:
        tokens, unfinished, _ = emit() if status is None else status
        if not unfinished.any() or callbacks.is_stale():
            return False
        sampler.note_unfinished(unfinished)
        steps.update(tokens, unfinished)
        return True

    next_inputs, read_status = sample(Scores(logits, sampler.all_rows))
    del logits
    while callbacks.tokens_left > 0:
        emitted = emit() if callbacks.emits_first else None
        if emitted is not None and not emitted[1].any():
            return
        runs_ahead = steps.runs_ahead and callbacks.can_run_ahead()
        if not (runs_ahead or goes_on(emitted)):
            return
        if (inputs := callbacks.embed(next_inputs)) is None:
            return
        scores = steps.launch(inputs, callbacks.tokens_left)
        if runs_ahead and not goes_on(emitted):
            return
        steps.commit()
        callbacks.on_commit()
        next_inputs, read_status = sample(scores)
        del scores
    emit()
