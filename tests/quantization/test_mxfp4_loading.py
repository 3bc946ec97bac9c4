"""`register_mxfp4`, on a checkpoint in gpt-oss's published layout."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Mxfp4Config
from transformers.quantizers import auto
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

import hfaccel
from hfaccel.cli.loading import load_model
from hfaccel.quantization.mxfp4_experts import Mxfp4Experts
from tests.helpers.models import TINY
from tests.helpers.pairs import DEVICE, Pair, check, prompts
from tests.quantization.checkpoints import load, small_model

pytestmark = pytest.mark.core
BLOCKS = "model.layers.0.mlp.experts.down_proj_blocks"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "mxfp4", auto.AUTO_QUANTIZER_MAPPING["mxfp4"])
    hfaccel.register_mxfp4()
    sizes = TINY["gpt_oss"] | {"intermediate_size": 32, "num_hidden_layers": 2}
    hfaccel.quantize(small_model("gpt_oss", **sizes), "mxfp4").save_pretrained(tmp_path)
    return tmp_path


def experts_of(model):
    return model.model.layers[0].mlp.experts


def test_the_experts_stay_packed_and_match_transformers_own_reading(folder):
    stock = load(folder, quantization_config=Mxfp4Config(dequantize=True)).float()
    fast = hfaccel.patch(load(folder), executor="fused")
    assert experts_of(stock).down_proj.is_floating_point()
    check(Pair(stock, fast), **prompts(9, 4), max_new_tokens=4)
    assert type(experts_of(fast)) is Mxfp4Experts and hfaccel.report(fast).executor == "fused"


def test_saving_again_changes_nothing(folder):
    copy.deepcopy(load(folder)).save_pretrained(folder / "again")
    before, after = (load_file(x / "model.safetensors") for x in (folder, folder / "again"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key], after[key]) for key in before)


def test_a_dtype_leaves_the_codes_alone(folder):
    experts = experts_of(load(folder, dtype=torch.bfloat16))
    assert experts.down_proj_bias.dtype == torch.bfloat16
    stored = load_file(folder / "model.safetensors")[BLOCKS]
    assert torch.equal(experts.down_proj_blocks.cpu(), stored)


def test_codes_of_another_shape_are_refused(folder):
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    tensors[BLOCKS] = tensors[BLOCKS][:, :-1].contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    # Newer releases of transformers notice it themselves.
    with pytest.raises((ValueError, RuntimeError), match=f"{BLOCKS} is|mismatched_sizes"):
        load(folder)


def test_the_commands_load_it_packed(folder, monkeypatch):
    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "mxfp4", Mxfp4HfQuantizer)
    assert type(experts_of(load_model(str(folder), DEVICE))) is Mxfp4Experts
