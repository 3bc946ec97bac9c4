"""Models that read images or sounds, as their checkpoints are published."""

import pytest
import torch

import hfaccel
from tests.helpers.pairs import Pair, check
from tests.helpers.tiny_models import (
    AUDIO,
    AUDIO_TOKEN,
    IMAGE_TOKEN,
    VISION,
    audio_model,
    audio_prompts,
    image_prompts,
    vision_model,
)

pytestmark = pytest.mark.usefixtures("graphs")
WITHOUT_CACHE = {"use_cache": False, "suppress_tokens": [IMAGE_TOKEN, IMAGE_TOKEN + 1]}
CAUSAL = [x for x in VISION if not x.startswith("paligemma")]


def pair_of(build, kind, **options):
    return Pair(build(kind), hfaccel.patch(build(kind), **options))


def assert_in_graphs(model, executor):
    report = hfaccel.report(model)
    assert (report.executor, report.cuda_graph) == (executor, True), report


@pytest.mark.parametrize(
    ("kind", "executor"),
    [
        ("mistral3-ministral3", "fused"),
        ("gemma4_unified", "fused"),
        ("paligemma", "generic"),
        pytest.param("paligemma-2", "generic", marks=pytest.mark.exhaustive),
    ],
)
def test_images_in_a_padded_batch(kind, executor):
    pair = pair_of(vision_model, kind)
    check(pair, **image_prompts(kind, 30, 24))
    assert_in_graphs(pair.fast, executor)


@pytest.mark.parametrize("lengths", [(20, 14), (14,)], ids=str)
@pytest.mark.parametrize("kind", AUDIO)
def test_sounds(kind, lengths):
    pair = pair_of(audio_model, kind)
    # Granite Speech embeds another token in place of this one, also in a decode step.
    now_and_then = {"sequence_bias": [[[AUDIO_TOKEN], 3.0]], "do_sample": True}
    sequences = check(pair, **audio_prompts(kind, *lengths), **now_and_then, max_new_tokens=24)
    assert (sequences[:, max(lengths) : -1] == AUDIO_TOKEN).any()
    assert_in_graphs(pair.fast, "generic")


@pytest.mark.parametrize(
    "kind",
    [pytest.param(x, marks=() if x == "qwen2_vl" else pytest.mark.exhaustive) for x in CAUSAL],
)
def test_images_get_a_cache_that_was_switched_off(kind):
    pair = pair_of(vision_model, kind)
    check(pair, **image_prompts(kind, 30, 24), **WITHOUT_CACHE, max_new_tokens=6)
    assert_in_graphs(pair.fast, "fused")


@pytest.mark.parametrize(
    "kind", ["idefics3", pytest.param("qwen2_vl", marks=pytest.mark.exhaustive)]
)
def test_they_do_on_the_generic_executor_too(kind):
    pair = pair_of(vision_model, kind, executor="generic")
    check(pair, **image_prompts(kind, 30, 24), **WITHOUT_CACHE, max_new_tokens=6)
    assert_in_graphs(pair.fast, "generic")


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize(
    "cause", ["a hook on the tower", "a callback", "a prompt ends in an image"]
)
def test_not_where_reading_them_anew_differs(cause):
    def scenario(model):
        inputs = image_prompts("gemma3", 12)
        projector = model.model.multi_modal_projector
        calls = []

        def drift(module, args, output):
            calls.append(None)
            return output * len(calls)

        def rescale(ids, scores):
            projector.mm_input_projection_weight.data.mul_(-2)
            return scores

        if cause == "a hook on the tower":
            projector.register_forward_hook(drift)
        elif cause == "a callback":
            inputs["logits_processor"] = [rescale]
        else:
            inputs = {k: x if k == "pixel_values" else x[:, :-3] for k, x in inputs.items()}
        options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 4}
        return model.generate(**inputs, **WITHOUT_CACHE, **options).logits

    pair = pair_of(vision_model, "gemma3")
    assert all(map(torch.equal, *map(scenario, pair)))
    assert "set use_cache=True" in hfaccel.report(pair.fast).reason
