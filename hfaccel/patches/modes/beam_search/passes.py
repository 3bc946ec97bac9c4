"""The forward passes of a beam search, on either executor. They run ahead if they can."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.beam_steps import BeamSteps, PagedBeamSteps, can_reorder_in_place
from hfaccel.engine.sequence import Request
from hfaccel.executors.generic.beams import BeamOrder
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.fused.context import FusedCall
from hfaccel.patches.call.fused.stock_steps import StockSteps
from hfaccel.patches.call.generic.context import GenericCall
from hfaccel.patches.call.plan import Saving
from hfaccel.patches.modes.beam_search.candidates import Choice


class BeamPasses(Protocol):
    """Making one computes the prompts."""

    logits: Tensor  # [rows, vocab_size] Of the latest pass that counts.
    needs_ids: bool  # `advance` may read them.
    is_ahead: bool  # Passes are queued before the host has the beams.
    layer_outputs: dict[str, Any]  # That pass's attention weights and hidden states, if wanted.

    @property
    def cache(self) -> Any: ...

    def launch(self, choice: Choice, is_last: bool) -> None:
        """Queue whatever the device can do before the host knows the choice."""

    def reorder(self, rows: np.ndarray) -> None:
        """Take each row's parent, now that the host has it."""

    def advance(self, tokens: np.ndarray, input_ids: Tensor) -> None:
        """The search goes on. Make `logits` those after these tokens."""


class FusedBeams:
    layer_outputs: dict[str, Any] = {}  # noqa: RUF012 - never written to

    def __init__(self, context: FusedCall, call: Call, max_steps: int) -> None:
        self.cache = context.cache
        self._passes = passes = context.passes
        self._stock_steps = StockSteps(call.model, call.model_kwargs)
        self._is_stale = False
        self._num_steps = 0
        self.needs_ids = passes.watch is not None
        self.is_ahead = not (self.cache.get_seq_length() or passes.watch)
        sequences, self.logits = context.prefill(call)
        runner = context.runner
        num_beams = int(call.config.num_beams)
        self.is_ahead &= not context.options.kv_memory and call.input_ids.device == runner.device
        self.is_ahead &= can_reorder_in_place(runner, num_beams, len(sequences) * max_steps)
        if self.is_ahead:
            request = Request(context.usage, max_new_tokens=max_steps)
            self._steps = PagedBeamSteps(runner, sequences, request, num_beams)

    def launch(self, choice: Choice, is_last: bool) -> None:
        if self.is_ahead:
            self._steps.reorder(choice.parents)
            if not is_last:
                self.logits = self._steps.launch(choice.tokens)

    def reorder(self, rows: np.ndarray) -> None:
        passes = self._passes
        self._num_steps += 1
        # The model's own call follows what a hook on the embedding changes within a pass.
        is_observed = passes.executor.embedding_is_observed
        if passes.watch and not self._is_stale and (is_observed or passes.is_stale(True)):
            self._is_stale = True
            passes.leave_own_loop()
            self._stock_steps.catch_up(self._num_steps)
        if self.is_ahead:
            self._steps.note_parents(rows)
        else:
            self.cache.reorder_cache(torch.from_numpy(rows))

    def advance(self, tokens: np.ndarray, input_ids: Tensor) -> None:
        if self.is_ahead:
            self._steps.commit()
            self._passes.forward.count_columns()
        elif self._is_stale:
            self.logits = self._stock_steps.next_logits(input_ids)
        else:
            self.logits = self._passes.forward.extend(tokens)


class GenericBeams:
    needs_ids = False

    def __init__(self, context: GenericCall, call: Call, max_steps: int) -> None:
        self._runner = runner = context.runner
        self._may_run_ahead = context.plan.allows(Saving.RUN_AHEAD)
        self._may_run_ahead &= call.input_ids.device == runner.device
        sequences, self.logits = context.prefill(call)
        self._batch = runner.memory.places[sequences[0]][0]
        self.layer_outputs = self._batch.layer_outputs
        self._steps = BeamSteps(runner, sequences, Request(context.usage, max_new_tokens=max_steps))
        num_beams = int(call.config.num_beams)
        self._order = BeamOrder(self._batch.dense, num_beams)
        self.is_ahead = False

    @property
    def cache(self) -> Any:
        return self._batch.cache

    def launch(self, choice: Choice, is_last: bool) -> None:
        batch = self._batch
        rows = choice.rows
        if not self._runner.steps_plainly:  # The model may read more than the last column.
            batch.input_ids = batch.input_ids.index_select(0, rows)
        if batch.cache is batch.dense.cache:
            self._order.reorder(rows)
        else:  # The model has made one of its own.
            batch.cache.reorder_cache(rows)
        self._tokens = choice.tokens
        self.is_ahead = self._may_run_ahead and self._runner.runs_ahead and not is_last
        if self.is_ahead:
            self.logits = self._steps.launch(self._tokens)

    def reorder(self, rows: np.ndarray) -> None:
        """The device has done that."""

    def advance(self, tokens: np.ndarray, input_ids: Tensor) -> None:
        if not self.is_ahead:
            self.logits = self._steps.launch(self._tokens)
        self._steps.commit()
        self.layer_outputs = self._batch.layer_outputs
