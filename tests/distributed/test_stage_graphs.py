"""A graph for each device's stage. The stages share the one device that tests have."""

import itertools

import accelerate
import pytest
import torch
from torch.utils._pytree import tree_leaves

import hfaccel
from hfaccel.engine import graph_capture
from hfaccel.engine.step_graph import StepGraph
from hfaccel.executors.fused.extraction import model as extraction
from hfaccel.executors.fused.spec import Stage
from hfaccel.kernels.attention.paged_kv import AttentionMetadata
from hfaccel.kernels.delta_rule.state import StateMetadata
from tests.engine.test_speculation import repeating, steps_saved
from tests.helpers.models import ON_GPU, TINY, assert_on_graphs
from tests.helpers.pairs import DEVICE, Pair, build_model, check, generate, prompts
from tests.helpers.stages import in_stages

pytestmark = pytest.mark.usefixtures("graphs", "fused_only")

# Solar's skips and Gemma 4's layer inputs cross stages; one of the hybrid's has no attention.
SETTINGS = {
    "llama": {},
    "solar": {},
    "qwen3_5_moe": {"layer_types": ["full_attention", *["linear_attention"] * 3]},
    "gemma4": {
        "num_kv_shared_layers": 0,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "deepseek_v3": {},
    "mixtral": {},
}
FAMILIES = [
    pytest.param(x, marks=() if x in ("solar", "gemma4") else pytest.mark.exhaustive)
    for x in SETTINGS
]


def new_pair(family="llama", **options):
    settings = TINY.get(family, {}) | SETTINGS[family] | {"num_hidden_layers": 4}
    stock, fast = (build_model(family, **settings) for _ in range(2))
    return Pair(stock, hfaccel.patch(fast, **options))


@pytest.fixture
def three_stages():
    with in_stages(1, 3):
        yield


@pytest.fixture
def captured(monkeypatch):
    """Each step's graphs, in the order of its stages."""
    steps, capture, capture_step = [], graph_capture.capture, StepGraph.capture

    def recording(*args):
        graph, output = capture(*args)
        steps[-1].append(graph)
        return graph, output

    def recording_step(*args):
        steps.append([])
        with monkeypatch.context() as patcher:
            patcher.setattr(graph_capture, "capture", recording)
            capture_step(*args)

    monkeypatch.setattr(StepGraph, "capture", recording_step)
    return steps


@pytest.mark.parametrize("family", FAMILIES)
def test_each_stage_has_a_graph(family, three_stages, captured):
    pair = new_pair(family)
    check(pair, **prompts(70, 4, 9), do_sample=True, max_new_tokens=4)
    check(pair, **prompts(9), max_new_tokens=3)
    assert_on_graphs(pair.fast)
    assert {len(graphs) for graphs in captured} == {3}


def test_beams_and_drafts(free_drafts):
    with in_stages(1):
        pair = repeating()
        check(pair, **prompts(9, 4), num_beams=2, max_new_tokens=4)
        assert_on_graphs(pair.fast)
        assert steps_saved(pair, lambda model: generate(model, **prompts(9), max_new_tokens=30))


def memory_of(graph):
    def tensors(value):
        is_metadata = isinstance(value, AttentionMetadata | StateMetadata)
        return tree_leaves([*vars(value).values()]) if is_metadata else [value]

    found = (x for value in tree_leaves(graph.operations) for x in tensors(value))
    return {x.untyped_storage().data_ptr() for x in found if torch.is_tensor(x) and x.numel()}


@pytest.mark.skipif(ON_GPU, reason="only the stand-in lists a graph's operands")
@pytest.mark.parametrize("family", SETTINGS)
def test_no_graph_touches_another_stages_memory(family, three_stages, captured):
    """On separate cards that would be a fault, which one card cannot show."""
    generate(new_pair(family).fast, **prompts(9), max_new_tokens=3)
    assert captured
    for graphs in captured:
        for first, second in itertools.combinations(map(memory_of, graphs), 2):
            assert first and second and not first & second


def test_a_last_stage_with_only_the_norm_and_the_head(captured, monkeypatch):
    extract_stages = extraction.extract_stages

    def with_an_empty_one(*args):
        (stage,) = extract_stages(*args)
        return stage, Stage((), stage.device, stage.backend)

    monkeypatch.setattr(extraction, "extract_stages", with_an_empty_one)
    pair = new_pair()
    for lengths in [(9,), (9, 4, 5)]:
        check(pair, **prompts(*lengths), max_new_tokens=3)
    assert [len(graphs) for graphs in captured] == [2] * 4  # A prefill and a step, twice.


def test_accelerates_hooks_and_a_layer_that_is_called(three_stages, bitsandbytes_keeps_its_dtype):
    """With several devices, accelerate puts a hook on every module that has weights."""
    import bitsandbytes

    pair = new_pair()
    for model in pair:
        attention = model.model.layers[1].self_attn
        layer = bitsandbytes.nn.Linear4bit(64, 64, False, torch.float32)
        layer.weight = bitsandbytes.nn.Params4bit(attention.o_proj.weight.cpu(), False)
        attention.o_proj = layer.to(DEVICE)
    parts = ["model.embed_tokens", "model.layers", "model.rotary_emb", "model.norm", "lm_head"]
    places = dict.fromkeys(parts, 0 if ON_GPU else "cpu")
    accelerate.dispatch_model(pair.fast, places, force_hooks=True)
    assert "_hf_hook" in vars(pair.fast.model.layers[1].self_attn.o_proj)
    check(pair, **prompts(9, 4), max_new_tokens=3)
    assert_on_graphs(pair.fast)


@pytest.mark.gpu
@pytest.mark.parametrize("elsewhere", ["lm_head", "model.embed_tokens"])
def test_a_head_or_an_embedding_on_another_device_stays_outside(elsewhere, three_stages):
    pair = new_pair()
    parts = ["model.embed_tokens", "model.layers", "model.rotary_emb", "model.norm", "lm_head"]
    places = dict.fromkeys(parts, 0) | {elsewhere: "cpu"}
    accelerate.dispatch_model(pair.fast, places, main_device="cpu")
    check(pair, **prompts(9, 4), do_sample=True)
    check(pair, **prompts(9, 4), num_beams=2)
    assert_on_graphs(pair.fast)
