"""What the leading families have beyond the contract, and what they leave to other paths."""

import pytest
import torch
import transformers

import hfaccel
from hfaccel.patches.call.fused.restart import restarts_whole
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import TINY, speed_notes
from tests.helpers.pairs import Pair, build_pair, check, generate, prompts

pytestmark = with_and_without_graphs


def pair_of(family, **overrides):
    return build_pair(family, **TINY[family] | overrides)


@pytest.mark.core
@pytest.mark.parametrize("length", [20, 31, 40])
def test_phi3_passing_its_original_context_length(length):
    factors = {"short_factor": [1.0] * 6, "long_factor": [3.0] * 6}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75, **factors}
    pair = pair_of("phi3", original_max_position_embeddings=32, rope_parameters=rope)
    check(pair, **prompts(length, 9), max_new_tokens=16)
    is_fused = length > 32 or restarts_whole(pair.fast)
    assert hfaccel.report(pair.fast).executor == ("fused" if is_fused else "generic")
    assert is_fused or not transformers.__version__.startswith("5.27")


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("gemma2", {"hidden_activation": "relu"}, "activation"),
        ("gemma3", {"use_bidirectional_attention": True}, "not causal"),
        ("granite4", {"num_local_experts": 4}, "experts"),
        ("granite4", {"position_embedding_type": "nope"}, "without RoPE"),
        (
            "granite4",
            {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_head": 32}
            | {"mamba_d_state": 8, "mamba_chunk_size": 8},
            "Mamba layers",
        ),
    ],
)
def test_an_option_that_is_not_covered_goes_to_the_generic_executor(family, overrides, cause):
    pair = pair_of(family, **overrides)
    check(pair, **prompts(9, 4))
    report = hfaccel.report(pair.fast)
    assert report.executor == "generic" and cause in report.notes[0]


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_5"])
def test_the_prefix_cache_is_used(family):
    pair = pair_of(family)
    hfaccel.patch(pair.fast, prefix_cache="4MiB")
    check(pair, **prompts(70))
    report = hfaccel.report(pair.fast)
    assert report.prefill_tokens == (6 if family == "qwen3_5" else 1) and not speed_notes(report)


@pytest.mark.parametrize("family", ["gemma4", "olmo2", "phi3", "qwen3_5", "deepseek_v3"])
def test_lora_on_every_linear(family):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        linears = [x for x, y in model.model.named_modules() if type(y) is torch.nn.Linear]
        config = peft.LoraConfig(r=4, target_modules=linears, init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    pair = Pair(*map(adapted, pair_of(family)))
    check(pair, **prompts(9, 4))
    assert hfaccel.report(pair.fast).executor == "fused"


@pytest.mark.parametrize("family", ["gemma4", "olmo2", "qwen3_5"])
def test_fp8_kv_halves_the_blocks_and_stays_close(family):
    pair, options = pair_of(family), {"return_dict_in_generate": True, "output_logits": True}
    exact = generate(pair.fast, **prompts(70), **options, max_new_tokens=1).logits[0]
    full_bytes = hfaccel.report(pair.fast).peak_kv_bytes
    hfaccel.patch(pair.fast, kv_cache="fp8")
    rounded = generate(pair.fast, **prompts(70), **options, max_new_tokens=1).logits[0]
    assert 0 < (rounded - exact).norm() < 0.3 * exact.norm()
    assert hfaccel.report(pair.fast).peak_kv_bytes < full_bytes / 2


def test_gemmas_router_scales_its_input_and_not_its_bias():
    pair = pair_of("gemma4_moe")
    for model in pair:
        router = model.model.layers[0].router.proj
        router.bias = torch.nn.Parameter(torch.linspace(-2, 2, 8).to(router.weight))
    check(pair, **prompts(9, 4))
    assert hfaccel.report(pair.fast).executor == "fused"
