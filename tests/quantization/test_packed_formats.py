"""Checkpoints in other libraries' formats, against those libraries."""

from functools import lru_cache

import pytest
import torch
import transformers

import hfaccel
from hfaccel.distributed.ranks import Ranks
from hfaccel.executors.fused.executor import FusedExecutor
from hfaccel.executors.fused.extraction.model import extract_model
from hfaccel.executors.generic import executor as generic
from hfaccel.kernels import runtime
from hfaccel.kernels.attention import flash
from hfaccel.kernels.gemm.packed import linear as packed
from hfaccel.kernels.gemm.packed.reference import packed_reference
from hfaccel.patches.model.state import PATCH_STATES
from hfaccel.quantization.formats.compressed import is_compressed
from hfaccel.quantization.packed import read_packed
from tests.helpers.models import ON_GPU, TINY, speed_notes
from tests.helpers.pairs import (
    DEVICE,
    WITH_LOGITS,
    Pair,
    add_lora,
    check,
    generate,
    in_thread,
    prompts,
)
from tests.helpers.tiny_models import text_model
from tests.quantization.checkpoints import (
    COMPRESSED,
    aligned,
    load,
    small_model,
    write_bitsandbytes,
    write_compressed,
    write_gptqmodel,
)

exhaustive = pytest.mark.exhaustive
HALF = torch.bfloat16 if ON_GPU else torch.float16  # The interpreter's bf16 arithmetic is wrong.


def loaded_pair(folder, adapt=lambda model: model, **options):
    return Pair(adapt(load(folder)), hfaccel.patch(adapt(aligned(load(folder))), **options))


def is_packed(model):
    return any(map(is_compressed, model.modules()))


@pytest.fixture
def launches(monkeypatch):
    """Switch the Triton backend on, and count the launches of its kernels for packed weights."""
    if not ON_GPU:
        monkeypatch.setattr(runtime, "triton_runs_on", lambda device: True)
        monkeypatch.setattr(generic, "triton_runs_on", lambda device: True)
        monkeypatch.setattr(flash, "bundled_is_faster", lambda shape: False)
    # A cache of size 0 only counts. The generic executor would notice a spy in Python.
    names = ("packed_skinny_gemm", "eight_bit_gemm", "segmented_gemm")
    spies = [lru_cache(maxsize=0)(getattr(packed, name)) for name in names]
    for name, spy in zip(names, spies, strict=True):
        monkeypatch.setattr(packed, name, spy)
    return lambda: sum(spy.cache_info().misses for spy in spies)


def check_within_rounding(pair, launches, lengths=(5,), roundings=8):
    """Compare logits in half precision, on tokens that both are made to follow."""

    def follow(ids, scores):
        return torch.zeros_like(scores).index_fill_(1, ids[0, -1:] + 1, 1)

    options = prompts(*lengths) | WITH_LOGITS | {"logits_processor": [follow]}
    options["max_new_tokens"] = 6 if ON_GPU else 2
    stock, fast = (torch.stack(generate(model, **options).logits) for model in pair)
    assert (fast - stock).norm() <= roundings * torch.finfo(pair.stock.dtype).eps * stock.norm()
    report = hfaccel.report(pair.fast)
    assert launches() and (report.accelerated, report.cuda_graph) == (True, ON_GPU), report


@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors_layers_are_the_librarys_bit_for_bit(name, tmp_path):
    stock = load(write_compressed(tmp_path, name, small_model(attention_bias=True).to(HALF)))
    weights = {x: read_packed(x) for x in stock.modules() if is_compressed(x)}
    stock(**prompts(1))  # This unpacks it.
    assert len(weights) == 7
    for module, weight in weights.items():
        x = torch.randn(5, module.in_features).to(DEVICE, HALF)
        assert torch.equal(packed_reference(x, weight, module.bias), module(x))


@pytest.mark.parametrize("executor", ["fused", "generic"])
@pytest.mark.parametrize(
    "name",
    [x if x == "w4a16-zeros-ordered" else pytest.param(x, marks=exhaustive) for x in COMPRESSED],
)
def test_compressed_tensors_stays_packed(name, executor, tmp_path, graphs):
    pair = loaded_pair(write_compressed(tmp_path, name, small_model()), executor=executor)
    check(pair, **prompts(9, 4), max_new_tokens=6)
    assert is_packed(pair.fast) and not is_packed(pair.stock)
    assert hfaccel.report(pair.fast).cuda_graph
    if executor == "generic":
        for plan in PATCH_STATES[pair.fast].graphs.plans.values():
            functions = [operation.function for operation in plan.program.operations]
            assert functions.count(torch.ops.hfaccel.packed_linear.default) == 7


