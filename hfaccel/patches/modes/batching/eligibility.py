"""Decides whether hfaccel's scheduler can serve a model's continuous batching."""

from typing import Any

import torch

from hfaccel.distributed.ranks import Ranks, ranks_of
from hfaccel.errors import Unsupported
from hfaccel.executors.base import Executor
from hfaccel.executors.fused.families import family_of
from hfaccel.patches.model.examination import examine
from hfaccel.patches.model.state import PatchState


def examine_for_batching(state: PatchState, model: Any) -> Executor:
    """Make an executor of the model as it is now, or raise Unsupported."""
    if state.executor == "generic":
        raise Unsupported(
            'continuous batching needs the fused executor; leave out executor="generic"'
        )
    family_of(model)
    if ranks_of(model).are_several:
        raise Unsupported("continuous batching is not served on a model that is split over ranks")
    with torch.autocast(model.device.type, enabled=False):  # It does not reach stock's thread.
        executor = examine(state, model, Ranks(), None, lambda _: None).executor
    if executor.runs_user_code:
        raise Unsupported("a hook or a module of yours would be shown other batches; remove it")
    if executor.rope_depends_on_length:
        raise Unsupported("this kind of RoPE depends on the batch's longest row")
    return executor
