"""Batches beyond `kv_memory`, rows that leave early, and what the report says of both."""

import copy
import itertools

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import hfaccel
from hfaccel.engine import scheduler
from hfaccel.engine.free_loop import FreeLoop
from hfaccel.engine.paged_runner import PagedRunner
from tests.helpers.changes import calling, change_a_setting, unpatch
from tests.helpers.models import RETURNED, TINY, speed_notes
from tests.helpers.pairs import (
    DEVICE,
    VOCAB_SIZE,
    Pair,
    assert_same,
    build_model,
    build_pair,
    check_scenario,
    generate,
    prompts,
    rng_state,
)

BLOCK_BYTES = 64 * 2 * 2 * 2 * 16 * 4
STOPPING = {"eos_token_id": list(range(7, 101, 9)), "do_sample": True, "max_new_tokens": 20}
PENALTY = {"repetition_penalty": 1.5}
MANY = prompts(*(5 + 37 * row % 100 for row in range(12)))
pytestmark = pytest.mark.usefixtures("graphs")


def limited(num_blocks, family="llama", **options):
    pair = build_pair(family, **TINY.get(family, {}))
    return Pair(pair.stock, hfaccel.patch(pair.fast, kv_memory=num_blocks * BLOCK_BYTES, **options))


def check_call(pair, **options):
    check_scenario(pair, lambda model: (generate(model, **options), rng_state()))
    return hfaccel.report(pair.fast)


@pytest.mark.parametrize("executor", ["fused", "generic"])
@pytest.mark.parametrize(
    "options", [{}, STOPPING | PENALTY, STOPPING | PENALTY | {"min_new_tokens": 4}]
)
def test_waves_on_both_executors(executor, options):
    report = check_call(limited(7, executor=executor), **MANY, **options)
    assert 1 < report.peak_rows < 12 and 0 < report.peak_kv_bytes <= 7 * BLOCK_BYTES


def test_stop_strings_end_rows_in_waves(tokenizer):
    options = {"stop_strings": ["a", "th", "Z"], "tokenizer": tokenizer, "eos_token_id": 2}
    assert check_call(limited(7), **MANY, **STOPPING | options).peak_rows < 12


def test_holes_and_own_positions_survive_waves():
    inputs = {name: x.clone() for name, x in MANY.items()}
    inputs["attention_mask"][:, -9:-2:2] = 0
    inputs["position_ids"] = 3 * torch.arange(inputs["input_ids"].shape[1], device=DEVICE)[None]
    check_call(limited(5, "gemma3"), **inputs, **STOPPING)


def test_a_window_lets_a_long_row_fit():
    pair = build_pair("mistral", sliding_window=16)
    hfaccel.patch(pair.fast, kv_memory=3 * BLOCK_BYTES)
    check_call(pair, **prompts(400, 300))


def test_samples_of_one_prompt_compute_it_once():
    report = check_call(limited(12), **prompts(70, 80), **STOPPING, num_return_sequences=4)
    assert report.prefill_tokens == 150


@pytest.fixture
def plans(monkeypatch):
    """For each pass of the free loop, its decoding rows and its prompt tokens."""
    counts, launch = [], FreeLoop._launch

    def counting(loop, step):
        counts.append([int(x.query_lens.sum()) if x else 0 for x in (step.decodes, step.prompts)])
        return launch(loop, step)

    monkeypatch.setattr(FreeLoop, "_launch", counting)
    return counts


