"""`quantize` to "int4", "fp8-dynamic" and "mxfp4"."""

import itertools
import pkgutil

import pytest
import torch

import hfaccel
from hfaccel.quantization.packed import read_packed
from tests.helpers.models import TINY, needs_torchao, same_state
from tests.helpers.pairs import Pair, add_lora, assert_same, build_model, check, prompts
from tests.quantization.checkpoints import load, small_model
from tests.quantization.test_packed_formats import is_packed

pytest.importorskip("compressed_tensors")


def gpt_oss():
    return small_model(
        "gpt_oss", **TINY["gpt_oss"] | {"intermediate_size": 32, "num_hidden_layers": 2}
    )


@pytest.mark.parametrize(("name", "most_error"), [("int4", 0.105), ("fp8-dynamic", 0.03)])
def test_the_saved_model_loads_without_hfaccel(name, most_error, tmp_path):
    model = small_model(hidden_size=128)
    before = model.model.layers[0].mlp.up_proj.weight.detach().clone()
    hfaccel.quantize(hfaccel.patch(model), name).save_pretrained(tmp_path)
    weight = read_packed(model.model.layers[0].mlp.up_proj)
    assert weight.packing.group_size == (128 if name == "int4" else 0)
    assert (weight.format.dequantize_reference(weight) - before).norm() < most_error * before.norm()
    check(Pair(load(tmp_path), model), **prompts(9, 4), max_new_tokens=4)
    assert is_packed(model) and hfaccel.report(model).executor == "fused"
    check(
        Pair(hfaccel.unpatch(model), hfaccel.patch(load(tmp_path))), **prompts(5), max_new_tokens=4
    )


@pytest.mark.exhaustive
def test_adapters_stay_as_they_are():
    stock, fast = (hfaccel.quantize(add_lora(small_model()), "int4") for _ in range(2))
    check(Pair(stock, hfaccel.patch(fast, executor="fused")), **prompts(9, 4), max_new_tokens=4)
    assert is_packed(fast)


@pytest.mark.parametrize(
    ("family", "name", "message"),
    [
        ("llama", "int4", "multiples"),
        ("mixtral", "fp8-dynamic", "is for linear layers"),
        ("mixtral", "int4", "multiples"),
        ("llama", "mxfp4", "has none"),
        ("gpt_oss", "mxfp4", "multiples"),
    ],
)
def test_a_model_that_does_not_fit_is_left_alone(family, name, message):
    model = build_model(family, **TINY.get(family, {}))
    before = dict(model.named_parameters())
    with pytest.raises(ValueError, match=message):
        hfaccel.quantize(model, name)
    assert all(x is before[key] for key, x in model.named_parameters())


def test_mxfp4_is_what_transformers_reads_and_packing_that_again_loses_nothing(tmp_path):
    from transformers import Mxfp4Config

    model = gpt_oss()
    before = model.model.layers[0].mlp.experts.down_proj.detach().clone()
    hfaccel.quantize(hfaccel.patch(model, executor="fused"), "mxfp4").save_pretrained(tmp_path)
    stock, again = (
        load(tmp_path, quantization_config=Mxfp4Config(dequantize=True)).float() for _ in range(2)
    )
    unpacked = stock.model.layers[0].mlp.experts.down_proj
    assert (unpacked - before).norm() < 0.13 * before.norm()
    check(Pair(stock, model), **prompts(9, 4), max_new_tokens=4)
    down = hfaccel.quantize(again, "mxfp4").model.layers[0].mlp.experts.matrices()[2]
    assert torch.equal(down[1].format.dequantize_reference(down[1]), unpacked[1].T)


def test_arctic_loads_again_after_the_library_has_unpacked_it(tmp_path):
    hfaccel.register_models()
    model = small_model("arctic", **TINY["arctic"] | {"intermediate_size": 32})
    expected = hfaccel.quantize(model, "int4")(**prompts(5)).logits
    model.save_pretrained(tmp_path)
    assert_same(load(tmp_path)(**prompts(5)).logits, expected)


def mixtral():
    return small_model("mixtral", **TINY["mixtral"] | {"num_hidden_layers": 2})


def wide_mixtral():
    return small_model("mixtral", **TINY["mixtral"] | {"intermediate_size": 64})


# A model, and the function that converts a weight or an expert.
CONVERSIONS = {
    "int4": (small_model, "hfaccel.quantization.compress._int4"),
    "int4 experts": (wide_mixtral, "hfaccel.quantization.compress._int4_pieces"),
    "int8": (small_model, "hfaccel.quantization.scaled.scaled_tensor"),
    "mxfp4": (gpt_oss, "hfaccel.quantization.mxfp4_experts._encode_stack"),
    "deepspeed-fp8": (mixtral, "hfaccel.quantization.deepspeed.DeepSpeedFPModule.encoded"),
}


def fail_at_the_fourth_weight(name, monkeypatch):
    target = CONVERSIONS[name][1]
    convert = pkgutil.resolve_name(target)
    count = itertools.count(1)

    def failing(*args, **kwargs):
        if next(count) == 4:
            raise torch.OutOfMemoryError
        return convert(*args, **kwargs)

    monkeypatch.setattr(target, failing)


@needs_torchao
@pytest.mark.parametrize("holder", ["parameters", "state_dict"])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_weights_that_left_no_room_are_put_back(name, holder, monkeypatch):
    model, untouched = (CONVERSIONS[name][0]() for _ in range(2))
    held = list(model.parameters()) if holder == "parameters" else list(model.state_dict().values())
    fail_at_the_fourth_weight(name, monkeypatch)
    with pytest.raises(torch.OutOfMemoryError):
        hfaccel.quantize(model, name.split()[0])
    assert same_state(model, untouched)
    assert {x.data_ptr() for x in model.parameters()} == {x.data_ptr() for x in held}
    check(Pair(untouched, hfaccel.patch(model, executor="fused")), **prompts(5), max_new_tokens=2)
    assert hfaccel.quantize(model, name.split()[0]).is_quantized


@needs_torchao
@pytest.mark.parametrize("name", CONVERSIONS)
def test_old_weights_are_freed_on_the_way_and_an_error_then_says_so(name, monkeypatch):
    fail_at_the_fourth_weight(name, monkeypatch)
    with pytest.raises(torch.OutOfMemoryError, match="load the model again"):
        hfaccel.quantize(CONVERSIONS[name][0](), name.split()[0])
