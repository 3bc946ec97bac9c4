"""One sample of one request, and the results that it sends."""

import time
from collections.abc import Callable

from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from hfaccel.engine.continuous.rows import Row


class Answer:
    """Follows a row, on the worker's thread."""

    def __init__(
        self,
        request_id: str,
        prompt_ids: list[int],
        record_timestamps: bool,
        is_streamed: bool,
        deliver: Callable[[GenerationOutput], None],
    ) -> None:
        self.request_id, self.prompt_ids, self.deliver = request_id, prompt_ids, deliver
        self.timestamps: list[float] | None = [] if record_timestamps else None
        self.is_streamed, self._num_sent = is_streamed, 0
        self.created_time = time.perf_counter()

    def __call__(self, row: Row) -> None:
        now, count = time.perf_counter(), len(row.answer)
        if self.timestamps is not None:
            self.timestamps += [now] * (count - len(self.timestamps))
        # A result for each token, as stock sends, though a draft brings several at once.
        while self.is_streamed and self._num_sent < count - row.is_done:
            self._num_sent += 1
            self.deliver(self._output(row, self._num_sent, RequestStatus.DECODING, -1))
        if row.is_done:
            status = RequestStatus.FAILED if row.error else RequestStatus.FINISHED
            self.deliver(self._output(row, count, status, now))

    def _output(self, row: Row, count: int, status: RequestStatus, end: float) -> GenerationOutput:
        return GenerationOutput(
            request_id=self.request_id,
            prompt_ids=self.prompt_ids,
            generated_tokens=row.answer[:count].tolist(),
            logprobs=row.logprobs[:count],
            error=str(row.error) if status is RequestStatus.FAILED else None,
            status=status,
            created_time=self.created_time,
            lifespan=(self.created_time, end),
            timestamps=None if self.timestamps is None else self.timestamps[:count],
        )
