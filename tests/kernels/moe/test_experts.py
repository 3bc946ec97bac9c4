"""The expert kernels against their reference, and that against transformers."""

from unittest import mock

import pytest
import torch
from transformers import Qwen2MoeConfig
from transformers.models.qwen2_moe.modeling_qwen2_moe import Qwen2MoeExperts

from hfaccel.kernels.gemm.deepspeed_fp import encode
from hfaccel.kernels.gemm.packed import dequantize
from hfaccel.kernels.gemm.weights import DeepSpeedFPWeight, storage_of
from hfaccel.kernels.moe import experts as expert_kernels
from hfaccel.kernels.moe.experts import apply_experts, apply_experts_reference
from hfaccel.kernels.moe.operands import Experts, RoutingRule
from hfaccel.kernels.moe.routing import Routing, route, route_reference
from hfaccel.kernels.moe.row_tiles import group_by_expert
from tests.helpers.kernels import assert_as_accurate, each_dtype, in_fp32, random, scaled
from tests.helpers.packed import packed_experts
from tests.helpers.pairs import DEVICE

pytestmark = pytest.mark.pairwise


def random_experts(count, inner, width, dtype, convert=lambda stack: stack):
    shapes = ((inner, width), (inner, width), (width, inner))
    matrices = tuple(random(count, *shape, dtype=dtype, scale=shape[1] ** -0.5) for shape in shapes)
    matrices = tuple(map(convert, matrices))
    stored = [storage_of(role) for role in matrices]
    stacks = [x.values for x in stored] + [x.scales for x in stored if x.scales is not None]
    table = torch.tensor([[matrix.data_ptr() for matrix in stack] for stack in stacks])
    return Experts(
        None, matrices, table.to(DEVICE), not (table[:3] % 16).any(), RoutingRule(0, False)
    )


def grouped(bits, size):
    return lambda x: DeepSpeedFPWeight(encode(x.view(len(x), -1, size), bits), bits, x.shape[2])


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("form", ["joined", "stacked", "separate"])
@pytest.mark.parametrize(("inner", "width"), [(24, 40), (9, 35)], ids=["aligned", "odd"])
def test_reference_matches_stock(tokens, form, inner, width):
    config = Qwen2MoeConfig(num_experts=12, moe_intermediate_size=inner, hidden_size=width)
    config._experts_implementation = "eager"
    module = Qwen2MoeExperts(config).requires_grad_(False).to(DEVICE)
    for parameter in module.parameters():
        parameter.normal_(std=0.2)
    matrices = (*module.gate_up_proj.chunk(2, 1), module.down_proj)
    if form != "joined":
        matrices = tuple(map(torch.clone if form == "stacked" else list, matrices))
    rule, x = RoutingRule(3, False), random(tokens, width, dtype=torch.float32)
    routes = route_reference(random(tokens, 12, dtype=torch.float32), rule)
    torch.testing.assert_close(
        apply_experts_reference(x, Experts(None, matrices, None, False, rule), routes)[0],
        module(x, routes.topk_ids.long(), routes.topk_weights),
    )


@pytest.mark.parametrize(
    ("num_pairs", "count", "tile_m"), [(3, 9, 16), (64, 2, 16), (700, 7, 32), (5000, 2, 16)]
)
@pytest.mark.parametrize("few_pairs", [False, True])
def test_row_tiles_hold_each_pair_once_under_its_expert(num_pairs, count, tile_m, few_pairs):
    ids = torch.randint(-1, count, (num_pairs,), dtype=torch.int32).to(DEVICE)
    row_tiles = (x.tolist() for x in group_by_expert(ids, count, tile_m, few_pairs))
    used = [tile for tile in zip(*row_tiles, strict=True) if tile[0] >= 0]
    found = sorted((pair, expert) for expert, size, pairs in used for pair in pairs[:size])
    assert found == [(pair, expert) for pair, expert in enumerate(ids.tolist()) if expert >= 0]
    assert len(used) == (ids[ids >= 0].bincount() / tile_m).ceil().sum()


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "skinny", "favourite"),
    [
        (1, 8, 2, True, False),
        (5, 128, 3, True, False),
        (40, 4, 2, True, True),
        (1, 8, 2, False, False),
        (150, 6, 1, False, True),
        (600, 5, 2, False, False),
    ],
    ids=["alone", "128-experts", "crowded", "prefill-of-one", "all-on-one", "prefill"],
)
@pytest.mark.parametrize(("inner", "width"), [(80, 48), (9, 35)], ids=["aligned", "odd"])
def test_experts(dtype, tokens, count, top_k, skinny, favourite, inner, width):
    experts, x = random_experts(count, inner, width, dtype), random(tokens, width, dtype=dtype)
    logits = random(tokens, count, dtype=torch.float32)
    logits[:, 3] += 50 * favourite
    routes = route_reference(logits, RoutingRule(top_k, top_k > 1))
    for unchosen in set(range(count)) - set(routes.topk_ids.flatten().tolist()):
        for role in experts.matrices:
            role[unchosen] = torch.nan
    assert_as_accurate(
        apply_experts(x, experts, routes, skinny).sum(0, keepdim=True),
        apply_experts_reference(x, experts, routes),
        apply_experts_reference(*in_fp32((x, experts, routes))),
    )


