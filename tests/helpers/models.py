"""Settings and assertions that tests of whole models share."""

import importlib.util

import pytest
import torch

import hfaccel
from hfaccel.engine import graph_capture
from tests.helpers.pairs import DEVICE, assert_accelerated, prompts

_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 48}
# Sizes at which routing and skips change the answer.
TINY = {
    "mixtral": _EXPERTS | {"head_dim": 16},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
    "arctic": _EXPERTS | {"moe_layer_frequency": 1, "parallel_attn_mlp_res": True},
    "solar": {
        "num_hidden_layers": 4,
        "bskcn_1": [0, 2],
        "bskcn_2": [1],
        "bskcn_3": [1, 3],
        "bskcn_4": [3],
    },
}
ON_GPU = DEVICE.type == "cuda"
RETURNED = {"return_dict_in_generate": True}
needs_torchao = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")


def ids_of(length, seed=0):
    return prompts(length, seed=seed)["input_ids"]


def same_state(first, second):
    states = [module.state_dict() for module in (first, second)]
    return list(states[0]) == list(states[1]) and all(
        map(torch.equal, *(x.values() for x in states))
    )


def assert_on_graphs(model):
    assert_accelerated(model)
    assert hfaccel.report(model).cuda_graph == graph_capture.works_on(DEVICE)
