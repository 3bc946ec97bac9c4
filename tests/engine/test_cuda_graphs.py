"""Graphs, streams and memory."""

import gc

import pytest
import torch

import hfaccel
from hfaccel.bench.models import random_model
from hfaccel.cache.batch_info import Phase
from hfaccel.engine import scheduler, step_graph
from hfaccel.engine.paged_runner import PagedRunner
from hfaccel.kernels import runtime
from tests.helpers.cards import CARDS, has_fast_dot
from tests.helpers.models import ON_GPU, TINY, assert_on_graphs
from tests.helpers.pairs import (
    TIMEOUT_S,
    WITH_LOGITS,
    RecordingStreamer,
    assert_same,
    build_pair,
    check,
    generate,
    generate_unseeded,
    in_thread,
    new_tokens,
    prompts,
)

pytestmark = pytest.mark.usefixtures("graphs")


@pytest.fixture
def captures(monkeypatch):
    seen, capture = [], PagedRunner._capture

    def recording_capture(self, graph, shape):
        if shape.phase is not Phase.PREFILL:
            seen.append(shape.num_padded)
        capture(self, graph, shape)

    monkeypatch.setattr(PagedRunner, "_capture", recording_capture)
    return seen


def test_a_new_length_compiles_nothing_and_captures_no_step(pair, captures, monkeypatch):
    triton = pytest.importorskip("triton")
    generate(pair.fast, **prompts(9, 4, 5), do_sample=True)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **x: compiled.append(x["repr"])
    )
    for lengths in [(1, 1, 1), (16, 32, 64), (300, 17, 2, 1), (9000 if ON_GPU else 900, 3, 3)]:
        generate(pair.fast, **prompts(*lengths), do_sample=True, max_new_tokens=70)
    assert (captures, compiled) == ([4], [])
    assert_on_graphs(pair.fast)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "deepseek_v2"])
def test_short_prompts_are_replayed_from_graphs(family, prefill_replays, monkeypatch):
    pair = build_pair(family, **TINY.get(family, {}))
    monkeypatch.setattr(step_graph, "MAX_CAPTURED_PREFILL_TOKENS", 128)
    batches = [(9, 4), (1, 30, 2, 20), (3, 2), (40, 1, 70), (2,) * 32, (2,) * 33, (60, 70)]
    for lengths in [(64,), (1,), (30,), (65,), (129,), *batches]:
        options = prompts(*lengths) | WITH_LOGITS | {"max_new_tokens": 2}
        assert_same(generate(pair.fast, **options), generate(pair.stock, **options))
    graphs, shapes = zip(*prefill_replays, strict=True)
    assert len(set(graphs)) == 4
    assert [shape.num_padded for shape in shapes] == [64, 64, 64, 128, 64, 64, 64, 128, 64]


def test_latent_attention_has_a_graph_while_the_context_fits_in_it(prefill_replays):
    pair = build_pair("deepseek_v2", **TINY.get("deepseek_v2", {}))
    ids = prompts(90)["input_ids"]

    def turns(model):
        cache, outputs = None, []
        for length in (20, 50, 90):
            options = {"input_ids": ids[:, :length], "past_key_values": cache} | WITH_LOGITS
            output = generate(model, **options, max_new_tokens=1)
            cache = output.past_key_values
            outputs.append(output.logits[0])
        return torch.cat(outputs)

    torch.testing.assert_close(turns(pair.fast), turns(pair.stock), atol=1e-4, rtol=1e-4)
    assert [shape.num_padded for _, shape in prefill_replays] == [64, 64]


@pytest.mark.parametrize(("family", "sizes"), [("llama", [512, 640, 1024]), ("mixtral", [512])])
def test_experts_keep_a_longer_prompt_out_of_graphs(family, sizes, prefill_replays):
    pair = build_pair(family, max_position_embeddings=2048)
    for length in (512, 513, 1000, 1025):
        options = prompts(length) | WITH_LOGITS | {"max_new_tokens": 2}
        assert_same(generate(pair.fast, **options), generate(pair.stock, **options))
    assert [shape.num_padded for _, shape in prefill_replays] == sizes


def test_only_the_next_forward_pass_runs_ahead(pair, steps):
    eos = new_tokens(pair.stock, prompts(9))[0][3]
    streamer, steps_at_put = RecordingStreamer(), []
    streamer.put = lambda value: steps_at_put.append(len(steps))
    generate(pair.fast, **prompts(9), eos_token_id=eos, streamer=streamer)
    assert steps_at_put == [0, 1, 2, 3, 4]  # The prompt, then four tokens; the last pass is wasted.


