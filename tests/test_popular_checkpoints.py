"""Tiny checkpoints of popular families, loaded with plain `from_pretrained`.

Those in quantised formats are in `tests/quantization`.
"""

from unittest import mock

import pytest

import hfaccel
from hfaccel.engine.paged_runner import PagedRunner
from tests.helpers.models import TINY, speed_notes
from tests.helpers.pairs import build_model, check, prompts
from tests.helpers.tiny_models import (
    AUDIO,
    IMAGE_TOKEN,
    audio_model,
    audio_prompts,
    image_prompts,
    vision_model,
)
from tests.test_as_installed import assert_in_graphs, loaded_pair

pytestmark = pytest.mark.usefixtures("graphs")
exhaustive = pytest.mark.exhaustive


@pytest.mark.parametrize(
    "family",
    ["ministral3", "gemma4_unified", "gemma4_moe", "glm4_moe", "glm4_moe_lite", "granite4"],
)
def test_text_models_are_fused(family, tmp_path):
    pair = loaded_pair(build_model(family, **TINY[family]), tmp_path)
    for lengths in ((30,), (30, 4)):
        check(pair, **prompts(*lengths), max_new_tokens=4)
        assert_in_graphs(pair.fast, "fused")
        assert not speed_notes(hfaccel.report(pair.fast))


@pytest.mark.parametrize("family", ["glm4_moe", "gemma4_moe"])
def test_a_lone_prompt_goes_through_experts_in_a_graph(family, tmp_path, monkeypatch):
    replays = mock.create_autospec(
        PagedRunner._replay_prefill, side_effect=PagedRunner._replay_prefill
    )
    monkeypatch.setattr(PagedRunner, "_replay_prefill", replays)
    pair = loaded_pair(build_model(family, **TINY[family]), tmp_path)
    for length in (30, 7):  # The second leaves the first one's values in the padding rows.
        check(pair, **prompts(length), max_new_tokens=2)
    assert replays.call_count >= 2


@pytest.mark.parametrize(
    ("kind", "executor"),
    [
        ("paligemma", "generic"),
        pytest.param("mistral3-ministral3", "fused", marks=exhaustive),
        pytest.param("gemma4_unified", "fused", marks=exhaustive),
    ],
)
def test_models_that_read_images(kind, executor, tmp_path):
    pair = loaded_pair(vision_model(kind), tmp_path)
    check(pair, **image_prompts(kind, 30, 24))
    assert_in_graphs(pair.fast, executor)


@exhaustive
@pytest.mark.parametrize("kind", AUDIO)
def test_models_that_read_sounds(kind, tmp_path):
    pair = loaded_pair(audio_model(kind), tmp_path)
    check(pair, **audio_prompts(kind, 20, 14))
    assert_in_graphs(pair.fast, "generic")


@pytest.mark.parametrize("kind", ["qwen2_5_vl", pytest.param("idefics3", marks=exhaustive)])
def test_a_model_that_was_saved_with_its_cache_switched_off(kind, tmp_path):
    model = vision_model(kind)
    model.config.text_config.use_cache = False
    model.generation_config.use_cache = False
    pair = loaded_pair(model, tmp_path)
    assert pair.fast.generation_config.use_cache is False
    no_images = {"suppress_tokens": [IMAGE_TOKEN, IMAGE_TOKEN + 1]}
    check(pair, **image_prompts(kind, 30, 24), **no_images, max_new_tokens=6)
    assert_in_graphs(pair.fast, "fused")
