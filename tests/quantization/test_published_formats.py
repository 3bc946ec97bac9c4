"""Popular checkpoints' formats at a tiny size, loaded with plain `from_pretrained`."""

import pytest
import torch

import hfaccel
from hfaccel.executors.fused.extraction import packed as extraction
from hfaccel.kernels.gemm.packed.reference import packed_reference
from hfaccel.quantization.formats.compressed import is_compressed
from hfaccel.quantization.packed import read_packed
from tests.helpers.models import ON_GPU, TINY, speed_notes
from tests.helpers.pairs import (
    DEVICE,
    WITH_LOGITS,
    Pair,
    assert_same,
    build_model,
    check,
    check_scenario,
    generate,
    prompts,
)
from tests.quantization import fp8_hub
from tests.quantization.checkpoints import (
    FP8_KV,
    NVFP4,
    aligned,
    load,
    pack_experts,
    small_model,
    write_compressed,
)
from tests.quantization.test_packed_formats import HALF, is_packed, loaded_pair
from tests.quantization.test_packed_formats import launches as launches

WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
FEW_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
FP8_SHAPES = {
    "qwen3_moe": FEW_EXPERTS | {"num_experts": 2},
    "deepseek_v3": TINY["deepseek_v3"]
    | FEW_EXPERTS
    | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    | {"kv_lora_rank": 128, "q_lora_rank": 128, "qk_rope_head_dim": 16, "v_head_dim": 32},
    "ministral3": TINY["ministral3"] | {"head_dim": 32},
}
on_kernels = () if ON_GPU else pytest.mark.exhaustive


def logits_of(model, lengths):
    """Those along fixed tokens, in a call that returns no cache."""
    logits = []

    def follow(ids, scores):
        logits.append(scores.clone())
        return torch.zeros_like(scores).index_fill_(1, ids[0, -1:] + 1, 1)

    generate(
        model, **prompts(*lengths), logits_processor=[follow], max_new_tokens=6 if ON_GPU else 2
    )
    return torch.stack(logits)


def assert_fused(model, in_graphs=ON_GPU):
    report = hfaccel.report(model)
    assert (report.executor, report.cuda_graph) == ("fused", in_graphs), report


def check_rounds_as_stock(pair, unrounded, lengths):
    """Half precision moves a few inputs to the next code. Not rounding them would move them all."""
    stock, fast = (logits_of(model, lengths) for model in pair)
    assert (fast - stock).norm() < (logits_of(unrounded, lengths) - stock).norm()


# transformers' FP8. Two experts of two are chosen, so that rounding cannot change the choice.


def fp8_pair(folder, family, dtype):
    model = build_model(family, **FP8_SHAPES[family] | WIDE).to(dtype)
    fp8_hub.write(folder, model, is_static=family == "ministral3")
    options = {"experts_implementation": "eager"}
    return Pair(load(folder, **options), hfaccel.patch(aligned(load(folder, **options)))), model


@pytest.mark.parametrize("lengths", [(5,), (5, 3)], ids=str)
@pytest.mark.parametrize("family", [pytest.param(x, marks=on_kernels) for x in FP8_SHAPES])
def test_fp8_checkpoints_run_on_the_kernels(family, lengths, tmp_path, monkeypatch, launches):
    fp8_hub.install(monkeypatch)
    pair, unquantised = fp8_pair(tmp_path, family, HALF)
    check_rounds_as_stock(pair, unquantised, lengths)
    assert_fused(pair.fast)
    assert launches() and not speed_notes(hfaccel.report(pair.fast))


@pytest.mark.skipif(ON_GPU, reason="there, the kernels need half precision")
@pytest.mark.parametrize("family", ["qwen3_moe", "ministral3"])
def test_fp8_checkpoints_give_stocks_answer_in_fp32(family, tmp_path, monkeypatch):
    fp8_hub.install(monkeypatch)
    pair, _ = fp8_pair(tmp_path, family, torch.float32)
    check(pair, **prompts(5, 3), max_new_tokens=3)
    assert_fused(pair.fast)


@pytest.mark.filterwarnings("ignore:hfaccel is slow")
def test_fp8_experts_without_a_kernel_are_named(tmp_path, monkeypatch, graphs):
    fp8_hub.install(monkeypatch)
    monkeypatch.setattr(extraction, "prefers_own_forward", lambda *_: False)  # As on a GPU.
    pair, _ = fp8_pair(tmp_path, "qwen3_moe", torch.float32)
    for model in pair:
        model.model.layers[0].mlp.experts.limit = 1.0
    check(pair, **prompts(5, 3), max_new_tokens=2)
    notes = str(hfaccel.report(pair.fast).notes)
    assert "FP8 in blocks of [128, 128] with dynamic input scales, 128 by 128" in notes


@pytest.mark.parametrize("keeps_static_scale", [True, False])
def test_a_static_scale_is_used_only_if_the_hubs_kernel_uses_it(
    keeps_static_scale, tmp_path, monkeypatch
):
    fp8_hub.install(monkeypatch, keeps_static_scale)
    pair, _ = fp8_pair(tmp_path, "ministral3", torch.float32)
    layer = pair.stock.model.layers[0].mlp.down_proj
    x = 3 * torch.randn(5, 128).to(DEVICE)
    with torch.no_grad():
        torch.testing.assert_close(packed_reference(x, read_packed(layer), None), layer(x))


# compressed-tensors


