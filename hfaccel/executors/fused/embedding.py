"""Token embeddings, and the further input that Gemma 4 gives each layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.layer_ops import LayerOps
from hfaccel.kernels.operands import Linear, RMSNorm
from hfaccel.kernels.residual import Residual


class Embedding(NamedTuple):
    table: Tensor
    scale: Tensor | None = None  # One number.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape

    def look_up(self, ids: Tensor, out: Tensor | None = None) -> Tensor:
        """Turn packed ids into [tokens, size]."""
        embeds = torch.index_select(self.table, 0, ids, out=out)
        return embeds if self.scale is None else embeds.mul_(self.scale.to(embeds.dtype))


class LayerInputs(NamedTuple):
    """Mixes a second embedding of a token with a projection of its first."""

    embedding: Embedding | OpaqueModule  # [vocab_size, layers * size]
    projection: Linear
    norm: RMSNorm  # [size]
    scale: float

    @property
    def total_size(self) -> int:
        return self.projection.out_features

    def fits(self, hidden_size: int) -> bool:
        return self.projection.weight.shape == (self.embedding.shape[1], hidden_size)

    def compute(self, ops: LayerOps, first: Tensor, second: Tensor) -> Tensor:
        """Take both embeddings; return [tokens, layers * size]."""
        assert self.norm.weight is not None
        projected = ops.linear(first.to(self.projection.dtype), self.projection)
        by_layer = Residual(projected.view(-1, len(self.norm.weight)))
        normed = ops.norm(by_layer, self.norm, projected.dtype).view_as(projected)
        return (normed + second).mul_(self.scale).to(projected.dtype)