@pytest.mark.parametrize("max_tokens", [30, 8192])
def test_prompts_gather_while_many_rows_decode(max_tokens, plans, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_RUNNING_ROWS", 16)
    monkeypatch.setattr(scheduler, "ROWS_PER_GATHERING_PASS", 4)
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", max_tokens)
    check_call(limited(99, speculate=False), **prompts(*[5] * 60), **STOPPING)

    with_prompts = [index for index, (_, num_tokens) in enumerate(plans) if num_tokens]
    gaps = []
    for earlier, later in itertools.pairwise(with_prompts):
        gaps.append(later - earlier - 1)
        was_full = sum(plans[earlier]) + 5 > max_tokens  # No further prompt had room.
        assert was_full or gaps[-1] >= plans[later][0] // 4
    assert 2 <= max(gaps) <= 4
    assert max_tokens == 8192 or gaps[:2] == [0, 0]  # The first wave's prompts go in at once.


def test_no_tensor_is_as_large_as_all_rows_logits(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_RUNNING_ROWS", 16)
    sizes, model = [], hfaccel.patch(build_model())

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCAB_SIZE,):
                sizes.append(result.numel() // VOCAB_SIZE)
            return result

    generate(model, **prompts(*[2] * 16), max_new_tokens=2)  # Captures its graph.
    with Watching():
        generate(model, **prompts(*[2] * 160), do_sample=True, max_new_tokens=2)
    assert hfaccel.report(model).peak_rows == 16 and max(sizes) <= 64


@pytest.mark.parametrize("executor", ["fused", "generic"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (calling("processor", {}), "your `processor`"),
        (calling("criterion", {}), "your `criterion`"),
        (calling("streamer", {}), "the streamer"),
        ({"num_beams": 2}, "beams|stock's own loop"),
        ({"output_scores": True, **RETURNED}, "output_scores|return_dict_in_generate"),
    ],
)
def test_what_needs_the_whole_batch_is_named(executor, options, cause):
    model = limited(7, executor=executor).fast
    with pytest.raises(torch.OutOfMemoryError, match=f"kv_memory.*({cause})"):
        generate(model, **MANY, **options)


@pytest.mark.parametrize("executor", ["fused", "generic"])
@pytest.mark.parametrize("kind", [bool, torch.tensor])
def test_the_report_names_a_criterion_that_answers_for_the_whole_batch(pair, executor, kind):
    def all_done(input_ids, scores):
        return kind(input_ids.shape[1] > 12)

    hfaccel.patch(pair.fast, executor=executor)
    options = calling("criterion", {})
    note = "your `all_done` stops all rows or none; return a flag for each row"
    assert not any("all rows" in x for x in check_call(pair, **prompts(9, 4), **options).notes)
    options["stopping_criteria"].append(all_done)
    assert note in check_call(pair, **prompts(9, 4), **options).notes
    assert note not in check_call(pair, **prompts(9), **options).notes


def test_the_report_names_what_kept_finished_rows_in(pair):
    report = check_call(pair, **MANY, **STOPPING, **calling("processor", {}))
    assert report.notes[0].startswith("finished rows kept running: your `processor`")
    assert not speed_notes(check_call(pair, **MANY, **STOPPING))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (calling("processor", {}), "your `processor`"),
        ({"prefix_allowed_tokens_fn": lambda row, ids: range(101)}, "`PrefixConstrainedLogits"),
        ({"encoder_repetition_penalty": 1.5}, "`EncoderRepetitionPenaltyLogitsProcessor`"),
    ],
)
def test_a_note_blames_no_innocent_processor(pair, options, cause):
    report = check_call(pair, **MANY, **STOPPING, min_new_tokens=2, **options)
    assert report.notes[0].startswith(f"finished rows kept running: {cause}")


def test_a_hook_on_the_model_is_named_when_the_batch_does_not_fit():
    model = limited(7).fast
    model.register_forward_hook(lambda *_: None)
    with pytest.raises(torch.OutOfMemoryError, match="at once: a hook or a wrapper on the model"):
        generate(model, **MANY)


@pytest.fixture
def prefilled(monkeypatch):
    """The number of prompt tokens in each pass that has some."""
    counts, run_prefill = [], PagedRunner.run_prefill

    def counting(runner, step, tokens):
        counts.append(int(step.prompts.query_lens.sum()))
        return run_prefill(runner, step, tokens)

    monkeypatch.setattr(PagedRunner, "run_prefill", counting)
    return counts


def change_the_weights(model):
    for parameter in model.parameters():
        parameter.data += 1


@pytest.mark.pairwise
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("how", ["at once", "many rows", "no length limit", "kv_memory", "shared"])
@pytest.mark.parametrize("copies", [1, 2])
def test_rows_leave_a_returned_cache_that_is_whole_at_once(
    family, how, copies, monkeypatch, steps, prefilled
):
    pair = (
        limited(150, family) if how == "kv_memory" else build_pair(family, **TINY.get(family, {}))
    )
    options = MANY | STOPPING | RETURNED | {"num_return_sequences": copies}
    if how == "many rows":
        monkeypatch.setattr(scheduler, "MAX_RUNNING_ROWS", 4)
    elif how == "shared":
        hfaccel.patch(pair.fast, batch_threads=True)
    elif how != "at once":
        options["max_new_tokens"] = 10**9
    expected = generate(pair.stock, **options)
    output = generate(pair.fast, **options)
    change_the_weights(pair.fast)
    assert steps[-1][0] < 12 and not speed_notes(hfaccel.report(pair.fast))
    assert_same(output, expected)
    fed_back = expected.sequences[:, MANY["input_ids"].shape[1] : -1]
    has_ended = torch.isin(fed_back, torch.tensor(STOPPING["eos_token_id"], device=DEVICE)).cumsum(
        1
    )
    once = hfaccel.report(pair.fast).prefill_tokens + has_ended.count_nonzero()
    assert sum(prefilled) == once <= copies * MANY["attention_mask"].sum() + fed_back.numel()


@pytest.mark.parametrize("num_rows", [64, pytest.param(1100, marks=pytest.mark.exhaustive)])
def test_a_large_returned_cache_outlives_the_weights(pair, num_rows):
    options = prompts(*[3] * num_rows) | STOPPING | RETURNED | {"max_new_tokens": 80}
    options["eos_token_id"] = list(range(7, 101, 14))
    output = generate(pair.fast, **options)
    change_the_weights(pair.fast)
    assert_same(output, generate(pair.stock, **options))


