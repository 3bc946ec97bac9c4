"""A layer's linears, fused with the norm before and the activation or residual add after."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.activation import Activation, act_and_mul, act_and_mul_reference
from hfaccel.kernels.gemm import tiles
from hfaccel.kernels.gemm.linear import gemm, lora_hidden
from hfaccel.kernels.gemm.packed.activations import rounded_input
from hfaccel.kernels.gemm.packed.linear import (
    Tile,
    choose_tile,
    packed_gemm,
    packed_linear,
)
from hfaccel.kernels.gemm.packed.reference import round_activations_reference
from hfaccel.kernels.gemm.packed.weight import InputRounding, PackedWeight
from hfaccel.kernels.gemm.reference import linear_reference
from hfaccel.kernels.gemm.weights import (
    ChannelScaledWeight,
    OpaqueModule,
    as_packed,
    dequantize,
    dequantize_reference,
    storage_of,
)
from hfaccel.kernels.moe.experts import MIN_TOKENS_TO_UNPACK, apply_experts, apply_experts_reference
from hfaccel.kernels.moe.operands import Experts
from hfaccel.kernels.moe.routing import route, route_reference
from hfaccel.kernels.moe.sorted_pairs import SortedPairs
from hfaccel.kernels.moe.unsorted_pairs import UnsortedPairs
from hfaccel.kernels.operands import Linear, Lora, RMSNorm
from hfaccel.kernels.residual import Residual
from hfaccel.kernels.residual_norm import ScaledNorm, add_rms_norms, add_rms_norms_reference


class LayerOps(NamedTuple):
    """Picks a kernel or torch for each operation. With neither flag, all are the references."""

    triton: bool  # Norms, activations, experts and products on tensor cores are kernels.
    skinny: bool  # There may be few rows. Then products without tensor cores are kernels too.
    captured: bool = False  # The references are in a graph, so the host reads nothing.
    # An input that was whole before the latest kernel let the next one start.
    ready: Tensor | None = None

    def norms(
        self, residual: Residual, norms: Sequence[ScaledNorm], dtype: torch.dtype
    ) -> list[Tensor]:
        return (add_rms_norms if self.triton else add_rms_norms_reference)(residual, norms, dtype)

    def norm(self, residual: Residual, norm: RMSNorm | None, dtype: torch.dtype) -> Tensor:
        return self.norms(residual, [(norm, 1)], dtype)[0]

    def settle(self, residual: Residual) -> Tensor:
        """Do what is pending, rounding as the next norm would. Returns the residual's tensor."""
        return self.norm(residual, None, residual.hidden_states.dtype)

    def act_and_mul(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return (act_and_mul if self.triton else act_and_mul_reference)(gate, up, activation)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        linear = self._for_kernels(linear)
        if tile := self._tile(x, [linear], x.dtype):
            return self._multiply(x, [linear], tile)[0]
        return self._unfused(x, linear)

    def norm_linears(
        self, residual: Residual, norm: RMSNorm | None, linears: Sequence[Linear]
    ) -> Sequence[Tensor]:
        """Return linear(norm(residual)) for each linear."""
        linears = [*map(self._for_kernels, linears)]
        if tile := self._tile(residual.hidden_states, linears, linears[0].dtype):
            joined = self._norm_multiply(residual, norm, linears, tile, None)
            return joined.split([linear.out_features for linear in linears], dim=1)
        x = self.norm(residual, norm, linears[0].dtype)
        return [self.linear(x, linear) for linear in linears]

    def norm_glu(
        self,
        residual: Residual,
        norm: RMSNorm | None,
        gate_up: Sequence[Linear],
        activation: Activation,
    ) -> Tensor:
        """Return activation(gate(x)) * up(x), where x = norm(residual). One linear may be both."""
        dtype = gate_up[0].dtype
        gate_up = [*map(self._for_kernels, gate_up)]
        if len(gate_up) == 1:
            gate, up = self.norm_linears(residual, norm, gate_up)[0].chunk(2, 1)
        elif tile := self._tile(residual.hidden_states, gate_up, dtype, gated=True):
            return self._norm_multiply(residual, norm, gate_up, tile, activation)
        else:
            x = self.norm(residual, norm, dtype)
            gate, up = (self.linear(x, linear) for linear in gate_up)
        return self.act_and_mul(gate, up, activation)

    def add_linear(
        self, residual: Residual, x: Tensor, linear: Linear, post_norm: RMSNorm | None = None
    ) -> None:
        """Add post_norm(linear(x)) to the residual."""
        linear = self._for_kernels(linear)
        tile = self._tile(x, [linear], x.dtype, allow_split_k=True)
        residual.post_norm = post_norm
        if tile is None:
            residual.add(self._unfused(x, linear)[None], linear.all_reduce)
        elif tile.split_k == 1 and linear.all_reduce is None and post_norm is None:
            self._multiply(x, [linear], tile, add_to=residual.hidden_states)
        else:
            residual.add(self._multiply(x, [linear], tile), linear.all_reduce)

    def router_logits(self, x: Tensor, experts: Experts | OpaqueModule) -> Tensor | None:
        """Return [addends, tokens, experts]. Only fp32 weights in a half model give several."""
        if isinstance(experts, OpaqueModule):  # It has its own router.
            return None
        router = experts.router
        is_fp32 = getattr(router.weight, "dtype", None) == router.dtype == torch.float32
        if (
            self.triton
            and is_fp32
            and (gpu := runtime.gpu_properties(x.device)).sums_in_order(x.dtype)
        ):
            tile = tiles.narrow_tile(len(x), x.shape[1], gpu)
            return self._multiply(x, [self._for_kernels(router)], tile)
        return self.linear(x, router)[None]

    def beside_router(self, x: Tensor, experts: Experts | OpaqueModule) -> "LayerOps":
        """Return the ops for x, if that was made before `router_logits`.

        A plain weight's kernel lets the next one start only once it has waited for its own input.
        """
        is_plain = isinstance(experts, Experts) and isinstance(experts.router.weight, Tensor)
        return self._replace(ready=x) if is_plain else self

    def beside_experts(self, x: Tensor) -> "LayerOps":
        """Return the ops for x, if that was made before `add_experts`, whose `route` waits."""
        return self._replace(ready=x)

    def add_experts(
        self,
        residual: Residual,
        x: Tensor,
        experts: Experts | OpaqueModule,
        logits: Tensor | None,
        seq_lens: Tensor | None,
    ) -> None:
        """Add the experts' output for x to the residual. `seq_lens` is 0 for padding rows."""
        if isinstance(experts, OpaqueModule):
            return residual.add(experts.function(x)[None])
        assert logits is not None
        if self.triton and (self.skinny or _kernels_prefill_faster(experts, x)):
            routing = route(logits, experts.rule, seq_lens if self.skinny else None)
            addends = apply_experts(x, experts, routing, self.skinny)
        else:
            pairs_type = UnsortedPairs if self.captured else SortedPairs
            routing = route_reference(logits[0], experts.rule)
            addends = apply_experts_reference(x, experts, routing, pairs_type)
        residual.add(addends, experts.all_reduce)

    def rounded_input(self, x: Tensor, weight: PackedWeight | InputRounding) -> Tensor:
        return (rounded_input if self.triton else round_activations_reference)(x, weight)

    def merged_weight(self, linear: Linear) -> Tensor:
        """Return the linear's weight as a plain tensor, with its adapters added."""
        if isinstance(linear.weight, Tensor) and not linear.adapters:
            return linear.weight
        weight = (dequantize if self.triton else dequantize_reference)(linear.weight, linear.dtype)
        for a, b, scale in linear.adapters:
            weight = torch.addmm(weight.to(a.dtype), b, a, alpha=scale)
        return weight.to(linear.dtype)

    def _for_kernels(self, linear: Linear) -> Linear:
        """Describe 8-bit weights as packed ones, and join several adapters into one."""
        weight = linear.weight
        if not self.triton:
            return linear
        if isinstance(weight, ChannelScaledWeight):
            linear = linear._replace(weight=as_packed(weight, linear.dtype) or weight)
        if len(linear.adapters) > 1:
            a = torch.cat([adapter.a.float() for adapter in linear.adapters])
            b = torch.cat([adapter.b.float() * adapter.scale for adapter in linear.adapters], 1)
            linear = linear._replace(adapters=(Lora(a, b, 1.0),))
        return linear

    def _unfused(self, x: Tensor, linear: Linear) -> Tensor:
        if not self.triton:
            return linear_reference(x, linear)
        return linear_reference(x, linear, dequantize, partial(packed_linear, skinny=self.skinny))

    def _norm_multiply(
        self,
        residual: Residual,
        norm: RMSNorm | None,
        linears: Sequence[Linear],
        tile: Tile,
        activation: Activation | None,
    ) -> Tensor:
        is_plain = residual.is_current and not any(linear.adapters for linear in linears)
        if is_plain and isinstance(tile, tiles.GemmTile) and tile.m == 1:
            return gemm(residual.hidden_states, linears, tile, norm=norm, activation=activation)[0]
        is_dense = isinstance(linears[0].weight, Tensor)
        # A dense weight's kernel prefetches while it waits, so it may as well start early.
        prefetches = is_dense and isinstance(tile, tiles.GemmTile) and tile.m > 1
        (x,) = add_rms_norms(residual, [(norm, 1)], linears[0].dtype, is_eager=prefetches)
        return self._multiply(x, linears, tile, activation=activation)[0]

    def _multiply(self, x: Tensor, linears: Sequence[Linear], tile: Any, **fused: Any) -> Tensor:
        x = x.contiguous()
        hidden = lora_hidden(x, linears)
        if isinstance(linears[0].weight, PackedWeight):
            return packed_gemm(x, linears, tile, hidden, **fused)
        return gemm(x, linears, tile, hidden, x_is_ready=x is self.ready, **fused)

    def _tile(
        self,
        x: Tensor,
        linears: Sequence[Linear],
        dtype: torch.dtype,
        gated: bool = False,
        allow_split_k: bool = False,
    ) -> Tile | None:
        """Choose the tile of one launch, for an input in `dtype`. None if there is no such."""
        if not self.triton or any(isinstance(linear.weight, OpaqueModule) for linear in linears):
            return None
        if len({adapter.a.dtype for linear in linears for adapter in linear.adapters}) > 1:
            return None
        gpu = runtime.gpu_properties(x.device)
        if any(isinstance(linear.weight, PackedWeight) for linear in linears):
            return choose_tile(x, linears, self.skinny or gpu.has_fast_dot, gated, allow_split_k)
        weight_dtype, *others = {storage_of(linear.weight).values.dtype for linear in linears}
        if others:
            return None
        out_features = sum(linear.out_features for linear in (linears[:1] if gated else linears))
        problem = tiles.GemmProblem(
            out_features, x.shape[1], weight_dtype, dtype, gated, allow_split_k
        )
        if not gpu.sums_in_order(dtype):
            return tiles.multiply_add_tile(len(x), problem, gpu) if self.skinny else None
        return tiles.gemm_tile(len(x), problem, gpu)


def _kernels_prefill_faster(experts: Experts, x: Tensor) -> bool:
    """On Turing only torch's GEMM has tensor cores. Its loop waits, which a graph cannot."""
    may_wait = len(x) >= MIN_TOKENS_TO_UNPACK
    return runtime.gpu_properties(x.device).has_fast_dot or not (experts.are_plain and may_wait)
