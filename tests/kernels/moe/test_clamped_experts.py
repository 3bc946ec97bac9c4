"""gpt-oss's experts: the kernels against the reference, and that against transformers."""

import pytest
import torch
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from hfaccel.kernels.moe.experts import apply_experts, apply_experts_reference
from hfaccel.kernels.moe.operands import ClampedGating, RoutingRule, clamped_experts
from hfaccel.kernels.moe.routing import route_reference
from tests.helpers.kernels import assert_as_accurate, each_dtype, random
from tests.helpers.pairs import DEVICE

pytestmark = pytest.mark.pairwise

RULE = RoutingRule(2, True)


def random_module(count, intermediate_size, hidden_size, dtype):
    config = GptOssConfig(
        num_local_experts=count, intermediate_size=intermediate_size, hidden_size=hidden_size
    )
    config._experts_implementation = "eager"
    module = GptOssExperts(config).requires_grad_(False)
    module.limit = 1.0  # So that many values are clamped.
    for parameter in module.parameters():
        parameter.normal_(std=parameter.shape[1] ** -0.5 if parameter.ndim == 3 else 0.5)
    return module.to(DEVICE, dtype)


def experts_of(module):
    biases = (module.gate_up_proj_bias, module.down_proj_bias)
    gating = ClampedGating(module.alpha, module.limit)
    return clamped_experts(None, module.gate_up_proj, module.down_proj, biases, gating, RULE)


def random_inputs(module, tokens, dtype):
    logits = random(tokens, module.num_experts, dtype=torch.float32)
    return random(tokens, module.hidden_size, dtype=dtype), route_reference(logits, RULE)


def check_against_stock(module, tokens, dtype, skinny):
    x, routing = random_inputs(module, tokens, dtype)
    actual = apply_experts(x, experts_of(module), routing, skinny).sum(0)
    ids, weights = routing.topk_ids.long(), routing.topk_weights
    exact = module.float()(x.float(), ids, weights)
    assert_as_accurate(actual, module.to(dtype)(x, ids, weights.to(dtype)), exact)


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("sizes", [(24, 40), (9, 35)], ids=["aligned", "odd"])
def test_reference_matches_stock(tokens, sizes):
    module = random_module(6, *sizes, torch.float32)
    x, routing = random_inputs(module, tokens, torch.float32)
    torch.testing.assert_close(
        apply_experts_reference(x, experts_of(module), routing)[0],
        module(x, routing.topk_ids.long(), routing.topk_weights),
    )


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "skinny"), [(1, True), (7, True), (110, False)], ids=["alone", "few", "prefill"]
)
@pytest.mark.parametrize("sizes", [(272, 80), (9, 35)], ids=["aligned", "odd"])
def test_kernels_match_stock(dtype, tokens, skinny, sizes):
    check_against_stock(random_module(3, *sizes, dtype), tokens, dtype, skinny)


@pytest.mark.parametrize(("tokens", "skinny"), [(1, True), (7, True), (7, False)])
def test_fp32_weights_with_half_activations(tokens, skinny):
    check_against_stock(random_module(3, 32, 48, torch.float32), tokens, torch.float16, skinny)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "skinny"), [(1, True), (32, True), (700, False)])
def test_real_sizes(tokens, skinny):
    module = random_module(3, 2880, 2880, torch.bfloat16)
    check_against_stock(module, tokens, torch.bfloat16, skinny)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_stays_in_its_token():
    module = random_module(3, 16, 32, torch.float32)
    x, routing = random_inputs(module, 4, torch.float32)
    x[1, 5] = torch.nan
    actual = apply_experts(x, experts_of(module), routing, skinny=True).sum(0)
    assert actual.isnan().any(1).tolist() == [False, True, False, False]
