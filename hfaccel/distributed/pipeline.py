"""A rank's place in transformers' pipeline parallelism."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.gemm.skinny import linear_reference
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.operands import Linear
from hfaccel.kernels.residual import Residual


def is_on_another_rank(module: Any) -> bool:
    return type(module).__name__ == "PipelineIdentityLayer"


class Pipeline(NamedTuple):
    """Packed tokens go from rank to rank, with the streams that skips have saved."""

    stage: Any  # transformers' own record.
    slots: int  # For saved streams.

    @property
    def is_last(self) -> bool:
        return self.stage.pp_is_last_stage

    def receive(self, like: Tensor) -> Residual:
        """`like` is the embedded tokens, which only the first rank has for real."""
        if self.stage.pp_is_first_stage:
            return Residual(like)
        total, *saved = self.stage.communicate(
            "recv_forward",
            device=like.device,
            dtype=like.dtype,
            shape=(1 + self.slots, *like.shape),
        )
        return Residual(total, saved=dict(enumerate(saved)))

    def send(self, residual: Residual) -> None:
        if self.is_last:
            return
        total = residual.materialize()
        carried = torch.stack([total, *(residual.saved.get(x, total) for x in range(self.slots))])
        self.stage.communicate(
            "send_forward", device=total.device, dtype=total.dtype, tensor=carried
        )

    def shared_head(
        self, head: Linear | None, shape: tuple[int, int], dtype: torch.dtype
    ) -> Linear:
        """The last rank's logits, on every rank."""

        def logits(hidden: Tensor) -> Tensor:
            own = None if head is None else linear_reference(hidden, head)[None]
            return self.stage.broadcast_from_last(own, dtype=dtype, device=hidden.device)[0]

        return Linear(OpaqueModule(logits, shape), None, dtype)


def blank_embedding(shape: tuple[int, int], dtype: torch.dtype) -> OpaqueModule:
    """For later ranks, which need only the count of tokens."""
    return OpaqueModule(lambda ids: ids.new_zeros(len(ids), shape[1], dtype=dtype), shape)
