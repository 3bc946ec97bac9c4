"""The records that the gated delta rule takes."""

from typing import NamedTuple

from torch import Tensor

L2_NORM_EPS = 1e-6  # Stock's, for queries and keys. No config sets it.


class DeltaRuleInputs(NamedTuple):
    """Views of the input projections' outputs, with any strides but contiguous channels.

    A key head serves a *group* of consecutive value heads.
    """

    query: Tensor  # [tokens, key heads, key_dim]
    key: Tensor  # [tokens, key heads, key_dim]
    value: Tensor  # [tokens, key heads, group, value_dim]
    z: Tensor  # [tokens, key heads, group, value_dim] Gates the output.
    b: Tensor  # [tokens, key heads, group] Gives beta, the strength of a token's write.
    a: Tensor  # [tokens, key heads, group] Gives g, the log of the state's decay.


class DeltaRuleParams(NamedTuple):
    """One layer's parameters. The tensors are the model's own, and contiguous."""

    layer: int  # Its index in its cache group.
    conv_weight: Tensor  # [channels, 1, conv_size]
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm_weight: Tensor  # [value_dim]
    eps: float  # Of the gated RMSNorm.
