"""Reads a request's arguments, and sends the results of each of its samples."""

import math
import reprlib
import sys
import time
from array import array
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from hfaccel.engine.sequence import Sequence

CHILD_MARK = "__child#"  # In the id of each of a request's samples but the first.


class Options(NamedTuple):
    """A request's arguments besides its prompt, as they were given."""

    max_new_tokens: Any
    streaming: Any
    record_timestamps: Any
    eos_token_id: Any
    sampling: dict[str, Any]


def read_prompt(given: Any) -> np.ndarray:
    """Raises ValueError, as the other readers do."""
    try:
        ids = array("q", list(_plain(given)))  # Unlike numpy, it rounds and parses nothing.
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"a prompt has to be a list of token ids: {error}") from None
    if not ids:
        raise ValueError("a prompt has to be a list of token ids, and not empty")
    return np.array(ids, np.int64)


def read_limit(given: Any) -> float:
    """Read `max_new_tokens`. Stock stops once it has that many or more, so it rounds up."""
    limit = math.inf if given is None else _plain(given)
    if not isinstance(limit, int | float) or limit != limit:
        raise ValueError(f"max_new_tokens is {reprlib.repr(given)}, not a number")
    return math.ceil(max(limit, 0)) if limit < sys.maxsize else math.inf


def read_eos(given: Any) -> frozenset[int]:
    plain = [] if given is None else _plain(given)
    ids = [*map(_plain, plain)] if isinstance(plain, Iterable) else [plain]
    if not all(isinstance(x, int | float) and x % 1 == 0 for x in ids):
        raise ValueError(f"eos_token_id is {reprlib.repr(given)}, not a token id or a list of them")
    return frozenset(map(int, ids))


def _plain(value: Any) -> Any:
    """Turn a tensor, an array or one of numpy's numbers into Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


class Answer:
    """Follows a sequence, on the worker's thread."""

    def __init__(
        self,
        request_id: str,
        prompt_ids: list[int],
        options: Options,
        deliver: Callable[[GenerationOutput], None],
    ) -> None:
        self.request_id = request_id
        self.prompt_ids = prompt_ids
        self.options = options
        self.deliver = deliver
        self.timestamps: list[float] | None = [] if options.record_timestamps else None
        self.created_time = time.perf_counter()
        self.is_complete = False  # Its last result has been made.
        self._num_sent = 0

    def cancel(self) -> None:
        """Send nothing more."""
        self.deliver = lambda output: None
        self.is_complete = True

    def __call__(self, sequence: Sequence) -> None:
        now = time.perf_counter()
        count = sequence.answer_len
        if self.timestamps is not None:
            self.timestamps += [now] * (count - len(self.timestamps))
        # A result for each token, as stock sends, though a draft brings several at once.
        while self.options.streaming and self._num_sent < count - sequence.is_done:
            self._num_sent += 1
            self.deliver(self._output(sequence, self._num_sent, RequestStatus.DECODING, -1))
        if sequence.is_done:
            self.is_complete = True
            status = RequestStatus.FAILED if sequence.error else RequestStatus.FINISHED
            self.deliver(self._output(sequence, count, status, now))
            self.cancel()  # `deliver` makes a cycle, which would keep a deleted model's weights.

    def _output(
        self, sequence: Sequence, count: int, status: RequestStatus, end: float
    ) -> GenerationOutput:
        return GenerationOutput(
            request_id=self.request_id,
            prompt_ids=self.prompt_ids,
            generated_tokens=sequence.answer[:count].tolist(),
            logprobs=sequence.logprobs[:count],
            error=str(sequence.error) if status is RequestStatus.FAILED else None,
            status=status,
            created_time=self.created_time,
            lifespan=(self.created_time, end),
            timestamps=None if self.timestamps is None else self.timestamps[:count],
        )


def answer_of(sequence: Sequence) -> Answer:
    assert isinstance(sequence.request.notify, Answer)
    return sequence.request.notify
