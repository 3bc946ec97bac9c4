"""The records that describe a mixture of experts. Their tensors are the model's own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from hfaccel.kernels.activation import Activation
from hfaccel.kernels.operands import AllReduce, Linear
from hfaccel.kernels.runtime import upload


class RoutingRule(NamedTuple):
    """How a router's logits become each token's experts and their weights."""

    top_k: int
    renormalize: bool  # The chosen experts' scores are divided by their sum.
    sigmoid: bool = False  # Scores are the logits' sigmoids, not their softmax.
    scale: float = 1.0  # Multiplies the weights, after `renormalize`.
    choice_bias: Tensor | None = None  # [experts] Added to the scores, for the choice only.
    # Experts are chosen from the best `top_groups` of `num_groups` equal runs. A group's score is
    # its best expert's, or with `sigmoid` the sum of its best two.
    num_groups: int = 1
    top_groups: int = 1
    expert_scales: Tensor | None = None  # [experts] Each multiplies its expert's weights too.


class ClampedGating(NamedTuple):
    """gpt-oss's activation: gate * sigmoid(alpha * gate) * (up + 1), of clamped inputs."""

    alpha: float
    limit: float  # Gate is clamped to at most this, and up to within it.


class Experts(NamedTuple):
    """A mixture of experts, with its router."""

    router: Linear
    matrices: tuple[Any, ...]  # Gate, up and down; each gives an expert's matrix when indexed.
    # [3 * tensors, experts] Where those lie, then their scales and whatever else the format has.
    addresses: Tensor
    aligned: bool  # All to 16 bytes; an interleaved up is read with its gate, and does not count.
    rule: RoutingRule
    all_reduce: AllReduce | None = None
    # These two are gpt-oss's, and imply its layout; see `clamped_experts`.
    clamped: ClampedGating | None = None
    biases: tuple[Tensor, Tensor] | None = None
    activation: Activation = "silu"  # Unless they are `clamped`.

    @property
    def are_plain(self) -> bool:
        """Whether gate, up and down are each one unquantised tensor."""
        return all(isinstance(role, Tensor) for role in self.matrices)


def stack_addresses(stacks: Sequence[Tensor]) -> np.ndarray:
    """Return [stacks, experts]: where each expert's part of each tensor lies."""
    return np.stack([x.data_ptr() + np.arange(len(x)) * x.stride(0) * x.itemsize for x in stacks])


def clamped_experts(
    router: Linear,
    gate_up: Tensor,
    down: Tensor,
    biases: tuple[Tensor, Tensor] | None,
    gating: ClampedGating,
    rule: RoutingRule,
    all_reduce: AllReduce | None = None,
) -> Experts:
    """Describe gpt-oss's experts, whose matrices are transposed, with gate and up interleaved.

    `gate_up` is [experts, hidden, 2 * intermediate] and `down` [experts, intermediate, hidden].
    `biases` are [experts, 2 * intermediate] and [experts, hidden]. All are contiguous.
    """
    matrices = (gate_up[..., ::2].mT, gate_up[..., 1::2].mT, down.mT)
    addresses = stack_addresses(matrices)
    aligned = not (addresses[::2] % 16).any()
    table = upload(addresses, down.device)
    return Experts(router, matrices, table, aligned, rule, all_reduce, gating, biases)
