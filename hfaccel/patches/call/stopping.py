"""A call's stopping criteria, for hfaccel's own loops."""

import itertools
import math
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from hfaccel.patches.compat.stock_code import FUSABLE_CRITERIA

UNREACHABLE_LENGTH = 1 << 30  # It stands for any longer limit, so that sums of lengths fit numpy.


class Stopping:
    """The stopping criteria, sorted by who evaluates them. Their settings are read as they are now.

    Length and EOS are evaluated by hfaccel, unless they follow a criterion that could change them.
    """

    def __init__(
        self, criteria: list[Any], config: Any, device: torch.device, fuses: bool = True
    ) -> None:
        self.called = transformers.StoppingCriteriaList(
            called_criteria(criteria) if fuses else criteria
        )
        fused = criteria[: len(criteria) - len(self.called)]
        self._lengths = [x for x in fused if type(x) is transformers.MaxLengthCriteria]
        self._eos = [x for x in fused if type(x) is transformers.EosTokenCriteria]
        self.pad_token_id = int(config._pad_token_tensor) if pads_finished_rows(criteria) else None
        self.all_or_none: list[Any] = []  # The first that gave one answer for the whole batch.
        self._device = device

    @property
    def max_length(self) -> int:
        return min((whole_length(x.max_length) for x in self._lengths), default=UNREACHABLE_LENGTH)

    def eos_token_ids(self) -> Tensor | None:
        """Return the EOS ids. If they are one tensor on the device, that is not copied."""
        for criterion in self._eos:  # As its own call would.
            criterion.eos_token_id = criterion.eos_token_id.to(self._device)
        ids = [criterion.eos_token_id.flatten().long() for criterion in self._eos]
        return torch.cat(ids) if len(ids) > 1 else ids[0].contiguous() if ids else None

    def find_stopped(self, input_ids: Tensor, scores: Any) -> Tensor:
        """Call the criteria that hfaccel does not evaluate."""
        observed = (partial(self._observe, criterion) for criterion in self.called)
        return transformers.StoppingCriteriaList(observed)(input_ids, scores)

    def _observe(self, criterion: Any, input_ids: Tensor, scores: Any) -> Any:
        stopped = criterion(input_ids, scores)
        if not self.all_or_none and len(input_ids) > 1 and not getattr(stopped, "ndim", 0):
            self.all_or_none.append(criterion)
        return stopped

    def reached(self, length: int) -> bool:
        """Whether `length` columns are the most that the call allows."""
        self.remind(length, length)
        return length >= self.max_length

    def remind(self, first: int, last: int) -> None:
        """Give stock's reminder of the context length, if it would at any of these lengths."""
        for limit in self._lengths:
            if (context := limit.max_position_embeddings) is not None and last > context:
                limit(torch.empty(0, max(first, int(context) + 1), device="cpu"), None)


def called_criteria(criteria: list[Any]) -> list[Any]:
    return list(itertools.dropwhile(lambda x: type(x) in FUSABLE_CRITERIA, criteria))


def whole_length(limit: Any) -> int:
    """Return the length at which a limit stops a call. Stock takes any type that compares."""
    if type(limit) is not int:
        limit = float(limit)
    return math.ceil(max(limit, 0)) if limit < UNREACHABLE_LENGTH else UNREACHABLE_LENGTH


def pads_finished_rows(criteria: list[Any]) -> bool:
    """Whether stock pads a finished row. Otherwise it lets the row go on generating."""
    return any(hasattr(criterion, "eos_token_id") for criterion in criteria)
