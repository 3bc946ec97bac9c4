"""A layer's linears, fused with the norm before and the activation or residual add after."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.gemm import tiles
from hfaccel.kernels.gemm.skinny import linear_reference, skinny_gemm
from hfaccel.kernels.gemm.weights import OpaqueModule, dequantize, dequantize_reference, storage_of
from hfaccel.kernels.moe.experts import apply_experts, apply_experts_reference
from hfaccel.kernels.moe.operands import Experts
from hfaccel.kernels.moe.routing import route, route_reference
from hfaccel.kernels.operands import Linear, RMSNorm
from hfaccel.kernels.residual import Residual
from hfaccel.kernels.rms_norm import add_rms_norm, add_rms_norm_reference
from hfaccel.kernels.swiglu import swiglu, swiglu_reference


class LayerOps(NamedTuple):
    """Picks a kernel or torch for each operation. With neither flag, all are the references."""

    triton: bool  # Norms, SwiGLU and experts are kernels.
    skinny: bool  # So are the GEMMs, where there are few enough rows.

    def norm(self, residual: Residual, norm: RMSNorm, dtype: torch.dtype) -> Tensor:
        return (add_rms_norm if self.triton else add_rms_norm_reference)(residual, norm, dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if tile := self._tile(x, [linear]):
            return skinny_gemm(x, [linear], tile)[0]
        return self._unfused(x, linear)

    def norm_linears(
        self, residual: Residual, norm: RMSNorm, linears: Sequence[Linear]
    ) -> Sequence[Tensor]:
        """Return linear(norm(residual)) for each linear."""
        if tile := self._tile(residual.hidden_states, linears):
            joined = self._norm_skinny_gemm(residual, norm, linears, tile, swiglu=False)
            return joined.split([linear.out_features for linear in linears], dim=1)
        x = self.norm(residual, norm, linears[0].dtype)
        return [self._unfused(x, linear) for linear in linears]

    def norm_swiglu(self, residual: Residual, norm: RMSNorm, gate: Linear, up: Linear) -> Tensor:
        """Return silu(gate(x)) * up(x), where x = norm(residual)."""
        if tile := self._tile(residual.hidden_states, [gate, up], swiglu=True):
            return self._norm_skinny_gemm(residual, norm, [gate, up], tile, swiglu=True)
        x = self.norm(residual, norm, gate.dtype)
        combine = swiglu if self.triton else swiglu_reference
        return combine(self._unfused(x, gate), self._unfused(x, up))

    def add_linear(self, residual: Residual, x: Tensor, linear: Linear) -> None:
        """Add linear(x) to the residual."""
        tile = self._tile(x, [linear], allow_split_k=True)
        if tile is None:
            residual.add(self._unfused(x, linear)[None], linear.all_reduce)
        elif tile.split_k == 1 and linear.all_reduce is None:
            skinny_gemm(x, [linear], tile, add_to=residual.hidden_states)
        else:
            residual.add(skinny_gemm(x, [linear], tile), linear.all_reduce)

    def add_experts(
        self, residual: Residual, x: Tensor, experts: Experts | OpaqueModule, seq_lens: Tensor
    ) -> None:
        """Add the experts' output for x to the residual. `seq_lens` is 0 for padding rows."""
        if isinstance(experts, OpaqueModule):
            return residual.add(experts.function(x)[None])
        router_args = (self.linear(x, experts.router), experts.rule)
        if self.triton:
            routing = route(*router_args, seq_lens if self.skinny else None)
            addends = apply_experts(x, experts, routing, self.skinny)
        else:
            addends = apply_experts_reference(x, experts, route_reference(*router_args))
        residual.add(addends, experts.all_reduce)

    def _unfused(self, x: Tensor, linear: Linear) -> Tensor:
        return linear_reference(x, linear, dequantize if self.triton else dequantize_reference)

    def _norm_skinny_gemm(
        self,
        residual: Residual,
        norm: RMSNorm,
        linears: Sequence[Linear],
        tile: tiles.GemmTile,
        swiglu: bool,
    ) -> Tensor:
        if tile.m == 1 and residual.pending is None:
            return skinny_gemm(residual.hidden_states, linears, tile, norm=norm, swiglu=swiglu)[0]
        x = self.norm(residual, norm, linears[0].dtype)
        return skinny_gemm(x, linears, tile, swiglu=swiglu)[0]

    def _tile(
        self,
        x: Tensor,
        linears: Sequence[Linear],
        swiglu: bool = False,
        allow_split_k: bool = False,
    ) -> tiles.GemmTile | None:
        """Choose the skinny GEMM's tile, or None where torch's GEMM should run."""
        if not self.skinny or any(isinstance(linear.weight, OpaqueModule) for linear in linears):
            return None
        weight_dtype, *others = {storage_of(linear.weight).values.dtype for linear in linears}
        adapters = {adapter.a.dtype for linear in linears for adapter in linear.adapters}
        if others or len(adapters) > 1 or any(len(linear.adapters) > 1 for linear in linears):
            return None
        out_features = sum(linear.out_features for linear in (linears[:1] if swiglu else linears))
        problem = tiles.GemmProblem(
            out_features, x.shape[1], weight_dtype, linears[0].dtype, swiglu, allow_split_k
        )
        return tiles.gemm_tile(len(x), problem, runtime.gpu_properties(x.device))
