"""Experts in 4 bits: as `quantize` makes them, and as GPTQModel loads them."""

import copy
import importlib
import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

import hfaccel
from hfaccel.kernels.gemm.weights import dequantize_reference
from hfaccel.patches.model import kept
from hfaccel.quantization.int4_experts import Int4Experts
from tests.helpers.models import ON_GPU, TINY, speed_notes
from tests.helpers.pairs import DEVICE, Pair, assert_same, check, generate, prompts
from tests.helpers.tiny_models import vision_model
from tests.quantization.checkpoints import aligned, load, small_model, write_gptqmodel
from tests.quantization.test_packed_formats import HALF, check_within_rounding
from tests.quantization.test_packed_formats import launches as launches
from tests.quantization.test_published_formats import assert_fused

pytest.importorskip("compressed_tensors")
exhaustive = pytest.mark.exhaustive
_LATENT = {"q_lora_rank": 32, "v_head_dim": 16, "qk_rope_head_dim": 32, "first_k_dense_replace": 0}
SIZES = {
    "mixtral": {"intermediate_size": 64},
    "qwen3_moe": {"moe_intermediate_size": 32},
    "qwen2_moe": {"moe_intermediate_size": 32},
    "deepseek_v3": _LATENT,
    "glm4_moe": {"first_k_dense_replace": 0},
    "gemma4_moe": {"num_hidden_layers": 2},
}
# Every token takes both experts, so that rounding cannot change the choice.
TWO_EXPERTS = {
    "mixtral": {"num_local_experts": 2},
    "qwen3_moe": {"num_experts": 2},
    "qwen2_moe": {"num_experts": 2},
    "deepseek_v3": {"n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "gemma4_moe": {"num_experts": 2, "top_k_experts": 2},
}


def sparse_model(family, **overrides):
    return small_model(family, **TINY[family] | SIZES[family] | overrides)


def experts_of(model):
    return next(x for path, x in model.named_modules() if path.endswith(".experts"))


@pytest.mark.parametrize(
    "family",
    [x if x in ("mixtral", "gemma4_moe") else pytest.param(x, marks=exhaustive) for x in SIZES],
)
def test_int4_takes_stacked_experts_and_the_saved_model_loads_without_hfaccel(
    family, tmp_path, graphs
):
    sparse_model(family).save_pretrained(tmp_path / "plain")
    model = load(tmp_path / "plain")
    before = experts_of(model).down_proj.detach().clone()
    hfaccel.quantize(hfaccel.patch(model), "int4").save_pretrained(tmp_path / "packed")
    stock = load(tmp_path / "packed")
    after = dequantize_reference(experts_of(model).matrices()[2][1], before.dtype)
    assert (after - before[1]).norm() < 0.115 * before[1].norm()
    assert torch.equal(experts_of(stock).down_proj[1], after)
    check(Pair(stock, model), **prompts(9, 4), max_new_tokens=4)
    assert type(experts_of(model)) is Int4Experts
    if not ON_GPU:  # In fp32 a card has no kernel for them.
        assert_fused(model, in_graphs=True)
    # Gemma's checkpoints have no names for single experts, and transformers unpacks no stack.
    keys = [x for x in load_file(tmp_path / "packed/model.safetensors") if ".experts." in x]
    assert any(x.endswith("weight_packed") for x in keys) == (family != "gemma4_moe")


@pytest.mark.parametrize("is_loaded", [True, False], ids=["loaded", "built"])
def test_int4_stacks_are_saved_though_their_checkpoints_may_be_transposed(is_loaded, tmp_path):
    model = vision_model("qwen3_vl_moe")
    if is_loaded:
        model.save_pretrained(tmp_path / "plain")
        model = type(model).from_pretrained(tmp_path / "plain", device_map=DEVICE)
    hfaccel.quantize(model, "int4").save_pretrained(tmp_path / "packed")
    again = type(model).from_pretrained(tmp_path / "packed", device_map=DEVICE)
    assert_same(again(**prompts(5)).logits, model(**prompts(5)).logits)


def test_int4_experts_run_unpatched_and_as_a_copy(tmp_path):
    model = hfaccel.quantize(sparse_model("qwen3_moe"), "int4")
    model.save_pretrained(tmp_path)
    expected = load(tmp_path)(**prompts(5)).logits
    assert_same(model(**prompts(5)).logits, expected)  # This unpacks its linear layers.
    copy.deepcopy(model).save_pretrained(tmp_path / "again")
    assert_same(load(tmp_path / "again")(**prompts(5)).logits, expected)


@pytest.mark.parametrize("lengths", [(5,), (5, 3)], ids=str)
@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gemma4_moe", marks=pytest.mark.gpu)])
@exhaustive
def test_int4_experts_on_the_kernels(family, lengths, tmp_path, launches):
    model = sparse_model(family, **TWO_EXPERTS[family]).to(HALF)
    hfaccel.quantize(hfaccel.patch(model), "int4").save_pretrained(tmp_path)
    check_within_rounding(Pair(load(tmp_path), model), launches, lengths)
    assert_fused(model)
    assert not speed_notes(hfaccel.report(model))


def write_with_gptqmodel(folder, family, method):
    defuser = pytest.importorskip("defuser")
    model = sparse_model(family, **TWO_EXPERTS[family])
    defuser.convert_model(model)
    write_gptqmodel(folder, method, model=model)
    tokenizer = Tokenizer(models.WordLevel({str(x): x for x in range(101)}, unk_token="2"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="0").save_pretrained(
        folder
    )
    return folder


@pytest.fixture
def load_with_gptqmodel(monkeypatch):
    """Its loader replaces transformers' classes for the whole process, so they are put back."""
    gptqmodel = pytest.importorskip("gptqmodel")
    from defuser.model_registry import MODEL_CONFIG, PATCH

    def load(folder):
        settings = json.loads((folder / "config.json").read_text())
        replaced = MODEL_CONFIG[settings["model_type"]].get(PATCH.REPLACE_MODULE, [])
        names = [name for name, _ in replaced]
        for home in ("conversion_mapping", "modeling_utils"):
            names.append(f"transformers.{home}.get_checkpoint_conversion_mapping")
        for home, _, name in (x.rpartition(".") for x in names):
            module = importlib.import_module(home)
            monkeypatch.setattr(module, name, getattr(module, name, None), raising=False)
        backend = settings["quantization_config"]["backend"]
        options = {"device": DEVICE.type, "backend": backend, "dtype": torch.float16}
        model = gptqmodel.GPTQModel.load(str(folder), **options).model
        model.generation_config = transformers.GenerationConfig(pad_token_id=0)
        return model

    return load


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("qwen3_moe", "gptq"),
        pytest.param("deepseek_v3", "gptq", marks=exhaustive),
        pytest.param("mixtral", "awq", marks=exhaustive),
        pytest.param("qwen2_moe", "awq", marks=exhaustive),
    ],
)
def test_gptqmodel_experts_on_the_kernels(family, method, tmp_path, load_with_gptqmodel, launches):
    write_with_gptqmodel(tmp_path, family, method)
    stock, fast = (load_with_gptqmodel(tmp_path) for _ in range(2))
    check_within_rounding(Pair(stock, hfaccel.patch(aligned(fast))), launches, (3, 2))
    assert_fused(fast)
    assert not speed_notes(hfaccel.report(fast))


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_gptqmodel_experts_that_transformers_has_dropped_are_refused(method, tmp_path):
    model = load(write_with_gptqmodel(tmp_path, "qwen3_moe", method))
    with pytest.raises(ValueError, match=r"dropped .*experts\.0\.down_proj\.qweight"):
        hfaccel.patch(model)


def test_a_packed_models_spec_is_extracted_once(monkeypatch):
    model = hfaccel.patch(hfaccel.quantize(sparse_model("qwen3_moe").to(HALF), "int4"))
    extractions = mock.Mock(wraps=kept.extract_model)
    monkeypatch.setattr(kept, "extract_model", extractions)
    answers = [generate(model, **prompts(5), max_new_tokens=2) for _ in range(3)]
    assert extractions.call_count == 1 and torch.equal(answers[0], answers[2])
