"""What a call builds serves the next one, but only while the model is unchanged."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import transformers

import hfaccel
from hfaccel.engine import graph_capture, traced_graph
from hfaccel.executors.generic.executor import GenericExecutor
from hfaccel.patches.model import kept
from hfaccel.patches.model.snapshot import Snapshot
from hfaccel.patches.model.state import PATCH_STATES
from tests.helpers import changes
from tests.helpers.models import RETURNED, TINY
from tests.helpers.pairs import (
    DEVICE,
    WITH_LOGITS,
    Pair,
    add_lora,
    assert_same,
    build_model,
    check,
    garbage_collector_off,
    generate,
    prompts,
)
from tests.helpers.tiny_models import text_model, text_prompts

each_executor = pytest.mark.parametrize("executor", ["fused", "generic"])


def pair_on(executor, family="llama"):
    settings = TINY.get(family, {})
    fast = hfaccel.patch(build_model(family, **settings), executor=executor, speculate=False)
    return Pair(build_model(family, **settings), fast)


def spy_on(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **y: calls.append(None) or original(*x, **y))
    return calls


@pytest.mark.parametrize("family", ["llama", "phi3", "mixtral", "gpt_oss", "qwen3_5", "lora"])
def test_the_spec_is_extracted_once(family, monkeypatch):
    pair = pair_on("fused", "llama" if family == "lora" else family)
    for model in pair if family == "lora" else ():
        add_lora(model)
    extractions = spy_on(monkeypatch, kept, "extract_model")
    check(pair, **prompts(9, 4))
    check(pair, **prompts(5, seed=1))
    assert len(extractions) == 1
    hfaccel.release(pair.fast)
    check(pair, **prompts(5))
    assert len(extractions) == 2


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_a_generic_step_is_traced_and_captured_once(family, graphs, monkeypatch):
    pair = pair_on("generic", family)
    traces = spy_on(monkeypatch, GenericExecutor, "trace")
    captures = spy_on(monkeypatch, graph_capture, "capture")
    first, expected = (generate(model, **prompts(9, 4), **WITH_LOGITS) for model in pair[::-1])
    check(pair, **prompts(8, 8, seed=1))
    assert (len(traces), len(captures)) == (1, 1) and hfaccel.report(pair.fast).cuda_graph
    assert_same(first, expected)  # Its cache does not lie in the buffers that were used again.
    check(pair, **prompts(9, 4), **changes.calling("criterion", {}))
    assert len(traces) == 1


def test_idle_graphs_stay_within_their_bound(graphs, monkeypatch):
    monkeypatch.setattr(traced_graph, "MAX_IDLE_BYTES", 70_000)
    pair = pair_on("generic")
    for num_rows in (1, 2, 3, 9):
        check(pair, **prompts(*[9] * num_rows))
    steps = PATCH_STATES[pair.fast].keeper.look_at(pair.fast).kept.steps
    assert len(steps.steps) == 4 > len(steps.idle) > 0
    assert sum(x.nbytes for x in steps.idle.values()) <= 70_000


def test_a_kept_graph_carries_nothing_over(graphs):
    pair = pair_on("generic")
    table = pair.fast.get_input_embeddings().weight
    good, table.data[50] = table.data[50].clone(), torch.nan
    generate(pair.fast, input_ids=torch.full((1, 12), 50, device=DEVICE), max_new_tokens=12)
    table.data[50] = good
    check(pair, **prompts(9), max_new_tokens=15)


def transpose_in_place(model):
    weight = changes.layer_of(model).self_attn.o_proj.weight
    weight.data = weight.data.t()


def swap_layers(model):
    layers = model.get_decoder().layers
    layers[0].mlp, layers[1].mlp = layers[1].mlp, layers[0].mlp


def change_the_config(model):
    model.config.num_hidden_layers = 1


def change_a_class(model):
    mlp = changes.layer_of(model).mlp
    mlp.act_fn.__class__ = torch.nn.Tanh


def load_other_weights(model):
    model.load_state_dict(build_model(seed=1).state_dict(), assign=True)


def swap_tensors(model):
    weight = model.get_decoder().norm.weight
    torch.utils.swap_tensors(weight, torch.nn.Parameter(-weight.detach()))


@each_executor
@pytest.mark.pairwise(strength=1)
@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize(
    "change",
    [
        *changes.FOLLOWED,
        *(changes.hook_a_layer, changes.replace_a_forward, transpose_in_place, swap_layers),
        *(change_the_config, change_a_class, load_other_weights, swap_tensors),
    ],
)
def test_a_change_between_calls_takes_effect(change, executor, graphs):
    pair = pair_on(executor)
    check(pair, **prompts(9, 4))
    for model in pair:
        change(model)
    check(pair, **prompts(9, 4), may_fall_back=True)


@each_executor
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_code_that_is_replaced_between_calls_takes_effect(executor, graphs):
    pair = pair_on(executor)
    check(pair, **prompts(9))
    with mock.patch.object(transformers.models.llama.modeling_llama, "rotate_half", torch.neg):
        check(pair, **prompts(9), may_fall_back=True)
    check(pair, **prompts(9))


@each_executor
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_a_property_that_is_added_to_a_class_takes_effect(executor, graphs, monkeypatch):
    pair = pair_on(executor)
    check(pair, **prompts(9))
    attention = type(pair.fast.model.layers[0].self_attn)
    monkeypatch.setattr(attention, "scaling", property(lambda self: 5.0), raising=False)
    check(pair, **prompts(9))


@pytest.mark.parametrize(("kind", "name"), [("gpt_neox", "layer_norm"), ("gpt_neox", "linear")])
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_a_torch_function_that_is_replaced_between_calls_takes_effect(kind, name, graphs):
    pair = Pair(text_model(kind), hfaccel.patch(text_model(kind)))
    check(pair, **text_prompts(9))
    original = getattr(torch.nn.functional, name)
    with mock.patch.object(torch.nn.functional, name, lambda *x: 2 * original(*x)):
        check(pair, **text_prompts(9))


def test_a_spec_is_not_kept_if_extracting_it_changed_the_model():
    """A disabled adapter that is merged unmerges itself in its next pass."""
    pair = pair_on("fused")
    adapted = [add_lora(model) for model in pair]
    for _ in range(2):
        for model in adapted:
            model.base_model.enable_adapter_layers()
            model.merge_adapter()
            model.base_model.disable_adapter_layers()
        check(pair, **prompts(9))


@each_executor
def test_an_adapters_scale_is_followed(executor, graphs):
    pair = pair_on(executor)
    for model in pair:
        add_lora(model)
    check(pair, **prompts(9))
    for module in (x for model in pair for x in model.modules() if hasattr(x, "lora_A")):
        module.scaling["default"] *= -3
    check(pair, **prompts(9))


@each_executor
def test_a_callback_that_holds_only_a_modules_dict_is_followed(executor, graphs):
    pair = pair_on(executor)

    def call(model):
        attributes = vars(changes.layer_of(model).self_attn)
        criterion = changes.calling("criterion", {3: lambda: attributes.update(scaling=4.0)})
        return generate(model, **prompts(9), **criterion, **WITH_LOGITS)

    assert_same(call(pair.fast), call(pair.stock))


@each_executor
@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize("how", ["data", "parameter", "module", "model"])
def test_nothing_that_is_kept_holds_a_weight(how, family, executor):
    """Without the CPU's stand-in for graphs, which holds what a real graph only points at."""
    model = pair_on(executor, family).fast
    for _ in range(2):
        generate(model, **prompts(9, 4), **RETURNED)
    name = "gate_up_proj" if family == "phi3" else "up_proj"  # The first is read through views.
    mlp = changes.layer_of(model).mlp
    storage = weakref.ref(getattr(mlp, name).weight.untyped_storage())
    with garbage_collector_off():
        if how == "data":
            getattr(mlp, name).weight.data = torch.empty(0)
        elif how == "parameter":
            getattr(mlp, name).weight = None
        elif how == "module":
            delattr(mlp, name)
        else:
            del mlp, model
            gc.collect()  # A kernel from the Hub is bound to its module, in a cycle.
        assert storage() is None


def test_a_model_that_changes_at_every_call_is_seldom_recorded(monkeypatch):
    pair, snapshots = pair_on("fused"), spy_on(monkeypatch, Snapshot, "__init__")
    for count in range(12):
        pair.fast.count = count
        generate(pair.fast, **prompts(3), max_new_tokens=1)
    assert len(snapshots) == kept.MAX_MISSES + 1


def test_a_container_that_holds_itself_is_no_obstacle():
    pair = pair_on("fused")
    pair.fast.notes = notes = []
    notes += [notes, notes]
    check(pair, **prompts(3), **changes.calling("criterion", {}))
