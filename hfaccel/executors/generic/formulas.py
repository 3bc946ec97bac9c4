"""The elementwise ATen operations that can be fused, as Triton expressions on fp32 values."""

import math
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten
# In braces are the operation's own argument names.
_TEMPLATES = {
    aten.mul.Tensor: "{self} * {other}",
    aten.mul.Scalar: "{self} * {other}",
    aten.div.Tensor: "divide({self}, {other})",
    aten.div.Scalar: "divide({self}, {other})",
    aten.add.Tensor: "{self} + {other} * {alpha}",
    aten.sub.Tensor: "{self} - {other} * {alpha}",
    aten.rsub.Scalar: "{other} - {self} * {alpha}",
    aten.neg.default: "-{self}",
    aten.reciprocal.default: "divide(1.0, {self})",
    aten.rsqrt.default: "tl.rsqrt({self})",
    aten.sqrt.default: "tl.sqrt_rn({self})",
    aten.exp.default: "tl.exp({self})",
    aten.tanh.default: "tanh({self})",
    aten.sigmoid.default: "divide(1.0, 1.0 + tl.exp(-{self}))",
    aten.silu.default: "divide({self}, 1.0 + tl.exp(-{self}))",
    aten.relu.default: "tl.where({self} < 0.0, 0.0, {self})",
    aten.softplus.default: "softplus({self}, {beta}, {threshold})",
    aten.masked_fill.Scalar: "tl.where({mask} != 0.0, {value}, {self})",
    aten.clone.default: "{self}",
    aten._to_copy.default: "{self}",
    aten.copy_.default: "{src}",
    aten.index_copy_.default: "{source}",
}
_POWERS = {
    2: "{self} * {self}",
    0.5: _TEMPLATES[aten.sqrt.default],
    -0.5: _TEMPLATES[aten.rsqrt.default],
    -1: _TEMPLATES[aten.reciprocal.default],
}
_GELUS = {
    "none": "{self} * 0.5 * (1.0 + tl.erf({self} * 0.7071067811865476))",
    "tanh": (
        "0.5 * {self} * (1.0 + tanh(0.7978845608028654"
        " * ({self} + 0.044715 * ({self} * {self} * {self}))))"
    ),
}


def _clamp(named: dict[str, Any]) -> str:
    """Clamp with comparisons, which let NaN through as torch does."""
    text = "{self}"
    for name, sign in (("min", "<"), ("max", ">")):
        if named[name] is not None:
            text = f"tl.where({text} {sign} {{{name}}}, {{{name}}}, {text})"
    return text


_BY_ARGUMENTS: dict[Any, Callable[[dict[str, Any]], str | None]] = {
    aten.pow.Tensor_Scalar: lambda named: _POWERS.get(named["exponent"]),
    aten.gelu.default: lambda named: _GELUS.get(named["approximate"]),
    aten.clamp.default: _clamp,
}
ELEMENTWISE = frozenset((*_TEMPLATES, *_BY_ARGUMENTS))


def template_of(function: Any, named: dict[str, Any]) -> str | None:
    """Return an elementwise operation's formula, or None if it has none for these arguments."""
    numbers = [value for value in named.values() if isinstance(value, int | float | complex)]
    if not all(isinstance(x, int | float) and _is_normal_fp32(x) for x in numbers):
        return None
    template = _TEMPLATES.get(function) or _BY_ARGUMENTS[function](named)
    return template.replace(" * {alpha}", "") if template and named.get("alpha") == 1 else template


def _is_normal_fp32(number: float) -> bool:
    """Whether Triton takes this literal for an fp32. It takes others for an fp64."""
    return math.isfinite(number) and (number == 0 or 1e-37 < abs(number) < 1e38)
