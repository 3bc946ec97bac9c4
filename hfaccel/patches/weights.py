"""The records that the decoder runs on. They refer to the model's own tensors."""

from typing import Any, NamedTuple

from torch import Tensor

from hfaccel.kernels.operands import Experts, Heads, Linear, Norm
from hfaccel.kernels.pages import BlockShape
from hfaccel.models.solar import Skips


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
    experts: Experts

    def fits(self, width: int) -> bool:
        gate, up, down = (matrices[0] for matrices in self.experts.matrices)
        return _is_mlp(gate, up, down, width) and self.experts.router.weight.shape[1] == width


class Layer(NamedTuple):
    """With both a feed-forward and a mixture, the mixture reads the layer's input."""

    skips: Skips | None
    attention: Attention
    feed_forward: FeedForward | None
    mixture: Mixture | None


class Trunk(NamedTuple):
    """A model's modules, wherever its family keeps them."""

    embedding: Any
    layers: Any
    norm: Any
    head: Any
    rotary: Any


class Weights(NamedTuple):
    """`embedding` and `head` are None where their modules have to be called."""

    trunk: Trunk
    embedding: Tensor | None
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear | None
    logit_scale: float
    block: BlockShape
    window: int | None
    fingerprint: tuple[Any, ...]  # Everything about the layers that a graph has built in.

    def shapes_agree(self) -> bool:
        """Where torch would raise an error, a kernel would read out of bounds."""
        width, rates = len(self.norm.gain), getattr(self.trunk.rotary, "inv_freq", None)
        tables = (self.embedding, self.head.weight if self.head else None)
        parts = (part for layer in self.layers for part in layer[1:] if part)
        return (
            (rates is None or 2 * len(rates) == self.block.head_size)
            and all(table is None or table.shape[1] == width for table in tables)
            and all(part.norm.gain.shape[0] == width and part.fits(width) for part in parts)
        )


def _is_mlp(gate: Tensor, up: Tensor, down: Tensor, width: int) -> bool:
    return gate.shape == up.shape == down.shape[::-1] and gate.shape[1] == width
