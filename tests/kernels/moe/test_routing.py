"""The routing kernel against its reference, and that against transformers' routers."""

import pytest
import torch
import transformers
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2TopkRouter
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeTopKRouter

from hfaccel.kernels.moe.operands import RoutingRule
from hfaccel.kernels.moe.routing import route, route_reference
from tests.helpers.kernels import each_dtype, random
from tests.helpers.pairs import DEVICE

pytestmark = pytest.mark.pairwise

# The number of experts, and the rule.
RULES = {
    "top-1": (8, RoutingRule(1, False)),
    "all": (5, RoutingRule(5, True)),
    "gpt-oss": (32, RoutingRule(4, True)),
    "most": (512, RoutingRule(16, True)),
    "scaled": (60, RoutingRule(6, False, scale=16.0)),
    "groups": (30, RoutingRule(4, False, scale=2.0, num_groups=6, top_groups=3)),
    "sigmoid": (12, RoutingRule(3, False, sigmoid=True, num_groups=2, top_groups=2)),
    "sigmoid-groups": (256, RoutingRule(8, True, True, 2.5, num_groups=8, top_groups=4)),
    "sigmoid-odd-groups": (15, RoutingRule(4, True, True, num_groups=5, top_groups=2)),
}


def biased(rule, count, dtype):
    """Give a sigmoid rule a bias that makes most scores negative, and so worse than a mask of 0."""
    if not rule.sigmoid:
        return rule
    return rule._replace(choice_bias=random(count, dtype=dtype, scale=0.3) - 1)


def weight_of_each_expert(ids, weights, count):
    return weights.new_zeros(len(ids), count).scatter_(1, ids.long(), weights)


@each_dtype
@pytest.mark.parametrize("name", RULES)
def test_route(dtype, name):
    count, rule = RULES[name]
    logits = ((torch.rand(4, count).argsort() - count // 2) / 64).to(DEVICE, dtype)  # No ties.
    rule = biased(rule, count, dtype)
    torch.testing.assert_close(route(logits, rule), route_reference(logits, rule))


def test_equal_scores_both_count_for_their_group():
    logits = torch.tensor([[2.0, -9, -9, 1, 1, -9]], device=DEVICE)
    rule = RoutingRule(2, True, sigmoid=True, num_groups=2, top_groups=1)
    assert route(logits, rule).topk_ids.tolist() == [[3, 4]]


@pytest.mark.parametrize("choose", [route, route_reference])
def test_softmax_experts_outside_the_top_groups_have_no_weight(choose):
    logits, rule = random(3, 8, dtype=torch.float32), RoutingRule(3, False, num_groups=4)
    assert (choose(logits, rule).topk_weights > 0).tolist() == [[True, True, False]] * 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["all", "groups", "sigmoid-odd-groups"])
def test_nan_chooses_real_experts_and_padding_none(name):
    count, rule = RULES[name]
    logits = random(4, count, dtype=torch.float32)
    logits[0], logits[1, -1], logits[2], logits[3] = torch.nan, torch.nan, -torch.inf, torch.nan
    seq_lens = torch.tensor([3, 1, 1, 0], device=DEVICE)
    ids, weights = route(logits, biased(rule, count, torch.float32), seq_lens)
    assert all(len(set(row) & set(range(count))) == rule.top_k for row in ids[:3].tolist())
    assert (ids[3] == -1).all()
    assert weights[:2].sum(1).isnan().all()


def stock_router(name, count, rule):
    sizes = {"hidden_size": 32, "num_experts_per_tok": rule.top_k}
    if name == "gpt-oss":
        return GptOssTopKRouter(transformers.GptOssConfig(num_local_experts=count, **sizes))
    if name in ("top-1", "all", "most"):
        options = {"num_experts": count, "norm_topk_prob": rule.renormalize}
        return Qwen2MoeTopKRouter(transformers.Qwen2MoeConfig(**sizes, **options))
    sizes |= {"n_routed_experts": count, "n_group": rule.num_groups, "topk_group": rule.top_groups}
    sizes |= {"routed_scaling_factor": rule.scale, "norm_topk_prob": rule.renormalize}
    if rule.sigmoid:
        return DeepseekV3TopkRouter(transformers.DeepseekV3Config(**sizes))
    method = "greedy" if rule.num_groups == 1 else "group_limited_greedy"
    return DeepseekV2TopkRouter(transformers.DeepseekV2Config(topk_method=method, **sizes))


@pytest.mark.parametrize("name", RULES)
@torch.no_grad()
def test_reference_matches_stock(name):
    count, rule = RULES[name]
    router, rule = stock_router(name, count, rule).to(DEVICE), biased(rule, count, torch.float32)
    for parameter in router.parameters():
        parameter.normal_(std=0.2)
    if rule.sigmoid:
        router.e_score_correction_bias.copy_(rule.choice_bias)
    logits, weights, ids = router(random(20, 32, dtype=torch.float32))
    torch.testing.assert_close(
        weight_of_each_expert(*route_reference(logits, rule), count),
        weight_of_each_expert(ids, weights, count),
    )
