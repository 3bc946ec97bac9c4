"""Arctic and Solar against golden outputs and their formulas, and the options of all MoEs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import hfaccel
from hfaccel.models import ArcticConfig, ArcticForCausalLM, SolarConfig, SolarForCausalLM
from tests.helpers.models import TINY, assert_on_graphs, ids_of, same_state
from tests.helpers.pairs import DEVICE, WITH_LOGITS, build_model, build_pair, check, prompts

GOLDEN = Path(__file__).parents[1] / "golden"
CLASSES = {"arctic": ArcticForCausalLM, "solar": SolarForCausalLM}
each_model = pytest.mark.parametrize("name", CLASSES)
CLOSE = {"atol": 1e-4, "rtol": 0}


@each_model
@pytest.mark.parametrize("patched", [False, True], ids=["unpatched", "patched"])
@torch.no_grad()
def test_golden_outputs(name, patched):
    model = CLASSES[name].from_pretrained(GOLDEN / name).to(DEVICE)
    golden = load_file(GOLDEN / name / "expected.safetensors", str(DEVICE))
    if patched:
        hfaccel.patch(model, strict=True)
    model.generation_config.eos_token_id = None
    ids, options = golden["input_ids"], {"max_new_tokens": 14, **WITH_LOGITS}
    torch.testing.assert_close(model(ids).logits, golden["logits"], **CLOSE)
    output = model.generate(ids, **options)
    assert torch.equal(output.sequences[:, 21:], golden["greedy_tokens"])
    torch.testing.assert_close(torch.stack(output.logits, 1), golden["greedy_logits"], **CLOSE)
    padded = {key: golden[f"padded_{key}"] for key in ("input_ids", "attention_mask")}
    output = model.generate(**padded, **options)
    assert torch.equal(output.sequences[:, 21:], golden["padded_greedy_tokens"])
    assert hfaccel.report(model).accelerated == patched


@each_model
def test_auto_classes_load_and_shards_keep_the_published_keys(name, tmp_path):
    hfaccel.register_models()
    hfaccel.register_models()
    source = shutil.copytree(GOLDEN / name, tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}
    (source / "config.json").write_text(json.dumps(config))
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert type(model) is CLASSES[name]

    hfaccel.patch(model).save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    shards = [load_file(shard) for shard in (tmp_path / "saved").glob("*.safetensors")]
    saved = {key: value for shard in shards for key, value in shard.items()}
    assert len(shards) > 1
    torch.testing.assert_close(saved, load_file(source / "model.safetensors"), atol=0, rtol=0)
    again, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), ids_of(30)
    torch.testing.assert_close(again(ids.cpu()).logits, model(ids.cpu()).logits)


@pytest.mark.parametrize("fault", ["missing", "mis-shaped", "mis-shaped but ignored"])
def test_a_bad_expert_never_loads_silently(fault, tmp_path):
    key = "model.layers.1.block_sparse_moe.experts.5.w2.weight"
    weights = load_file(GOLDEN / "arctic" / "model.safetensors")
    expert = weights.pop(key)
    bad = {} if fault == "missing" else {key: expert[:, :-1].contiguous()}
    save_file(weights | bad, tmp_path / "model.safetensors")
    shutil.copy(GOLDEN / "arctic" / "config.json", tmp_path)
    with pytest.raises(ValueError, match=key):
        ArcticForCausalLM.from_pretrained(tmp_path, ignore_mismatched_sizes="ignored" in fault)


@pytest.mark.parametrize(
    ("config", "fields", "named"),
    [
        (ArcticConfig, {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        (ArcticConfig, {"moe_layer_frequency": 0}, "moe_layer_frequency"),
        (SolarConfig, {"bskcn_3": [0]}, "bskcn_3"),
        (SolarConfig, {"bskcn_2": []}, "bskcn_4"),
        (SolarConfig, {"bskcn_tv": [0.5]}, "bskcn_tv"),
    ],
)
def test_impossible_fields_are_named(config, fields, named):
    with pytest.raises(ValueError, match=named):
        config(**fields)
    with pytest.raises(ValueError, match=named):
        CLASSES[config.model_type].from_pretrained(GOLDEN / config.model_type, **fields)


def test_defaults():
    solar, arctic = SolarConfig(bskcn_1=None, bskcn_4=[], bias=True), ArcticConfig()
    assert (solar.bskcn_1, solar.bskcn_4, solar.sliding_window) == ([12, 20, 32, 44], [], 2047)
    assert (solar.attention_bias, solar.num_key_value_heads) == (True, 32)
    assert [x.rope_parameters["rope_theta"] for x in (solar, arctic)] == [1e4, 1e6]


def logits_by_formula(model, ids):
    """Both families, from the state dict alone, for one unpadded row."""
    config, weights = model.config, model.state_dict()
    position, size = torch.arange(len(ids), device=DEVICE), config.head_dim
    rope = config.rope_parameters
    rates = rope["rope_theta"] ** (-torch.arange(0, size, 2, device=DEVICE) / size)
    angle = (position[:, None] / rope.get("factor", 1) * rates)[:, None]
    back = position[:, None] - position
    hidden = (back < 0) | (back >= (config.sliding_window or len(ids)))

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.rms_norm_eps)

    def ffn(x, name, parts=("w1", "w3", "w2")):
        gate, up, down = (f"{name}.{part}" for part in parts)
        return linear(F.silu(linear(x, gate)) * linear(x, up), down)

    def rotate(x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1)

    def attention(x, name):
        q, k, v = (linear(x, f"{name}.{part}_proj").view(len(x), -1, size) for part in "qkv")
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
        scores = torch.einsum("ihd,jhd->hij", rotate(q), rotate(k)) / size**0.5
        mixed = torch.einsum("hij,jhd->ihd", scores.masked_fill(hidden, -1e9).softmax(-1), v)
        return linear(mixed.flatten(1), f"{name}.o_proj")

    def moe(x, name):
        p, k = linear(x, f"{name}.gate").softmax(-1), config.num_experts_per_tok
        p = p * (p >= p.topk(k).values[:, -1:])
        p = p / p.sum(-1, keepdim=True) if k > 1 else p
        return sum(p[:, e, None] * ffn(x, f"{name}.experts.{e}") for e in range(p.shape[1]))

    x, s1, s2 = weights["model.embed_tokens.weight"][ids], None, None
    for i in range(config.num_hidden_layers):
        at = f"model.layers.{i}"
        if config.model_type == "solar":
            t = config.bskcn_tv[0 if model.training else 1]
            s1, s2 = x if i in config.bskcn_1 else s1, x if i in config.bskcn_2 else s2
            x = t * s1 + (1 - t) * x if i in config.bskcn_3 else x
            x = t * s2 + (1 - t) * x if i in config.bskcn_4 else x
        a = x + attention(norm(x, f"{at}.input_layernorm"), f"{at}.self_attn")
        before, after = (norm(part, f"{at}.post_attention_layernorm") for part in (x, a))
        if config.model_type == "solar":
            x = a + ffn(after, f"{at}.mlp", ("gate_proj", "up_proj", "down_proj"))
        elif (i + 1) % config.moe_layer_frequency:
            x = a + ffn(after, f"{at}.block_sparse_moe.mlp")
        elif config.parallel_attn_mlp_res:
            residual = ffn(norm(a, f"{at}.residual_layernorm"), f"{at}.residual_mlp")
            x = a + residual + moe(before, f"{at}.block_sparse_moe")
        else:
            x = a + moe(after, f"{at}.block_sparse_moe")
    return linear(norm(x, "model.norm"), "lm_head") * getattr(config, "logit_scale", 1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("arctic", {"num_experts_per_tok": 1, "moe_layer_frequency": 2}),
        ("arctic", {"parallel_attn_mlp_res": False, "use_residual": True, "sliding_window": 7}),
        ("solar", {"attention_bias": True, "mlp_bias": True, "sliding_window": 7}),
        ("solar", {"logit_scale": 0.25, "tie_word_embeddings": True, "head_dim": 8}),
        ("solar", {"rope_scaling": {"type": "linear", "factor": 4.0}, "sliding_window": None}),
    ],
    ids=["top1-dense", "serial", "biases-window", "scale-tied", "rope-scaling"],
)
def test_options_follow_the_formulas_in_both_modes(name, options):
    pair, ids = build_pair(name, **TINY[name] | options), ids_of(20)
    for training in (False, True, False):
        for model in pair:
            model.train(training)
        expected, output = logits_by_formula(pair.stock, ids[0]), pair.stock(ids, labels=ids)
        torch.testing.assert_close(output.logits[0], expected, **CLOSE)
        torch.testing.assert_close(output.loss, F.cross_entropy(expected[:-1], ids[0, 1:]))
        check(pair, **prompts(20, 5))
        assert_on_graphs(pair.fast)


def test_solar_gradients_survive_checkpointing():
    gradients, ids = [], ids_of(12)
    for checkpointing in (False, True):
        model = build_model("solar", **TINY["solar"]).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        model(ids, labels=ids, use_cache=False).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"num_experts": 128, "num_experts_per_tok": 8}),
        ("mixtral", {"num_experts_per_tok": 1}),
    ],
    ids=["renormalised-dense", "128-experts", "top1"],
)
def test_transformers_own_mixtures(name, options):
    pair = build_pair(name, **TINY[name] | options)
    check(pair, **prompts(20, 5, 9))
    for model in pair:
        model.register_forward_hook(lambda *args: None)
    check(pair, **prompts(20))


@pytest.mark.parametrize("has_residual", [True, False])
def test_a_config_that_disagrees_with_the_residual_mlp_weights_is_refused(has_residual, tmp_path):
    model = build_model("arctic", **TINY["arctic"] | {"parallel_attn_mlp_res": has_residual})
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["parallel_attn_mlp_res"]
    config["use_residual" if has_residual else "parallel_attn_mlp_res"] = True
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"parallel_attn_mlp_res={has_residual}"):
        ArcticForCausalLM.from_pretrained(tmp_path)
    loaded = ArcticForCausalLM.from_pretrained(tmp_path, parallel_attn_mlp_res=has_residual)
    assert same_state(loaded.to(DEVICE), model)
