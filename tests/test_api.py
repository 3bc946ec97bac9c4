"""The four public functions, falling back, and bad input."""

import copy
import functools
import pickle
import subprocess
import sys
import warnings
from collections.abc import Mapping

import pytest
import torch
import transformers
from model_tools import ON_GPU, TINY, ids_of
from test_dropin import (
    DEVICE,
    TIMEOUT_S,
    VOCAB_SIZE,
    Pair,
    build_model,
    build_pair,
    check,
    generate,
    in_thread,
    new_tokens,
    pair,  # noqa: F401
    prompts,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama
from transformers.models.mistral import modeling_mistral

import hfaccel


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2))


@pytest.mark.parametrize("function", [hfaccel.patch, hfaccel.unpatch, hfaccel.report])
@pytest.mark.parametrize("thing", ["a name", None, torch.nn.Linear(1, 1)], ids=type)
def test_only_transformers_models_are_accepted(function, thing):
    with pytest.raises(TypeError, match=f"transformers model, not {type(thing).__name__}"):
        function(thing)


def test_unsupported_architecture_warns_and_keeps_working():
    with pytest.warns(UserWarning, match="GPT2LMHeadModel.*Llama.*Mistral"):
        model = hfaccel.patch(gpt2())
    assert model.generate(torch.tensor([[1]]), max_new_tokens=2).shape == (1, 3)
    assert "not a supported architecture" in hfaccel.report(model).reason
    with pytest.raises(NotImplementedError, match="Llama"):
        hfaccel.patch(gpt2(), strict=True)


def test_report_describes_this_threads_latest_call(pair):
    assert not hfaccel.report(pair.fast).accelerated
    generate(pair.fast, **prompts(9, 4))
    report = hfaccel.report(pair.fast)
    backend = "triton" if ON_GPU else "torch"
    assert (report.backend, report.cuda_graph, report.prefill_tokens) == (backend, ON_GPU, 13)
    assert str(report).startswith(f"hfaccel: accelerated, {backend} backend")
    assert not in_thread(lambda: hfaccel.report(pair.fast)).result(TIMEOUT_S).accelerated
    hfaccel.release(pair.fast)
    check(pair, **prompts(9, 4))


def test_one_warning_per_reason_and_an_error_when_strict(pair):
    inputs = prompts(9, 4, side="right")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        generate(pair.fast, **inputs)
        generate(pair.fast, **inputs)
    assert ["padded on the right" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(NotImplementedError, match="padded on the right"):
        generate(hfaccel.patch(pair.fast, strict=True), **inputs)


def double_forward(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: 2 * forward(*args, **kwargs)


def wrap_outer_forward(model):
    @functools.wraps(model.forward)
    def forward(input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        return type(model).forward(model, input_ids, attention_mask, 2 * position_ids, **kwargs)

    model.forward = forward


def as_function(parent, name):
    module = getattr(parent, name)
    delattr(parent, name)
    setattr(parent, name, lambda x: 2 * module(x))


def with_own_config(module, **changes):
    module.config = copy.deepcopy(module.config)
    for name, value in changes.items():
        setattr(module.config, name, value)


CHANGES = {
    "no module": lambda model: as_function(model.model.layers[1], "mlp"),
    "config of its own": lambda model: with_own_config(model.model, num_hidden_layers=1),
    "own _has_unfinished_sequences": lambda model: setattr(
        model, "_has_unfinished_sequences", lambda *args, **kwargs: not args[0]
    ),
    "a replaced forward": lambda model: double_forward(model.model.layers[1].self_attn.o_proj),
    "output_hidden_states": lambda model: model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"output_hidden_states": True}), with_kwargs=True
    ),
    "not SiLU": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.GELU()),
    "RMSNorm has been replaced": lambda model: setattr(model.model, "norm", torch.nn.Identity()),
    "no table": lambda model: model.set_input_embeddings(
        torch.nn.Sequential(model.get_input_embeddings())
    ),
    "not causal": lambda model: setattr(model.model.layers[0].self_attn, "is_causal", False),
    "float64": lambda model: model.double(),
    "dropout": lambda model: setattr(
        model.train().model.layers[0].self_attn, "attention_dropout", 0.3
    ),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_changed_models_run_on_stock_and_say_why(pair, reason):
    for model in pair:
        CHANGES[reason](model)
    with pytest.warns(UserWarning, match=reason):
        check(pair, **prompts(9, 4), may_fall_back=True)
    assert reason in hfaccel.report(pair.fast).reason


