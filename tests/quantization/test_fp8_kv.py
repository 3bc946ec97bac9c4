"""The FP8 KV cache and its scales."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import hfaccel
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import RETURNED, TINY, assert_on_graphs
from tests.helpers.pairs import WITH_LOGITS, add_lora, build_model, generate, prompts

pytestmark = with_and_without_graphs

SCALES = [(0.02, 0.05), (0.004, 0.03)]  # Some keys saturate.


class RoundingCache(transformers.DynamicCache):
    """What FP8 blocks should do, on stock's decoder."""

    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, layer, *args, **kwargs):
        keys, values = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((keys, values), self.scales[layer], strict=True)
        )
        return super().update(keys, values, layer, *args, **kwargs)


def json_scales(**changes):
    section = {"dtype": "float8_e4m3fn", "scaling_factor": {"0": {"0": 0.02, "1": 0.004}}}
    return {"model_type": "llama", "kv_cache": section | changes}


def write_scales(folder, form):
    """Returns the path, and the scales that it holds."""
    shared = [(key, key) for key, _ in SCALES]
    if form.startswith("utf"):
        (folder / "scales.json").write_text(json.dumps(json_scales(), indent=1), encoding=form)
        return folder / "scales.json", shared
    for layer, scales in enumerate(SCALES):
        names = (f"model.layers.{layer}.self_attn.{name}" for name in form.split())
        tensors = {name: torch.tensor([x]) for name, x in zip(names, scales, strict=False)}
        save_file(tensors, folder / f"model-0000{layer}.safetensors")
    return str(folder), shared if form == "kv_scale" else SCALES


def all_logits(model, **kwargs):
    return torch.stack(generate(model, **WITH_LOGITS | kwargs).logits)


@pytest.mark.parametrize(
    "form",
    [
        "k_scale v_scale",
        "kv_scale",
        "k_proj.k_scale v_proj.v_scale",
        "k_proj.output_scale v_proj.output_scale",
        *("utf-8", "utf-8-sig", "utf-16"),
    ],
)
def test_given_scales_round_as_a_plain_cache_would(form, tmp_path, pools):
    path, scales = write_scales(tmp_path, form)
    model = hfaccel.patch(build_model(), kv_cache="fp8", kv_scales=path)
    expected = all_logits(build_model(), **prompts(9, 4), past_key_values=RoundingCache(scales))
    torch.testing.assert_close(all_logits(model, **prompts(9, 4)), expected, atol=1e-3, rtol=0)
    assert_on_graphs(model)
    assert pools[0].slabs[0].itemsize == 1


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "solar"])
@pytest.mark.parametrize("size", [1e-5, 1, 1e5])
def test_own_scales_follow_the_size_of_the_values(family, size):
    stock, model = (build_model(family, **TINY.get(family, {})) for _ in range(2))
    hfaccel.patch(model, kv_cache="fp8")
    for layer in model.model.layers:
        for parameter in layer.self_attn.v_proj.parameters():
            parameter.data *= size
        layer.self_attn.o_proj.weight.data /= size
    own, exact = (
        all_logits(x, **prompts(*range(20, 36)), max_new_tokens=1) for x in (model, stock)
    )
    assert 0 < (own - exact).norm() / exact.norm() < 0.2


def test_huge_values_saturate(tmp_path):
    model = hfaccel.patch(
        build_model(), kv_cache="fp8", kv_scales=write_scales(tmp_path, "utf-8")[0]
    )
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight.data *= 1e8
        layer.self_attn.v_proj.weight.data *= 1e8
    assert all_logits(model, **prompts(9, 4)).isfinite().all()


def test_every_route_to_the_same_tokens_gives_the_same_cache():
    model = hfaccel.patch(add_lora(build_model()), kv_cache="fp8", prefix_cache="1MiB")
    whole = generate(model, **prompts(70), max_new_tokens=12)
    assert torch.equal(generate(model, **prompts(70), max_new_tokens=12), whole)
    assert hfaccel.report(model).prefill_tokens == 1
    first = generate(model, **prompts(70), max_new_tokens=6, **RETURNED)
    assert first.past_key_values.layers[0].keys.dtype == torch.float32  # No longer paged.
    turn = {"input_ids": first.sequences, "past_key_values": first.past_key_values}
    assert torch.equal(generate(model, **turn, max_new_tokens=6), whole)
    assert generate(model, **prompts(70, 3), num_beams=2).shape == (2, 80)
    assert_on_graphs(model)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (json_scales(scaling_factor={"0": {"0": 1}}), "layer 1 of rank 0 is missing"),
        (json_scales(scaling_factor={"0": dict.fromkeys("012", 1)}), "lists 3 layers"),
        (json_scales(scaling_factor={"1": {"0": 1, "1": 1}}), "rank 0 is missing"),
        (json_scales(scaling_factor=dict.fromkeys("01", {"0": 1, "1": 1})), "2 tensor-parallel"),
        *(
            (json_scales(scaling_factor={"0": {"0": 1, "1": bad}}), "layer 1 .* not a positive")
            for bad in (0, -1.0, float("nan"), float("inf"), 1e-60, "1", True)
        ),
        (json_scales(dtype="float8_e5m2"), "float8_e5m2"),
        (json_scales() | {"model_type": "gpt2"}, "gpt2"),
        ({}, "kv_cache is missing"),
        ([], "not a JSON object"),
        (None, "scales.json"),
    ],
)
def test_a_bad_scales_file_leaves_the_model_unpatched(document, message, tmp_path):
    (path := tmp_path / "scales.json").write_text("{" if document is None else json.dumps(document))
    model = build_model()
    with pytest.raises(ValueError, match=message):
        hfaccel.patch(model, kv_cache="fp8", kv_scales=path)
    assert type(model) is transformers.LlamaForCausalLM


def test_other_bad_arguments(tmp_path):
    model, (folder, _) = build_model(), write_scales(tmp_path, "k_scale")
    with pytest.raises(ValueError, match=r"layer 0 \(v_scale\) is missing"):
        hfaccel.patch(model, kv_cache="fp8", kv_scales=folder)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        hfaccel.patch(model, kv_cache="fp8", kv_scales=tmp_path / "nowhere")
    with pytest.raises(ValueError, match="needs kv_cache"):
        hfaccel.patch(model, kv_scales=folder)
    with pytest.raises(ValueError, match="'int4'"):
        hfaccel.patch(model, kv_cache="int4")
    assert type(model) is transformers.LlamaForCausalLM
