"""`hfaccel.quantize`, and Arctic's quantised checkpoints."""

import copy
import json
import re
import weakref
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import hfaccel
from hfaccel.kernels.gemm import weights as matrices
from hfaccel.kernels.gemm.deepspeed_fp import decode_reference, encode
from hfaccel.kernels.layer_ops import LayerOps
from hfaccel.models import ArcticForCausalLM, DeepSpeedFPConfig, LlamaGenForImageGeneration
from hfaccel.quantization import scaled
from tests.helpers.models import TINY, assert_on_graphs, needs_torchao, same_state
from tests.helpers.pairs import DEVICE, Pair, add_lora, build_model, check, generate, prompts

SCALED = [pytest.param(name, marks=needs_torchao) for name in ("fp8", "int8")]
DEEPSPEED = ["deepspeed-fp8", "deepspeed-fp6"]
each_scaled = pytest.mark.parametrize("name", SCALED)
CASES = [
    *(
        pytest.param(family, name, marks=needs_torchao)
        for family in ("llama", "qwen2", "mixtral", "arctic")
        for name in ("fp8", "int8")
    ),
    *((family, name) for family in ("mixtral", "qwen3_moe", "arctic") for name in DEEPSPEED),
]


def tiny(family, **overrides):
    return build_model(family, **TINY.get(family, {}) | overrides)


def logits(model):
    with torch.no_grad():
        return model(**prompts(12)).logits


def stored_bytes(model):
    parts = (getattr(weight, "qdata", weight) for weight in model.model.layers.parameters())
    return sum(part.nbytes for part in parts)


@pytest.mark.parametrize(("family", "name"), CASES)
def test_patched_gives_what_unpatched_gives_from_fewer_bytes(family, name):
    original = tiny(family)
    pair = Pair(*(hfaccel.quantize(x, name) for x in (tiny(family), hfaccel.patch(tiny(family)))))
    check(pair, **prompts(9))
    check(pair, **prompts(70, 4), do_sample=True)
    assert_on_graphs(pair.fast)
    assert stored_bytes(pair.fast) < (0.6 if name in DEEPSPEED else 0.3) * stored_bytes(original)
    # The median, since a token may be routed elsewhere.
    error = (logits(pair.stock) - logits(original)).abs().median() / logits(original).std()
    assert 0 < error < (0.03 if name == "int8" else 0.2)


@needs_torchao
@pytest.mark.parametrize("family", [x for x in TINY if x != "gpt_oss"])
def test_no_familys_large_matrices_are_left_out(family):
    layers = hfaccel.quantize(tiny(family), "int8").model.layers
    left = [key for key, x in layers.named_parameters() if x.ndim > 1 and not scaled.is_torchao(x)]
    kept = r"gate\.|router|in_proj_(a|b|ba)\.|conv1d|kv_b_proj|per_layer_"
    assert [key for key in left if not re.search(kept, key)] == []


@pytest.mark.parametrize(("family", "name"), CASES)
def test_saves_and_loads(family, name, tmp_path):
    hfaccel.register_models()
    tiny(family, tie_word_embeddings=family == "qwen2").save_pretrained(tmp_path / "plain")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", device_map=DEVICE)
    hfaccel.quantize(model, name).save_pretrained(tmp_path / "small", max_shard_size="40KB")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "small", device_map=DEVICE)
    assert torch.equal(logits(loaded), logits(model))
    assert stored_bytes(loaded) == stored_bytes(model)
    check(Pair(copy.deepcopy(model), hfaccel.patch(loaded)), **prompts(9, 4))
    with pytest.raises(ValueError, match="already quantised"):
        hfaccel.quantize(loaded, name)


@each_scaled
def test_the_quantisers_code_is_not_taken_for_the_users(name, graphs):
    pair = Pair(*(hfaccel.quantize(build_model(), name) for _ in range(2)))
    hfaccel.patch(pair.fast, executor="generic")
    check(pair, **prompts(9, 4), logits_processor=[lambda ids, scores: scores])
    assert hfaccel.report(pair.fast).cuda_graph, hfaccel.report(pair.fast)


@each_scaled
@pytest.mark.parametrize("order", ["before", "after"])
def test_with_lora_a_prefix_cache_and_graphs(name, order):
    def build():
        if order == "before":
            return hfaccel.quantize(add_lora(build_model()), name)
        return add_lora(hfaccel.quantize(build_model(), name))

    pair = Pair(build(), hfaccel.patch(build(), prefix_cache="1MiB"))
    check(pair, **prompts(70, 4))
    assert hfaccel.report(pair.fast).prefill_tokens == 2
    assert_on_graphs(pair.fast)


@each_scaled
def test_old_weights_go_one_at_a_time(name, monkeypatch):
    from hfaccel.quantization import scaled

    model, convert, alive = build_model(), scaled.scaled_tensor, []
    old = [weakref.ref(x) for key, x in model.named_parameters() if "proj" in key]

    def counting(*args):
        alive.append(sum(weight() is not None for weight in old))
        return convert(*args)

    monkeypatch.setattr(scaled, "scaled_tensor", counting)
    hfaccel.quantize(model, name)
    assert alive == list(range(14, 0, -1))


