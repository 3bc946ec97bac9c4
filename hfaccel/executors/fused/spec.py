"""The records that the decoder runs on. They refer to the model's own tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.distributed.pipeline import Pipeline
from hfaccel.distributed.ranks import Ranks
from hfaccel.kernels.attention.flash import VarlenFunction
from hfaccel.kernels.attention.paged_kv import BlockLayout
from hfaccel.kernels.backend import Backend
from hfaccel.kernels.gemm.weights import OpaqueModule, Weight
from hfaccel.kernels.operands import AttentionParams, Experts, Linear, RMSNorm
from hfaccel.models.solar.modeling import Skips


class Attention(NamedTuple):
    norm: RMSNorm
    qkv: tuple[Linear, ...]
    heads: AttentionParams
    output: Linear

    def fits(self, width: int) -> bool:
        query, key, value = (linear.weight.shape for linear in self.qkv)
        grouped = key == value and query[0] % key[0] == 0
        return grouped and query[1] == key[1] == width and self.output.weight.shape == query[::-1]


class FeedForward(NamedTuple):
    norm: RMSNorm
    gate: Linear
    up: Linear
    down: Linear

    def fits(self, width: int) -> bool:
        return _is_mlp(self.gate.weight, self.up.weight, self.down.weight, width)


class MoE(NamedTuple):
    norm: RMSNorm
    experts: Experts | OpaqueModule

    def fits(self, width: int) -> bool:
        if isinstance(self.experts, OpaqueModule):
            return True
        gate, up, down = (matrices[0] for matrices in self.experts.matrices)
        return _is_mlp(gate, up, down, width) and self.experts.router.weight.shape[1] == width


class Layer(NamedTuple):
    """With both a feed-forward and a mixture, the mixture reads the layer's input."""

    skips: Skips | None
    attention: Attention
    feed_forward: FeedForward | None
    mixture: MoE | None


class Stage(NamedTuple):
    """Consecutive layers on one device. Most models are one stage."""

    layers: tuple[Layer, ...]
    block: BlockLayout
    backend: Backend
    varlen: VarlenFunction | None  # FlashAttention, if prefill should use it.


class TopModules(NamedTuple):
    """A model's modules, wherever its family keeps them."""

    embedding: Any
    layers: Any
    norm: Any
    head: Any
    rotary: Any


class ModelSpec(NamedTuple):
    """This process's part of a model.

    `embedding` and `head` are None where the user can see their calls, which then have to be
    stock's own.
    """

    trunk: TopModules
    embedding: Tensor | OpaqueModule | None
    stages: tuple[Stage, ...]
    norm: RMSNorm | None  # None before a pipeline's last rank.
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
    tokens_are_independent: bool  # No called module lets one token's result depend on another's.
    contents: tuple[Tensor, ...] | None  # All that keys and values depend on, if that is known.

    @property
    def layers(self) -> list[Layer]:
        return [layer for stage in self.stages for layer in stage.layers]

    @property
    def blocks(self) -> tuple[BlockLayout, ...]:
        return tuple(stage.block for stage in self.stages)

    @property
    def compute_dtype(self) -> torch.dtype:
        """Under autocast, it differs from `dtype`."""
        return self.stages[0].block.dtype

    def shapes_agree(self) -> bool:
        width, rates = self.width, getattr(self.trunk.rotary, "inv_freq", None)
        tables = (self.embedding, self.head.weight if self.head else None)
        parts = (part for layer in self.layers for part in layer[1:] if part)
        return (
            (rates is None or 2 * len(rates) == self.stages[0].block.head_dim)
            and (self.norm is None or len(self.norm.weight) == width)
            and all(table is None or table.shape[1] == width for table in tables)
            and all(part.norm.weight.shape[0] == width and part.fits(width) for part in parts)
        )


def _is_mlp(gate: Weight, up: Weight, down: Weight, width: int) -> bool:
    return gate.shape == up.shape == down.shape[::-1] and gate.shape[1] == width
