"""The records that latent attention takes. Their tensors are the model's own, never copies."""

from typing import NamedTuple

from torch import Tensor

from hfaccel.kernels.attention.paged_kv import BlockLayout
from hfaccel.kernels.operands import RMSNorm


class LatentDims(NamedTuple):
    num_heads: int
    latent: int
    rope: int
    nope: int
    value: int


class LatentParams(NamedTuple):
    """How one layer attends."""

    layer: int  # Its index in its cache group.
    scale: float
    norm: RMSNorm | None  # Of the latent, unless that has had it.
    # [heads * (nope_dim + value_dim), latent_dim], contiguous. Under autocast it may be fp32.
    up_projection: Tensor
    nope_dim: int  # A query's or key's channels that RoPE leaves alone. They come first.
    value_dim: int
    interleaved_rope: bool  # RoPE pairs channels 2j and 2j + 1, not j and j + half.
    splits_pairs: bool  # Interleaved pairs move to j and j + half as they are rotated.

    @property
    def stores_interleaved(self) -> bool:
        return self.interleaved_rope and not self.splits_pairs

    def dims(self, layout: BlockLayout) -> LatentDims:
        out_features, latent_dim = self.up_projection.shape
        num_heads = out_features // (self.nope_dim + self.value_dim)
        rope_dim = layout.head_dim - latent_dim
        return LatentDims(num_heads, latent_dim, rope_dim, self.nope_dim, self.value_dim)
