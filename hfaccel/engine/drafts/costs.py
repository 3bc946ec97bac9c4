"""Estimates from a model's size what a pass with drafts costs. Nothing depends on the clock."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from hfaccel.cache.shared_prefix import MIN_SAVED_BYTES, can_share
from hfaccel.executors.base import Executor
from hfaccel.kernels import runtime
from hfaccel.kernels.addresses import can_write_on
from hfaccel.kernels.drafts.nodes import MAX_NODES

MAX_PASS_NODES = 128
CHEAP_TOKENS = 64  # In one pass. Beyond, a product costs more than reading its weights.
MIN_STATE_ROOM = 16 << 20
MAX_TOY_WEIGHTS = 1 << 20

# Measured on an H200, in microseconds. A slower card has the same host, and so gains more.
BYTES_PER_MICROSECOND = 4.2e6
PLAIN_WEIGHTS_PER_MICROSECOND = 2e9  # For each further token, while the tokens are cheap.
PACKED_WEIGHTS_PER_MICROSECOND = 2e8
MULTIPLY_ADDS_PER_MICROSECOND = 2.5e7  # Without tensor cores. This one is the data sheet's.
LAYER_TIME = 12  # Of a layer's launches.
VERIFY_LAYER_TIME = 10  # More: fewer kernels are fused, and the last keys are gathered.
DRAFT_TIME = 150  # Of the drafter's kernels.
REFERENCE_DRAFT_TIME = 4000
HOST_STEP_TIME = 400
HOST_DRAFT_TIME = 1600  # To queue a pass with drafts.
HOST_WAIT_TIME = 1800  # From the end of a pass to the start of one that did not run ahead.
HOST_CHOICE_TIME = 100  # To choose a size.
HOST_MATCH_TIME = 15  # To follow one row's repeats.


class DraftCosts(NamedTuple):
    """Times, in plain steps of one row."""

    draft: float  # Of drafting and accepting.
    token: float  # Of each further token in a pass.
    wait: float = 0.0  # For the host, before a pass that does not run ahead.
    choice: float = 0.0  # The host's, of choosing a size.
    match: float = 0.0  # The host's, of following one row's repeats.
    context: float = 0.0  # Per token and token of its context.
    max_context: float = math.inf  # Of a longer one, a row's nodes read the KV only once.
    experts: float = 0.0  # Of reading them all.
    routed: float = 0.0  # The share of them that a token takes.
    max_rows: int = MAX_PASS_NODES // 4
    max_nodes: int = MAX_PASS_NODES
    may_branch: bool = True

    def of_plain(self, num_rows: int, context_len: float) -> float:
        return self._of_tokens(num_rows) + self.context * num_rows * context_len

    def of_trees(self, num_rows: int, size: int, context_len: float) -> float:
        # All nodes but one find the KV in L2.
        read = context_len + (size - 1) * min(context_len, self.max_context) / 3
        return self._of_tokens(num_rows * size) + self.context * num_rows * read + self.draft

    def _of_tokens(self, count: int) -> float:
        other_experts = 1 - (1 - self.routed) ** count - self.routed
        further = count - 1 + 3 * max(count - CHEAP_TOKENS, 0)
        return 1 + self.token * further + self.experts * other_experts


def draft_costs(executor: Executor, uses_graphs: bool) -> DraftCosts | None:
    """Return None if the executor cannot verify drafts."""
    if not executor.can_skip_work or executor.ranks.are_several:
        return None
    costs = estimate_costs(executor)
    devices = executor.stage_devices
    has_addresses = not executor.pads_keys or all(map(can_write_on, devices))
    is_latent = any(group.spec.latent_dim for group in executor.cache_groups)
    costs = costs._replace(may_branch=has_addresses and not is_latent)
    if not executor.state_groups:
        return costs
    if not has_addresses or (executor.pads_keys and uses_graphs):  # The reference reads the paths.
        return None
    # Each node has a copy of the state for as long as its pass lasts.
    room = max(sum(x.nbytes for x in executor.tensors) // 16, MIN_STATE_ROOM)
    max_nodes = room // sum(group.state_bytes for group in executor.state_groups)
    return costs._replace(max_nodes=min(max_nodes, MAX_NODES))


def cpu_costs(has_experts: bool) -> DraftCosts:
    return DraftCosts(0.3, 0.3 if has_experts else 0.12, max_rows=16)  # Arithmetic is the cost.


def read_microseconds(weights: Iterable[Tensor]) -> float:
    return sum(x.nbytes for x in weights) / BYTES_PER_MICROSECOND


def estimate_costs(executor: Executor) -> DraftCosts:
    work = executor.work
    # A toy is there to be tested, and the host's time would keep it from ever drafting on a GPU.
    if executor.device.type == "cpu" or work.dense + work.in_experts <= MAX_TOY_WEIGHTS:
        return cpu_costs(executor.has_experts)
    time_per_weight = read_microseconds(executor.tensors) / (work.dense + work.in_experts)
    num_read = work.dense + work.routed * work.in_experts
    step_time = max(num_read * time_per_weight + LAYER_TIME * executor.num_layers, HOST_STEP_TIME)
    token_time = 1 + num_read / _weights_per_microsecond(executor, work.is_packed)
    token_time += sum(3 * x.state_bytes for x in executor.state_groups) / BYTES_PER_MICROSECOND
    kv_time = sum(group.token_bytes for group in executor.cache_groups) / BYTES_PER_MICROSECOND
    layer_bytes = max(x.token_bytes / len(x.layers) for x in executor.cache_groups)
    shares = all(map(can_share, executor.cache_groups))
    draft_time = DRAFT_TIME + VERIFY_LAYER_TIME * executor.num_layers
    if executor.pads_keys:  # The references draft in Python, and copy the KV for each node.
        draft_time += REFERENCE_DRAFT_TIME
        kv_time *= 9
    return DraftCosts(
        draft=max(draft_time, HOST_DRAFT_TIME - step_time) / step_time,
        token=token_time / step_time,
        wait=HOST_WAIT_TIME / step_time,
        choice=HOST_CHOICE_TIME / step_time,
        match=HOST_MATCH_TIME / step_time,
        context=kv_time / step_time,
        max_context=MIN_SAVED_BYTES / (8 * layer_bytes) if shares else math.inf,
        experts=work.in_experts * time_per_weight / step_time,
        routed=work.routed,
    )


def _weights_per_microsecond(executor: Executor, is_packed: bool) -> float:
    dtype = executor.compute_dtype
    is_torchs_half = dtype == torch.float16 and not is_packed  # That has Turing's tensor cores.
    if not (runtime.gpu_properties(executor.device).sums_in_order(dtype) or is_torchs_half):
        return MULTIPLY_ADDS_PER_MICROSECOND
    return PACKED_WEIGHTS_PER_MICROSECOND if is_packed else PLAIN_WEIGHTS_PER_MICROSECOND
