"""The records that describe a mixture of experts. Their tensors are the model's own."""

from typing import Any, NamedTuple

from torch import Tensor

from hfaccel.kernels.operands import AllReduce, Linear


class RoutingRule(NamedTuple):
    """How a router's logits become each token's experts and their weights."""

    top_k: int
    renormalize: bool  # The chosen experts' scores are divided by their sum.


class Experts(NamedTuple):
    """A mixture of experts, with its router."""

    router: Linear
    matrices: tuple[Any, ...]  # Gate, up and down; each gives an expert's matrix when indexed.
    # [3 or 6, experts] Where those lie, then their scales, since they need not share a tensor.
    addresses: Tensor
    aligned: bool  # All to 16 bytes.
    rule: RoutingRule
    all_reduce: AllReduce | None = None
