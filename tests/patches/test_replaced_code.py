"""Whatever stock calls, hfaccel either calls too or guards."""

import functools
import inspect
import sys
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from transformers.activations import GELUActivation, SiLUActivation
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama
from transformers.models.mistral import modeling_mistral

import hfaccel
from hfaccel import guards
from hfaccel.patches.compat.stock_code import loop_guard
from tests.helpers.models import RETURNED, TINY
from tests.helpers.pairs import (
    Pair,
    add_lora,
    build_model,
    build_pair,
    check,
    check_scenario,
    generate,
    prompts,
)

pytestmark = [
    pytest.mark.core,
    pytest.mark.usefixtures("fused_only"),
    pytest.mark.filterwarnings("ignore:hfaccel"),
]

SAMPLED = {"do_sample": True, "top_p": 0.9, "min_p": 0.1, "temperature": 0.5, "eos_token_id": 5}
WINDOW = {"sliding_window": 4}
CALLS = {
    "greedy": ("llama", {}, {}),
    "sampled": ("llama", {"attn_implementation": "eager"}, SAMPLED | {"repetition_penalty": 1.2}),
    "lora": ("qwen3", {}, {}),
    "beams": ("mistral", WINDOW, {"num_beams": 2, "eos_token_id": 5, **RETURNED}),
    "lookup": ("mistral", WINDOW, {"prompt_lookup_num_tokens": 3}),
    "static": ("mistral", WINDOW, {"cache_implementation": "static", "disable_compile": True}),
    "no-cache": ("qwen2", {}, {"use_cache": False}),
    "qwen3_moe": ("qwen3_moe", {"experts_implementation": "eager"}, {}),
} | {family: (family, {}, {}) for family in TINY if family != "qwen3_moe"}
TRACED = ("transformers.", "peft.", "hfaccel.models.", "torch.nn.")
# These only build or read Python containers, such as a slice of the layers.
BOOKKEEPING = (
    *("ModuleList.", "ModuleDict.", "Module.__init__", "Module.add_module", "Module.__setattr__"),
    *("Module.parameters", "Module.named_", "Module._named_members", "Module.children"),
)


def prepared(name):
    family, settings, options = CALLS[name]
    pair = build_pair(family, **TINY.get(family, {}) | settings)
    pair = Pair(*map(add_lora, pair)) if name == "lora" else pair
    inputs = prompts(9) if name == "lookup" else prompts(9, 4)
    return pair, lambda model: generate(model, **inputs, **options, max_new_tokens=4)


def traced(call, model):
    """Count the calls of each library function, by its module's name and its code."""
    counts = Counter()

    def record(frame, event, value):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith(TRACED):
            counts[module, frame.f_code] += 1

    call(model)  # Without what only a first call does.
    sys.setprofile(record)
    try:
        call(model)
    finally:
        sys.setprofile(None)
    return counts


def skipped_functions(pair, call):
    fewer = traced(call, pair.stock) - traced(call, pair.fast)
    assert hfaccel.report(pair.fast).accelerated
    return [key for key in fewer if not key[1].co_qualname.startswith(BOOKKEEPING)]


@pytest.mark.parametrize("name", CALLS)
def test_every_function_that_stock_calls_is_called_or_guarded(name, monkeypatch, graphs_or_not):
    monkeypatch.setattr(guards, "_GUARDS", {})
    skipped = skipped_functions(*prepared(name))
    guarded = set().union(*(guard.code for guard in guards._GUARDS.values()))
    assert len(skipped) > 25
    unguarded = [f"{module}.{code.co_qualname}" for module, code in skipped if code not in guarded]
    assert not unguarded, "\n".join(sorted(unguarded))


@pytest.mark.parametrize(
    "name",
    ["sampled", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in CALLS if x != "sampled")],
)
def test_any_of_them_gets_stocks_calls_once_it_is_replaced(name):
    (pair, call), num_replaced, wrong = prepared(name), 0, []
    for module, code in skipped_functions(pair, call):
        *path, attribute = code.co_qualname.split(".")
        if "<" in code.co_qualname:
            continue
        owner = functools.reduce(getattr, path, sys.modules[module])
        if not inspect.isfunction(original := vars(owner).get(attribute)):
            continue
        calls, counts = [], []

        @functools.wraps(original)
        def spy(*args, original=original, calls=calls, **kwargs):
            calls.append(None)
            return original(*args, **kwargs)

        with mock.patch.object(owner, attribute, spy):
            for model in pair:
                calls.clear()
                call(model)
                counts.append(len(calls))
        num_replaced += 1
        if counts[1] < counts[0]:
            wrong.append(code.co_qualname)
    assert wrong == [] and num_replaced > 20


