"""A damaged checkpoint gets an error that names the tensor, and no kernel reads it."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.quantizers import auto

import hfaccel
from hfaccel.cli import CommandError
from hfaccel.cli.loading import load_model
from hfaccel.quantization.damage import check_undamaged, stored_by
from hfaccel.quantization.packed import read_packed
from tests.helpers.models import TINY, needs_torchao
from tests.helpers.pairs import DEVICE, Pair, check, prompts
from tests.helpers.tiny_models import vision_model
from tests.quantization import fp8_hub, mxfp4_hub, test_mxfp4_hub
from tests.quantization.checkpoints import (
    FP8_KV,
    load,
    pack_experts,
    small_model,
    write_bitsandbytes,
    write_compressed,
    write_gptqmodel,
)

exhaustive = pytest.mark.exhaustive
WIDE = {"hidden_size": 128, "intermediate_size": 256}


def compressed(name):
    return lambda folder, _: (write_compressed(folder, name, small_model().bfloat16()), load)


def fp8(family, is_static=False, **sizes):
    def write(folder, monkeypatch):
        fp8_hub.install(monkeypatch)
        return fp8_hub.write(folder, small_model(family, **WIDE | sizes), is_static), load

    return write


def hub_mxfp4(folder, monkeypatch):
    kernels = mxfp4_hub.stand_in(mxfp4_hub.StridedLayout)
    return test_mxfp4_hub.write(folder), mxfp4_hub.install(monkeypatch, kernels)


def own_mxfp4(folder, monkeypatch):
    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "mxfp4", auto.AUTO_QUANTIZER_MAPPING["mxfp4"])
    hfaccel.register_mxfp4()
    return test_mxfp4_hub.write(folder), load


# A function that writes a checkpoint and returns its loader too, and the module that is damaged.
FORMATS = {
    "w4a16": (compressed("w4a16-zeros-ordered"), "up_proj"),
    "w8a8": (compressed("w8a8"), "up_proj"),
    "fp8-tensor": (compressed("fp8-tensor"), "up_proj"),
    "fp8-block": (compressed("fp8-block"), "up_proj"),
    "nvfp4": (compressed("nvfp4"), "up_proj"),
    "fine-grained": (fp8("llama"), "up_proj"),
    "static": (fp8("llama", is_static=True), "up_proj"),
    "nf4": (lambda x, _: (write_bitsandbytes(x, "nf4", True, torch.float16), load), "up_proj"),
    "gptqmodel-gptq": (lambda x, _: (write_gptqmodel(x, "gptq", desc_act=True), load), "up_proj"),
    "gptqmodel-awq": (lambda x, _: (write_gptqmodel(x, "awq"), load), "up_proj"),
    "hub-mxfp4": (hub_mxfp4, "experts"),
    "own-mxfp4": (own_mxfp4, "experts"),
}
QUICK = ("w4a16", "gptqmodel-gptq", "hub-mxfp4")
DAMAGES = {
    "missing": lambda tensor: None,
    "short": lambda tensor: tensor[:-1].contiguous() if tensor.ndim else tensor.repeat(2),
    "integers": lambda tensor: tensor.float().int() if tensor.is_floating_point() else tensor,
    "floats": lambda tensor: tensor.half() if tensor.dtype == torch.int32 else tensor,
}


def rewrite(folder, change):
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    tensors |= change(tensors)
    kept = {key: x for key, x in tensors.items() if x is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=exhaustive) for x in FORMATS]
)
def test_each_damaged_tensor_is_named_unless_transformers_refuses_it(name, tmp_path, monkeypatch):
    write, owner = FORMATS[name]
    folder, load = write(tmp_path, monkeypatch)
    model = hfaccel.patch(load(folder))
    path = f"model.layers.0.mlp.{owner}"
    keys = [
        f"{path}.{x.name}" for x in stored_by(model.get_submodule(path)) if "bias" not in x.name
    ]
    whole = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    named = set()
    for key, damage in ((key, damage) for key in keys for damage in DAMAGES.values()):
        if (damaged := damage(whole[key])) is whole[key]:
            continue
        rewrite(folder, lambda _: whole | {key: damaged})  # noqa: B023 - it is called at once
        try:
            model = load(folder)
        except ValueError as error:
            message = str(error)
        except (AssertionError, KeyError, RuntimeError):
            continue
        else:
            with pytest.raises(ValueError, match="damaged") as caught:
                hfaccel.patch(model)
            message = str(caught.value)
        assert f"{key} " in message
        named.add(key)
    assert named


@pytest.mark.parametrize("name", ["w4a16-zeros-ordered", "fp8-block", "nvfp4"])
def test_a_tensor_that_is_cut_short_later_is_not_read(name, tmp_path):
    layer = load(compressed(name)(tmp_path, None)[0]).model.layers[0].mlp.up_proj
    for stored in stored_by(layer):
        whole = stored.tensor.data
        assert read_packed(layer)
        stored.tensor.data = whole[:-1]
        assert read_packed(layer) is None
        stored.tensor.data = whole


@pytest.mark.parametrize("group", [-1, 2])
def test_gptqmodel_inputs_in_a_group_that_does_not_exist(group, tmp_path):
    model = load(write_gptqmodel(tmp_path, "gptq", desc_act=True))
    layer = model.model.layers[0].mlp.up_proj
    layer.g_idx[5] = group
    assert read_packed(layer) is None
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj\.g_idx names a group"):
        hfaccel.patch(model)


def test_fp8_experts_without_their_scales(tmp_path, monkeypatch):
    sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    fp8("qwen3_moe", **sizes)(tmp_path, monkeypatch)
    model = hfaccel.patch(load(tmp_path))
    scales = model.model.layers[0].mlp.experts.down_proj_scale_inv
    scales.data = scales.data[:1]
    with pytest.raises(ValueError, match=re.escape("down_proj_scale_inv is [1, 1, 1], not [2,")):
        hfaccel.patch(model)
    rewrite(tmp_path, lambda x: {key: None for key in x if "down_proj.weight_scale" in key})
    with pytest.raises(ValueError, match=r"experts\.down_proj_scale_inv is missing"):
        hfaccel.patch(load(tmp_path))


def test_one_experts_missing_scale_stops_a_command(tmp_path):
    model = small_model("qwen3_moe", **TINY["qwen3_moe"] | {"moe_intermediate_size": 32})
    pack_experts(write_compressed(tmp_path, "w4a16", model), "w4a16")
    key = "model.layers.0.mlp.experts.3.up_proj.weight_scale"
    rewrite(tmp_path, lambda _: {key: None})
    with pytest.raises(CommandError, match=f"{key} is missing"):
        load_model(str(tmp_path), DEVICE)


def assert_missing(folder, keys, load=load):
    hfaccel.patch(load(folder))
    rewrite(folder, lambda _: dict.fromkeys(keys))
    name = keys[0].partition("layers")[2]
    with pytest.raises(ValueError, match=f"layers{name} is missing"):
        hfaccel.patch(load(folder))


@pytest.mark.parametrize("names", [["v_scale"], ["k_scale", "v_scale"]], ids="+".join)
@pytest.mark.parametrize("unquantised", ["lm_head", "re:.*(lm_head|[qkvo]_proj)"])
def test_missing_kv_scales(unquantised, names, tmp_path):
    write_compressed(tmp_path, "w4a16", small_model(), [unquantised], FP8_KV)
    assert_missing(tmp_path, [f"model.layers.0.self_attn.{name}" for name in names])


@pytest.mark.parametrize("name", ["gate_up_proj_bias", "down_proj_bias"])
def test_a_missing_bias_of_mxfp4_experts(name, tmp_path, monkeypatch):
    folder, _ = own_mxfp4(tmp_path, monkeypatch)
    assert_missing(folder, [f"model.layers.0.mlp.experts.{name}"])


@pytest.mark.parametrize("part", ["language_model", "vision_tower"])
def test_a_scale_is_missing_though_a_tower_and_a_decoder_share_its_name(part, tmp_path):
    model = vision_model("gemma3")
    write_compressed(tmp_path, "fp8-channel", model, ignore=["re:.*projector.*", "re:.*head.*"])
    keys = load_file(tmp_path / "model.safetensors")
    twins = [x for x in keys if x.endswith("layers.0.self_attn.q_proj.weight_scale")]
    assert len(twins) == 2
    assert_missing(tmp_path, [x for x in twins if part in x], type(model).from_pretrained)


def test_nvfp4_experts_are_refused_while_they_lack_their_global_scales(tmp_path):
    model = small_model("qwen3_moe", **TINY["qwen3_moe"] | {"moe_intermediate_size": 32})
    pack_experts(write_compressed(tmp_path, "nvfp4a16", model.bfloat16()), "nvfp4a16")
    loaded = load(tmp_path)
    stack, original = (x.model.layers[0].mlp.experts.down_proj for x in (loaded, model))
    if stack.norm() > 2 * original.norm():
        with pytest.raises(ValueError, match=r"dropped \S+experts\.0\.\w+\.weight_global_scale"):
            hfaccel.patch(loaded)
        stack.data.copy_(original)
    hfaccel.patch(loaded)


@needs_torchao
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("int8", "self_attn.q_proj._weight_scale"),
        ("int4", "mlp.experts.down_proj_scale"),
        ("deepspeed-fp6", "mlp.experts.down_proj"),
    ],
)
def test_the_formats_of_quantize(name, tensor):
    model = small_model("mixtral", **TINY["mixtral"] | {"intermediate_size": 64})
    check_undamaged(hfaccel.quantize(model, name))
    if name == "int8":
        weight = model.model.layers[0].self_attn.q_proj.weight
        weight.scale = weight.scale[1:]
    else:
        weight = model.model.layers[0].get_parameter(tensor)
        weight.data = weight.data[1:]
    with pytest.raises(ValueError, match=f"layers.0.{tensor} "):
        hfaccel.patch(model)


def test_a_tensor_that_the_user_has_cast_or_replaced_is_no_damage(tmp_path):
    write_compressed(tmp_path, "fp8-channel", small_model())
    pair = Pair(load(tmp_path), load(tmp_path))
    for model in pair:
        layer = model.model.layers[0].mlp.up_proj
        layer.weight_scale = torch.nn.Parameter(2 * layer.weight_scale, requires_grad=False)
        model.model.layers[0].mlp.down_proj.float()
    hfaccel.patch(pair.fast)
    check(pair, **prompts(5), max_new_tokens=2)
