"""An adapter on quantised weights is applied, or else refused before anything changes."""

import pytest
import torch
import transformers

import hfaccel
from hfaccel.quantization.mxfp4_loading import PackedMxfp4Quantizer
from tests.helpers.models import TINY, needs_torchao
from tests.helpers.pairs import Pair, assert_same, check, generate, prompts
from tests.quantization.checkpoints import load, small_model
from tests.quantization.test_packed_formats import is_packed

peft = pytest.importorskip("peft")
pytest.importorskip("compressed_tensors")
pytestmark = [needs_torchao, pytest.mark.filterwarnings("ignore")]
exhaustive = pytest.mark.exhaustive
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def build(family):
    hfaccel.register_models()
    sizes = {"intermediate_size": 32, "num_hidden_layers": 2}
    return small_model(family, **TINY.get(family, {}) | sizes)


def lora(**options):
    options = {"target_modules": ["q_proj"], "r": 4, "init_lora_weights": False} | options
    return peft.LoraConfig(**options)


def adapted(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora(**options)).eval()


def load_adapter(model, folder):
    model.load_adapter(str(folder))
    return model


def as_second_adapter(model, folder):
    model = adapted(model, target_modules=["lm_head"])
    model.load_adapter(folder, "second")
    model.set_adapter("second")
    return model


LOADERS = [peft.PeftModel.from_pretrained, load_adapter, as_second_adapter]


def layout(model):
    return [(name, type(x), list(x._parameters)) for name, x in model.named_modules()]


def assert_refused(model, action, message):
    before = layout(model)
    with pytest.raises(ValueError, match=message):
        action()
    assert layout(model) == before


# What the adapter would need is no longer a tensor of floats.
REFUSED = [
    ("gpt_oss", "mxfp4", {"target_parameters": EXPERTS}),
    ("mixtral", "deepspeed-fp8", {"target_parameters": EXPERTS[1:]}),
    ("llama", "int4", {"target_parameters": ["v_proj.weight"]}),
    *(
        pytest.param(*case, marks=exhaustive)
        for case in (
            ("gpt_oss", "mxfp4", {"target_parameters": EXPERTS[:1], "target_modules": []}),
            ("gpt_oss", "mxfp4", {"modules_to_save": ["mlp"]}),
            ("mixtral", "int8", {"target_modules": "all-linear"}),
            ("mixtral", "fp8", {"target_modules": ["w2"]}),
            ("mixtral", "deepspeed-fp6", {"modules_to_save": ["experts"]}),
            ("llama", "fp8-dynamic", {"target_parameters": ["v_proj.weight"]}),
            ("llama", "fp8", {"modules_to_save": ["mlp"]}),
        )
    ),
]


@pytest.mark.parametrize(("family", "name", "options"), REFUSED, ids=str)
def test_an_adapter_that_needs_a_replaced_weight_is_refused(family, name, options, tmp_path):
    first = adapted(build(family), **options)
    first.save_pretrained(tmp_path)
    assert_refused(first, lambda: hfaccel.quantize(first, name), "merge_and_unload")
    assert hfaccel.quantize(first.merge_and_unload(), name).is_quantized

    model = hfaccel.quantize(build(family), name)
    assert_refused(model, lambda: adapted(model, **options), f"stored as {name}")
    for loader in LOADERS[:2]:
        assert_refused(model, lambda x=loader: x(model, tmp_path), f"stored as {name}")
    with pytest.raises(ValueError, match=f"stored as {name}"):
        as_second_adapter(hfaccel.quantize(build(family), name), tmp_path)


def test_experts_that_were_loaded_packed_refuse_an_adapter(tmp_path, monkeypatch):
    quantizers = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING
    monkeypatch.setitem(quantizers, "mxfp4", PackedMxfp4Quantizer)
    hfaccel.quantize(build("gpt_oss"), "mxfp4").save_pretrained(tmp_path)
    model = load(tmp_path)
    assert_refused(model, lambda: adapted(model, target_parameters=EXPERTS), "stored as mxfp4")
    assert adapted(model, target_parameters=["router.weight"]).targeted_parameter_names


@pytest.mark.parametrize("loader", LOADERS, ids=lambda x: x.__name__)
@pytest.mark.parametrize(
    "name", ["fp8-dynamic", *(pytest.param(x, marks=exhaustive) for x in ("int4", "fp8", "int8"))]
)
def test_lora_on_linears_is_the_same_in_either_order(name, loader, tmp_path):
    first = adapted(build("llama"), target_modules=["v_proj", "down_proj"])
    first.save_pretrained(tmp_path)
    last = hfaccel.patch(loader(hfaccel.quantize(build("llama"), name), tmp_path))
    check(Pair(hfaccel.quantize(first, name), last), **prompts(9, 4), max_new_tokens=3)
    assert hfaccel.report(last).executor == "fused"
    assert is_packed(last) == (name in ("int4", "fp8-dynamic"))


@pytest.mark.parametrize("name", ["int4", "fp8-dynamic"])
@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}], ids=str)
def test_an_adapter_that_starts_from_a_packed_weight_is_refused(name, options):
    model = hfaccel.quantize(build("llama"), name)
    assert_refused(model, lambda: adapted(model, **options), f"stored as {name}")


@pytest.mark.parametrize(
    ("family", "name", "targets"),
    [
        ("llama", "int4", ["q_proj", "lm_head"]),
        pytest.param("llama", "fp8-dynamic", ["down_proj"], marks=exhaustive),
        pytest.param("llama", "int8", ["down_proj"], marks=exhaustive),
        pytest.param("arctic", "deepspeed-fp8", ["q_proj", "w2"], marks=exhaustive),
    ],
    ids=str,
)
def test_nothing_is_merged_if_one_layer_cannot_be(family, name, targets):
    model = adapted(build(family), target_modules=targets)
    model.merge_adapter()
    assert_refused(model, lambda: hfaccel.quantize(model, name), "unmerge_adapter")
    model.unmerge_adapter()
    hfaccel.patch(hfaccel.quantize(model, name))
    expected = generate(model, **prompts(6), max_new_tokens=4)
    for merge in (model.merge_adapter, model.merge_and_unload):
        assert_refused(model, merge, f"stored as {name}")
    assert not any(getattr(x, "merged_adapters", None) for x in model.modules())
    assert_same(generate(model, **prompts(6), max_new_tokens=4), expected)


def test_torchaos_layers_merge_plain_lora_but_would_drop_doras_magnitudes():
    model = adapted(hfaccel.quantize(build("llama"), "int8"), use_dora=True)
    assert_refused(model, model.merge_and_unload, "stored as int8")
    model = adapted(hfaccel.quantize(build("llama"), "int8"))
    layer, x = model.model.model.layers[0].self_attn.q_proj, torch.eye(64, device=model.device)
    expected = layer(x)
    model.merge_and_unload()
    assert (layer.base_layer(x) - expected).norm() < 0.01 * expected.norm()


def test_an_unpacked_model_takes_any_adapter():
    model = hfaccel.quantize(build("llama"), "int4")
    model(**prompts(3))
    model = adapted(model, use_dora=True)
    expected = model(**prompts(5)).logits
    assert_same(model.merge_and_unload()(**prompts(5)).logits, expected)
