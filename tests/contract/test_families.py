"""The contract again, with each other family in Llama's place."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.contract import test_dropin
from tests.helpers import pairs
from tests.helpers.models import TINY
from tests.helpers.pairs import BOS, WINDOW, build_pair, check, check_scenario, generate, prompts

FAMILIES = [name for name in pairs.FAMILIES if name != "llama"]
QUICK_FAMILIES = ("qwen3", "arctic", "qwen3_5")
QUICK_ON_ALL = {
    "test_decoding_crosses_several_pages",
    "test_returned_cache_continues_a_conversation",
    "test_windows_on_some_or_all_layers",
}
# These name their classes or families themselves, or have a version below.
NOT_REPEATED = {
    "test_patch_works_in_place_and_keeps_the_parameters",
    "test_sliding_window",
    "test_prompt_lookup_decoding",
    "test_models_are_sensitive_enough_to_show_mistakes",
}
_RECURRENT = ["qwen3_next", "qwen3_5", "qwen3_5_moe"]
_GEMMA4 = ("gemma4", "gemma4_moe", "gemma4_unified")
ROPE_PER_LAYER_TYPE = ("gemma3", *_GEMMA4, "olmo3")  # They ignore or refuse flat parameters.
INAPPLICABLE = {
    # Stock fails these too: they assume Llama's modules, cache layers or config fields.
    "test_hook_on_an_inner_module_fires_and_takes_effect": ["arctic", "gpt_oss", "granite4"],
    "test_user_supplied_dynamic_cache_is_filled_in_place": _RECURRENT,
    "test_rope_variants": ["phi3"],
    "test_config_variants": ["deepseek_v3"],
    # These models are hfaccel's code even when they are not patched.
    "test_other_models_of_the_same_class_are_unaffected": ["arctic", "solar"],
    "test_patching_twice_is_the_same_as_once": ["arctic", "solar"],
    "test_unpatch_restores_stock_and_patch_works_again": ["arctic", "solar"],
}
pytestmark = test_dropin.pytestmark
globals().update(
    (name, test)
    for name, test in vars(test_dropin).items()
    if name.startswith("test_") and name not in NOT_REPEATED
)


def pytest_generate_tests(metafunc):
    """The quick run gives a few families the core of the contract, and the others a part of it."""
    name, is_core = metafunc.function.__name__, metafunc.definition.get_closest_marker("core")
    quick = FAMILIES if name in QUICK_ON_ALL else QUICK_FAMILIES if is_core else ()
    families = [
        pytest.param(family, marks=() if family in quick else pytest.mark.exhaustive)
        for family in FAMILIES
    ]
    metafunc.parametrize("in_llamas_place", families, indirect=True)


@pytest.fixture(autouse=True)
def in_llamas_place(request, monkeypatch):
    family, build = request.param, test_dropin.build_model
    if request.node.callspec.params.get("family") == "mistral":
        pytest.skip("the contract has run this")
    if family in INAPPLICABLE.get(request.node.originalname, ()):
        pytest.skip("does not apply to this family")

    def build_instead(_="llama", seed=0, **overrides):
        if family in ROPE_PER_LAYER_TYPE and (rope := overrides.get("rope_parameters")):
            overrides["rope_parameters"] = {"full_attention": rope, "sliding_attention": dict(rope)}
        if family == "ministral3" and (rope := overrides.get("rope_parameters")):
            growth = {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 8}
            overrides["rope_parameters"] = growth | rope
        return build(family, seed, **TINY.get(family, {}) | overrides)

    for module in (test_dropin, pairs):
        monkeypatch.setattr(module, "build_model", build_instead)
    # torch's memory-efficient attention, and so stock, is wrong for 65 queries on one KV head.
    with sdpa_kernel(SDPBackend.MATH) if family in _GEMMA4 else nullcontext():
        yield


@pytest.mark.parametrize("full_layers", [0, 1])
def test_windows_on_some_or_all_layers(full_layers):
    options = {"use_sliding_window": True, "max_window_layers": full_layers}
    check(build_pair(sliding_window=WINDOW, **options), **prompts(90, 9), max_new_tokens=20)


def test_prompt_lookup_is_served_or_refused_as_on_stock(pair):
    try:
        generate(pair.stock, **prompts(9), prompt_lookup_num_tokens=3, max_new_tokens=1)
    except ValueError as error:  # Older releases cannot take back a recurrent layer's state.
        with pytest.raises(ValueError, match="not supported with stateful models") as refusal:
            generate(pair.fast, **prompts(9), prompt_lookup_num_tokens=3)
        assert str(refusal.value) == str(error)
    else:
        test_dropin.test_prompt_lookup_decoding(pair)


def test_logits_are_sensitive_enough_to_show_mistakes():
    model, inputs = pairs.build_model(), prompts(12, 5)

    def change_with(row, **changes):
        before, after = (model(**x).logits[row, -1] for x in (inputs, inputs | changes))
        return (after - before).abs().max()

    other_first_token = inputs["input_ids"].clone()
    other_first_token[0, 0] = BOS
    stretched = 2 * torch.arange(12, device=pairs.DEVICE).repeat(2, 1)
    least = 10 * pairs.TOLERANCE["atol"]
    assert change_with(0, input_ids=other_first_token) > least
    assert change_with(0, position_ids=stretched) > least
    assert change_with(1, attention_mask=torch.ones_like(inputs["attention_mask"])) > least


def test_a_supplied_cache_gets_every_kind_of_state(pair):
    def scenario(model):
        cache = transformers.DynamicCache(config=model.config)
        return generate(model, **prompts(9, 9), past_key_values=cache), cache

    check_scenario(pair, scenario)
