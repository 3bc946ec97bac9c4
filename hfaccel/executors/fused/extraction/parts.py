"""Extracts norms, activations and MLPs."""

import functools
import inspect
from typing import Any

from torch import nn
from torch.nn import functional
from transformers import activations

from hfaccel.errors import END_DROPOUT, Unsupported
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.linears import extract_linear, halves_of
from hfaccel.executors.fused.extraction.tensors import extract_small_weight
from hfaccel.executors.fused.layers import MLP
from hfaccel.inspection import liger_layer_of
from hfaccel.kernels.activation import Activation
from hfaccel.kernels.operands import RMSNorm


def extract_norm(context: Context, module: Any) -> RMSNorm:
    context.children(module, "RMSNorm")
    if liger_layer_of(module):
        if module.offset not in (0, 1):
            raise Unsupported(f"Liger's RMSNorm adds {module.offset} to its weight")
        eps = module.variance_epsilon
        has_weight = getattr(module, "weight", None) is not None
        zero_centered = module.offset == 1
    else:
        cls: type = type(module)
        names = _names_read_by(cls)
        eps = module.variance_epsilon if "variance_epsilon" in names else module.eps
        has_weight = module.with_scale if "with_scale" in names else True
        zero_centered = context.family.zero_centered_norms
    context.graph_key += (eps, has_weight, zero_centered)
    any_dtype = context.family.fp32_norms
    weight = extract_small_weight(context, module, any_dtype) if has_weight else None
    check_fit(weight is None or weight.ndim == 1)
    return RMSNorm(weight, eps, zero_centered)


def optional_norm(context: Context, parts: dict[str, Any], name: str | None) -> RMSNorm | None:
    return None if name is None else extract_norm(context, parts[name])


def extract_mlp(
    context: Context, module: Any, norm: RMSNorm | None, post_norm: RMSNorm | None = None
) -> MLP:
    modules, activation = mlp_modules(context, module)
    *gate_up, down = (extract_linear(context, linear) for linear in modules)
    halves = halves_of(gate_up[0]) if len(gate_up) == 1 else None
    return MLP(norm, halves or tuple(gate_up), activation, down, post_norm)


def mlp_modules(context: Context, module: Any) -> tuple[list[Any], Activation]:
    """Return an MLP's gate, up and down modules, of which the first two may be one."""
    parts = context.children(module, "MLP")
    family = context.family
    liger = liger_layer_of(module)
    linears = [parts[name] for name in (liger.linears if liger else family.mlp_linears)]
    return linears, activation_in(context, module, family.activation)


def activation_in(context: Context, module: Any, name: str) -> Activation:
    """Extract the activation that an MLP, or a stack of experts, holds under this name."""
    if liger := liger_layer_of(module):  # It has its own built in.
        context.graph_key.append(liger.activation)
        return liger.activation
    return extract_activation(context, getattr(module, name))


def extract_activation(context: Context, module: Any) -> Activation:
    activation: Activation
    if type(module) in (nn.SiLU, activations.SiLUActivation):
        activation = "silu"
    elif type(module) is activations.NewGELUActivation or _is_stock_gelu_tanh(module):
        activation = "gelu_tanh"
    else:
        raise Unsupported(f"the activation is {type(module).__name__}, not SiLU or tanh GELU")
    context.stand_in_for(module)
    context.graph_key.append(activation)
    return activation


def check_no_dropout(context: Context, module: Any) -> None:
    if type(module) not in (nn.Dropout, nn.Identity):
        raise Unsupported(f"a dropout has been replaced by a {type(module).__name__}")
    if module.training and getattr(module, "p", 0):
        raise Unsupported(f"dropout is active; {END_DROPOUT}")
    context.stand_in_for(module)


def _is_stock_gelu_tanh(module: Any) -> bool:
    act = module.act if type(module) is activations.GELUTanh else None
    if not isinstance(act, functools.partial):
        return False
    return (act.func, act.args, act.keywords) == (functional.gelu, (), {"approximate": "tanh"})


@functools.cache
def _names_read_by(cls: type) -> frozenset[str]:
    """List the attributes in a norm's code, since families and releases name them differently."""
    methods = (inspect.unwrap(getattr(cls, x)) for x in ("forward", "_norm") if hasattr(cls, x))
    return frozenset(name for method in methods for name in method.__code__.co_names)
