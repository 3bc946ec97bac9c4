"""Two layers with popular checkpoints' own widths and heads, and fewer experts and words."""

import pytest
import torch
import transformers

import hfaccel
from hfaccel.bench.accuracy import logits_along
from tests.helpers.cards import has_fast_dot
from tests.helpers.models import speed_notes
from tests.helpers.pairs import DEVICE, prompts

_GEMMA_26B = {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 16,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
# The config classes' defaults are those of Ministral 3 8B, GLM-4.5-Air and GLM-4.7-Flash.
SIZES = {
    "ministral3": {},
    "glm4_moe": {"head_dim": 128, "attention_bias": True, "n_routed_experts": 16},
    "glm4_moe_lite": {"n_routed_experts": 16},
    "gemma4_text": _GEMMA_26B,
}


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", SIZES)
def test_bf16_is_as_accurate_as_stock(model_type):
    small = {"num_hidden_layers": 2, "vocab_size": 1024, "pad_token_id": 0, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **SIZES[model_type] | small)
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for inputs in (prompts(200), prompts(150, 9, 70)):
        ids = hfaccel.patch(model).generate(**inputs, max_new_tokens=16)
        report = hfaccel.report(model)
        assert (report.executor, report.cuda_graph) == ("fused", True)
        assert len(speed_notes(report)) == (not has_fast_dot())  # On Turing, one suggests fp16.
        logits = logits_along(model, inputs, ids)
        # The median token's, since rounding gives a few tokens other experts.
        own, stock = ((x - logits.exact).abs().mean(2).median() for x in logits[:2])
        assert own < 1.5 * stock