@each_dtype
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.pairwise(strength=1)
def test_gemmas_activation_and_scales(dtype, tokens):
    experts = random_experts(6, 32, 48, dtype)._replace(activation="gelu_tanh")
    x = random(tokens, 48, dtype=dtype)
    logits = random(tokens, 6, dtype=torch.float32)
    rule = RoutingRule(2, True, expert_scales=random(6, dtype=dtype))
    routes = route_reference(logits, rule)
    assert_as_accurate(
        apply_experts(x, experts, route(logits, rule), True).sum(0, keepdim=True),
        apply_experts_reference(x, experts, routes),
        apply_experts_reference(*in_fp32((x, experts, routes))),
    )


QUANTISED = {
    "fp8": lambda stack: scaled(stack, "fp8"),
    "int8": lambda stack: scaled(stack, "int8"),
    "deepspeed-fp8": grouped(8, 512),
    "deepspeed-fp6": grouped(6, 512),
    "deepspeed-fp6-unaligned": grouped(6, 12),
}


@each_dtype
@pytest.mark.parametrize("form", QUANTISED)
@pytest.mark.parametrize(("tokens", "skinny"), [(1, True), (5, True), (70, False)])
@pytest.mark.pairwise(strength=1)
def test_quantised_experts(dtype, form, tokens, skinny):
    experts, x = random_experts(3, 32, 48, dtype, QUANTISED[form]), random(tokens, 48, dtype=dtype)
    routes = route_reference(random(tokens, 3, dtype=torch.float32), RoutingRule(2, True))
    assert_as_accurate(
        apply_experts(x, experts, routes, skinny).sum(0, keepdim=True),
        apply_experts_reference(x, experts, routes),
        apply_experts_reference(x.float(), experts, routes),
    )


@pytest.mark.parametrize("bits", [8, 6])
def test_a_long_prefill_unpacks_each_chosen_matrix_once(bits, monkeypatch):
    for limit in ("ROWS", "PRODUCTS", "TOKENS"):
        monkeypatch.setattr(expert_kernels, f"MIN_{limit}_TO_UNPACK", 4)
    monkeypatch.setattr(dequantize, "_launch", unpack := mock.Mock(wraps=dequantize._launch))
    experts = random_experts(4, 32, 64, torch.bfloat16, grouped(bits, 64))
    x, logits = random(9, 64, dtype=torch.bfloat16), random(9, 4, dtype=torch.float32)
    logits[:, 2] = -100
    routes = route_reference(logits, RoutingRule(2, True))
    assert_as_accurate(
        apply_experts(x, experts, routes, False).sum(0, keepdim=True),
        apply_experts_reference(x, experts, routes),
        apply_experts_reference(x.float(), experts, routes),
    )
    assert unpack.call_count == 9


def test_packed_experts_in_fp32():
    experts, x = (
        packed_experts("w4-zeros", 3, 2, 64, 32, torch.float32, DEVICE),
        random(5, 64, dtype=torch.float32),
    )
    routes = route_reference(random(5, 3, dtype=torch.float32), experts.rule)
    actual = apply_experts(x, experts, routes, True).sum(0, keepdim=True)
    torch.testing.assert_close(actual, apply_experts_reference(x, experts, routes))


def test_filler_does_not_disturb_real_tokens():
    experts, x = random_experts(4, 32, 32, torch.float32), random(4, 32, dtype=torch.float32)
    live = torch.tensor([1, 1, 1, 0], device=DEVICE)
    routes = route(random(4, 4, dtype=torch.float32), RoutingRule(2, True), live)
    expected = apply_experts_reference(x[:3], experts, Routing(*(part[:3] for part in routes)))
    x[3] = torch.nan
    torch.testing.assert_close(apply_experts(x, experts, routes, True).sum(0)[:3], expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "skinny"), [(1, True), (32, True), (700, False)])
def test_replayed_layers_follow_their_own_routing(tokens, skinny):
    """Down reads the routing before it waits, from memory that the layer before has used too."""
    experts, rule = random_experts(8, 1408, 2048, torch.bfloat16), RoutingRule(3, True)
    x, logits = random(tokens, 2048, dtype=torch.bfloat16), random(6, tokens, 8, dtype=torch.float)

    def layers():
        return [apply_experts(x, experts, route(layer, rule), skinny) for layer in logits]

    layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = layers()
    for _ in range(3):
        logits.normal_()
        graph.replay()
        for result, layer in zip(results, logits, strict=True):
            routes = route_reference(layer, rule)
            assert_as_accurate(
                result.sum(0, keepdim=True),
                apply_experts_reference(x, experts, routes),
                apply_experts_reference(*in_fp32((x, experts, routes))),
            )