@pytest.mark.pairwise(strength=1)
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("batch_threads", [False, True])
@pytest.mark.parametrize("spare", [0, -1])
def test_a_cache_waits_only_if_it_exceeds_kv_memory(family, batch_threads, spare):
    pair, options = build_pair(family, **TINY.get(family, {})), MANY | STOPPING | RETURNED
    pools = generate(pair.fast, **options).past_key_values.batch.kv_cache.all_pools
    size = sum(pool.num_used * pool.block_bytes for pool in pools)
    # A pass needs one more block in each pool than it leaves behind.
    size += -1 if spare else sum(pool.block_bytes for pool in pools)
    hfaccel.patch(pair.fast, kv_memory=size, batch_threads=batch_threads)
    output = generate(pair.fast, **options)
    assert hfaccel.report(pair.fast).peak_kv_bytes <= size
    assert (output.past_key_values.complete is None) == (not spare) or family == "gemma3" and spare
    assert_same(output, generate(pair.stock, **options))


def test_a_deferred_cache_is_continued_and_copied():
    def scenario(model):
        first = generate(model, **MANY, **STOPPING, **RETURNED)
        added = first.sequences.shape[1] - MANY["input_ids"].shape[1]
        mask = torch.nn.functional.pad(MANY["attention_mask"], (0, added), value=1)
        turn = {"input_ids": first.sequences, "attention_mask": mask}
        if model is pair.fast:
            hfaccel.patch(model)
        return generate(model, **turn, past_key_values=first.past_key_values)

    check_scenario(pair := limited(7), scenario)
    cache = copy.deepcopy(generate(limited(7).fast, **prompts(9), **RETURNED).past_key_values)
    assert type(cache) is transformers.DynamicCache


def hook_every_module(model):
    for module in model.modules():
        module.register_forward_hook(lambda *_: 1 / 0)


@pytest.mark.pairwise(strength=1)
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5", "dora"])
@pytest.mark.parametrize(
    "change",
    [hook_every_module, torch.nn.Module.train, torch.nn.Module.half, change_a_setting, unpatch],
)
def test_a_deferred_cache_survives_what_writes_to_no_weight(family, change):
    pair = with_dora(limited(7)) if family == "dora" else limited(7, family)
    expected = generate(pair.stock, **MANY, **STOPPING, **RETURNED)
    output = generate(pair.fast, **MANY, **STOPPING, **RETURNED)
    assert output.past_key_values.complete
    change(pair.fast)
    del pair
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: 1 / 0):
        assert_same(output, expected)


def with_dora(pair):
    """Add an adapter whose own modules are called, and which has dropout in train mode."""
    peft = pytest.importorskip("peft")
    for model in pair:
        torch.manual_seed(0)
        settings = {"use_dora": True, "lora_dropout": 0.5, "init_lora_weights": False}
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], **settings), model)
        model.eval()
    return pair


@pytest.mark.parametrize("name", ["k_proj.weight", "lora_B.default.weight"])
def test_a_deferred_cache_never_comes_from_other_weights(name):
    pair = with_dora(limited(7)) if "lora" in name else limited(7)
    output = generate(pair.fast, **MANY, **STOPPING, **RETURNED)
    weight = next(x for own, x in pair.fast.named_parameters() if own.endswith(name))
    weight.data.neg_()
    with pytest.raises(RuntimeError, match="weights have changed"):
        _ = output.past_key_values.layers
    weight.data.neg_()
    assert_same(output, generate(pair.stock, **MANY, **STOPPING, **RETURNED))


@pytest.mark.parametrize("size", [0, -1, "lots", 1.5, True])
def test_a_bad_size_changes_nothing(size):
    model = build_model()
    with pytest.raises((ValueError, TypeError), match="kv_memory"):
        hfaccel.patch(model, kv_memory=size)
    assert type(model) is transformers.LlamaForCausalLM


@pytest.mark.parametrize("num_blocks", [2, 99], ids=["waves", "in-step"])
def test_a_penalty_treats_padding_as_stock_does(num_blocks):
    """Newer releases leave a row's padding out of it."""
    pair, inputs = limited(num_blocks, speculate=False), prompts(9, 2, 3, 4)
    favourite = generate(pair.stock, **inputs)[1, 9].item()
    inputs["input_ids"][inputs["attention_mask"] == 0] = favourite
    check_call(pair, **inputs, repetition_penalty=50.0)


def test_a_prompt_that_cannot_fit_is_refused_before_any_other_runs(steps):
    with pytest.raises(torch.OutOfMemoryError, match="one row of 300 tokens"):
        generate(limited(3).fast, **prompts(9, 9, 300))
    assert not steps


@pytest.mark.parametrize("lengths", [(60,), (60, 9)], ids=str)
def test_a_row_that_outgrows_the_memory_says_so(lengths):
    with pytest.raises(torch.OutOfMemoryError, match="kv_memory"):
        generate(limited(1).fast, **prompts(*lengths))
