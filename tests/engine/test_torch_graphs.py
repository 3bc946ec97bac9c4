"""Graphs on a card where hfaccel's kernels cannot run, as on ROCm."""

import warnings

import pytest
import torch

import hfaccel
from hfaccel.engine import step_graph
from hfaccel.engine.step_graph import StepGraph
from hfaccel.kernels import addresses
from hfaccel.kernels.attention import reference_kv
from tests.engine.test_speculation import repeating, steps_saved
from tests.helpers.models import TINY, assert_on_graphs
from tests.helpers.pairs import (
    DEVICE,
    FAMILIES,
    Pair,
    add_lora,
    assert_same,
    build_model,
    build_pair,
    check,
    generate,
    prompts,
)

pytestmark = pytest.mark.usefixtures("graphs_without_kernels")

QUICK = ("llama", "gpt_oss", "deepseek_v3", "qwen3_5_moe")
EACH_FAMILY = [
    pytest.param(x, marks=() if x in QUICK else pytest.mark.exhaustive)
    for x in FAMILIES
    if x != "arctic"
]


@pytest.fixture
def captures(monkeypatch):
    seen, init = [], StepGraph.__init__

    def recording_init(self, executor, inputs):
        seen.append(inputs.shape.max_keys)
        init(self, executor, inputs)

    monkeypatch.setattr(StepGraph, "__init__", recording_init)
    return seen


def assert_on_torch_graphs(model):
    assert_on_graphs(model)
    assert hfaccel.report(model).backend == "torch"


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_padded_batch_gives_stocks_answer(family):
    pair = build_pair(family, **TINY.get(family, {}))
    check(pair, **prompts(62, 4, 9), do_sample=True, max_new_tokens=5)
    assert_on_torch_graphs(pair.fast)


def test_a_graph_serves_later_calls_and_every_length_up_to_its_own(pair, captures, monkeypatch):
    monkeypatch.setattr(step_graph, "KEYS_MULTIPLE", 64)
    for length in (2, 20, 100, 3, 90):
        check(pair, **prompts(length), max_new_tokens=4)
    assert captures == [64, 128]


def test_rows_are_gathered_a_few_at_a_time(pair, monkeypatch):
    monkeypatch.setattr(reference_kv, "MAX_GATHERED_BYTES", 1)
    check(pair, **prompts(9, 4, 5), max_new_tokens=3)
    assert_on_torch_graphs(pair.fast)


def test_one_row_reads_only_its_own_experts():
    pair = build_pair("mixtral", **TINY.get("mixtral", {}) | {"num_local_experts": 8})
    check(pair, **prompts(9), max_new_tokens=3)
    assert_on_torch_graphs(pair.fast)


def test_beams_and_drafts(free_drafts):
    pair = repeating("ministral")
    check(pair, **prompts(9, 4), num_beams=2, max_new_tokens=4)
    assert steps_saved(pair, lambda model: generate(model, **prompts(9), max_new_tokens=30))
    assert_on_torch_graphs(pair.fast)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["fp8", "int8", "int4"])
def test_quantised_weights(form):
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    stock, fast = (hfaccel.quantize(build_model(**sizes), form) for _ in range(2))
    check(Pair(stock, hfaccel.patch(fast)), **prompts(9, 4), max_new_tokens=3)
    assert_on_torch_graphs(fast)


@pytest.mark.exhaustive
def test_an_adapter():
    pair = Pair(add_lora(build_model()), hfaccel.patch(add_lora(build_model())))
    check(pair, **prompts(9, 4), max_new_tokens=3)
    assert_on_torch_graphs(pair.fast)


def test_fp8_kv_is_as_without_graphs(monkeypatch):
    model = hfaccel.patch(build_model(), kv_cache="fp8")
    tokens = generate(model, **prompts(9, 4), max_new_tokens=4)
    assert_on_torch_graphs(model)
    monkeypatch.setattr(addresses, "can_write_on", lambda device: False)
    with pytest.warns(UserWarning, match="deterministic"):
        assert_same(generate(model, **prompts(9, 4), max_new_tokens=4), tokens)
    assert not hfaccel.report(model).cuda_graph


def test_separate_experts_are_named_as_the_obstacle():
    with pytest.warns(UserWarning, match="separate or quantised experts"):
        check(build_pair("arctic", **TINY.get("arctic", {})), **prompts(9), max_new_tokens=3)


@pytest.mark.parametrize(
    ("size", "dtype"), [(3, torch.uint8), (6, torch.half), (16, torch.float32)]
)
def test_vectors_are_read_and_written_by_address(size, dtype):
    first, second = torch.arange(6 * size, device=DEVICE).to(dtype).view(2, 3, size).unbind()
    second = second.clone()
    places = torch.tensor([second[2].data_ptr(), 0, first[1].data_ptr()], device=DEVICE)
    vectors = addresses.Vectors(size, dtype, first.device)
    index = vectors.rows_of(places, places != 0)
    expected = torch.stack([second[2], torch.zeros_like(first[0]), first[1]])
    assert torch.equal(vectors.read(index), expected)
    untouched = first[0].clone()
    vectors.write(index, torch.zeros_like(expected))
    assert not (second[2].any() or first[1].any()) and torch.equal(first[0], untouched)


@pytest.mark.gpu
@pytest.mark.parametrize("family", QUICK)
def test_no_step_waits_for_the_card(family):
    model = hfaccel.patch(build_model(family, **TINY.get(family, {})), speculate=False)

    def count_waits(max_new_tokens):
        inputs = prompts(70, 9, 4) | {"do_sample": True, "top_p": 0.9, "eos_token_id": None}
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model.generate(**inputs, max_new_tokens=max_new_tokens)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert hfaccel.report(model).steps >= max_new_tokens - 1
        return sum("synchronizing" in str(x.message) for x in waits)

    count_waits(45)
    assert count_waits(45) == count_waits(5) > 0  # Prefill's.


@pytest.mark.gpu
def test_the_generic_executor():
    pair = Pair(build_model(), hfaccel.patch(build_model(), executor="generic"))
    check(pair, **prompts(9, 4), do_sample=True)
    assert_on_torch_graphs(pair.fast)
