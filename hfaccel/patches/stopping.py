"""A call's stopping criteria, for hfaccel's own loops."""

import math
from typing import Any

import torch
import transformers

_BUILT_IN = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)


class Stopping:
    """The stopping criteria, sorted by who evaluates them."""

    def __init__(self, criteria: list[Any], config: Any, device: torch.device) -> None:
        self.lengths, eos = ([c for c in criteria if type(c) is cls] for cls in _BUILT_IN)
        others = (criterion for criterion in criteria if type(criterion) not in _BUILT_IN)
        self.called = transformers.StoppingCriteriaList(others)
        self.max_length = min((limit.max_length for limit in self.lengths), default=math.inf)
        ids = [criterion.eos_token_id.flatten().to(device, torch.int64) for criterion in eos]
        self.eos_token_ids = torch.cat(ids) if ids else None
        self.pad_token_id = int(config._pad_token_tensor) if pads_finished_rows(criteria) else None

    def reached(self, length: int) -> bool:
        """Whether `length` columns are the most that the call allows."""
        for limit in self.lengths:
            if length > (limit.max_position_embeddings or math.inf):
                limit(torch.empty(0, length), None)  # For its warning.
        return length >= self.max_length


def pads_finished_rows(criteria: list[Any]) -> bool:
    """Whether stock pads a finished row. Otherwise it lets the row go on generating."""
    return any(hasattr(criterion, "eos_token_id") for criterion in criteria)
