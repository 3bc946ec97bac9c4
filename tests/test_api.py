"""The public functions, and bad input."""

import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import transformers

import hfaccel
from tests.helpers.models import ON_GPU, ids_of
from tests.helpers.pairs import (
    TIMEOUT_S,
    VOCAB_SIZE,
    Pair,
    build_model,
    check,
    generate,
    in_thread,
    new_tokens,
    prompts,
)


def bert():
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    return transformers.BertModel(transformers.BertConfig(**sizes))


@pytest.mark.parametrize("function", [hfaccel.patch, hfaccel.unpatch, hfaccel.report])
@pytest.mark.parametrize("thing", ["a name", None, torch.nn.Linear(1, 1)], ids=type)
def test_only_transformers_models_are_accepted(function, thing):
    with pytest.raises(
        TypeError, match=f"transformers model or pipeline, not {type(thing).__name__}"
    ):
        function(thing)


def test_unsupported_architecture_warns_and_keeps_working():
    with pytest.warns(UserWarning, match="BertModel.*one with `generate`"):
        model = hfaccel.patch(bert())
    assert model(torch.tensor([[1]])).last_hidden_state.shape == (1, 1, 8)
    assert "not a supported architecture" in hfaccel.report(model).reason
    with pytest.raises(NotImplementedError, match="not a supported architecture"):
        hfaccel.patch(bert(), strict=True)


def test_report_describes_this_threads_latest_call(pair):
    assert not hfaccel.report(pair.fast).accelerated
    generate(pair.fast, **prompts(9, 4))
    report = hfaccel.report(pair.fast)
    backend = "triton" if ON_GPU else "torch"
    assert (report.backend, report.cuda_graph, report.prefill_tokens) == (backend, ON_GPU, 13)
    assert str(report).startswith(f"hfaccel: accelerated, fused executor, {backend} backend")
    in_thread(lambda: generate(pair.fast, **prompts(5))).result(TIMEOUT_S)
    assert hfaccel.report(pair.fast) is report
    assert in_thread(lambda: hfaccel.report(pair.fast)).result(TIMEOUT_S).prefill_tokens == 5
    hfaccel.release(pair.fast)
    check(pair, **prompts(9, 4))


def test_one_warning_per_reason_and_an_error_when_strict(fused_only, pair):
    inputs = prompts(9, 4, side="right")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        generate(pair.fast, **inputs)
        generate(pair.fast, **inputs)
    assert ["padded on the right" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(NotImplementedError, match="padded on the right"):
        generate(hfaccel.patch(pair.fast, strict=True), **inputs)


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


def test_runs_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import hfaccel, tests.helpers.pairs as contract
pair = contract.build_pair()
contract.check(pair, **contract.prompts(9, 4), do_sample=True)
assert hfaccel.report(pair.fast).backend == "torch"
"""
    command = [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}\n{script}"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
