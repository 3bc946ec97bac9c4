"""The records of one layer: a token mixer and a feed-forward, each chosen from a few parts.

Their tensors are the model's own. A part's `norm` comes before it, and its `post_norm` before its
result joins the residual. `fits` checks shapes, since a kernel would read out of bounds.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hfaccel.cache.spec import StateSpec
from hfaccel.kernels.activation import Activation
from hfaccel.kernels.delta_rule.operands import DeltaRuleInputs, DeltaRuleParams
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.latent_attention.operands import LatentParams
from hfaccel.kernels.moe.operands import Experts
from hfaccel.kernels.operands import AttentionParams, Linear, RMSNorm
from hfaccel.models.solar.modeling import Skips


class Heads(NamedTuple):
    """Views of attention's projections, each [tokens, heads, head_dim]."""

    query: Tensor
    key: Tensor | None
    value: Tensor | None
    gate: Tensor | None


class Attention(NamedTuple):
    # Query, key and value. Without a value, the key serves as one too. A lone linear is all
    # three side by side, or only the query if the layer reads another's KV.
    inputs: tuple[Linear, ...]
    num_heads: int
    head_dim: int
    params: AttentionParams
    cache_group: int
    rope: slice | None  # Its pairs in `BatchInfo.cos_sin`.
    is_gated: bool = False  # A query head is followed by a gate, whose sigmoid scales its output.
    query_grows: bool = False  # By the factors at the end of `BatchInfo.cos_sin`.

    def heads(self, outputs: Sequence[Tensor]) -> Heads:
        """View the outputs of `inputs`."""
        size = 2 * self.head_dim if self.is_gated else self.head_dim
        gate = None
        query, *kv = (
            x.unflatten(1, (-1, self.head_dim if i else size)) for i, x in enumerate(outputs)
        )
        if (num_kv_heads := (query.shape[1] - self.num_heads) // 2) > 0:
            query, *kv = query.split([self.num_heads, num_kv_heads, num_kv_heads], 1)
        if self.is_gated:
            query, gate = query.chunk(2, 2)
        return Heads(query, kv[0], kv[-1], gate) if kv else Heads(query, None, None, gate)

    @property
    def output_size(self) -> int:
        return self.num_heads * self.head_dim


class LatentAttention(NamedTuple):
    inputs: tuple[Linear, ...]  # The query or its latent; then KV's latent with the RoPE key.
    query_expansion: tuple[RMSNorm, Linear] | None  # From the query's latent.
    kv_expansion: Linear
    params: LatentParams  # Its `up_projection` has yet to be made from `kv_expansion`.
    cache_group: int
    rope: slice

    @property
    def output_size(self) -> int:
        nope_dim = self.params.nope_dim
        value_dim = self.params.value_dim
        return self.kv_expansion.out_features // (nope_dim + value_dim) * value_dim


class DeltaRule(NamedTuple):
    # Either q|k|v, z, b and a; or q|k|v|z and b|a, both laid out key head by key head.
    inputs: tuple[Linear, ...]
    shape: StateSpec
    params: DeltaRuleParams
    state_group: int

    def split(self, outputs: Sequence[Tensor]) -> DeltaRuleInputs:
        """View the outputs of `inputs`."""
        num_heads, num_value_heads, key_dim, value_dim = self.shape[:4]
        group = num_value_heads // num_heads
        if len(outputs) == 2:
            qkvz, ba = (x.unflatten(1, (num_heads, -1)) for x in outputs)
            query, key, value, z = qkvz.split([key_dim] * 2 + [group * value_dim] * 2, 2)
            b, a = ba.chunk(2, 2)
        else:
            qkv = outputs[0].split([num_heads * key_dim] * 2 + [self.output_size], 1)
            query, key, value, z, b, a = (
                x.unflatten(1, (num_heads, -1)) for x in (*qkv, *outputs[1:])
            )
        value, z = (x.unflatten(2, (group, value_dim)) for x in (value, z))
        return DeltaRuleInputs(query, key, value, z, b, a)

    @property
    def output_size(self) -> int:
        return self.shape.num_value_heads * self.shape.value_dim


class Mixer(NamedTuple):
    """The part that lets tokens see each other."""

    norm: RMSNorm | None
    core: Attention | LatentAttention | DeltaRule
    output: Linear
    post_norm: RMSNorm | None = None

    def fits(self, hidden_size: int) -> bool:
        inputs_fit = all(linear.weight.shape[1] == hidden_size for linear in self.core.inputs)
        output_fits = self.output.weight.shape == (hidden_size, self.core.output_size)
        return inputs_fit and output_fits and norms_fit(hidden_size, self.norm, self.post_norm)


class MLP(NamedTuple):
    norm: RMSNorm | None
    gate_up: tuple[Linear, ...]  # Two linears, or one that has both side by side.
    activation: Activation
    down: Linear
    post_norm: RMSNorm | None = None

    def fits(self, hidden_size: int) -> bool:
        out_features, size = self.down.weight.shape
        shape = (2 * size // len(self.gate_up), hidden_size)
        linears_fit = all(linear.weight.shape == shape for linear in self.gate_up)
        norms = (self.norm, self.post_norm)
        return linears_fit and out_features == hidden_size and norms_fit(hidden_size, *norms)


class MoE(NamedTuple):
    norm: RMSNorm | None
    experts: Experts | OpaqueModule
    shared: MLP | None = None  # An expert that every token takes. It has no norm of its own.
    shared_gate: Linear | None = None  # The sigmoid of its one output weighs `shared`.
    router_norm: RMSNorm | None = None  # If set, the router's input has this in place of `norm`.
    router_scale: float = 1.0  # Of that input.
    post_norm: RMSNorm | None = None

    def fits(self, hidden_size: int) -> bool:
        fits = norms_fit(hidden_size, self.norm, self.router_norm, self.post_norm)
        if isinstance(self.experts, Experts):
            gate, up, down = (matrices[0].shape for matrices in self.experts.matrices)
            fits &= gate == up == down[::-1]
            fits &= gate[1] == hidden_size
            fits &= self.experts.router.weight.shape == (self.experts.addresses.shape[1], gate[1])
        fits &= self.shared is None or self.shared.fits(hidden_size)
        return fits and (not self.shared_gate or self.shared_gate.weight.shape == (1, hidden_size))


class LayerInputGate(NamedTuple):
    """Adds the token's input for this layer: post_norm(output(activation(gate(x)) * input))."""

    gate: Linear
    activation: Activation
    output: Linear
    post_norm: RMSNorm
    channels: slice  # Of all the layers' inputs.

    def fits(self, hidden_size: int) -> bool:
        shape = (self.channels.stop - self.channels.start, hidden_size)
        linears_fit = self.gate.weight.shape == self.output.weight.shape[::-1] == shape
        return linears_fit and norms_fit(hidden_size, self.post_norm)


class Layer(NamedTuple):
    """One decoder layer.

    If it has an MLP and experts, the experts read the layer's input, from before the mixer. With
    a `joint_norm` they read what the MLP does, and the sum of both results takes that norm.
    """

    mixer: Mixer
    mlp: MLP | None
    moe: MoE | None = None
    input_gate: LayerInputGate | None = None
    multiplier: Tensor | None = None  # [1] Of the residual, at the layer's end.
    skips: Skips | None = None
    joint_norm: RMSNorm | None = None

    @property
    def large_linears(self) -> list[Linear]:
        """Those that every token takes, but for a few small ones."""
        linears = [*self.mixer.core.inputs, self.mixer.output]
        for mlp in (self.mlp, self.moe.shared if self.moe else None):
            linears += [*mlp.gate_up, mlp.down] if mlp else []
        return linears

    def fits(self, hidden_size: int) -> bool:
        parts = (self.mixer, self.mlp, self.moe, self.input_gate)
        parts_fit = all(part.fits(hidden_size) for part in parts if part)
        return parts_fit and norms_fit(hidden_size, self.joint_norm)


def norms_fit(size: int, *norms: RMSNorm | None) -> bool:
    return all(x is None or x.weight is None or x.weight.shape == (size,) for x in norms)
