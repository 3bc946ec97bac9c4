"""Whole calls on the Triton backend, interpreted where there is no GPU."""

from unittest import mock

import pytest
import torch

import hfaccel
from hfaccel.cache import shared_prefix
from hfaccel.kernels import runtime
from hfaccel.kernels.attention import decode, flash
from tests.helpers.cards import has_fast_dot
from tests.helpers.models import TINY, ids_of, needs_torchao
from tests.helpers.pairs import (
    DEVICE,
    WITH_LOGITS,
    Pair,
    add_lora,
    build_pair,
    check_scenario,
    generate,
    prompts,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.pairwise(strength=1)
QUICK_FAMILIES = ("qwen3_5",)
ONE_ROW = pytest.param((3,), id="one-row", marks=pytest.mark.exhaustive)  # Slow to interpret.


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setattr(runtime, "triton_runs_on", lambda device: True)
    monkeypatch.setattr(flash, "bundled_is_faster", lambda shape: False)


def check_on_triton(pair, **kwargs):
    check_scenario(pair, lambda model: generate(model, max_new_tokens=4, **kwargs, **WITH_LOGITS))
    assert hfaccel.report(pair.fast).backend == "triton"


@pytest.mark.exhaustive
def test_one_row_with_lora():
    check_on_triton(Pair(*map(add_lora, build_pair(intermediate_size=32))), **prompts(5))


@pytest.mark.exhaustive
def test_sampled_copies_across_a_block_boundary():
    pair = build_pair(
        "qwen3", head_dim=16, use_sliding_window=True, sliding_window=8, max_window_layers=1
    )
    check_on_triton(pair, **prompts(63, 2), do_sample=True, top_p=0.9, num_return_sequences=2)


@pytest.mark.usefixtures("graphs")
@pytest.mark.exhaustive
def test_samples_read_their_prompt_together_beside_a_padding_row(monkeypatch):
    monkeypatch.setattr(shared_prefix, "MIN_SAVED_BYTES", 0)
    monkeypatch.setattr(decode, "attend_to_shared", spy := mock.Mock(wraps=decode.attend_to_shared))
    pair = build_pair(num_hidden_layers=1, intermediate_size=32)
    check_on_triton(pair, **prompts(130), do_sample=True, num_return_sequences=3)
    assert spy.called == has_fast_dot()


@pytest.mark.parametrize("lengths", [ONE_ROW, pytest.param((3, 2), id="two-rows")])
@pytest.mark.parametrize("family", ["arctic", pytest.param("solar", marks=pytest.mark.exhaustive)])
def test_experts_and_skips(family, lengths):
    narrow = {"hidden_size": 16, "intermediate_size": 16}
    check_on_triton(build_pair(family, **TINY[family] | narrow), **prompts(*lengths))


@pytest.mark.parametrize("lengths", [ONE_ROW, pytest.param((26, 2), id="two-rows")])
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(x, marks=() if x in QUICK_FAMILIES else pytest.mark.exhaustive)
        for x in TINY
        if x not in ("arctic", "solar")
    ],
)
def test_each_familys_parts(family, lengths):
    check_on_triton(
        build_pair(family, **TINY[family] | {"intermediate_size": 32}), **prompts(*lengths)
    )


@needs_torchao
@pytest.mark.exhaustive
def test_fp8_weights_with_a_prefix_cache():
    pair = Pair(*(hfaccel.quantize(x, "fp8") for x in build_pair(num_hidden_layers=1)))
    hfaccel.patch(pair.fast, prefix_cache="1MiB")
    for computed in (66, 1):
        check_on_triton(pair, **prompts(66))
        assert hfaccel.report(pair.fast).prefill_tokens == computed


@pytest.mark.parametrize("family", ["arctic", "mixtral"])
@pytest.mark.parametrize("name", [pytest.param("int8", marks=needs_torchao), "deepspeed-fp6"])
@pytest.mark.exhaustive
def test_quantised_experts(family, name):
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    pair = build_pair(family, **TINY[family] | narrow)
    check_on_triton(Pair(*(hfaccel.quantize(model, name) for model in pair)), **prompts(3))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["arctic", "mixtral"])
def test_deepspeed_experts_of_an_odd_width_are_called(family):
    narrow = {"hidden_size": 16, "intermediate_size": 9, "num_hidden_layers": 1}
    pair = build_pair(family, **TINY[family] | narrow)
    check_on_triton(Pair(*(hfaccel.quantize(x, "deepspeed-fp8") for x in pair)), **prompts(3))
    assert not hfaccel.report(pair.fast).cuda_graph


@pytest.mark.exhaustive
def test_beams_from_a_graph(graphs):
    check_on_triton(build_pair("qwen2"), input_ids=ids_of(5), num_beams=2)


def test_verifying_a_draft_from_a_graph(graphs):
    ids = torch.arange(3, 101, device=DEVICE)[None]
    check_on_triton(build_pair(num_hidden_layers=1), input_ids=ids, prompt_lookup_num_tokens=2)