@pytest.mark.parametrize(
    ("path", "name", "shape"),
    [
        ("input_layernorm", "weight", ()),
        ("self_attn.k_norm", "weight", (1,)),
        ("self_attn.o_proj", "bias", (1,)),
    ],
)
def test_weights_that_torch_broadcasts_are_left_to_it(path, name, shape):
    pair = build_pair("qwen3")
    for model in pair:
        weight = torch.nn.Parameter(torch.full(shape, 2.0, device=model.device))
        setattr(model.model.layers[1].get_submodule(path), name, weight)
    check(pair, **prompts(9), may_fall_back=True)
    assert "do not fit" in hfaccel.report(pair.fast).reason


def test_another_config_on_the_outer_model_alone_is_accelerated(pair):
    for model in pair:
        with_own_config(model, is_causal=False, _attn_implementation="eager")
    check(pair, **prompts(9, 4))


def test_a_sparse_weight_is_called(pair):
    for model in pair:
        linear = model.model.layers[0].mlp.up_proj
        linear.weight = torch.nn.Parameter(linear.weight.detach().to_sparse())
    check(pair, **prompts(9, 4))


@pytest.mark.skipif(ON_GPU, reason="it runs only on a CPU")
def test_torchs_dynamic_quantisation_runs_on_stock(pair):
    for model in pair:
        torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)
    check(pair, **prompts(9, 4), may_fall_back=True)
    assert "torch.ao" in hfaccel.report(pair.fast).reason


def test_an_option_that_is_false_still_counts_unless_it_asks_for_an_output(pair):
    check(pair, **prompts(9, 4), output_attentions=False)
    check(pair, **prompts(9, 4), is_causal=False, may_fall_back=True)
    assert "is_causal" in hfaccel.report(pair.fast).reason


def test_a_window_that_was_changed_in_the_config_alone():
    pair = build_pair("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1)
    for model in pair:
        model.config.sliding_window = 3
    check(pair, **prompts(9, 4), use_cache=False, may_fall_back=True)
    assert "sliding window" in hfaccel.report(pair.fast).reason


@pytest.mark.parametrize(
    ("family", "scope", "name", "altered"),
    [
        ("llama", modeling_llama, "apply_rotary_pos_emb", lambda x: (x[0], -x[1])),
        ("solar", modeling_llama, "rotate_half", lambda x: -x),
        ("arctic", modeling_mistral, "create_causal_mask", lambda mask: None),
        ("llama", ALL_ATTENTION_FUNCTIONS, "sdpa", lambda x: (-x[0], x[1])),
        ("llama", torch.nn.Linear, "forward", lambda x: -x),
    ],
)
def test_a_rebound_helper_function_is_noticed(family, scope, name, altered, monkeypatch):
    pair, is_table = build_pair(family, **TINY.get(family, {})), isinstance(scope, Mapping)
    before = check(pair, **prompts(9, 4))
    stock = scope[name] if is_table else getattr(scope, name)

    @functools.wraps(stock)
    def rebound(*args, **kwargs):
        return altered(stock(*args, **kwargs))

    with monkeypatch.context() as patcher:
        if is_table:
            patcher.setitem(scope._global_mapping, name, rebound)
        else:
            patcher.setattr(scope, name, rebound)
        assert not torch.equal(check(pair, **prompts(9, 4), may_fall_back=True), before)
        assert name in hfaccel.report(pair.fast).reason
    check(pair, **prompts(9, 4))


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 2}], ids=str)
def test_wrappers_and_hooks_on_the_model_itself_are_called(pair, options):
    calls = Pair([], [])
    for model, seen in zip(pair, calls, strict=True):
        wrap_outer_forward(model)
        model.register_forward_hook(lambda _, x, y, seen=seen: seen.append(y.logits.shape))
    check(pair, **prompts(9, 4), **options)
    assert calls.fast == calls.stock
    assert hfaccel.report(pair.fast).cuda_graph == ON_GPU


@pytest.mark.parametrize("path", ["", "model.layers.0.mlp"], ids=["model", "mlp"])
def test_a_forward_rebound_on_the_class_is_noticed(pair, path, monkeypatch):
    cls = type(pair.stock.get_submodule(path))
    forward = cls.forward
    monkeypatch.setattr(cls, "forward", functools.wraps(forward)(lambda *x, **y: forward(*x, **y)))
    with pytest.warns(UserWarning, match="own forward|MLP has been replaced"):
        check(pair, **prompts(9), may_fall_back=True)


