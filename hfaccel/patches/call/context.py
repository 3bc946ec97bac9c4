"""One accelerated call. It owns all that the call borrows, and gives it back on every way out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.drafts.assistant import Assistant
from hfaccel.engine.runner import Runner
from hfaccel.engine.sequence import Sequence
from hfaccel.engine.usage import Usage
from hfaccel.engine.worker import Worker
from hfaccel.errors import explain_memory
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.callbacks import TextCallbacks
from hfaccel.patches.call.plan import Arguments, CallPlan, Saving
from hfaccel.patches.call.serving import serving
from hfaccel.patches.model.report import Report, report_of, report_of_error
from hfaccel.patches.model.state import Options, PatchState


class CallContext(ABC):
    """Making one examines the model and the call. It may raise Unsupported."""

    runner: Runner
    cache: Any  # The one that passes are given.
    prompt_columns: int  # Cached ones too.
    arguments: Arguments
    plan: CallPlan
    assistant: Assistant | None = None

    def __init__(self, state: PatchState, options: Options, model: Any) -> None:
        self.state = state
        self.options = options
        self.model = model
        self.usage = Usage()
        self.notes: list[str] = []
        self.borrowed = ExitStack()

    def __enter__(self) -> Self:
        self.borrowed.push(self._on_exit)
        self.borrowed.enter_context(serving(self.cache, self))
        self.state.latest.report = report_of(self.runner, self.usage, self.notes)
        return self

    def __exit__(self, *exception: Any) -> None:
        self.borrowed.__exit__(*exception)

    def _on_exit(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, torch.OutOfMemoryError):
            explain_memory(error, self.arguments.num_rows, self.plan.reasons.get(Saving.WAIT))
        try:
            report = self.report()
            if error is not None and not report.accelerated:
                report = report_of_error(error)
            self.state.latest.report = report
        finally:
            self.close(has_failed=error is not None)

    @abstractmethod
    def report(self) -> Report: ...

    @abstractmethod
    def close(self, has_failed: bool) -> None:
        """Give back what the caller cannot use, now: a traceback would keep it all alive."""

    @abstractmethod
    def forward_pass(
        self, module: Any, stock_call: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
    ) -> Any:
        """See `Server`."""

    @abstractmethod
    def attach(self, call: Call) -> None:
        """Once entered, put its own cache into the call's arguments."""

    @abstractmethod
    def returned(self, output: Any) -> Any:
        """Once it has ended, put the cache that stock would return into the call's output."""

    # For greedy and sampled calls

    @abstractmethod
    def callbacks(self, call: Call) -> TextCallbacks: ...

    @abstractmethod
    def prefill(self, call: Call) -> tuple[list[Sequence], Tensor]:
        """Compute all prompts now. Returns a sequence for each row, and logits [rows, vocab]."""

    @abstractmethod
    def queue(self, call: Call, tokens_left: float) -> list[Sequence] | None:
        """Prepare for rows to wait their turn, if they have to or gain by it. Returns them."""

    @abstractmethod
    def shared_rows(self, call: Call) -> list[Sequence] | None:
        """Return the rows, ready to run on a worker's runner. None if they cannot."""

    @abstractmethod
    def sharing(self) -> tuple[Hashable, Callable[[], Runner]]:
        """Return a key that is equal for calls that can share a runner, and how to make that."""

    def agree(self, *wishes: bool) -> list[bool]:
        """Return, for each wish, whether every rank has it."""
        return list(wishes)

    # Only for a kept cache whose rows leave, which no plan allows on the generic executor

    def fetch(self, worker: Worker, sequences: list[Sequence], may_exceed: bool) -> None:
        """Take the sequences' KV from the worker, if it fits `kv_memory` or `may_exceed` that."""
        raise NotImplementedError

    def complete_cache(self, new_tokens: np.ndarray, may_wait: bool) -> None:
        """Give the cache these columns, though rows have left. See `completion`."""
        raise NotImplementedError
