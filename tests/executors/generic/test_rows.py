"""On the generic executor rows leave and join, wherever the model's layers treat them alone."""

import gc
import threading
import weakref

import pytest
import torch
import transformers

import hfaccel
from hfaccel.engine import scheduler
from hfaccel.patches.call.generic import memory
from hfaccel.patches.call.generic.batch import DenseBatch
from tests.helpers.changes import calling
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.hub import without_kernels
from tests.helpers.pairs import (
    DEVICE,
    TIMEOUT_S,
    Pair,
    add_lora,
    check_scenario,
    garbage_collector_off,
    generate,
    in_thread,
    rng_state,
)
from tests.helpers.tiny_models import (
    TEXT_TYPES,
    image_prompts,
    text_model,
    text_prompts,
    vision_model,
)

pytestmark = pytest.mark.filterwarnings("ignore")
LENGTHS = [2 + 7 * row % 23 for row in range(12)]
STOPPING = {"eos_token_id": list(range(7, 100, 8)), "pad_token_id": 0, "max_new_tokens": 24}
SAMPLED = {"do_sample": True, "top_k": 0}
JOINING = ("gpt_neox", "gemma2", "mixtral")
QUICK = (*JOINING, "bloom", "lfm2")  # One has no positions, and one has a recurrent state.


def pair_of(kind, build=text_model, **options):
    return Pair(build(kind), hfaccel.patch(build(kind), executor="generic", **options))


def check_call(pair, **options):
    check_scenario(pair, lambda model: (generate(model, **options), rng_state()))
    return hfaccel.report(pair.fast)


@pytest.fixture
def sizes(monkeypatch):
    """The rows of each decode step's batch, idle ones too. The smallest batches shrink as well."""
    seen, run = [], DenseBatch.run

    def recording(batch, new_ids, forward):
        seen.append(len(batch))
        return run(batch, new_ids, forward)

    monkeypatch.setattr(DenseBatch, "run", recording)
    monkeypatch.setattr(memory, "MIN_SHRUNK_ROWS", 1)
    monkeypatch.setattr(memory, "MIN_SHRUNK_STEPS", 1)
    return seen


@with_and_without_graphs
@pytest.mark.parametrize("kind", ["gemma2", "bloom", "lfm2"])
@pytest.mark.parametrize("callback", [None, "criterion"])
def test_finished_rows_leave(kind, callback, sizes):
    options = text_prompts(*LENGTHS) | STOPPING | SAMPLED
    report = check_call(pair_of(kind), **options, **calling(callback, {}) if callback else {})
    assert max(sizes) >= 8 and sizes[-1] <= 4
    assert not any("kept running" in note for note in report.notes)