@exhaustive
@pytest.mark.parametrize("lengths", [(5,), (5, 3)], ids=str)
@pytest.mark.parametrize("name", COMPRESSED)
def test_compressed_tensors_on_the_kernels(name, lengths, tmp_path, launches):
    pair = loaded_pair(write_compressed(tmp_path, name, small_model().to(HALF)))
    # An input that rounds the other way can move its code by a whole step of its 8-bit type.
    inputs = COMPRESSED[name][1]
    step = 0 if inputs is None else 2**-3 if inputs["type"] == "float" else 2**-5
    check_within_rounding(pair, launches, lengths, 8 + step / torch.finfo(HALF).eps)
    assert is_packed(pair.fast)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"num_beams": 2}),
        *(pytest.param(x, {}, marks=exhaustive) for x in ("phi3", "arctic")),
        pytest.param("llama", {"prompt_lookup_num_tokens": 2}, marks=exhaustive),
    ],
    ids=str,
)
def test_other_families_and_searches_stay_packed(family, options, tmp_path):
    hfaccel.register_models()
    model = small_model(family, **TINY.get(family, {}) | {"intermediate_size": 32})
    write_compressed(tmp_path, "w4a16", model, ignore=("lm_head", "re:.*gate$"))
    pair = loaded_pair(tmp_path, executor="fused")
    check(pair, **prompts(9), **options, max_new_tokens=4)
    assert is_packed(pair.fast)


def test_a_scheme_without_a_kernel_stays_packed(tmp_path):
    pair = loaded_pair(write_compressed(tmp_path, "w2a16", small_model()))
    check(pair, **prompts(9, 4), max_new_tokens=4)
    report = hfaccel.report(pair.fast)
    assert is_packed(pair.fast) and report.executor == "generic"
    assert "dequantize=True" in report.notes[0]
    assert "2-bit int weights by group of 32" in report.notes[0]


def test_a_shape_without_a_kernel_is_named(tmp_path):
    pair = loaded_pair(write_compressed(tmp_path, "w8a16", small_model(intermediate_size=72)))
    check(pair, **prompts(9, 4), max_new_tokens=2)
    assert "8-bit int weights by channel, 72 by 64" in hfaccel.report(pair.fast).notes[0]


@exhaustive
@pytest.mark.parametrize(("name", "executor"), [("w4a16", "fused"), ("fp8-channel", "generic")])
def test_a_latent_cache_is_returned_fused_only_if_no_input_is_quantised(name, executor, tmp_path):
    sizes = {"v_head_dim": 16, "qk_rope_head_dim": 16, "q_lora_rank": 32, "intermediate_size": 32}
    model = small_model("deepseek_v3", **TINY["deepseek_v3"] | sizes)
    pair = loaded_pair(write_compressed(tmp_path, name, model))
    check(pair, **prompts(9, 4), max_new_tokens=4)
    assert is_packed(pair.fast) and hfaccel.report(pair.fast).executor == executor


def test_the_executor_notes_what_has_no_kernel(tmp_path, launches):
    model = load(write_bitsandbytes(tmp_path, "nf4", False, torch.float32))
    (note,) = speed_notes(FusedExecutor(extract_model(model, Ranks(), None, True)))
    assert note.startswith("Linear4bit (bitsandbytes' nf4) has no kernel in fp32")


def test_a_hook_on_a_packed_layer_is_called_and_an_edit_is_noticed(tmp_path):
    pair, calls = loaded_pair(write_compressed(tmp_path, "w4a16", small_model())), []
    generate(pair.fast, **prompts(5), max_new_tokens=2)
    for model in pair:
        layer = model.model.layers[0].mlp.down_proj
        layer.weight_scale.data *= 2
        layer.register_forward_hook(lambda module, args, output: calls.append(output.shape))
    check(pair, **prompts(5), max_new_tokens=3)
    assert calls[:3] == calls[3:6] and is_packed(pair.fast)
    assert read_packed(layer), "the layer has its own forward back"
    torch.testing.assert_close(*(model(**prompts(4)).logits for model in pair))


