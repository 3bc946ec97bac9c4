"""Routing and the expert kernels against their references."""

import pytest
import torch

from hfaccel.kernels.gemm.deepspeed_fp import encode
from hfaccel.kernels.gemm.weights import DeepSpeedFPWeight, storage_of
from hfaccel.kernels.moe.experts import apply_experts, apply_experts_reference
from hfaccel.kernels.moe.operands import Experts, RoutingRule
from hfaccel.kernels.moe.routing import Routing, route, route_reference
from tests.helpers.kernels import assert_as_accurate, each_dtype, in_fp32, random, scaled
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


@each_dtype
@pytest.mark.parametrize(("count", "top_k"), [(8, 1), (5, 5), (128, 8)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_route(dtype, count, top_k, renormalize):
    logits = (torch.rand(6, count).argsort() / 16).to(DEVICE, dtype)  # No ties.
    torch.testing.assert_close(
        *(choose(logits, RoutingRule(top_k, renormalize)) for choose in (route, route_reference))
    )


def test_nan_chooses_real_experts_and_filler_none():
    logits = torch.full((2, 5), torch.nan, device=DEVICE)
    routes = route(logits, RoutingRule(2, True), torch.tensor([3, 0], device=DEVICE))
    assert routes.topk_ids.tolist() == [[0, 1], [-1, -1]]
    assert routes.topk_weights[0].isnan().all()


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
def test_quantised_experts(dtype, form, tokens, skinny):
    experts, x = random_experts(3, 32, 48, dtype, QUANTISED[form]), random(tokens, 48, dtype=dtype)
    routes = route_reference(random(tokens, 3, dtype=torch.float32), RoutingRule(2, True))
    assert_as_accurate(
        apply_experts(x, experts, routes, skinny).sum(0, keepdim=True),
        apply_experts_reference(x, experts, routes),
        apply_experts_reference(x.float(), experts, routes),
    )


def test_filler_does_not_disturb_real_tokens():
    experts, x = random_experts(4, 32, 32, torch.float32), random(4, 32, dtype=torch.float32)
    live = torch.tensor([1, 1, 1, 0], device=DEVICE)
    routes = route(random(4, 4, dtype=torch.float32), RoutingRule(2, True), live)
    expected = apply_experts_reference(x[:3], experts, Routing(*(part[:3] for part in routes)))
    x[3] = torch.nan
    torch.testing.assert_close(apply_experts(x, experts, routes, True).sum(0)[:3], expected[0])
