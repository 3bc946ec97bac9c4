"""Launches kernels whose bodies are generated as text. Those may call the functions here."""

from __future__ import annotations

import functools
import hashlib
import linecache
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hfaccel.kernels import runtime
from hfaccel.kernels.runtime import jit, pdl_wait, tl

Layout = tuple[Sequence[int], Sequence[int], torch.dtype]  # Shape, strides and dtype.


class GeneratedKernel:
    def __init__(
        self,
        parameters: Sequence[str],
        body: str,
        outputs: Sequence[Layout],
        num_programs: int,
        tile_size: int,
        device: torch.device,
    ) -> None:
        """The first `parameters` are the outputs. The body finds its program's id in `program`."""
        self.source = (
            f"def _generated({', '.join(parameters)}, USE_PDL: tl.constexpr):\n"
            "    program = tl.program_id(0)\n"
            "    pdl_wait(USE_PDL)\n"
            f"{textwrap.indent(body, '    ')}\n"
        )
        self._varying = tuple(name for name in parameters if name.startswith("number"))
        self._outputs = outputs
        self._device = device
        self._num_programs = num_programs
        self._num_warps = min(max(tile_size // 256, 1), 8)

    def __call__(self, *arguments: Any) -> list[Tensor]:
        outputs = [
            torch.empty_strided(shape, stride, dtype=dtype, device=self._device)
            for shape, stride, dtype in self._outputs
        ]
        use_pdl = runtime.gpu_properties(self._device).supports_pdl
        _define(self.source, self._varying)[(self._num_programs,)](
            *outputs,
            *arguments,
            USE_PDL=use_pdl,
            num_warps=self._num_warps,
            launch_pdl=use_pdl,
            enable_fp_fusion=False,  # torch rounds between a product and a sum.
        )
        return outputs


@functools.cache
def _define(source: str, varying: tuple[str, ...]) -> Any:
    name = f"<hfaccel kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)  # Triton reads it.
    helpers = {"divide": divide, "tanh": tanh, "softplus": softplus, "pdl_wait": pdl_wait}
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, **helpers}
    exec(compile(source, name, "exec", dont_inherit=True), scope)
    return jit(*varying)(scope["_generated"])


@jit()
def divide(numerator: tl.tensor, denominator: tl.tensor) -> tl.tensor:
    """Divide with correct rounding, which Triton's `/` lacks."""
    return tl.div_rn(tl.cast(numerator, tl.float32), tl.cast(denominator, tl.float32))


@jit()
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the formula with `exp` cancels, so a series takes over."""
    square = x * x
    series = x + x * square * (
        -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * 62 / 2835))
    )
    return tl.where(square < 0.0625, series, 1.0 - divide(2.0, tl.exp(2.0 * x) + 1.0))


@jit()
def softplus(x: tl.tensor, beta: tl.constexpr, threshold: tl.constexpr) -> tl.tensor:
    power = tl.exp(tl.minimum(x * beta, threshold, tl.PropagateNan.ALL))
    kept = (1.0 + power) - 1.0  # What the sum has not rounded away.
    log1p = tl.where(kept == 0.0, power, tl.log(1.0 + power) * divide(power, kept))
    return tl.where(x * beta > threshold, x, divide(log1p, beta))