@pytest.mark.parametrize(
    ("family", "name"), [pytest.param("qwen3_moe", "fp8", marks=needs_torchao), CASES[-1]]
)
def test_half_precision_models_round_trip(family, name, tmp_path):
    model = hfaccel.quantize(tiny(family).bfloat16(), name)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, device_map=DEVICE)
    loaded.model.rotary_emb.bfloat16()
    assert loaded.dtype == torch.bfloat16 and torch.equal(logits(loaded), logits(model))
    generate(hfaccel.patch(loaded), **prompts(9, 4))
    assert_on_graphs(loaded)


@each_scaled
def test_llamagen(name):
    folder = Path(__file__).parents[1] / "golden" / "llamagen-c2i"
    model = hfaccel.quantize(LlamaGenForImageGeneration.from_pretrained(folder).to(DEVICE), name)
    options = {"class_ids": torch.tensor([1, 2], device=DEVICE), "do_sample": False}
    expected = model.generate(**options)
    assert torch.equal(hfaccel.patch(model, strict=True).generate(**options), expected)


@needs_torchao
def test_one_experts_misaligned_scales_keep_all_from_the_packed_kernels(monkeypatch):
    model = hfaccel.patch(hfaccel.quantize(build_model("arctic", **TINY["arctic"]), "fp8"))
    are_aligned, add_experts = [], LayerOps.add_experts

    def note(ops, residual, x, experts, *args):
        are_aligned.append(experts.aligned)
        return add_experts(ops, residual, x, experts, *args)

    monkeypatch.setattr(LayerOps, "add_experts", note)
    expected = generate(model, **prompts(9))
    assert all(are_aligned)
    weight = next(x for name, x in model.named_parameters() if ".experts.1.w2" in name)
    weight.scale = torch.cat([weight.scale[:1], weight.scale])[1:]
    assert torch.equal(generate(model, **prompts(9)), expected)
    assert not all(are_aligned)


def test_a_mis_shaped_expert_is_not_quantised_silently(tmp_path):
    model = tiny("arctic")
    model.model.layers[1].block_sparse_moe.experts[3].w1 = torch.nn.Linear(48, 64, bias=False)
    model.save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match="expert|conversion"):
        ArcticForCausalLM.from_pretrained(tmp_path, quantization_config="deepspeed-fp8")


@each_scaled
def test_a_row_of_zeros_stays_zero(name):
    model = build_model()
    model.model.layers[0].mlp.up_proj.weight.data[3] = 0
    weight = hfaccel.quantize(model, name).model.layers[0].mlp.up_proj.weight.dequantize()
    assert weight.isfinite().all() and not weight[3].any()


@pytest.mark.parametrize("family", ["mixtral", "arctic"])
def test_only_chosen_experts_are_decoded(family, monkeypatch):
    model, decoded = hfaccel.quantize(tiny(family), "deepspeed-fp8"), []

    def counting(groups, bits):
        decoded.append(len(groups))
        return decode_reference(groups, bits)

    monkeypatch.setattr(matrices, "decode_reference", counting)
    generate(model, **prompts(1), max_new_tokens=1)
    assert decoded == [48 * 64 // 512] * (2 * 2 * 3)  # Layers, chosen experts, matrices.


@pytest.mark.parametrize(
    ("family", "name", "message"),
    [("llama", "fp4", "'fp4' is not a weight format"), ("llama", "deepspeed-fp8", "has none")],
)
def test_refusals_leave_the_model_as_it_was(family, name, message):
    model = tiny(family)
    with pytest.raises(ValueError, match=message):
        hfaccel.quantize(model, name)
    assert same_state(model, tiny(family))
    assert not hasattr(model.config, "quantization_config")


@needs_torchao
def test_no_room_for_the_largest_weight_changes_nothing(monkeypatch):
    model, scaled_tensor = build_model(), scaled.scaled_tensor
    before, room = copy.deepcopy(model), model.model.layers[0].self_attn.q_proj.weight.numel()

    def within_room(weight, *args):
        if weight.numel() > room:
            raise torch.OutOfMemoryError
        return scaled_tensor(weight, *args)

    monkeypatch.setattr(scaled, "scaled_tensor", within_room)
    with pytest.raises(torch.OutOfMemoryError):
        hfaccel.quantize(model, "fp8")
    assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
    assert same_state(model, before)


def test_an_offloaded_layer_is_noticed_before_any_weight_changes():
    model = build_model()
    model.model.layers[1].to("meta")
    with pytest.raises(ValueError, match="layers.1.* is offloaded"):
        hfaccel.quantize(model, "fp8")
    assert same_state(model.model.layers[0], build_model().model.layers[0])


@pytest.mark.parametrize("family", ["arctic", "mixtral"])
@pytest.mark.parametrize("bits", [8, 6])
def test_quantised_while_loading(family, bits, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path)
    shorthand = "deepspeed-fp8" if bits == 8 else {"bits": bits}
    config = shorthand if family == "arctic" else DeepSpeedFPConfig(bits)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=config, device_map=DEVICE)
    assert same_state(loaded, hfaccel.quantize(model, f"deepspeed-fp{bits}"))
    check(Pair(model, hfaccel.patch(loaded)), **prompts(9, 4))


