"""accelerate's device maps, in one process."""

from contextlib import nullcontext

import accelerate
import pytest
import torch
import transformers

import hfaccel
from tests.helpers.models import ON_GPU, RETURNED, TINY
from tests.helpers.pairs import (
    DEVICE,
    Pair,
    add_lora,
    assert_same_cache,
    build_model,
    check,
    generate,
    prompts,
)
from tests.helpers.stages import in_stages

FAMILIES = [
    *("llama", "mistral", "qwen3", "mixtral", "arctic", "solar"),
    *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("phi3", "olmo2", "deepseek_v3")),
]
MAIN = 0 if ON_GPU else "cpu"


def tiny(family):
    return build_model(family, **TINY.get(family, {}) | {"num_hidden_layers": 4})


def device_map(*places):
    """For the embedding, the four layers, and the norm with the head."""
    names = ["model.embed_tokens", *(f"model.layers.{index}" for index in range(4)), "model.norm"]
    return dict(zip(names, places, strict=True)) | {"model.rotary_emb": MAIN, "lm_head": places[-1]}


def check_modes(pair):
    check(pair, **prompts(70, 4), do_sample=True, max_new_tokens=4)
    check(pair, **prompts(9, 4), num_beams=2, max_new_tokens=3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("away", ["disk", pytest.param("cpu", marks=pytest.mark.gpu)])
def test_offloaded_layers(family, away, tmp_path):
    stock = tiny(family)
    stock.save_pretrained(tmp_path)
    places = device_map(MAIN, MAIN, away, away, MAIN, away)
    model = type(stock).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "x")
    check_modes(Pair(stock, hfaccel.patch(model)))
    assert model.model.layers[1].self_attn.o_proj.weight.is_meta
    if family != "deepseek_v3":  # Its kernels need `kv_b_proj` in place, so it is not fused.
        report = hfaccel.report(model)
        assert (report.executor, report.backend) == ("fused", "triton" if ON_GPU else "torch")


def test_everything_offloaded_after_patching_with_lora():
    model = add_lora(hfaccel.patch(tiny("llama"), prefix_cache="1MiB"))
    accelerate.cpu_offload(model.get_base_model(), DEVICE)
    check_modes(Pair(add_lora(tiny("llama")), model))


@pytest.fixture
def split():
    """A tiny model whose layers run in three stages, on two kinds of device if there are two."""

    def split(family):
        if not ON_GPU:
            return tiny(family)
        places = device_map(0, 0, "cpu", "cpu", 0, "cpu")
        return accelerate.dispatch_model(tiny(family), places, main_device="cpu")

    with nullcontext() if ON_GPU else in_stages(1, 3):
        yield split


@pytest.mark.parametrize("family", FAMILIES)
def test_kv_lives_with_its_layer(family, split, pools):
    pair = Pair(tiny(family), hfaccel.patch(split(family), prefix_cache="1MiB"))
    check_modes(pair)
    held = {pool.group.layers: pool.layout.device.type for pool in pools}
    on_cpu = dict.fromkeys([(0,), (1, 2), (3,)], "cpu")
    assert held == ({(0, 3): "cuda", (1, 2): "cpu"} if ON_GPU else on_cpu)


def test_a_split_cache_is_filled_and_continued(split):
    pair = Pair(tiny("llama"), hfaccel.patch(split("llama")))
    caches, ids = [transformers.DynamicCache() for _ in pair], prompts(70)["input_ids"]
    for _ in range(2):
        outputs = [
            generate(model, input_ids=ids, past_key_values=cache, **RETURNED).sequences
            for model, cache in zip(pair, caches, strict=True)
        ]
        assert torch.equal(*outputs) and hfaccel.report(pair.fast).accelerated
        ids = outputs[0]
    assert_same_cache(caches[1], caches[0])
