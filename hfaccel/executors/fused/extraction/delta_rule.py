"""Extracts linear attention by the gated delta rule, as Qwen3.5 and Qwen3-Next have it."""

from typing import Any

from torch import nn
from transformers.activations import ACT2FN, SiLUActivation

from hfaccel.cache.spec import StateSpec
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.linears import extract_linear
from hfaccel.executors.fused.extraction.tensors import extract_small_tensor
from hfaccel.executors.fused.layers import DeltaRule
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.delta_rule.operands import DeltaRuleParams

MAX_HEAD_DIM = 256


def extract_delta_rule(context: Context, module: Any, layer_idx: int) -> DeltaRule:
    parts = context.children(module, "GatedDeltaNet")
    names = context.family.delta_rule_inputs
    conv = parts["conv1d"]
    norm = parts["norm"]
    context.children(norm, "RMSNormGated")
    if module.layer_idx != layer_idx:
        raise Unsupported("the layers have been reordered")
    if type(conv) is not nn.Conv1d or conv.bias is not None:
        raise Unsupported("the convolution has a bias, or has been replaced")
    activations = {type(ACT2FN[name]) for name in (module.activation, norm.activation) if name}
    if not (module.activation and activations <= {nn.SiLU, SiLUActivation}):
        raise Unsupported("linear attention's activation is not SiLU")
    # Stock zeroes the inputs at padding, which then leaves the state alone only without a bias.
    projections = (part for name in names for part in parts[name].modules())
    if any(getattr(part, "bias", None) is not None for part in projections):
        raise Unsupported("a projection of linear attention has a bias")

    single_slab = not backend_for(context.device).follows_addresses
    sizes = (module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim)
    shape = StateSpec(*sizes, conv.weight.shape[-1], context.device, single_slab)
    if max(shape.key_dim, shape.value_dim) > MAX_HEAD_DIM:
        raise Unsupported(f"linear attention's head size is above {MAX_HEAD_DIM}")
    group, index = context.state_grouper.add(layer_idx, shape)
    tensors = (conv.weight, module.A_log, module.dt_bias, norm.weight)
    conv_weight, a_log, dt_bias, norm_weight = (extract_small_tensor(context, x) for x in tensors)
    params = DeltaRuleParams(index, conv_weight, a_log, dt_bias, norm_weight, norm.variance_epsilon)
    context.graph_key.append(params.eps)
    rule = DeltaRule(tuple(extract_linear(context, parts[x]) for x in names), shape, params, group)
    check_fit(_fits(rule, module))
    return rule


def _fits(rule: DeltaRule, module: Any) -> bool:
    num_heads, num_value_heads, key_dim, value_dim, conv_size = rule.shape[:5]
    if min(rule.shape[:5]) < 1 or num_value_heads % num_heads:
        return False
    keys = num_heads * key_dim
    values = rule.output_size
    params = rule.params
    sizes = [2 * keys + values, values, num_value_heads, num_value_heads]
    if len(rule.inputs) == 2:
        sizes = [sum(sizes[:2]), sum(sizes[2:])]
    return (
        [linear.out_features for linear in rule.inputs] == sizes
        and (module.key_dim, module.value_dim) == (keys, values)
        and module.conv_kernel_size == module.conv1d.kernel_size[0] == conv_size
        and params.conv_weight.shape == (2 * keys + values, 1, conv_size)
        and params.a_log.shape == params.dt_bias.shape == (num_value_heads,)
        and params.norm_weight.shape == (value_dim,)
    )
