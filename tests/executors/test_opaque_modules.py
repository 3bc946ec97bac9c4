"""Models that were loaded quantised, and other linears that hfaccel has to call."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import hfaccel
from hfaccel.bench.accuracy import logits_along
from hfaccel.engine import scheduler
from hfaccel.executors.fused.extraction.token_wise import PEFT_METHODS
from tests.helpers.models import ON_GPU, TINY
from tests.helpers.pairs import (
    DEVICE,
    Pair,
    add_lora,
    build_model,
    build_pair,
    check,
    prompts,
    rng_state,
)


def loaded_pair(folder, adapt=lambda model: model, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    stock, fast = (adapt(load(folder, device_map=DEVICE, **options)) for _ in range(2))
    return Pair(stock, hfaccel.patch(fast, prefix_cache="1MiB"))


@pytest.mark.parametrize("lora", [False, True], ids=["plain", "lora"])
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(bits, lora, tmp_path):
    pytest.importorskip("bitsandbytes")
    build_model(intermediate_size=128).save_pretrained(tmp_path)
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, **options)
    pair = loaded_pair(tmp_path, add_lora if lora else lambda x: x, quantization_config=config)
    if bits == 4:
        check(pair, **prompts(9, 4))
    else:  # Its outliers are chosen over a whole pass, padding included, so there is none.
        stock, fast = (model.generate(**prompts(9, 9), max_new_tokens=6) for model in pair)
        assert torch.equal(fast, stock)
    report = hfaccel.report(pair.fast)
    assert (report.accelerated, report.cuda_graph) == (True, ON_GPU and bits == 4)


def test_an_edit_of_bitsandbytes_scales_empties_the_prefix_cache(tmp_path):
    pytest.importorskip("bitsandbytes")
    build_model(intermediate_size=128).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    pair = loaded_pair(tmp_path, quantization_config=config)
    # On a CPU with AVX512-BF16, the first forward repacks the weights, which is an edit too.
    check(pair, **prompts(30))
    check(pair, **prompts(30))
    assert hfaccel.report(pair.fast).prefill_tokens == 1
    for model in pair:
        model.model.layers[0].self_attn.v_proj.weight.quant_state.absmax.data *= 2
    check(pair, **prompts(30))


@pytest.mark.parametrize("kind", ["int8-rows", "int8-groups", "fp8", "int4"])
@pytest.mark.parametrize("family", ["llama", "arctic"])
def test_torchao(kind, family, tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    hfaccel.register_models()
    groups = torchao.PerGroup(16)
    config = {
        "int8-rows": lambda: torchao.Int8WeightOnlyConfig(version=2, set_inductor_config=False),
        "int8-groups": lambda: torchao.Int8WeightOnlyConfig(
            version=2, granularity=groups, set_inductor_config=False
        ),
        "fp8": lambda: torchao.Float8WeightOnlyConfig(set_inductor_config=False),
        "int4": lambda: torchao.IntxWeightOnlyConfig(torch.int4, groups),
    }[kind]()
    build_model(family, **TINY.get(family, {})).save_pretrained(tmp_path)
    pair = loaded_pair(tmp_path, quantization_config=transformers.TorchAoConfig(config))
    check(pair, **prompts(9, 4))
    captured = kind in ("int8-rows", "fp8") or (kind, family) == ("int8-groups", "llama")
    assert hfaccel.report(pair.fast).cuda_graph == (ON_GPU and captured)


def write_packed(folder, method, backend=None):
    """A checkpoint of random 4-bit weights in groups of 32."""
    model, tensors = build_model(hidden_size=128, intermediate_size=256).cpu().half(), {}
    torch.manual_seed(0)
    for key, weight in model.state_dict().items():
        if "proj" not in key:
            tensors[key] = weight
            continue
        (outputs, inputs), name = weight.shape, key.removesuffix("weight")
        shape = (inputs // 8, outputs) if method == "gptq" else (inputs, outputs // 8)
        tensors[name + "qweight"] = torch.randint(-(2**31), 2**31, shape).int()
        tensors[name + "qzeros"] = torch.full((inputs // 32, outputs // 8), 0x77777777).int()
        tensors[name + "scales"] = torch.full((inputs // 32, outputs), 0.2 * inputs**-0.5).half()
        if method == "gptq":
            tensors[name + "g_idx"] = torch.arange(inputs).int() // 32
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    packing = {"quant_method": method, "bits": 4, "group_size": 32}
    packing |= {"sym": True, "desc_act": False} if method == "gptq" else {"version": "gemm"}
    if ON_GPU:  # Its default back ends there are CUDA extensions, built at first use.
        packing["backend"] = backend or ("gptq_triton" if method == "gptq" else "gemm_triton")
    settings = model.config.to_dict() | {"quantization_config": packing}
    (folder / "config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_packed_checkpoints(method, tmp_path):
    pytest.importorskip("gptqmodel")
    write_packed(tmp_path, method)
    pair = loaded_pair(tmp_path, dtype="float16")
    assert hasattr(pair.fast.model.layers[0].mlp.up_proj, "qweight")
    stock, fast = (model.generate(**prompts(9, 4), max_new_tokens=6) for model in pair)
    assert torch.equal(fast, stock)
    assert hfaccel.report(pair.fast).accelerated


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("nvcc"), reason="GPTQModel builds Marlin at first use")
@pytest.mark.parametrize(("method", "backend"), [("gptq", "gptq_marlin"), ("awq", "marlin")])
def test_gptqmodels_marlin_layers_run_in_graphs(method, backend, tmp_path):
    pytest.importorskip("gptqmodel")
    write_packed(tmp_path, method, backend)
    model, inputs = loaded_pair(tmp_path, dtype="bfloat16").fast, prompts(9, 4, 6)
    assert "Marlin" in type(model.model.layers[0].mlp.up_proj).__name__
    ids = model.generate(**inputs, max_new_tokens=12)
    report = hfaccel.report(model)
    assert (report.executor, report.cuda_graph) == ("fused", True)
    own, stock, _ = logits_along(model, inputs, ids)
    assert (own.float() - stock).norm() < 0.03 * stock.norm()


class Centred(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean((0, 1)))


def test_a_linear_that_mixes_rows_sees_all_the_tokens_of_an_unpadded_batch():
    pair = build_pair()
    for model in pair:
        model.model.layers[-1].mlp.down_proj.__class__ = Centred
    check(pair, **prompts(9, 9, 9), eos_token_id=list(range(3, 30)))


class Gated(torch.nn.Linear):
    strength = 1.0

    def forward(self, x):
        assert x.ndim == 3 and x.isfinite().all()  # It waits for the card, too.
        return self.strength * super().forward(x).tanh()


def test_an_unknown_linear_is_called_and_neither_captured_nor_remembered():
    pair = build_pair()
    hfaccel.patch(pair.fast, prefix_cache="1MiB")
    for strength in (1.0, 3.0):
        for model in pair:
            module = model.model.layers[0].self_attn.v_proj
            module.__class__, module.strength = Gated, strength
        check(pair, **prompts(9, 9))
        report = hfaccel.report(pair.fast)
        assert (report.cuda_graph, report.prefill_tokens) == (False, 18)


class SteersTheLastToken(torch.nn.Linear):
    def forward(self, x):
        self.shapes.append(x.shape)
        output = super().forward(x)
        output[:, -1] += output.mean(0)[0]
        return output


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ((40, 40), {}),
        ((9,), {"do_sample": True, "num_return_sequences": 3}),
        ((9, 9), {"num_beams": 2}),
        ((30,), {"prompt_lookup_num_tokens": 3}),
        ((9, 4), {}),
        ((9,), {"use_cache": False}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_an_unknown_linear_gets_stocks_shapes(lengths, options, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 16)
    pair = build_pair()
    modules = [model.model.layers[-1].mlp.gate_proj for model in pair]
    for module in modules:
        module.__class__, module.shapes = SteersTheLastToken, []
    falls_back = len(set(lengths)) > 1 or "use_cache" in options
    check(pair, **prompts(*lengths), **options, may_fall_back=falls_back)
    assert modules[0].shapes == modules[1].shapes


PEFT_OPTIONS = {
    "lora": {"use_dora": True},
    "adalora": {"total_step": 1},
    "ia3": {"feedforward_modules": ["down_proj"]},
    "oft": {"oft_block_size": 4},
    "vblora": {"vector_length": 16},
    "fourierft": {"n_frequency": 50},
    "c3a": {"block_size": 16},
    "road": {"group_size": 16},
    "miss": {"r": 4},
    "randlora": {"r": 4},
    "shira": {"r": 4},
    "lily": {"r": 4, "num_B": 2},
}


def fresh_adapter(method, **options):
    """Add an adapter to a model in eval mode. PEFT leaves its new modules in train mode."""
    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method.upper())]
    options = {"target_modules": ["q_proj", "down_proj"]} | PEFT_OPTIONS.get(method, {}) | options
    torch.manual_seed(0)
    model = peft.get_peft_model(build_model(), config_class(task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("method", [*PEFT_METHODS, "lily"])
@pytest.mark.filterwarnings("ignore")
def test_peft_methods_get_packed_tokens_only_if_those_make_no_difference(method):
    pair = Pair(fresh_adapter(method).eval(), hfaccel.patch(fresh_adapter(method).eval()))
    check(pair, **prompts(9, 4), max_new_tokens=3, may_fall_back=method == "lily")
    check(pair, **prompts(9, 9), max_new_tokens=3)


def check_fresh(method, **options):
    pair = Pair(fresh_adapter(method, **options), hfaccel.patch(fresh_adapter(method, **options)))
    check(pair, **prompts(9, 4), max_new_tokens=3, do_sample=True)
    return pair, hfaccel.report(pair.fast)


def quick_only(methods, *quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.exhaustive) for x in methods]


@pytest.mark.parametrize("method", quick_only(PEFT_METHODS, "ia3", "oft", "vera", "loha"))
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_in_train_mode_is_fused_unless_it_draws_random_numbers(method):
    pair, report = check_fresh(method)
    before = rng_state()
    pair.stock(**prompts(3))
    draws = not torch.equal(rng_state(), before)
    assert draws == (method in ("loha", "lokr"))
    assert report.executor == ("generic" if draws else "fused")
    assert not draws or "random number" in report.notes[0]


DROPOUTS = {
    **{x: f"{x}_dropout" for x in ("lora", "boft", "vera", "vblora", "randlora", "miss")},
    "adalora": "lora_dropout",
    "loha": "rank_dropout",
    "lokr": "module_dropout",
}


@pytest.mark.parametrize("method", quick_only(DROPOUTS, "vera", "boft"))
@pytest.mark.filterwarnings("ignore")
def test_an_adapters_dropout_is_declined_while_the_adapter_runs(method):
    pair, report = check_fresh(method, **{DROPOUTS[method]: 0.3})
    assert report.executor == "generic" and "model.eval()" in report.notes[0]
    with pair.stock.disable_adapter(), pair.fast.disable_adapter():
        check(pair, **prompts(9, 4), max_new_tokens=3, do_sample=True)
    assert hfaccel.report(pair.fast).executor == "fused"
