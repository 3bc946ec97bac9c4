"""The records that the decoder runs on. They refer to the model's own tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.distributed.pipeline import Pipeline
from hfaccel.distributed.ranks import Ranks
from hfaccel.kernels.attention.flash import Varlen
from hfaccel.kernels.attention.paged_kv import BlockShape
from hfaccel.kernels.backend import Backend
from hfaccel.kernels.gemm.weights import Called, Matrix
from hfaccel.kernels.operands import Experts, Heads, Linear, Norm
from hfaccel.models.solar.modeling import Skips


class Attention(NamedTuple):
    norm: Norm
    qkv: tuple[Linear, ...]
    heads: Heads
    output: Linear

    def fits(self, width: int) -> bool:
        query, key, value = (linear.weight.shape for linear in self.qkv)
        grouped = key == value and query[0] % key[0] == 0
        return grouped and query[1] == key[1] == width and self.output.weight.shape == query[::-1]


class FeedForward(NamedTuple):
    norm: Norm
    gate: Linear
    up: Linear
    down: Linear

    def fits(self, width: int) -> bool:
        return _is_mlp(self.gate.weight, self.up.weight, self.down.weight, width)


class Mixture(NamedTuple):
    norm: Norm
    experts: Experts | Called

    def fits(self, width: int) -> bool:
        if isinstance(self.experts, Called):
            return True
        gate, up, down = (matrices[0] for matrices in self.experts.matrices)
        return _is_mlp(gate, up, down, width) and self.experts.router.weight.shape[1] == width


class Layer(NamedTuple):
    """With both a feed-forward and a mixture, the mixture reads the layer's input."""

    skips: Skips | None
    attention: Attention
    feed_forward: FeedForward | None
    mixture: Mixture | None


class Stage(NamedTuple):
    """Consecutive layers on one device. Most models are one stage."""

    layers: tuple[Layer, ...]
    block: BlockShape
    backend: Backend
    varlen: Varlen | None  # FlashAttention, if prefill should use it.


class Trunk(NamedTuple):
    """A model's modules, wherever its family keeps them."""

    embedding: Any
    layers: Any
    norm: Any
    head: Any
    rotary: Any


class Weights(NamedTuple):
    """This process's part of a model.

    `embedding` and `head` are None where the user can see their calls, which then have to be
    stock's own.
    """

    trunk: Trunk
    embedding: Tensor | Called | None
    stages: tuple[Stage, ...]
    norm: Norm | None  # None before a pipeline's last rank.
    head: Linear | None
    logit_scale: float
    vocab: int
    width: int
    dtype: torch.dtype  # Of the residual stream.
    window: int | None
    ranks: Ranks
    pipeline: Pipeline | None
    fingerprint: tuple[Any, ...]  # Every address and constant that a graph would build in.
    capturable: bool  # A decode step's layers can be replayed from a graph.
    rows_are_apart: bool  # No called module lets one token's result depend on another's.
    contents: tuple[Tensor, ...] | None  # All that keys and values depend on, if that is known.

    @property
    def layers(self) -> list[Layer]:
        return [layer for stage in self.stages for layer in stage.layers]

    @property
    def blocks(self) -> tuple[BlockShape, ...]:
        return tuple(stage.block for stage in self.stages)

    @property
    def product_dtype(self) -> torch.dtype:
        """Under autocast, it differs from `dtype`."""
        return self.stages[0].block.dtype

    def shapes_agree(self) -> bool:
        width, rates = self.width, getattr(self.trunk.rotary, "inv_freq", None)
        tables = (self.embedding, self.head.weight if self.head else None)
        parts = (part for layer in self.layers for part in layer[1:] if part)
        return (
            (rates is None or 2 * len(rates) == self.stages[0].block.head_size)
            and (self.norm is None or len(self.norm.gain) == width)
            and all(table is None or table.shape[1] == width for table in tables)
            and all(part.norm.gain.shape[0] == width and part.fits(width) for part in parts)
        )


def _is_mlp(gate: Matrix, up: Matrix, down: Matrix, width: int) -> bool:
    return gate.shape == up.shape == down.shape[::-1] and gate.shape[1] == width
