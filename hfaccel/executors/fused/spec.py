"""The model spec: the records that the decoder runs on. They refer to the model's own tensors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.cache.spec import CacheGroup
from hfaccel.distributed.pipeline import Pipeline
from hfaccel.distributed.ranks import Ranks
from hfaccel.guards import Guard
from hfaccel.kernels.attention.flash import VarlenFunction
from hfaccel.kernels.backend import Backend
from hfaccel.kernels.gemm.weights import OpaqueModule, Weight
from hfaccel.kernels.moe.operands import Experts
from hfaccel.kernels.operands import AttentionParams, Linear, RMSNorm
from hfaccel.models.solar.modeling import Skips


@dataclass
class BatchShape:
    """The rows of the pass that is running, for modules that have to get stock's shape."""

    num_rows: int = 1


class Attention(NamedTuple):
    norm: RMSNorm
    qkv: tuple[Linear, ...]
    params: AttentionParams
    cache_group: int
    output: Linear

    def fits(self, hidden_size: int) -> bool:
        query, key, value = (linear.weight.shape for linear in self.qkv)
        grouped = key == value and query[0] % key[0] == 0
        inputs_fit = query[1] == key[1] == hidden_size
        return grouped and inputs_fit and self.output.weight.shape == query[::-1]


class MLP(NamedTuple):
    norm: RMSNorm
    gate: Linear
    up: Linear
    down: Linear

    def fits(self, hidden_size: int) -> bool:
        return _is_mlp(self.gate.weight, self.up.weight, self.down.weight, hidden_size)


class MoE(NamedTuple):
    norm: RMSNorm
    experts: Experts | OpaqueModule

    def fits(self, hidden_size: int) -> bool:
        if isinstance(self.experts, OpaqueModule):
            return True
        gate, up, down = (matrices[0] for matrices in self.experts.matrices)
        router_fits = self.experts.router.weight.shape[1] == hidden_size
        return router_fits and _is_mlp(gate, up, down, hidden_size)


class Layer(NamedTuple):
    """One decoder layer. If it has both an MLP and experts, the experts read the layer's input."""

    skips: Skips | None
    attention: Attention
    mlp: MLP | None
    moe: MoE | None


class Stage(NamedTuple):
    """Consecutive layers on one device. Most models are one stage."""

    layers: tuple[Layer, ...]
    device: torch.device
    backend: Backend


class TopModules(NamedTuple):
    """A model's outermost modules, wherever its family keeps them."""

    embedding: Any
    layers: Any
    norm: Any
    head: Any
    rotary: Any


class ModelSpec(NamedTuple):
    """This process's part of a model."""

    modules: TopModules
    embedding: Tensor | OpaqueModule | None  # None if it is observed; see `Executor`.
    stages: tuple[Stage, ...]
    norm: RMSNorm | None  # None before a pipeline's last rank.
    head: Linear | None  # None if it is observed.
    logit_scale: float
    vocab_size: int
    hidden_size: int
    dtype: torch.dtype  # Of the weights and the residual.
    compute_dtype: torch.dtype  # Of GEMMs and KV. Under autocast it differs.
    cache_groups: tuple[CacheGroup, ...]
    varlen_functions: tuple[VarlenFunction | None, ...]  # Per group, if FlashAttention prefills.
    ranks: Ranks
    pipeline: Pipeline | None
    graph_key: tuple[Any, ...]  # With the cache groups, all that a graph would build in.
    is_capturable: bool  # A decode step's layers can be replayed from a graph.
    tokens_are_independent: bool
    batch_shape: BatchShape
    num_opaque_modules: int
    guard: Guard  # Of the modules' code, which the decoder stands in for.
    tensors: tuple[Tensor, ...]  # All that the decoder and the head read.
    kv_weights: tuple[Tensor, ...] | None  # All that keys and values depend on, if that is known.

    @property
    def layers(self) -> list[Layer]:
        return [layer for stage in self.stages for layer in stage.layers]

    def shapes_agree(self) -> bool:
        size, inv_freq = self.hidden_size, getattr(self.modules.rotary, "inv_freq", None)
        tables = (self.embedding, self.head.weight if self.head else None)
        parts = (part for layer in self.layers for part in layer[1:] if part)
        return (
            (inv_freq is None or 2 * len(inv_freq) == self.cache_groups[0].spec.head_dim)
            and (self.norm is None or len(self.norm.weight) == size)
            and all(table is None or table.shape[1] == size for table in tables)
            and all(part.norm.weight.shape[0] == size and part.fits(size) for part in parts)
        )


def _is_mlp(gate: Weight, up: Weight, down: Weight, hidden_size: int) -> bool:
    return gate.shape == up.shape == down.shape[::-1] and gate.shape[1] == hidden_size
