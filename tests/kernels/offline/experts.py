"""Launches the expert kernels as gpt-oss and DeepSeek do."""

import torch

from hfaccel.kernels.moe.experts import apply_experts
from hfaccel.kernels.moe.operands import ClampedGating, Experts, RoutingRule, clamped_experts
from hfaccel.kernels.moe.routing import route

PASSES = [(1, True), (32, True), (128, True), (512, True), (8, False)]  # Tokens, and `skinny`.

KERNELS = {"_grouped_gemm", "_route"}


def launch(experts, tokens, skinny, dtype, logits_dtype):
    logits = torch.empty(tokens, experts.addresses.shape[1], dtype=logits_dtype)
    routing = route(logits, experts.rule, torch.ones(tokens, dtype=torch.long) if skinny else None)
    x = torch.empty(tokens, experts.matrices[0][0].shape[1], dtype=dtype)
    apply_experts(x, experts, routing, skinny)


def stack(count, *shape, dtype):
    return torch.empty(shape, dtype=dtype).expand(count, *shape)


def launch_gpt_oss(tokens, skinny, dtype, weight_dtype):
    shapes = ((2880, 5760), (2880, 2880), (5760,), (2880,))
    gate_up, down, *biases = (stack(32, *shape, dtype=weight_dtype) for shape in shapes)
    gating, rule = ClampedGating(1.702, 7.0), RoutingRule(4, True)
    experts = clamped_experts(None, gate_up, down, tuple(biases), gating, rule)
    launch(experts, tokens, skinny, dtype, dtype)


def launch_deepseek(tokens, skinny, count, rule, activation="silu"):
    gate, down = (
        stack(count, *shape, dtype=torch.bfloat16) for shape in ((1408, 2048), (2048, 1408))
    )
    experts = Experts(None, (gate, gate, down), torch.zeros(3, count, dtype=torch.long), True, rule)
    launch(experts._replace(activation=activation), tokens, skinny, torch.bfloat16, torch.float32)


def launch_each_kernel():
    launch_gpt_oss(1, True, torch.bfloat16, torch.bfloat16)
    launch_deepseek(1, True, 512, RoutingRule(16, True, True, 2.5, torch.empty(512), 8, 4))


def launch_every_variant():
    launch_deepseek(1, True, 128, RoutingRule(8, True, expert_scales=torch.empty(128)), "gelu_tanh")
    for tokens, skinny in PASSES:
        launch_gpt_oss(tokens, skinny, torch.bfloat16, torch.bfloat16)
        launch_deepseek(tokens, skinny, 160, RoutingRule(6, False, num_groups=8, top_groups=3))
    for tokens, skinny in (PASSES[0], PASSES[2], PASSES[-1]):
        launch_gpt_oss(tokens, skinny, torch.float16, torch.float32)
        launch_gpt_oss(tokens, skinny, torch.float32, torch.float32)
