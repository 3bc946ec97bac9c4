"""What each layer keeps in the cache, and the groups of layers that keep the same."""

import math
from typing import Generic, NamedTuple, TypeVar

import torch

from hfaccel.kernels.attention.paged_kv import BlockLayout
from hfaccel.kernels.delta_rule.state import StateLayout


class CacheSpec(NamedTuple):
    """One layer's keys and values."""

    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    sliding_window: int | None = None
    # Kernels follow addresses, so their pool grows without copying. Outside graphs the references
    # index one tensor, which has to be reallocated.
    single_slab: bool = False
    latent_dim: int | None = None  # See `BlockLayout`.


class CacheGroup(NamedTuple):
    """Layers with equal specs. They share a block pool, and each sequence's block table."""

    spec: CacheSpec
    layers: tuple[int, ...]  # Their indices in the model.
    scales: tuple[tuple[float, float], ...] | None = None  # See `BlockLayout`.

    @property
    def layout(self) -> BlockLayout:
        spec = self.spec
        return BlockLayout(len(self.layers), *spec[:4], self.scales, spec.latent_dim)

    @property
    def token_bytes(self) -> int:
        layout = self.layout
        return math.prod(layout.block_shape(1)) * layout.stored_dtype.itemsize


class StateSpec(NamedTuple):
    """One recurrent layer's state, whose size does not depend on the sequence's length."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    device: torch.device
    single_slab: bool = False  # See `CacheSpec`.


class StateGroup(NamedTuple):
    """Recurrent layers with equal specs. They share a pool of state blocks."""

    spec: StateSpec
    layers: tuple[int, ...]

    @property
    def layout(self) -> StateLayout:
        return StateLayout(len(self.layers), *self.spec[:6])

    @property
    def state_bytes(self) -> int:
        return math.prod(self.layout.block_shape()) * torch.float32.itemsize


Spec = TypeVar("Spec", CacheSpec, StateSpec)


class Grouper(Generic[Spec]):
    """Sorts layers into groups as they are added."""

    def __init__(self) -> None:
        self._layers: dict[Spec, list[int]] = {}

    def add(self, layer: int, spec: Spec) -> tuple[int, int]:
        """Return the index of the layer's group, and the layer's index in that group."""
        layers = self._layers.setdefault(spec, [])
        layers.append(layer)
        return list(self._layers).index(spec), len(layers) - 1

    def groups(self) -> list[tuple[Spec, tuple[int, ...]]]:
        return [(spec, tuple(layers)) for spec, layers in self._layers.items()]


def specs_by_layer(groups: tuple[CacheGroup, ...]) -> dict[int, CacheSpec]:
    return {layer: group.spec for group in groups for layer in group.layers}


def state_specs_by_layer(groups: tuple[StateGroup, ...]) -> dict[int, StateSpec]:
    return {layer: group.spec for group in groups for layer in group.layers}
