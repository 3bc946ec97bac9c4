"""gpt-oss as plain `from_pretrained` loads it on a GPU: in the layouts of the Hub's kernels."""

import pytest
import torch
from transformers import Mxfp4Config

import hfaccel
from hfaccel.quantization.formats.mxfp4_hub import read_experts
from tests.helpers.models import ON_GPU, TINY, speed_notes
from tests.helpers.pairs import Pair, check, prompts
from tests.quantization import checkpoints, mxfp4_hub
from tests.quantization.checkpoints import small_model
from tests.quantization.mxfp4_hub import LAYOUTS
from tests.quantization.test_published_formats import assert_fused, logits_of

pytestmark = pytest.mark.core
SIZES = TINY["gpt_oss"] | {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}


def write(folder, dtype=torch.float32, **sizes):
    model = small_model("gpt_oss", **SIZES | sizes).to(dtype)
    hfaccel.quantize(model, "mxfp4").save_pretrained(folder)
    return folder


def dequantized(folder):
    return checkpoints.load(folder, quantization_config=Mxfp4Config(dequantize=True)).float()


def experts_of(model):
    return model.model.layers[0].mlp.experts


def assert_read_as_transformers_reads(model, folder):
    plain = experts_of(dequantized(folder))
    expected = (plain.gate_up_proj[..., ::2], plain.gate_up_proj[..., 1::2], plain.down_proj)
    for stack, wanted in zip(read_experts(experts_of(model)), expected, strict=True):
        assert torch.equal(stack[1].format.dequantize_reference(stack[1]), wanted[1].T)


@pytest.mark.skipif(ON_GPU, reason="there, the kernels need half precision")
@pytest.mark.parametrize("card", LAYOUTS)
def test_each_cards_layout_is_read_in_place(card, tmp_path, monkeypatch, graphs):
    load = mxfp4_hub.install(monkeypatch, mxfp4_hub.stand_in(LAYOUTS[card]))
    pair = Pair(load(write(tmp_path)), hfaccel.patch(load(tmp_path)))
    held = experts_of(pair.fast).down_proj
    assert_read_as_transformers_reads(pair.fast, tmp_path)
    check(pair, **prompts(9, 4), max_new_tokens=3)
    assert_fused(pair.fast, in_graphs=True)
    assert experts_of(pair.fast).down_proj is held and not speed_notes(hfaccel.report(pair.fast))


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(5,), (9, 4)], ids=str)
@pytest.mark.parametrize("card", LAYOUTS)
def test_the_kernels_are_as_accurate_as_stock(card, lengths, tmp_path, monkeypatch):
    load = mxfp4_hub.install(monkeypatch, mxfp4_hub.stand_in(LAYOUTS[card]))
    # Every token takes both experts, so that rounding cannot change the choice.
    write(tmp_path, torch.bfloat16, num_local_experts=2)
    check_accuracy(load, tmp_path, lengths)


def check_accuracy(load, folder, lengths):
    models = (dequantized(folder), load(folder), hfaccel.patch(load(folder)))
    exact, stock, own = (logits_of(model, lengths) for model in models)
    assert (own - exact).norm() < 1.5 * (stock - exact).norm()
    assert_fused(models[2])
    assert not speed_notes(hfaccel.report(models[2]))


@pytest.mark.filterwarnings("ignore:hfaccel is slow")
def test_a_swizzle_that_has_changed_is_not_read(tmp_path, monkeypatch, graphs):
    bits = mxfp4_hub.HopperMXValueLayout.BITS[::-1]
    changed = type("HopperMXValueLayout", (mxfp4_hub.HopperMXValueLayout,), {"BITS": bits})
    load = mxfp4_hub.install(monkeypatch, mxfp4_hub.stand_in(changed))
    pair = Pair(load(write(tmp_path)), hfaccel.patch(load(tmp_path)))
    assert read_experts(experts_of(pair.fast)) is None
    check(pair, **prompts(9, 4), max_new_tokens=2)
    assert "MXFP4 in HopperMXValueLayout" in str(hfaccel.report(pair.fast).notes)


# These need the library itself.


@pytest.mark.parametrize("card", LAYOUTS)
def test_the_stand_in_has_the_librarys_layouts(card):
    pytest.importorskip("triton_kernels.routing")
    data = torch.randint(256, (2, 32, 96), dtype=torch.uint8).mT
    own = LAYOUTS[card](data.shape)
    layouts = mxfp4_hub.triton_kernels().tensor_details.layout
    options = {"mx_axis": 1} if card == "hopper" else {}
    theirs = getattr(layouts, type(own).__name__)(data.shape, **options).swizzle_data(data)
    assert torch.equal(own.swizzle_data(data), theirs)
    assert own.swizzle_data(data).stride() == theirs.stride()


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(5,), (40, 9, 17)], ids=str)
def test_the_librarys_own_kernels_give_the_same_logits(lengths, tmp_path, monkeypatch):
    pytest.importorskip("triton_kernels.routing")
    load = mxfp4_hub.install(monkeypatch, mxfp4_hub.triton_kernels())
    sizes = {"hidden_size": 576, "intermediate_size": 320}
    write(tmp_path, torch.bfloat16, **sizes, num_local_experts=4, num_experts_per_tok=4)
    assert_read_as_transformers_reads(load(tmp_path), tmp_path)
    check_accuracy(load, tmp_path, lengths)
