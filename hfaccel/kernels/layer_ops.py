"""A layer's projections with what comes before and after them, by the fastest route."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.gemm import tiles
from hfaccel.kernels.gemm.skinny import linear_reference, project_few_rows
from hfaccel.kernels.gemm.weights import Called, dense, dense_reference, storage_of
from hfaccel.kernels.moe.experts import apply_experts, apply_experts_reference
from hfaccel.kernels.moe.routing import route, route_reference
from hfaccel.kernels.operands import Experts, Linear, Norm
from hfaccel.kernels.residual import Stream
from hfaccel.kernels.rms_norm import add_rms_norm, add_rms_norm_reference
from hfaccel.kernels.swiglu import swiglu, swiglu_reference


class Projections(NamedTuple):
    """With neither flag set, every method is its PyTorch reference."""

    triton: bool  # Norms, SwiGLU and experts are kernels.
    few_rows: bool  # So are the products, where there are few enough rows.

    def norm(self, stream: Stream, norm: Norm, dtype: torch.dtype) -> Tensor:
        return (add_rms_norm if self.triton else add_rms_norm_reference)(stream, norm, dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if tile := self._tile(x, [linear]):
            return project_few_rows(x, [linear], tile)[0]
        return self._unfused(x, linear)

    def norm_linears(
        self, stream: Stream, norm: Norm, linears: Sequence[Linear]
    ) -> Sequence[Tensor]:
        """linear(norm(stream)) for each linear."""
        if tile := self._tile(stream.total, linears):
            joined = self._norm_few_rows(stream, norm, linears, tile, swiglu=False)
            return joined.split([linear.outputs for linear in linears], dim=1)
        x = self.norm(stream, norm, linears[0].dtype)
        return [self._unfused(x, linear) for linear in linears]

    def norm_swiglu(self, stream: Stream, norm: Norm, gate: Linear, up: Linear) -> Tensor:
        """silu(gate(x)) * up(x), where x = norm(stream)."""
        if tile := self._tile(stream.total, [gate, up], swiglu=True):
            return self._norm_few_rows(stream, norm, [gate, up], tile, swiglu=True)
        x = self.norm(stream, norm, gate.dtype)
        combine = swiglu if self.triton else swiglu_reference
        return combine(self._unfused(x, gate), self._unfused(x, up))

    def add_linear(self, stream: Stream, x: Tensor, linear: Linear) -> None:
        """stream += linear(x)."""
        tile = self._tile(x, [linear], may_split=True)
        if tile is None:
            stream.add(self._unfused(x, linear)[None], linear.all_reduce)
        elif tile.splits == 1 and linear.all_reduce is None:
            project_few_rows(x, [linear], tile, add_to=stream.total)
        else:
            stream.add(project_few_rows(x, [linear], tile), linear.all_reduce)

    def add_experts(
        self, stream: Stream, x: Tensor, experts: Experts | Called, live: Tensor
    ) -> None:
        """stream += the mixture of experts on x. `live` is 0 for a step's filler."""
        if isinstance(experts, Called):
            return stream.add(experts.function(x)[None])
        choice = (self.linear(x, experts.router), experts.top_k, experts.renormalise)
        if self.triton:
            routes = route(*choice, live if self.few_rows else None)
            terms = apply_experts(x, experts, routes, self.few_rows)
        else:
            terms = apply_experts_reference(x, experts, route_reference(*choice))
        stream.add(terms, experts.all_reduce)

    def _unfused(self, x: Tensor, linear: Linear) -> Tensor:
        return linear_reference(x, linear, dense if self.triton else dense_reference)

    def _norm_few_rows(
        self,
        stream: Stream,
        norm: Norm,
        linears: Sequence[Linear],
        tile: tiles.ProjectionTile,
        swiglu: bool,
    ) -> Tensor:
        if tile.rows == 1 and stream.pending is None:
            return project_few_rows(stream.total, linears, tile, norm=norm, swiglu=swiglu)[0]
        x = self.norm(stream, norm, linears[0].dtype)
        return project_few_rows(x, linears, tile, swiglu=swiglu)[0]

    def _tile(
        self, x: Tensor, linears: Sequence[Linear], swiglu: bool = False, may_split: bool = False
    ) -> tiles.ProjectionTile | None:
        """The few-row kernel's tile, or None where torch's product should run."""
        if not self.few_rows or any(isinstance(linear.weight, Called) for linear in linears):
            return None
        stored, *others = {storage_of(linear.weight).values.dtype for linear in linears}
        adapters = {adapter.down.dtype for linear in linears for adapter in linear.adapters}
        if others or len(adapters) > 1 or any(len(linear.adapters) > 1 for linear in linears):
            return None
        outputs = sum(linear.outputs for linear in (linears[:1] if swiglu else linears))
        product = tiles.Product(outputs, x.shape[1], stored, linears[0].dtype, swiglu, may_split)
        return tiles.projection_tile(len(x), product, runtime.card_of(x.device))
