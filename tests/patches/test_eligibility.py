"""Changed models and calls: which fall back, which are accelerated, and what each is told."""

import copy
import functools
from collections.abc import Mapping

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama
from transformers.models.mistral import modeling_mistral

import hfaccel
from tests.helpers.models import ON_GPU, TINY
from tests.helpers.pairs import (
    Pair,
    build_pair,
    check,
    generate,
    prompts,
)

pytestmark = pytest.mark.usefixtures("fused_only")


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
        check(pair, **prompts(9, 4), output_hidden_states=True, may_fall_back=True)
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


@pytest.mark.parametrize("options", [{}, {"use_cache": False}], ids=str)
def test_a_window_of_one_token(options):
    with pytest.warns(UserWarning, match="sliding window is 1"):
        pair = build_pair("mistral", sliding_window=1, attn_implementation="eager")
        check(pair, **prompts(9), **options, may_fall_back=True)


@pytest.mark.parametrize("multiplier", [0.0, -0.5])
def test_attention_whose_scale_is_not_positive(multiplier):
    with pytest.warns(UserWarning, match="attention is scaled by"):
        pair = build_pair("granite", attention_multiplier=multiplier, attn_implementation="eager")
        check(pair, **prompts(40, 5), may_fall_back=True)


@pytest.mark.parametrize("window", [12, 18, 19, 20, 4096])
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_a_leftover_window_falls_back_only_if_the_call_can_reach_it(window):
    pair = build_pair(sliding_window=window)
    check(pair, **prompts(9, 4), may_fall_back=window < 19)
    if window < 19:
        assert "config.sliding_window = None" in hfaccel.report(pair.fast).reason
        for model in pair:
            model.config.sliding_window = None
        check(pair, **prompts(9, 4))


def test_a_hook_on_the_embedding_sees_every_token_anew_without_a_cache(pair):
    shapes = Pair([], [])
    for model, seen in zip(pair, shapes, strict=True):
        model.model.embed_tokens.register_forward_hook(lambda _, x, y, z=seen: z.append(y.shape))
    with pytest.warns(UserWarning, match="set use_cache=True"):
        check(pair, **prompts(9), use_cache=False, may_fall_back=True)
    assert shapes.fast == shapes.stock


@pytest.mark.parametrize("executor", [None, "generic"])
def test_an_embedding_that_changes_as_it_is_read(executor):
    pair = build_pair(tie_word_embeddings=True)
    hfaccel.patch(pair.fast, executor=executor)
    for model in pair:
        model.get_input_embeddings().max_norm = 0.05
    with pytest.warns(UserWarning, match="max_norm"):
        check(pair, **prompts(9, 4), may_fall_back=True)
    assert torch.equal(*(model.lm_head.weight for model in pair))


@pytest.mark.skipif(ON_GPU, reason="torch's check of the id would end the CUDA context")
@pytest.mark.parametrize(("executor", "method"), [("generic", "generate"), (None, "__call__")])
def test_the_report_of_a_call_that_raises_in_its_first_pass(executor, method):
    model = hfaccel.patch(build_pair().fast, executor=executor, forward=True)
    with pytest.raises(IndexError), torch.no_grad():
        getattr(model, method)(torch.tensor([[5, 9999]]))
    assert hfaccel.report(model).reason == "the call raised IndexError"
