"""Stock's padded batch on the generic executor: a cache, and the arguments of its next pass."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from hfaccel.engine.sequence import Sequence
from hfaccel.executors.generic.dense_cache import DenseCache
from hfaccel.executors.generic.row_selection import Rows, aligned, select_rows
from hfaccel.kernels.runtime import upload
from hfaccel.patches.call.generic.sources import rows_of
from hfaccel.patches.compat.versions import next_kwargs

BY_COLUMN = ("attention_mask", "position_ids", "token_type_ids")  # Each [rows, columns].
ONLY_FOR_PROMPTS = ("inputs_embeds", "labels")  # These have the rows first too.
Forward = Callable[[dict[str, Any]], Any]


@dataclass(eq=False)
class DenseBatch:
    model: Any
    cache_keyword: str
    input_ids: Tensor
    kwargs: dict[str, Any]  # As in stock's loop. After a pass they have the next token's column.
    dense: DenseCache
    num_columns: int = 0  # In the cache.
    # The fields of the latest pass's output that are wanted besides the logits.
    layer_outputs: dict[str, Any] = field(default_factory=dict)
    # Columns that steps have added to the cache, and that `input_ids` and `kwargs` still lack.
    _later_ids: list[Tensor] = field(default_factory=list, init=False)

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def cache(self) -> Any:
        return self.kwargs[self.cache_keyword]

    def prefill(self, forward: Forward) -> Tensor:
        """Compute the prompts. Returns the last column's logits, [rows, vocab_size]."""
        inputs = self.model.prepare_inputs_for_generation(
            self.input_ids, is_first_iteration=True, **self.kwargs
        )
        return self.take_prefill(forward(inputs | {"return_dict": True}))

    def take_prefill(self, outputs: Any) -> Tensor:
        self._take(outputs, self.kwargs)
        return _sampled_dtype(outputs.logits[:, -1]).clone()

    def repeat(self, whole: "DenseBatch", logits: Tensor) -> Tensor:
        """Give `whole`, in which each of its rows comes several times, what prefill has made."""
        cross = self.dense.cross
        assert cross is not None
        cross.share(len(whole) // len(self))
        self.dense.own.batch_repeat_interleave(cross.repeats)
        rows = torch.arange(len(whole), device=logits.device) // cross.repeats
        whole.kwargs = next_kwargs(self.model, CausalLMOutputWithPast(), whole.kwargs)
        whole.layer_outputs = rows_of(self.layer_outputs, rows)
        return logits[rows]

    def run(self, new_ids: Tensor, forward: Forward) -> Tensor:
        """Add columns, [rows, count]. Returns their logits."""
        count = new_ids.shape[1]
        self.skip(new_ids[:, :-1])
        self.input_ids = torch.cat([self.input_ids, new_ids[:, -1:]], dim=-1)
        inputs = self.model.prepare_inputs_for_generation(
            self.input_ids, next_sequence_length=count, **self.kwargs
        )
        if count > 1 and "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = count
        outputs = forward(inputs | {"return_dict": True})
        self.num_columns += 1
        self._take(outputs, dict(self.kwargs))
        return _sampled_dtype(outputs.logits[:, -count:])

    def note_step(self, new_ids: Tensor, logits: Tensor) -> Tensor:
        """Count a column, [rows, 1], whose step needed no arguments. Returns as `run` does."""
        self._later_ids.append(new_ids)
        self.num_columns += 1
        return _sampled_dtype(logits)

    def settle(self) -> None:
        """Bring the arguments and the cache's layers up to date."""
        self.dense.settle()
        if count := len(self._later_ids):
            self.input_ids = torch.cat([self.input_ids, *self._later_ids], dim=-1)
            self._later_ids = []
            self.kwargs = self.model._update_model_kwargs_for_generation(
                CausalLMOutputWithPast(), dict(self.kwargs), self.dense.cross is not None, count
            )

    def skip(self, new_ids: Tensor) -> None:
        """Extend the arguments alone, a column at a time, or token types would be copied."""
        self.settle()
        for column in range(new_ids.shape[1]):
            self.input_ids = torch.cat([self.input_ids, new_ids[:, column, None]], dim=-1)
            self.kwargs = next_kwargs(self.model, CausalLMOutputWithPast(), dict(self.kwargs))
            self.num_columns += 1

    def idle(self, rows: Tensor) -> None:
        """Let these rows attend to nothing, and keep their positions within any table."""
        if self.dense.cross:  # The mask is the encoder's, and no row outlasts the others.
            return
        self.settle()
        if (mask := self.kwargs.get("attention_mask")) is not None:
            mask[rows.to(mask.device), :-1] = 0
        if (positions := self.kwargs.get("position_ids")) is not None:
            positions[rows.to(positions.device), -1] = 0

    def _take(self, outputs: Any, kwargs: dict[str, Any]) -> None:
        self.kwargs = next_kwargs(self.model, outputs, kwargs)
        self.layer_outputs = {name: getattr(outputs, name) for name in self.layer_outputs}


def batch_of(
    model: Any, keyword: str, ids: Tensor, kwargs: dict[str, Any], limit: int
) -> DenseBatch:
    """Begin a batch with an empty cache, which may grow to `limit` columns."""
    cache = DynamicCache(config=model.config)
    inputs = kwargs.get("inputs_embeds")
    columns = (ids if inputs is None else inputs).shape[1]
    kwargs = kwargs | {keyword: cache, "use_cache": True}
    return DenseBatch(model, keyword, ids, kwargs, DenseCache(cache, limit), columns)


def left_padded(model: Any, keyword: str, sequences: list[Sequence]) -> DenseBatch:
    """Begin a batch from the sequences' own tokens."""
    columns = max(len(sequence.ids) for sequence in sequences)
    arrays = np.zeros((3, len(sequences), columns), np.int64)
    for row, sequence in enumerate(sequences):
        ids, mask, positions = arrays[:, row, -len(sequence.ids) :]
        ids[:] = sequence.ids
        mask[:] = 1
        positions[:] = sequence.positions_of(0, len(sequence.ids))
    input_ids, attention_mask, position_ids = upload(arrays, model.device)
    kwargs: dict[str, Any] = {"attention_mask": attention_mask, "position_ids": position_ids}
    if model._supports_logits_to_keep():
        kwargs["logits_to_keep"] = 1
    return batch_of(model, keyword, input_ids, kwargs, columns)


def gather(
    parts: dict[DenseBatch, list[int]], num_columns: int, limit: int, consumes: bool = True
) -> DenseBatch:
    """Make a batch of some rows of others, with their last columns in line."""
    for batch in parts:
        batch.settle()
    first = next(iter(parts))
    indices = [upload(np.array(rows), first.input_ids.device) for rows in parts.values()]
    caches = [Rows(batch.cache, index) for batch, index in zip(parts, indices, strict=True)]
    if first.dense.cross:
        first.dense.cross.show_every_row()
    for batch in parts if consumes else ():
        batch.dense.forget()
    cache = select_rows(caches, num_columns, consumes)
    kwargs = {name: x for name, x in first.kwargs.items() if name not in ONLY_FOR_PROMPTS}
    kwargs[first.cache_keyword] = cache
    if first.dense.cross:  # Its rows never join, so all keep their columns.
        kwargs = rows_of(kwargs, indices[0])
    for name in () if first.dense.cross else BY_COLUMN:
        if kwargs.get(name) is not None:
            kwargs[name] = aligned([x.kwargs[name] for x in parts], indices, num_columns + 1, 1)
    num_ids = first.input_ids.shape[1] + num_columns - first.num_columns
    ids = aligned([x.input_ids for x in parts], indices, num_ids, 1)
    dense = DenseCache(cache, limit)
    return DenseBatch(first.model, first.cache_keyword, ids, kwargs, dense, num_columns)


def _sampled_dtype(logits: Tensor) -> Tensor:
    return logits.float() if logits.dtype == torch.float64 else logits  # Stock samples in fp32.