def write_ranks(folder, bits, ranks):
    """Split a tiny Arctic by rank. Returns it, with the values that the files now hold."""
    model = tiny("arctic", moe_layer_frequency=2).cpu().requires_grad_(False)
    shards = [{} for _ in range(ranks)]

    def packed(*views):
        groups = encode(torch.cat([view.flatten() for view in views]).view(-1, 64), bits)
        values = decode_reference(groups, bits).flatten().split([x.numel() for x in views])
        rounded.extend(zip(views, values, strict=True))
        return groups.view(torch.int8)

    rounded = []
    for rank, shard in enumerate(shards):

        def own(module, dim=0, count=ranks, rank=rank):
            return module.weight.chunk(count, dim)[rank * count // ranks]

        for key, weight in model.state_dict().items():
            if "norm" in key:
                shard[key] = weight
            elif "layers" not in key:
                shard[key] = torch.cat([weight, torch.zeros(27, 64)]).chunk(ranks)[rank]
        for index, layer in enumerate(model.model.layers):
            attention, block, tensors = layer.self_attn, layer.block_sparse_moe, {}
            copies = [own(x, count=2) for x in (attention.k_proj, attention.v_proj)]
            tensors["self_attn.qkv_proj.weight"] = packed(own(attention.q_proj), *copies)
            tensors["self_attn.o_proj.weight"] = packed(own(attention.o_proj, 1))
            name = "residual_mlp" if index else "block_sparse_moe.mlp"
            mlp = layer.get_submodule(name)
            tensors[f"{name}.w13.weight"] = torch.cat([own(mlp.w1), own(mlp.w3)])
            tensors[f"{name}.w2.weight"] = own(mlp.w2, 1)
            if index:
                tensors["block_sparse_moe.gate.weight"] = packed(block.gate.weight)
                halves = (own(w) for expert in block.experts for w in (expert.w1, expert.w3))
                tensors["block_sparse_moe.ws"] = packed(*halves)
                tensors["block_sparse_moe.w2s"] = packed(*(own(x.w2, 1) for x in block.experts))
            shard |= {f"model.layers.{index}.{key}": x for key, x in tensors.items()}
        for part in range(2):
            tensors = {key: shard[key].contiguous() for key in list(shard)[part::2]}
            save_file(tensors, folder / f"model-rank-{rank}-part-{part}.safetensors")
    for view, values in rounded:
        view.copy_(values.view(view.shape))
    model.config.save_pretrained(folder)
    settings = json.dumps({"bits": bits, "group_size": 64})
    (folder / "quant_config.json").write_text(settings, encoding="utf-8-sig")
    return model.to(DEVICE)


@pytest.mark.parametrize(("bits", "ranks"), [(8, 2), (6, 4)])
def test_rank_shards_load_bit_for_bit_and_save_as_one_model(bits, ranks, tmp_path):
    expected = write_ranks(tmp_path, bits, ranks)
    hfaccel.register_models()
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32", device_map=DEVICE)
    assert torch.equal(logits(model), logits(expected))
    assert model.model.layers[1].block_sparse_moe.experts[7].w2.weight.dtype == torch.uint8
    check(Pair(expected, hfaccel.patch(model)), **prompts(9, 4))
    model.save_pretrained(tmp_path / "joined")
    assert same_state(ArcticForCausalLM.from_pretrained(tmp_path / "joined").to(DEVICE), model)


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("*rank-0-*", "shard of rank 0 of 4"),
        ("*rank-3-*", "shard of rank 3 of 4"),
        ("*rank-2-part-1*", "shard of rank 2"),
        ("*part-1*", "lacks"),
        ("quant_config.json", "quant_config.json"),
    ],
)
def test_a_missing_file_is_named(removed, message, tmp_path):
    write_ranks(tmp_path, 8, 4)
    for file in tmp_path.glob(removed):
        file.unlink()
    with pytest.raises(ValueError, match=message):
        ArcticForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("bits", [8, 6])
def test_snowflakes_own_argument(bits, tmp_path):
    hfaccel.register_models()
    (model := tiny("arctic")).save_pretrained(tmp_path)
    # The fields of deepspeed.linear.QuantizationConfig.
    config = SimpleNamespace(q_bits=bits, mantissa_bits=3, group_size=512)
    load = partial(AutoModelForCausalLM.from_pretrained, tmp_path, device_map=DEVICE)
    loaded = load(ds_quantization_config=config)
    assert same_state(loaded, hfaccel.quantize(model, f"deepspeed-fp{bits}"))
    with pytest.raises(ValueError, match="not both"):
        load(ds_quantization_config=config, quantization_config="deepspeed-fp8")
    with pytest.raises(ValueError, match="mantissa_bits is 2"):
        load(ds_quantization_config={"q_bits": 8, "mantissa_bits": 2})