@pytest.mark.parametrize("name", NVFP4)
def test_nvfp4_layers_are_the_librarys_bit_for_bit(name, tmp_path):
    stock = load(write_compressed(tmp_path, name, small_model(attention_bias=True).bfloat16()))
    weights = {x: read_packed(x) for x in stock.modules() if is_compressed(x)}
    stock(**prompts(1))  # This unpacks it.
    assert len(weights) == 7
    for module, weight in weights.items():
        x = torch.randn(50, module.in_features).to(DEVICE, torch.bfloat16)
        assert torch.equal(packed_reference(x, weight, module.bias), module(x))


@pytest.mark.parametrize("lengths", [(5,), (5, 3)], ids=str)
@pytest.mark.parametrize("name", NVFP4)
def test_nvfp4_is_fused_and_stays_packed(name, lengths, tmp_path):
    pair = loaded_pair(write_compressed(tmp_path, name, small_model().bfloat16()))
    check_rounds_as_stock(pair, small_model().bfloat16(), lengths)
    assert_fused(pair.fast)
    assert is_packed(pair.fast)


@pytest.mark.parametrize("options", [{}, {"kv_cache": "fp8"}, {"prefix_cache": "1MiB"}], ids=str)
def test_a_checkpoints_kv_scales_round_the_cache_as_on_stock(options, tmp_path, graphs):
    pair = loaded_pair(
        write_compressed(tmp_path, "w4a16", small_model(), kv_scheme=FP8_KV), **options
    )
    check(pair, **prompts(9, 4), max_new_tokens=6)
    assert_fused(pair.fast, in_graphs=True)
    for model in pair:
        rescale(model)
    check(pair, **prompts(9, 4), max_new_tokens=6)


def rescale(model):
    model.model.layers[0].self_attn.v_scale.data *= 0.3


def rescaled_by_a_callback(model):
    def processor(ids, scores):
        if ids.shape[1] == 11:
            rescale(model)
        return scores

    return generate(model, **prompts(9), **WITH_LOGITS, logits_processor=[processor]).logits


def rescaled_between_turns(model):
    first = generate(model, **prompts(9), **WITH_LOGITS, max_new_tokens=3)
    rescale(model)
    cache = first.past_key_values
    return generate(model, input_ids=first.sequences, past_key_values=cache, **WITH_LOGITS).logits


def without_the_librarys_hook(model):
    model.model.layers[0].self_attn._forward_pre_hooks.clear()
    return generate(model, **prompts(9), **WITH_LOGITS).logits


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize(
    "scenario", [rescaled_by_a_callback, rescaled_between_turns, without_the_librarys_hook]
)
def test_kv_scales_round_only_what_they_round_on_stock(scenario, tmp_path):
    pair = loaded_pair(write_compressed(tmp_path, "w4a16", small_model(), kv_scheme=FP8_KV))
    check_scenario(pair, scenario, may_fall_back=True)


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize(("name", "executor"), [("fp8-channel", "fused"), ("w8a8", "generic")])
def test_latents_that_are_rounded_give_stocks_logits_and_caches(name, executor, tmp_path):
    model = small_model(
        "deepseek_v3", **TINY["deepseek_v3"] | {"q_lora_rank": 32, "v_head_dim": 16}
    )
    others = ["lm_head", "re:.*(mlp|q_a|q_b|kv_a|o_proj).*"]
    pair = loaded_pair(write_compressed(tmp_path, name, model, ignore=others))

    def two_turns(first_model, second_model):
        first = generate(first_model, **prompts(25), **WITH_LOGITS, max_new_tokens=3)
        turn = {"input_ids": first.sequences, "past_key_values": first.past_key_values}
        return generate(second_model, **turn, **WITH_LOGITS).logits

    expected = two_turns(pair.stock, pair.stock)
    for models in (pair, pair[::-1], (pair.fast, pair.fast)):
        assert_same(two_turns(*models), expected)
    assert_same(*(logits_of(model, (9, 4)) for model in pair))
    assert hfaccel.report(pair.fast).executor == executor


@pytest.mark.filterwarnings("ignore:hfaccel")
def test_another_kv_scheme_runs_the_librarys_code(tmp_path, graphs):
    int8 = FP8_KV | {"type": "int"}
    pair = loaded_pair(write_compressed(tmp_path, "w4a16", small_model(), kv_scheme=int8))
    check(pair, **prompts(9, 4), max_new_tokens=6)
    assert "the checkpoint's scheme" in hfaccel.report(pair.fast).graph_obstacle
    assert hfaccel.report(pair.fast).executor == "generic"


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_checkpoint_with_4_bit_experts(family, tmp_path, graphs):
    sizes = {"intermediate_size": 32, "moe_intermediate_size": 32}
    write_compressed(tmp_path, "w4a16", small_model(family, **TINY[family] | sizes))
    pair = loaded_pair(pack_experts(tmp_path, "w4a16"))
    check(pair, **prompts(9, 4), max_new_tokens=6)
    assert_fused(pair.fast, in_graphs=True)


# gpt-oss


def test_gpt_oss_in_fp16_is_fused_though_its_norms_stay_in_fp32(tmp_path):
    exact = build_model("gpt_oss", **TINY["gpt_oss"] | {"num_local_experts": 2})
    exact.save_pretrained(tmp_path)
    stock, fast = (load(tmp_path, dtype=torch.float16) for _ in range(2))
    assert fast.model.norm.weight.dtype == torch.float32
    expected, *others = (logits_of(x, (9, 4)) for x in (exact, stock, hfaccel.patch(fast)))
    stock_error, own_error = ((x - expected).norm() for x in others)
    assert own_error < 1.5 * stock_error
    assert_fused(fast)
