"""Launches the gated delta rule's kernels."""

import dataclasses

import torch

from hfaccel.kernels.delta_rule.decode import decode_delta_rule
from hfaccel.kernels.delta_rule.prefill import prefill_delta_rule
from hfaccel.kernels.delta_rule.state import StateLayout
from hfaccel.kernels.drafts.nodes import Trees
from tests.kernels.delta_rule.cases import (
    metadata_for,
    random_params,
    random_projections,
    side_by_side,
)

KERNELS = {"_decode_delta_rule", "_gated_rms_norm", "_prepare_chunks", "_scan_chunks"}


def launch(dtype, key_dim, value_dim):
    layout = StateLayout(2, 16, 32, key_dim, value_dim, 4, torch.device("cpu"))
    inputs = side_by_side(random_projections(layout, 1, dtype), layout)
    metadata = metadata_for(layout, None, [None], [None], [1])
    for kernel in (decode_delta_rule, prefill_delta_rule):
        kernel(inputs, random_params(layout, dtype), metadata)
    with_trees = dataclasses.replace(metadata, trees=Trees.empty(1, layout.device))
    decode_delta_rule(inputs, random_params(layout, dtype), with_trees)


def launch_each_kernel():
    launch(torch.bfloat16, 128, 128)


def launch_every_variant():
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for head_dims in ((128, 128), (256, 256), (6, 37)):
            launch(dtype, *head_dims)
