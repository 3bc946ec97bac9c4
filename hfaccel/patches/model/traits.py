"""Each fact about a model that decides how its calls can run, stated once."""

import math
from typing import NamedTuple

from hfaccel.executors.base import Executor


class ModelTraits(NamedTuple):
    executor: str  # "fused" or "generic".
    vocab_size: int
    is_split: bool = False  # Over ranks.
    runs_user_code: bool = False  # In a pass: a hook, or a module that could do anything.
    mixes_rows: bool = False  # A layer quantises or normalises over the whole batch.
    draws_numbers: bool = False  # In a pass, as dropout does.
    rope_depends_on_length: bool = False  # On the highest position in the batch.
    max_positions: float = math.inf  # Beyond these, a table of position embeddings may end.
    has_recurrent_layers: bool = False
    has_encoder: bool = False
    is_wrapped: bool = False  # The model's own call has to be made, for a hook or a wrapper.
    has_own_steps: bool = False  # The user's code prepares its inputs between passes.
    has_own_loop: bool = False  # Some of stock's sampling, stopping or beam code is replaced.
    # The fused executor knows its layers, so these hold for any model that it takes.
    has_known_layers: bool = True  # Several tokens in one pass give what so many steps would.
    rows_can_leave: bool = True  # No row's result depends on the others.
    rows_can_join: bool = True  # Nor on how much padding comes before it.


def fused_traits(executor: Executor) -> ModelTraits:
    return ModelTraits(
        "fused",
        executor.vocab_size,
        is_split=executor.ranks.are_several,
        runs_user_code=executor.runs_user_code,
        rope_depends_on_length=executor.rope_depends_on_length,
        has_recurrent_layers=bool(executor.state_groups),
    )
