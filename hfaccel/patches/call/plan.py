"""Finds what makes a call's rows advance together, so that none may wait, leave or run ahead."""

from typing import Any

import transformers

from hfaccel.inspection import package_of
from hfaccel.patches.call.callbacks import TextRequest
from hfaccel.patches.call.logits_processors import is_row_wise


def why_rows_stay(request: TextRequest, vocab_size: int, users: list[Any]) -> str | None:
    """Name what looks at a finished row's logits, with its remedy.

    `users` are the processors that run code of the user's, even if their class is transformers'.
    """
    for name in ("scores", "logits"):
        if getattr(request, name) is not None:
            return f"`output_{name}` has every row at every step; leave it out"
    if others := [*users, *(x for x in request.processors if not is_row_wise(x))]:
        return f"{_name_of(others[0])} is shown every row at every step; leave it out"
    pad_token_id = request.stopping.pad_token_id
    if pad_token_id is None and request.stopping.called:
        return "without `eos_token_id`, stopped rows go on generating; set one"
    if not 0 <= (pad_token_id or 0) < vocab_size:
        return "`pad_token_id` is outside the vocabulary; set another"
    return None


def why_in_step(request: TextRequest, vocab_size: int) -> str | None:
    """Name what is shown the whole batch at every step, with its remedy."""
    for criterion in request.stopping.called:
        if not is_row_wise_criterion(criterion):
            return f"{_name_of(criterion)} is shown every row at every step; leave it out"
    if request.streamer is not None and len(request.input_ids) > 1:
        return "the streamer is given every row at every step; leave it out"
    return why_rows_stay(request, vocab_size, [])


def is_row_wise_criterion(criterion: Any) -> bool:
    return type(criterion) in (transformers.StopStringCriteria, transformers.EosTokenCriteria)


def _name_of(callback: Any) -> str:
    name = getattr(callback, "__name__", type(callback).__name__)
    return f"`{name}`" if package_of(callback) == "transformers" else f"your `{name}`"
