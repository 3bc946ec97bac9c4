"""Architectures beyond Llama's: stock's answer on all of them, and acceleration on nearly all."""

import pytest
import torch

import hfaccel
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.pairs import Pair, check, check_scenario, generate
from tests.helpers.tiny_models import (
    TEXT_TYPES,
    image_prompts,
    text_model,
    text_prompts,
    vision_model,
)

FUSED = [
    *("gemma2", "gemma3_text", "gemma4_text", "phi3", "gpt_oss", "deepseek_v3", "qwen2_moe"),
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo2", "olmo3", "granite", "smollm3"),
    *("glm4", "ministral"),
]
TEXT = [
    *("gemma3_text", "gemma4_text", "gpt_oss", "deepseek_v3", "qwen3_5_text", "gpt2", "bloom"),
    *(
        pytest.param(kind, marks=pytest.mark.exhaustive)
        for kind in (
            *("gemma2", "phi3", "qwen2_moe", "qwen3_next", "qwen3_5_moe_text", "olmo2", "olmo3"),
            *("granite", "smollm3", "glm4", "ministral", "gemma3n_text", "llama4_text", "cohere2"),
            *("phi", "starcoder2", "gpt_neox", "opt", "falcon", "lfm2", "granitemoehybrid"),
            "nemotron_h",
        )
    ),
]
VISION = ["llava", "gemma3", "idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
SAMPLED = {"do_sample": True, "top_k": 0}
pytestmark = with_and_without_graphs


def pair_of(build, kind):
    return Pair(build(kind), hfaccel.patch(build(kind)))


@pytest.mark.parametrize("kind", TEXT)
def test_padded_batch_past_the_window_and_a_block(kind):
    check(pair_of(text_model, kind), **text_prompts(58, 7, 15), max_new_tokens=20, **SAMPLED)


@pytest.mark.parametrize("kind", TEXT)
def test_beams(kind):
    check(pair_of(text_model, kind), **text_prompts(20, 9), num_beams=3)


@pytest.mark.parametrize("kind", TEXT)
def test_returned_cache_continues_a_conversation(kind):
    def two_turns(model):
        first = generate(model, **text_prompts(21), return_dict_in_generate=True, **SAMPLED)
        ids = torch.cat([first.sequences, text_prompts(5, seed=1)["input_ids"]], 1)
        mask, cache = torch.ones_like(ids), first.past_key_values
        return generate(model, input_ids=ids, attention_mask=mask, past_key_values=cache, **SAMPLED)

    check_scenario(pair_of(text_model, kind), two_turns)


@pytest.mark.parametrize("kind", VISION)
def test_images_then_text_alone(kind):
    pair = pair_of(vision_model, kind)
    check(pair, **image_prompts(kind, 40, 24), **SAMPLED)
    check(pair, **text_prompts(9, 30), **SAMPLED)


@pytest.mark.parametrize("kind", FUSED)
def test_leading_text_families_are_fused(kind):
    model = hfaccel.patch(text_model(kind))
    generate(model, **text_prompts(9))
    assert hfaccel.report(model).executor == "fused", hfaccel.report(model)


@pytest.mark.parametrize("kind", VISION)
def test_decoders_of_vision_models_are_fused(kind):
    model = hfaccel.patch(vision_model(kind))
    generate(model, **image_prompts(kind, 24))
    assert hfaccel.report(model).executor == "fused", hfaccel.report(model)


@pytest.mark.survey
@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_every_causal_lm_type():
    """Of the types that shrink and generate on stock, most are accelerated and none differs."""
    accelerated, declined, wrong = [], [], []
    for kind in TEXT_TYPES:
        inputs = text_prompts(22, 6)
        try:
            model = text_model(kind)
            expected = generate(model, **inputs, **SAMPLED)
            if not torch.equal(expected, generate(model, **inputs, **SAMPLED)):
                continue
        except Exception:  # noqa: BLE001, S112 - stock itself cannot run this one
            continue
        if not torch.equal(generate(hfaccel.patch(model), **inputs, **SAMPLED), expected):
            wrong.append(kind)
        (accelerated if hfaccel.report(model).accelerated else declined).append(kind)
    total = len(accelerated) + len(declined)
    assert not wrong, f"other tokens than stock's: {wrong}"
    assert len(accelerated) >= 0.75 * total, f"{len(accelerated)} of {total}; declined: {declined}"


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["smolvlm", "mistral3", "qwen2_vl"])
def test_other_vision_models_are_fused_and_continue_a_conversation(kind):
    def two_turns(model):
        first = generate(model, **image_prompts(kind, 24), return_dict_in_generate=True, **SAMPLED)
        ids = torch.cat([first.sequences, text_prompts(5, seed=1)["input_ids"]], 1)
        turn = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        return generate(model, **turn, past_key_values=first.past_key_values, **SAMPLED)

    pair = pair_of(vision_model, kind)
    check(pair, **image_prompts(kind, 40, 24), **SAMPLED)
    assert hfaccel.report(pair.fast).executor == "fused"
    check_scenario(pair, two_turns)