def test_another_thread_reaches_the_librarys_code_during_a_generic_pass(tmp_path):
    pytest.importorskip("bitsandbytes")
    model = load(write_bitsandbytes(tmp_path, "nf4", False, torch.float32))
    layer, x, seen = model.model.layers[0].mlp.up_proj, torch.randn(2, 64).to(DEVICE), []
    model.model.norm.register_forward_hook(
        lambda *_: seen.append(in_thread(lambda: layer(x)).result())
    )
    generate(hfaccel.patch(model), **prompts(3), max_new_tokens=2)
    assert len(seen) == 2 and torch.equal(seen[0], layer(x)) and "forward" not in vars(layer)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bitsandbytes_weights_are_the_librarys(kind, nested, tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    layer = (
        load(write_bitsandbytes(tmp_path, kind, nested, torch.float32)).model.layers[0].mlp.up_proj
    )
    weight, expected = (
        read_packed(layer),
        functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state),
    )
    torch.testing.assert_close(
        weight.format.dequantize_reference(weight), expected, atol=1e-7, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("kind", "executor"),
    [("nf4", "fused"), ("fp4", "fused"), ("fp4", "generic")],
)
@exhaustive
@pytest.mark.usefixtures("bitsandbytes_keeps_its_dtype")
def test_qlora_on_the_kernels(kind, executor, tmp_path, launches):
    pair = loaded_pair(write_bitsandbytes(tmp_path, kind, True, HALF), add_lora, executor=executor)
    check_within_rounding(pair, launches)


@pytest.mark.parametrize(
    ("method", "bits", "desc_act", "executor"),
    [
        pytest.param("gptq", 4, True, "fused", marks=exhaustive),
        pytest.param("awq", 4, False, "fused", marks=exhaustive),
        pytest.param("gptq", 4, False, "generic", marks=exhaustive),
        pytest.param("gptq", 8, False, "fused", marks=exhaustive),
    ],
)
def test_gptqmodel_on_the_kernels(method, bits, desc_act, executor, tmp_path, launches):
    pair = loaded_pair(write_gptqmodel(tmp_path, method, bits, desc_act), executor=executor)
    assert len(read_packed(pair.fast.model.layers[0].mlp.up_proj).tensors) == 3 + desc_act
    check_within_rounding(pair, launches)


@pytest.mark.parametrize(("method", "desc_act"), [("gptq", True), ("awq", False)])
def test_gptqmodel_weights_are_the_librarys(method, desc_act, tmp_path):
    layer = load(write_gptqmodel(tmp_path, method, 4, desc_act)).model.layers[0].mlp.up_proj
    weight, x = read_packed(layer), torch.randn(5, 64).to(DEVICE).half()
    actual, expected = packed_reference(x, weight, None), layer(x)
    assert (actual - expected).norm() < 2 * torch.finfo(x.dtype).eps * expected.norm()


def test_importing_gptqmodel_costs_other_models_nothing():
    """`use_cache=False` is served only where all the code is stock's."""
    pytest.importorskip("gptqmodel")
    pair = Pair(text_model("gpt_neox"), hfaccel.patch(text_model("gpt_neox"), strict=True))
    check(pair, **prompts(9, 4), use_cache=False)
    assert hfaccel.report(pair.fast).executor == "generic"


def test_fine_grained_fp8_is_read_as_transformers_writes_and_reads_it():
    from transformers.integrations import finegrained_fp8 as library

    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(
        transformers.FineGrainedFP8Config()
    )
    written = library.Fp8Quantize(quantizer).convert({"x.weight": [torch.randn(256, 384)]})
    codes, scales = (written[f"x.{name}"].to(DEVICE) for name in ("weight", "weight_scale_inv"))
    layer = library.FP8Linear(384, 256, (128, 128)).to(DEVICE)
    layer.weight.data, layer.weight_scale_inv.data = codes, scales
    weight = read_packed(layer)
    expected = library.Fp8Dequantize(quantizer)._dequantize_one(codes, scales)
    assert torch.equal(weight.format.dequantize_reference(weight).to(expected.dtype), expected)
    layer.activation_scale = torch.nn.Parameter(torch.tensor(1.0))  # With blocks, it has no kernel.
    assert read_packed(layer) is None
