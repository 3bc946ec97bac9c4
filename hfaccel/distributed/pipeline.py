"""A rank's place in transformers' pipeline parallelism."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


def is_on_another_rank(module: Any) -> bool:
    return type(module).__name__ == "PipelineIdentityLayer"


class Pipeline(NamedTuple):
    """Passes tensors from each rank to the next. transformers makes the host wait for each."""

    stage: Any  # transformers' own record.

    @property
    def is_first(self) -> bool:
        return self.stage.pp_is_first_stage

    @property
    def is_last(self) -> bool:
        return self.stage.pp_is_last_stage

    def receive(self, size: int, like: Tensor) -> Tensor:
        """Receive [tokens, size], with the tokens, dtype and device of `like`."""
        shape = (len(like), size)
        return self.stage.communicate(
            "recv_forward", device=like.device, dtype=like.dtype, shape=shape
        )

    def send(self, x: Tensor) -> None:
        self.stage.communicate("send_forward", device=x.device, dtype=x.dtype, tensor=x)

    def broadcast_from_last(
        self, matrix: Tensor | None, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        batch = None if matrix is None else matrix[None]
        return self.stage.broadcast_from_last(batch, dtype=dtype, device=device)[0]
