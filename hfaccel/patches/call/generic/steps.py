"""The decode loop's steps on the generic executor."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.sampler import Scores
from hfaccel.patches.call.callbacks import TextRequest
from hfaccel.patches.call.generic.forward import GenericForward
from hfaccel.patches.compat.versions import next_kwargs


class ModelSteps:
    """Lets the model prepare each step's inputs, as in stock's loop. See `Steps`."""

    def __init__(
        self,
        forward: GenericForward,
        request: TextRequest,
        kwargs: dict[str, Any],
        cache_is_kept: bool,
    ) -> None:
        self.forward, self.model, self.kwargs = forward, forward.model, kwargs
        self._input_ids, self._rows = request.input_ids, request.sampler.all_rows
        config = self.model.config.get_text_config(decoder=True)
        # A pass that nobody wants must not meet an id or a position that the model lacks.
        self._max_columns = getattr(config, "max_position_embeddings", None) or math.inf
        is_known = 0 <= (request.sampler.pad_token_id or 0) < getattr(config, "vocab_size", 0)
        # Nor can it be taken back, so nobody may look at the cache.
        self._may_run_ahead = is_known and not (cache_is_kept or forward.has_callbacks)

    @property
    def runs_ahead(self) -> bool:
        graph = self.forward.runner.graph
        if graph is None or not (self._may_run_ahead and graph.changes_only_the_cache):
            return False
        return self._input_ids.shape[1] < self._max_columns

    def execute(self, next_inputs: Tensor, tokens_left: float) -> Scores:
        model = self.model
        self._input_ids = torch.cat([self._input_ids, next_inputs[:, None]], dim=-1)
        inputs = model.prepare_inputs_for_generation(
            self._input_ids, next_sequence_length=1, **self.kwargs
        )
        outputs = model(**inputs, return_dict=True)
        self.kwargs = next_kwargs(model, outputs, self.kwargs)
        return Scores(last_logits(outputs), self._rows)

    def update(self, tokens: np.ndarray, unfinished: np.ndarray) -> None:
        """Finished rows stay, since the modules may look across rows."""

    def accept(self) -> None:
        """A pass has already counted."""


def last_logits(outputs: Any) -> Tensor:
    return sampled_dtype(outputs.logits[:, -1])


def sampled_dtype(logits: Tensor) -> Tensor:
    return logits.float() if logits.dtype == torch.float64 else logits  # Stock samples in fp32.
