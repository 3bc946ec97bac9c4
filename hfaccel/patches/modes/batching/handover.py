"""Has stock's manager compute a session's requests, once hfaccel cannot serve the model."""

import copy
import itertools
from typing import Any

from transformers.generation.continuous_batching import continuous_api as stock

from hfaccel.engine.sequence import Sequence
from hfaccel.engine.worker import Worker
from hfaccel.patches.modes.batching.requests import answer_of
from hfaccel.patches.modes.batching.settings import ManagerArguments

_NO_LIMIT = 2**31 - 1  # As stock has it.


class _StockManager(stock.ContinuousBatchingManager):
    worker: Worker

    def _handle_critical_error(self, error: Exception, *args: Any) -> None:
        def fail() -> None:
            raise error

        try:
            super()._handle_critical_error(error, *args)
        finally:
            self.worker.post(fail)


class Handover:
    """The sequences stay the worker's, and only its thread changes them."""

    def __init__(self, worker: Worker, given: ManagerArguments) -> None:
        self._worker = worker
        self._names = map(str, itertools.count())
        # By its name in stock's manager, each sequence and the tokens that it had answered by then.
        self._given: dict[str, tuple[Sequence, int]] = {}
        batching = copy.copy(given.batching)
        batching.max_queue_size = 0  # The worker must not wait for room.
        modes = {module: module.training for module in given.model.modules()}
        self.manager = _StockManager(*given._replace(batching=batching))
        for module, is_training in modes.items():  # Stock calls `eval()` only for a new manager.
            module.training = is_training
        self.manager.worker = worker
        self.manager.num_return_sequences = 1  # Each sample is a sequence already.
        self.manager.output_router.output_queue = self
        self.manager.start()

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for sequence, _ in self._given.values()]

    def has_sequences(self) -> bool:
        return bool(self._given)

    def add(self, sequences: list[Sequence]) -> None:
        """Rows that have begun go on from their tokens."""
        for sequence in sequences:
            name = next(self._names)
            self._given[name] = (sequence, sequence.answer_len)
            self.manager.add_request(
                sequence.ids.tolist(),
                name,
                max_new_tokens=int(min(sequence.tokens_left, _NO_LIMIT)),
                streaming=sequence.request.streams,
                eos_token_id=list(sequence.request.eos_token_ids),
                **answer_of(sequence).options.sampling,
            )

    def drop_ended(self) -> None:
        """Cancel the sequences that the worker has ended."""
        for name in [name for name, (sequence, _) in self._given.items() if sequence.is_done]:
            del self._given[name]
            self.manager.cancel_request(name)

    def put(self, output: Any) -> None:
        """Stand in for the queue of stock's results. Stock's thread calls it."""
        self._worker.post(lambda: self._update(output))

    def _update(self, output: Any) -> None:
        if output.request_id not in self._given:
            return
        sequence, num_earlier = self._given[output.request_id]
        new = slice(sequence.answer_len - num_earlier, None)
        sequence.ids.extend(output.generated_tokens[new])
        sequence.logprobs += output.logprobs[new]
        if output.is_finished():
            del self._given[output.request_id]
            error = None if output.error is None else RuntimeError(output.error)
            self._worker.loop.end([sequence], error)
        else:
            answer_of(sequence)(sequence)