@pytest.mark.parametrize("name", ["mlp.up_proj", "mlp.down_proj", "self_attn.v_proj", "rotary"])
def test_shapes_that_do_not_fit_raise_stocks_error_before_any_kernel(pair, name):
    if name == "rotary":
        pair.fast.model.rotary_emb.inv_freq = pair.fast.model.rotary_emb.inv_freq[:4]
    else:
        weight = pair.fast.model.layers[1].get_submodule(name).weight
        weight.data = weight.data[:-1]
    with pytest.warns(UserWarning, match="do not fit"), pytest.raises(RuntimeError):
        generate(pair.fast, **prompts(9))


def test_accelerated_again_after_hidden_states_were_asked_for(pair):
    with pytest.warns(UserWarning, match="output_hidden_states"):
        check(pair, **prompts(9), output_hidden_states=True, may_fall_back=True)
    check(pair, **prompts(9))


def test_hooks_on_the_embedding_and_the_head_get_stocks_calls(pair):
    calls = Pair([], [])
    for model, seen in zip(pair, calls, strict=True):
        for module in (model.model.embed_tokens, model.lm_head):
            module.register_forward_hook(lambda _, x, y, seen=seen: seen.append(y.shape) or 2 * y)
    check(pair, **prompts(9, 4), eos_token_id=list(range(3, 40)))
    assert calls.fast == calls.stock


def test_custom_decoding_method_is_reported(pair):
    def method(model, input_ids, **kwargs):
        return input_ids

    with pytest.warns(UserWarning, match="decoding method"):
        generate(pair.fast, **prompts(9), custom_generate=method)
    assert not hfaccel.report(pair.fast).accelerated


@pytest.mark.parametrize("bad", [VOCAB_SIZE, -1])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_unknown_token_id(pair, bad, options):
    ids = ids_of(9)
    ids[0, 4] = bad
    with pytest.raises(IndexError, match=f"token id {bad} .* 101 tokens"):
        generate(pair.fast, input_ids=ids, **options)
    check(pair, **prompts(9))


def test_unknown_pad_id_is_an_error_only_when_it_is_fed_back(pair):
    options = {"eos_token_id": new_tokens(pair.stock, prompts(9, 4))[1][1], "pad_token_id": 500}
    check(pair, **prompts(9, 4), **options, max_new_tokens=3)
    with pytest.raises(IndexError, match="token id 500"):
        generate(pair.fast, **prompts(9, 4), **options)


def test_sampling_from_nan_raises(pair):
    pair.fast.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RuntimeError, match="probability tensor"):
        generate(pair.fast, **prompts(9), do_sample=True)


def test_a_pickled_model_is_stock(pair):
    assert b"hfaccel" not in pickle.dumps(pair.fast)
    clone = pickle.loads(pickle.dumps(pair.fast))
    check(Pair(pair.stock, hfaccel.patch(clone)), **prompts(9))


def test_a_subclass_that_only_adds_things_is_accelerated():
    class Mine(transformers.LlamaForCausalLM):
        pass

    model = build_model()
    model.__class__ = Mine
    check(Pair(build_model(), hfaccel.patch(model)), **prompts(9))
    assert type(hfaccel.unpatch(model)) is Mine


@pytest.mark.parametrize(("family", "window"), [("llama", None), ("mistral", 16)])
def test_flash_attention_package_prefills(monkeypatch, family, window):
    """A stand-in with flash-attn's signature and meaning; the package needs a GPU build."""
    calls = []

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
               softmax_scale=None, causal=False, window_size=(-1, -1)):  # fmt: skip
        calls.append((cu_seqlens_q.tolist(), cu_seqlens_k.dtype, max_seqlen_q, causal))
        index = torch.arange(len(q), device=DEVICE)
        row, back = torch.bucketize(index, cu_seqlens_q, right=True), index[:, None] - index
        reach = len(q) if window_size[0] < 0 else window_size[0]
        visible = (row[:, None] == row) & (back >= 0) & (back <= reach)
        heads_first = (x.transpose(0, 1) for x in (q, k, v))
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*heads_first, visible, scale=softmax_scale, enable_gqa=True).transpose(
            0, 1
        )

    package = type(sys)("flash_attn")
    package.flash_attn_varlen_func = varlen
    pair = build_pair(family, sliding_window=window)
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    pair.fast.config._attn_implementation = "flash_attention_2"
    check(pair, **prompts(40, 7))
    assert calls == [([0, 40, 47], torch.int32, 40, True)] * 4


def test_runs_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import hfaccel, test_dropin as contract
pair = contract.build_pair()
contract.check(pair, **contract.prompts(9, 4), do_sample=True)
assert hfaccel.report(pair.fast).backend == "torch"
"""
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{script}"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
