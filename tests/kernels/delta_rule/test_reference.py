"""The gated delta rule's reference against stock's modules."""

import pytest
import torch
from transformers import DynamicCache, Qwen3_5TextConfig, Qwen3NextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from hfaccel.kernels.delta_rule.operands import DeltaRuleParams
from hfaccel.kernels.delta_rule.reference import delta_rule_reference
from hfaccel.kernels.delta_rule.state import StateLayout
from tests.kernels.delta_rule.cases import by_key_head, empty_storage, metadata_for, side_by_side

LAYOUT = StateLayout(2, 3, 9, 7, 5, 3, torch.device("cpu"))
HIDDEN_SIZE = 16
FAMILIES = {
    "qwen3_5": (Qwen3_5TextConfig, Qwen3_5GatedDeltaNet, ("qkv", "z", "b", "a"), side_by_side),
    "qwen3_next": (Qwen3NextConfig, Qwen3NextGatedDeltaNet, ("qkvz", "ba"), by_key_head),
}


class Layer:
    """Stock's module, without its output projection."""

    def __init__(self, family, dtype):
        config_class, module_class, self.projections, self.view = FAMILIES[family]
        self.config = config_class(
            hidden_size=HIDDEN_SIZE,
            num_hidden_layers=2,
            layer_types=["linear_attention", "full_attention"],
            linear_num_key_heads=LAYOUT.num_key_heads,
            linear_num_value_heads=LAYOUT.num_value_heads,
            linear_key_head_dim=LAYOUT.key_dim,
            linear_value_head_dim=LAYOUT.value_dim,
            linear_conv_kernel_dim=LAYOUT.conv_size,
        )
        self.module = module = module_class(self.config, 0).requires_grad_(False).to(dtype)
        module.out_proj = torch.nn.Identity()
        module.A_log.uniform_(-5, 1)
        module.dt_bias.normal_()
        module.norm.weight.normal_(1, 0.2)
        weights = module.conv1d.weight, module.A_log, module.dt_bias, module.norm.weight
        self.params = DeltaRuleParams(1, *weights, module.norm.variance_epsilon)

    def inputs(self, x):
        projected = [getattr(self.module, f"in_proj_{name}")(x) for name in self.projections]
        return self.view(torch.cat(projected, 1), LAYOUT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_states_are_stocks(family, dtype):
    def assert_same(actual, expected):
        if dtype == torch.float32:
            torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-5)
        else:  # Sums in another order flip a few last bits. Rounding elsewhere would flip many.
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=2**-6)
            assert actual.isclose(expected, atol=1e-6).float().mean() > 0.98

    layer, storage = Layer(family, dtype), empty_storage(LAYOUT, 8)
    caches = [DynamicCache(config=layer.config) for _ in range(4)]
    sources, targets, spare = [None] * 4, [6, 0, 3, 5], [1, 7, 2, 4]
    for lengths in ([2, 150, 1, 64], [1, 1, 1, 1], [70, 1, 2, 3], [1, 1, 1, 1]):
        x = torch.randn(sum(lengths), HIDDEN_SIZE).to(dtype)
        metadata = metadata_for(LAYOUT, storage, sources, targets, lengths)
        output = delta_rule_reference(layer.inputs(x), layer.params, metadata)
        rows = zip(x.split(lengths), caches, strict=True)
        assert_same(output, torch.cat([layer.module(own[None], cache)[0] for own, cache in rows]))
        conv, recurrent = LAYOUT.split(storage[targets, 1])
        assert_same(conv, torch.cat([cache.layers[0].conv_states[0] for cache in caches]).float())
        assert_same(recurrent, torch.cat([cache.layers[0].recurrent_states[0] for cache in caches]))
        sources, targets, spare = targets, spare, targets
    assert storage[:, 0].isnan().all()


def test_sections_are_aligned():
    blocks = empty_storage(LAYOUT, 2)
    conv, recurrent = LAYOUT.split(blocks)
    assert (conv.shape, recurrent.shape) == ((2, 2, 87, 3), (2, 2, 9, 7, 5))
    layers = [layer for section in (conv, recurrent) for block in section for layer in block]
    assert {layer.data_ptr() % 16 for layer in layers} == {0}
