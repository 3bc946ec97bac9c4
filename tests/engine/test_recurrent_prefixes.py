"""The prefix cache with recurrent layers, whose state is kept only at checkpoints."""

import random

import pytest
import torch

import hfaccel
from hfaccel.engine import scheduler
from hfaccel.patches.model.state import PATCH_STATES
from tests.helpers.models import TINY
from tests.helpers.pairs import (
    DEVICE,
    PAD,
    WITH_LOGITS,
    build_pair,
    check_scenario,
    generate,
    prompts,
)

TEXT = prompts(400)["input_ids"][0].tolist()
OTHER = prompts(400, seed=1)["input_ids"][0].tolist()
each_loop = pytest.mark.parametrize("options", [{}, WITH_LOGITS], ids=["free", "in-step"])


@pytest.fixture
def pair():
    pair = build_pair("qwen3_5", **TINY["qwen3_5"])
    hfaccel.patch(pair.fast, prefix_cache="64MiB")
    return pair


def computed(pair, *rows, **options):
    """Compare one call with stock's. Returns how many prompt tokens hfaccel computed."""
    width = max(map(len, rows))
    ids = torch.tensor([[PAD] * (width - len(row)) + row for row in rows], device=DEVICE)
    call = {"input_ids": ids, "attention_mask": (ids != PAD).long(), "max_new_tokens": 3}
    check_scenario(pair, lambda model: generate(model, **call | options))
    assert hfaccel.report(pair.fast).executor == "fused"
    return hfaccel.report(pair.fast).prefill_tokens


@each_loop
def test_each_turn_goes_on_from_the_last_whole_block_of_the_one_before(pair, options):
    counts = [computed(pair, TEXT[:length], **options) for length in (64, 150, 256, 256, 300)]
    assert counts == [64, 150, 256 - 128, 256 - 192, 300 - 192]


@each_loop
def test_a_system_prompt_is_found_from_its_third_use_on(pair, options):
    rows = [TEXT[:140] + OTHER[start : start + 80] for start in range(3)]
    assert [computed(pair, row, **options) for row in rows] == [220, 220, 220 - 128]


@each_loop
def test_rows_of_one_call_share_a_beginning(pair, options):
    rows = [TEXT[:140] + OTHER[start : start + 80] for start in range(3)]
    assert computed(pair, *rows, OTHER[:9], **options) == 220 + 2 * (220 - 128) + 9


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 2},
        {"return_dict_in_generate": True},
    ],
    ids=["samples", "beams", "cache"],
)
def test_a_hit_serves_other_kinds_of_call(pair, options):
    computed(pair, TEXT[:70])
    assert computed(pair, TEXT[:90], **options) == 90 - 64


def test_any_weight_of_a_recurrent_layer_makes_a_miss(pair):
    computed(pair, TEXT[:70], max_new_tokens=1)
    layers = (model.model.layers[0].linear_attn for model in pair)
    for weights in zip(*(layer.parameters() for layer in layers), strict=True):
        for weight in weights:
            weight.data += 0.01
        assert computed(pair, TEXT[:70], max_new_tokens=1) == 70


def test_old_states_make_room_for_a_conversations_newest(pair):
    computed(pair, TEXT[:330])
    hfaccel.patch(pair.fast, prefix_cache=PATCH_STATES[pair.fast].options.prefix_tree.nbytes)
    lengths = (70, 140, 200, 270, 330, 340)
    assert [computed(pair, TEXT[:x]) for x in lengths] == [70, 76, 72, 78, 74, 20]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (1, 2, 3))]
)
def test_random_calls_in_little_room_are_stocks(pair, seed, monkeypatch):
    draw = random.Random(seed)
    computed(pair, TEXT[:270])
    size = int(PATCH_STATES[pair.fast].options.prefix_tree.nbytes * draw.uniform(0.7, 3))
    one_row = hfaccel.report(pair.fast).peak_kv_bytes
    for _ in range(5):
        monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", draw.choice([50, 128, 8192]))
        hfaccel.patch(pair.fast, prefix_cache=size, kv_memory=draw.choice([None, 2 * one_row]))
        rows = [
            TEXT[: draw.choice([1, 64, 65, 130, 192])]
            + OTHER[draw.randrange(2) :][: draw.randrange(75)]
            for _ in range(draw.randint(1, 4))
        ]
        computed(pair, *rows, do_sample=True, max_new_tokens=6)
        assert PATCH_STATES[pair.fast].options.prefix_tree.nbytes <= size


@pytest.mark.usefixtures("graphs")
def test_both_chunks_of_a_lone_prompt_may_replay_a_graph(pair):
    assert [computed(pair, TEXT[:x], **WITH_LOGITS) for x in (129, 200, 129)] == [129, 72, 1]
    assert hfaccel.report(pair.fast).cuda_graph


def test_shared_steps_use_it_too(pair):
    hfaccel.patch(pair.fast, prefix_cache="64MiB", batch_threads=True)
    assert [computed(pair, TEXT[:x]) for x in (150, 200)] == [150, 200 - 128]