def test_graphs_follow_the_weights(pair, captures):
    check(pair, **prompts(9))
    for model in pair:
        model.model.norm.weight.data.neg_()
    check(pair, **prompts(9))
    assert captures == [1]
    for model in pair:
        model.model.norm.weight.data = -model.model.norm.weight.data
    check(pair, **prompts(9))
    assert captures == [1, 1]


@pytest.mark.parametrize("rows", [17, 65, 320])
def test_large_batches(pair, rows):
    check(pair, **prompts(*range(1, rows + 1)), max_new_tokens=4)


@pytest.mark.gpu
def test_threads_on_their_own_streams_while_others_sample_and_capture(pair):
    batches = [prompts(*[20] * rows, seed=rows) for rows in (1, 2, 2, 3, 5, 9)]
    options = {"max_new_tokens": 40, **WITH_LOGITS}
    expected = [generate_unseeded(pair.stock, **batch, **options) for batch in batches]
    torch.cuda.synchronize()

    def serve(batch):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            pair.fast.generate(**batch, do_sample=True, max_new_tokens=40)
            output = generate_unseeded(pair.fast, **batch, **options)
        stream.synchronize()
        return output

    futures = [in_thread(lambda batch=batch: serve(batch)) for batch in batches]
    assert_same([future.result(TIMEOUT_S) for future in futures], expected)


@pytest.mark.gpu
def test_memory_goes_back_and_does_not_creep():
    model = build_pair().fast

    def allocated_after(calls):
        for call in range(calls):
            lengths = [1 + call * 7 % 200] * (1 + call % 4)
            generate(model, **prompts(*lengths, seed=call), do_sample=call % 3 == 0)
        return torch.cuda.memory_allocated()

    for half in range(32, 449, 32):  # Each size of several prompts gets its graph.
        generate(model, **prompts(half, half), max_new_tokens=1)
    gc.collect()
    settled = allocated_after(32)  # By then each size of a lone prompt has its graph.
    assert allocated_after(200) == settled
    hfaccel.release(model)
    assert torch.cuda.memory_allocated() < settled


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("rows", [1, 8, 40])
def test_an_ampere_cards_choices_are_as_accurate(rows, monkeypatch):
    """Its tiles, with no copy engine and no overlapped launches, on any later card."""
    if not has_fast_dot():
        pytest.skip("Turing has no room for Ampere's tiles")
    monkeypatch.setattr(runtime, "gpu_properties", lambda device: CARDS[86])
    test_1b_is_as_accurate_as_stock(rows, 200 if rows > 1 else 600)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(("rows", "length"), [(1, 200), (8, 200), (320, 200), (1, 120_000)])
def test_1b_is_as_accurate_as_stock(rows, length):
    # As many KV heads as heads, for the long prompt: torch's fp32 attention fits no other way.
    heads = {"num_key_value_heads": 32} if length > 10_000 else {}
    model = hfaccel.patch(random_model("1b", torch.device("cuda"), **heads))
    ids, new = torch.randint(128_256, (rows, length), device="cuda"), 32 if rows <= 8 else 4
    output = generate(model, input_ids=ids, max_new_tokens=new, **WITH_LOGITS)
    logits, ids = torch.stack(output.logits, 1), output.sequences[:, :-1]
    del output
    with torch.no_grad():
        rounded = model(ids, logits_to_keep=new, use_cache=False).logits.float()
        exact = model.float()(ids, logits_to_keep=new, use_cache=False).logits
    assert (logits - exact).abs().mean() <= 1.25 * (rounded - exact).abs().mean()


@pytest.mark.parametrize("kv_memory", [None, "1MiB"], ids=["all-at-once", "in-waves"])
def test_few_steps_are_described_for_many_rows_that_keep_leaving(kv_memory, monkeypatch):
    described, prepare = [], PagedRunner._prepare

    def counted(runner, batch):
        described.append((len(batch.sequences), batch.num_steps))
        return prepare(runner, batch)

    monkeypatch.setattr(scheduler, "FEW_TOKENS", 24)
    monkeypatch.setattr(PagedRunner, "_prepare", counted)
    pair = build_pair()
    hfaccel.patch(pair.fast, kv_memory=kv_memory, speculate=False)
    options = {"do_sample": True, "eos_token_id": list(range(5, 20)), "max_new_tokens": 60}
    options |= prompts(*range(2, 42))
    assert_same(generate(pair.fast, **options), generate(pair.stock, **options))
    assert {steps for rows, steps in described if 12 < rows < 40} == {1}
    assert max(steps for rows, steps in described if rows <= 6) >= 4


def test_a_callback_may_leave_gradients_on(pair):
    def processor(ids, scores):
        torch.set_grad_enabled(True)
        return scores.detach()

    check(pair, **prompts(9), logits_processor=[processor])
