"""The model spec: the records that the decoder runs on. They refer to the model's own tensors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.cache.spec import CacheGroup, StateGroup
from hfaccel.distributed.pipeline import Pipeline
from hfaccel.distributed.ranks import Ranks
from hfaccel.executors.fused.embedding import Embedding, LayerInputs
from hfaccel.executors.fused.layers import Layer, norms_fit
from hfaccel.executors.fused.rotary import RotarySpec
from hfaccel.executors.fused.skips import NUM_SLOTS
from hfaccel.guards import Guard
from hfaccel.kernels.attention.flash import VarlenFunction
from hfaccel.kernels.backend import Backend
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.moe.operands import Experts
from hfaccel.kernels.operands import Linear, RMSNorm


@dataclass
class BatchShape:
    """The rows of the pass that is running, for modules that have to get stock's shape."""

    num_rows: int = 1


class Stage(NamedTuple):
    """Consecutive layers on one device. Most models are one stage.

    The last has the final norm, and no layers if that has a device to itself.
    """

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
    embedding: Embedding | OpaqueModule | None  # None if it is observed; see `Executor`.
    # Each (id, other): the id stands for an image or a sound, and gets the other's embedding.
    placeholders: tuple[tuple[int, int], ...]
    input_scale: float  # Of the embeddings, also those that the caller gives.
    layer_inputs: LayerInputs | None
    rotary: RotarySpec
    stages: tuple[Stage, ...]
    norm: RMSNorm | None  # None before a pipeline's last rank.
    head: Linear | None  # None if it is observed.
    head_device: torch.device  # If it is tied to the embedding, that may be the first stage's.
    logit_scale: float
    logit_softcap: float | None
    vocab_size: int
    hidden_size: int
    dtype: torch.dtype  # Of the weights and the residual.
    compute_dtype: torch.dtype  # Of GEMMs and KV. Under autocast it differs.
    cache_groups: tuple[CacheGroup, ...]
    state_groups: tuple[StateGroup, ...]
    varlen_functions: tuple[VarlenFunction | None, ...]  # Per group, if FlashAttention prefills.
    ranks: Ranks
    pipeline: Pipeline | None
    graph_key: tuple[Any, ...]  # With the groups, all that a graph would build in.
    graph_obstacle: str | None  # Why a decode step's layers cannot be replayed from a graph.
    tokens_are_independent: bool
    batch_shape: BatchShape
    num_opaque_modules: int
    casts_inputs: bool  # A packed weight multiplies in another dtype than the model does.
    depends_on_values: bool  # Other values in the same tensors could give another spec.
    rounds_kv: bool  # See `Executor`.
    notes: tuple[str, ...]  # What costs speed, for the report.
    guard: Guard  # Of the modules' code, which the decoder stands in for.
    tensors: tuple[Tensor, ...]  # All that the decoder and the head read.
    kv_weights: tuple[Tensor, ...] | None  # All that keys and values depend on, if that is known.

    @property
    def layers(self) -> list[Layer]:
        return [layer for stage in self.stages for layer in stage.layers]

    @property
    def has_first_layer(self) -> bool:
        return self.pipeline is None or self.pipeline.is_first

    @property
    def num_skip_slots(self) -> int:
        return NUM_SLOTS if self.stages[0].layers[0].skips else 0

    @property
    def embedding_size(self) -> int:
        return self.hidden_size + (self.layer_inputs.total_size if self.layer_inputs else 0)

    @property
    def handover_size(self) -> int:
        """The width of what one stage gives the next."""
        return self.embedding_size + self.num_skip_slots * self.hidden_size

    @property
    def own_tensors(self) -> list[Tensor]:
        """Those that extraction has made, and that no weight's values have gone into."""
        all_experts = (layer.moe.experts for layer in self.layers if layer.moe)
        return [x.addresses for x in all_experts if isinstance(x, Experts)]

    def shapes_agree(self) -> bool:
        size = self.hidden_size
        weights = (self.embedding, self.head.weight if self.head else None)
        return (
            norms_fit(size, self.norm)
            and all(weight is None or weight.shape[1] == size for weight in weights)
            and (self.layer_inputs is None or self.layer_inputs.fits(size))
            and all(layer.fits(size) for layer in self.layers)
        )
