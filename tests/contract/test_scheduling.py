"""Rows that join and leave, and several tokens a step: the answer stays stock's."""

import threading

import pytest
import torch
import transformers

import hfaccel
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.pairs import (
    PAD,
    TIMEOUT_S,
    Pair,
    build_model,
    check,
    generate,
    in_thread,
    prompts,
    rng_state,
)

KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 4  # Keys and values, layers, heads, head size, fp32.
LENGTHS = [5 + 37 * i % 120 for i in range(40)]
MODES = [{}, {"do_sample": True, "top_p": 0.9}, {"do_sample": True, "num_return_sequences": 3}]
pytestmark = with_and_without_graphs


@pytest.mark.parametrize("mode", MODES, ids=["greedy", "sampled", "samples"])
def test_batch_larger_than_the_kv_memory(mode):
    budget = 640 * KV_BYTES_PER_TOKEN  # The prompts alone need four times this.
    stock, fast = build_model(), hfaccel.patch(build_model(), kv_memory=budget)
    options = dict(prompts(*LENGTHS), max_new_tokens=70, eos_token_id=[7, 8, 9], **mode)
    expected, expected_rng = generate(stock, **options), rng_state()
    assert torch.equal(generate(fast, **options), expected)
    assert torch.equal(rng_state(), expected_rng)
    assert 0 < hfaccel.report(fast).peak_kv_bytes <= budget


def test_one_row_that_cannot_fit_says_so():
    model = hfaccel.patch(build_model(), kv_memory=128 * KV_BYTES_PER_TOKEN)
    with pytest.raises(torch.OutOfMemoryError, match="kv_memory"):
        generate(model, **prompts(300))
    check(Pair(build_model(), model), **prompts(9))


def test_generate_batch():
    stock, fast = build_model(), hfaccel.patch(build_model())
    inputs = [prompts(length, seed=length)["input_ids"] for length in (3, 70, 18)]
    config = transformers.GenerationConfig(
        max_new_tokens=12, do_sample=False, eos_token_id=7, pad_token_id=PAD
    )
    # By default stock reserves most of the machine's memory.
    small = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=128)
    results = fast.generate_batch([ids[0].tolist() for ids in inputs], config, small)
    assert hfaccel.report(fast).accelerated
    for ids, result in zip(inputs, results.values(), strict=True):
        assert result.prompt_ids == ids[0].tolist()
        assert result.generated_tokens == stock.generate(ids, config)[0, ids.shape[1] :].tolist()


def test_threads_share_steps():
    stock, fast = build_model(), hfaccel.patch(build_model(), batch_threads=True)
    start = threading.Barrier(6)

    def ask(model, length):
        return model.generate(**prompts(length, seed=length), max_new_tokens=200)

    def user(length):
        start.wait()
        return ask(fast, length), hfaccel.report(fast)

    futures = {length: in_thread(lambda length=length: user(length)) for length in range(5, 11)}
    results = {length: future.result(TIMEOUT_S) for length, future in futures.items()}
    assert all(torch.equal(out, ask(stock, length)) for length, (out, _) in results.items())
    assert max(report.peak_rows for _, report in results.values()) > 1


def repeating_model():
    """With its layers silenced, each token decides the next, so the answer soon cycles."""
    model = build_model()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.02
        layer.mlp.down_proj.weight.data *= 0.02
    return model


@pytest.mark.parametrize(
    "mode", [{}, {"do_sample": True, "temperature": 0.02}], ids=["greedy", "sampled"]
)
def test_speculation_takes_fewer_steps_for_the_same_tokens(mode):
    pair = Pair(repeating_model(), hfaccel.patch(repeating_model(), speculate=True))
    check(pair, **prompts(9), max_new_tokens=150, **mode)
    generate(pair.fast, **prompts(9), max_new_tokens=150, **mode)
    assert hfaccel.report(pair.fast).steps < 100
    generate(hfaccel.patch(pair.fast, speculate=False), **prompts(9), max_new_tokens=150, **mode)
    assert hfaccel.report(pair.fast).steps == 149
