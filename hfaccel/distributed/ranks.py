"""The processes that run one model together, and the decisions that they have to share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from hfaccel.distributed.tensor_parallel import tensor_group
from hfaccel.errors import BadSplit, Unsupported

Result = TypeVar("Result")


class Ranks(NamedTuple):
    """The process groups that share one model. Data-parallel peers each have a whole one."""

    tensor: Any = None  # Process groups.
    pipeline: Any = None

    @property
    def are_several(self) -> bool:
        return self.tensor is not None or self.pipeline is not None

    @property
    def tensor_place(self) -> tuple[int, int]:
        """This process's rank in the tensor-parallel group, and that group's size."""
        return (0, 1) if self.tensor is None else (self.tensor.rank(), self.tensor.size())

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in the same order on each."""
        values = [value]
        for group in self:
            if group is not None:
                lists: list[Any] = [None] * group.size()
                dist.all_gather_object(lists, values, group)
                values = [value for own in lists for value in own]
        return values

    def agree(self, examine: Callable[[], tuple[Result, Any]], inputs: Callable[[], Any]) -> Result:
        """Return `examine`'s result, or raise on every rank the error that it raises on any.

        `examine` also returns a plan, which has to be the same everywhere, as do the `inputs`.
        """
        if not self.are_several:
            return examine()[0]
        error = None
        plan = None
        try:
            result, plan = examine()
        except (Unsupported, ValueError) as raised:
            # Not the error itself: raised from a local, it would keep the callers' frames alive.
            error = (type(raised), raised.args)
        errors, plans, given = zip(*self.gather((error, plan, inputs())), strict=True)
        if len(set(given)) > 1:
            raise BadSplit("the ranks that share this model were given different prompts or limits")
        if failures := [error for error in errors if error is not None]:
            kind, args = min(failures, key=lambda error: issubclass(error[0], Unsupported))
            raise kind(*args)
        if len(set(plans)) > 1:
            raise Unsupported("the ranks differ in their hooks, modules or caches")
        return result


def ranks_of(model: Any) -> Ranks:
    if not (dist.is_available() and dist.is_initialized()):
        return Ranks()
    groups = (group for module in model.modules() if (group := tensor_group(module)) is not None)
    stage = getattr(model, "_pp_stage", None)
    return Ranks(next(groups, None), stage.pp_group if stage else None)
