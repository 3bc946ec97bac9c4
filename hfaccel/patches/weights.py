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


class FeedForward(NamedTuple):
    norm: Norm
    gate: Linear
    up: Linear
    down: Linear


class Mixture(NamedTuple):
    norm: Norm
    experts: Experts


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