@pytest.mark.parametrize("is_beam_search", [False, True])
def test_stocks_own_loops_do_not_count_as_replaced(pair, is_beam_search):
    assert loop_guard(pair.fast, is_beam_search) is not None


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (SiLUActivation, "forward", lambda _: vars(torch.nn.Tanh)["forward"]),
        (torch.nn.functional, "silu", lambda _: torch.nn.functional.gelu),
        (torch.nn.functional, "linear", doubled),
        (torch.nn.functional, "scaled_dot_product_attention", doubled),
        (modeling_mistral, "rotate_half", lambda _: modeling_cohere.rotate_half),
        (modeling_mistral, "create_sliding_window_causal_mask", lambda _: lambda **_: None),
        (modeling_mistral.MistralRMSNorm, "forward", lambda x: torch.no_grad()(doubled(x))),
        (modeling_mistral.MistralMLP, "__call__", doubled),
        (modeling_mistral.MistralMLP, "forward", lambda _: mock.Mock(side_effect=torch.neg)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_replacements_in_every_form_take_effect(owner, name, replacement, monkeypatch):
    pair, inputs = build_pair("mistral", **WINDOW), prompts(9, 9)
    before = check(pair, **inputs)
    with monkeypatch.context() as patcher:
        patcher.setattr(owner, name, replacement(getattr(owner, name)))
        assert not torch.equal(check(pair, **inputs, may_fall_back=True), before)
        assert "has been replaced" in hfaccel.report(pair.fast).reason
        with pytest.raises(NotImplementedError):
            generate(hfaccel.patch(build_model("mistral"), strict=True), **inputs)
    check(pair, **inputs)


def halves_negated(x):
    return -x


@pytest.mark.parametrize("is_reloaded", [False, True], ids=["swapped", "reloaded"])
def test_a_functions_body_that_is_changed_in_place(is_reloaded, monkeypatch):
    pair, inputs = build_pair("mistral", **WINDOW), prompts(9, 9)
    before = check(pair, **inputs)
    function, code = modeling_mistral.rotate_half, halves_negated.__code__
    if is_reloaded:
        code = code.replace(co_filename=function.__code__.co_filename)
    with monkeypatch.context() as patcher:
        patcher.setattr(function, "__code__", code)
        assert not torch.equal(check(pair, **inputs, may_fall_back=True), before)
        assert "rotate_half has been replaced" in hfaccel.report(pair.fast).reason
    check(pair, **inputs)


def counting_rotation(x, calls=None):
    calls.append(None)
    return x if len(calls) < 30 else -x


def test_state_in_a_swapped_body_stays_out_of_a_generic_graph(graphs, monkeypatch):
    pair = Pair(build_model(), hfaccel.patch(build_model(), executor="generic"))
    generate(pair.fast, **prompts(9), max_new_tokens=20)
    assert hfaccel.report(pair.fast).cuda_graph
    monkeypatch.setattr(modeling_llama.rotate_half, "__code__", counting_rotation.__code__)

    def scenario(model):
        monkeypatch.setattr(modeling_llama.rotate_half, "__defaults__", ([],))
        return generate(model, **prompts(9), max_new_tokens=20, **RETURNED, output_logits=True)

    check_scenario(pair, scenario)
    assert not hfaccel.report(pair.fast).cuda_graph


def test_a_class_with_silus_name_is_not_taken_for_it(pair):
    for model in pair:
        model.model.layers[0].mlp.act_fn = type("SiLU", (GELUActivation,), {})()
    check(pair, **prompts(9), may_fall_back=True)


def test_a_registered_experts_function_is_called(monkeypatch):
    pair = build_pair("mixtral", **TINY["mixtral"])
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, "mine", lambda _, x, *routing: -x)
    for model in pair:
        model.config._experts_implementation_internal = "mine"
    check(pair, **prompts(9), may_fall_back=True)


@pytest.mark.parametrize("on_layer", [False, True])
def test_update_replaced_on_a_supplied_cache(pair, on_layer):
    def scenario(model):
        cache = transformers.DynamicCache(config=model.config)
        holder = cache.layers[1] if on_layer else cache
        update = holder.update
        holder.update = lambda keys, *args, **kwargs: update(keys.round(), *args, **kwargs)
        return generate(model, **prompts(9), past_key_values=cache), cache

    check_scenario(pair, scenario, may_fall_back=True)
    assert "its own update" in hfaccel.report(pair.fast).reason


def test_a_subclass_with_its_own_call_gets_every_step():
    class Negating(transformers.LlamaForCausalLM):
        def __call__(self, **kwargs):
            output = super().__call__(**kwargs)
            output.logits = -output.logits
            return output

    stock, fast = build_model(), build_model()
    stock.__class__ = fast.__class__ = Negating
    check(Pair(stock, hfaccel.patch(fast)), **prompts(9), may_fall_back=True)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (transformers.TopKLogitsWarper, "__call__", lambda self, ids, scores: -scores),
        (transformers.LogitsProcessorList, "__call__", lambda self, ids, scores: -scores),
        (transformers.EosTokenCriteria, "__call__", lambda self, ids, *_: ids[:, -1] % 3 == 0),
        (torch, "multinomial", lambda probs, num_samples: probs.argmin(1, keepdim=True)),
    ],
    ids=["processor", "list", "criterion", "multinomial"],
)
def test_replaced_sampling_code_runs_on_the_accelerated_forward(owner, name, replacement, pair):
    with mock.patch.object(owner, name, replacement):
        check(pair, **prompts(9, 4), do_sample=True, eos_token_id=5)


def test_additions_that_stock_never_calls_change_nothing(pair, monkeypatch):
    """Such shims keep old remote code running."""
    monkeypatch.setattr(transformers.DynamicCache, "get_usable_length", len, raising=False)
    monkeypatch.setattr(modeling_llama, "_make_causal_mask", lambda: None, raising=False)
    monkeypatch.setattr(torch.nn.functional, "cross_entropy", lambda: None)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "hfaccel")
        check(pair, **prompts(9, 4))