@with_and_without_graphs
@pytest.mark.parametrize("kind", ["gpt_neox", "gemma2"])
@pytest.mark.parametrize("copies", [1, 3])
def test_waves_refill(kind, copies, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_RUNNING_ROWS", 8)
    pair = pair_of(kind, kv_memory="1GiB")
    options = text_prompts(*LENGTHS * 2) | STOPPING | SAMPLED | {"num_return_sequences": copies}
    report = check_call(pair, **options)
    answers = generate(pair.stock, **options)[:, max(LENGTHS) :]
    is_eos = torch.isin(answers, torch.tensor(STOPPING["eos_token_id"], device=DEVICE))
    lengths = (is_eos.cumsum(1) == 0).sum(1).clamp(max=23)
    wave_by_wave = sum(int(wave.max()) for wave in lengths.split(8))
    assert report.peak_rows == 8 and report.steps < 0.8 * wave_by_wave
    assert report.prefill_tokens < (1 + copies) * sum(LENGTHS) + 1


def test_a_large_batch_computes_no_padding(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 60)
    report = check_call(pair_of("gemma2"), **text_prompts(*LENGTHS), **SAMPLED)
    assert (report.prefill_tokens, report.peak_rows, report.steps) == (sum(LENGTHS), 12, 9)


@pytest.mark.parametrize("given", ["holes", "positions", "embeddings", "token types"])
def test_waves_keep_what_padding_anew_would_lose(given, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_RUNNING_ROWS", 4)
    pair, inputs = pair_of("gpt2" if given == "token types" else "gemma2"), text_prompts(*LENGTHS)
    hfaccel.patch(pair.fast, executor="generic", kv_memory="1GiB")
    if given == "holes":
        inputs["attention_mask"][:, -4:-1:2] = 0
    elif given == "positions":
        inputs["position_ids"] = 2 * inputs["attention_mask"].cumsum(1)
    elif given == "token types":
        inputs["token_type_ids"] = inputs["input_ids"] % 3
    else:
        inputs["inputs_embeds"] = pair.stock.get_input_embeddings()(inputs.pop("input_ids"))
    assert 1 < check_call(pair, **inputs, **STOPPING, **SAMPLED).peak_rows <= 4


def mixes_rows(pair):
    for model in pair:
        mlp = model.model.layers[0].mlp
        mlp.forward = lambda x, own=mlp.forward: own(x + x.mean(0))
    return text_prompts(*LENGTHS)


def drops_out(pair):
    for model in pair:
        model.model.layers[0].self_attn.attention_dropout = 0.5
        model.train()
    return text_prompts(*LENGTHS)


@pytest.mark.parametrize("change", [mixes_rows, drops_out])
def test_rows_stay_where_they_are_not_alone(change, sizes):
    pair = pair_of("gemma2")
    report = check_call(pair, **change(pair), **STOPPING, **SAMPLED)
    assert set(sizes) == {12} and any("finished rows kept running" in x for x in report.notes)


def test_rows_with_images_stay(sizes):
    options = image_prompts("qwen2_vl", 9, 9, 9, 9) | STOPPING | SAMPLED
    check_call(pair_of("qwen2_vl", vision_model), **options)
    assert set(sizes) == {4}


def alone(model, prompt):
    ids = torch.tensor([prompt], device=DEVICE)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    return model.generate(ids, **options, **STOPPING)[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "kind",
    [x if x in QUICK else pytest.param(x, marks=pytest.mark.exhaustive) for x in TEXT_TYPES],
)
def test_every_type_that_is_rearranged_gives_stocks_tokens(kind, sizes, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_RUNNING_ROWS", 5)
    options = text_prompts(*LENGTHS) | STOPPING | SAMPLED
    try:
        model = text_model(kind)
        expected, again = generate(model, **options), generate(model, **options)
    except Exception as error:  # noqa: BLE001
        pytest.skip(f"stock cannot run it at this size: {error!r}")
    if not torch.equal(expected, again):
        pytest.skip("stock does not repeat itself")
    for kv_memory in (None, "1GiB"):
        hfaccel.patch(model, executor="generic", kv_memory=kv_memory)
        assert torch.equal(generate(model, **options), expected)
    assert kind not in QUICK or 1 < hfaccel.report(model).peak_rows <= 5


@with_and_without_graphs
@pytest.mark.parametrize("kind", [*JOINING, "lfm2", "lora"])
def test_generate_batch(kind):
    pair = pair_of("gemma2" if kind == "lora" else kind)
    for model in pair if kind == "lora" else ():
        add_lora(model)
    inputs = [text_prompts(length, seed=length)["input_ids"][0].tolist() for length in LENGTHS]
    config = transformers.GenerationConfig(do_sample=False, **STOPPING)
    batching = transformers.ContinuousBatchingConfig(num_blocks=64, max_requests_per_batch=6)
    results = pair.fast.generate_batch(inputs, config, batching)
    report = hfaccel.report(pair.fast)
    assert (report.executor, report.peak_rows) == ("generic", 6), report
    assert [x.generated_tokens for x in results.values()] == [alone(pair.stock, x) for x in inputs]


def test_generate_batch_is_left_to_stock_if_the_layers_count_columns():
    model = hfaccel.patch(text_model("llama4_text"), strict=True)
    with pytest.raises(NotImplementedError, match="padding"):
        model.generate_batch([[5, 6]], transformers.GenerationConfig(max_new_tokens=2))


@with_and_without_graphs
def test_threads_share_steps():
    pair, start = pair_of("gemma2", batch_threads=True), threading.Barrier(4)

    def ask(model, length):
        return model.generate(
            **text_prompts(length, 3, seed=length), max_new_tokens=20 + 5 * length
        )

    def user(length):
        start.wait()
        return ask(pair.fast, length), hfaccel.report(pair.fast)

    ask(pair.fast, 4)
    futures = {length: in_thread(lambda length=length: user(length)) for length in range(5, 9)}
    results = {length: future.result(TIMEOUT_S) for length, future in futures.items()}
    assert all(torch.equal(out, ask(pair.stock, length)) for length, (out, _) in results.items())
    assert max(report.peak_rows for _, report in results.values()) > 2
    assert {report.executor for _, report in results.values()} == {"generic"}


def test_a_call_that_cannot_share_says_so():
    report = check_call(pair_of("bloom", batch_threads=True), **text_prompts(5, 3))
    assert any(note.startswith("batch_threads was not used") for note in report.notes)


@with_and_without_graphs
def test_a_call_that_may_run_out_of_positions_shares_no_steps():
    pair = pair_of("gpt2", batch_threads=True)
    assert not check_call(pair, **text_prompts(500), max_new_tokens=12).notes
    report = check_call(pair, **text_prompts(500), max_new_tokens=20, eos_token_id=[*range(128)])
    assert any("run out of positions" in note for note in report.notes)


def test_a_request_that_runs_out_of_positions_leaves_the_others_alone():
    pair = pair_of("gpt2")
    inputs = [text_prompts(length)["input_ids"][0].tolist() for length in (4, 510, 513)]
    config = transformers.GenerationConfig(do_sample=False, max_new_tokens=8, eos_token_id=-1)
    short, long, too_long = pair.fast.generate_batch(inputs, config).values()
    for result, prompt, count in ((short, inputs[0], 8), (long, inputs[1], 3)):
        expected = pair.stock.generate(torch.tensor([prompt]).to(DEVICE), max_new_tokens=count)
        assert result.generated_tokens == expected[0, -count:].tolist()
    assert "512 positions" in too_long.error


def test_text_alone_runs_in_waves_on_a_vision_model():
    pair = pair_of("llava", vision_model, kv_memory=100_000)
    assert check_call(pair, **text_prompts(*LENGTHS), **STOPPING).peak_rows < len(LENGTHS)


@pytest.mark.skipif("qwen4_text" not in TEXT_TYPES, reason="needs a newer transformers")
def test_waves_allow_for_a_layer_that_grows_only_now_and_then():
    pair = pair_of("qwen4_text", kv_memory=154_000)
    assert check_call(pair, **text_prompts(1, 22, 2, 9, 3, 18, 9), max_new_tokens=14).peak_rows < 7


def test_a_model_is_freed_at_once_after_waves():
    model = hfaccel.patch(without_kernels(text_model("bloom")), kv_memory=150_000)
    weight = weakref.ref(next(model.parameters()))
    generate(model, **text_prompts(9, 4))
    gc.collect()
    with garbage_collector_off():
        generate(model, **text_prompts(9, 4, 12, 9, 2), max_new_tokens=24)
        assert hfaccel.report(model).peak_rows < 5
        del model
        assert weight() is None
