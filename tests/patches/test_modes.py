"""Decoding modes, inputs and the work that they share or skip."""

import re
import traceback

import pytest
import torch
import transformers
from packaging.version import Version

import hfaccel
from hfaccel.engine import scheduler
from hfaccel.patches.cache import paged_cache
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.models import RETURNED, assert_on_graphs, ids_of
from tests.helpers.pairs import (
    DEVICE,
    WINDOW,
    WITH_LOGITS,
    assert_same,
    build_model,
    build_pair,
    check,
    check_scenario,
    generate,
    new_tokens,
    prompts,
)

pytestmark = with_and_without_graphs

each_window = pytest.mark.parametrize("window", [None, WINDOW])
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [3.0] * 8,
    "factor": 2.0,
    "original_max_position_embeddings": 24,
}
each_changing_rope = pytest.mark.parametrize(
    "rope", [{"rope_type": "dynamic", "factor": 4.0}, LONGROPE], ids=["dynamic", "longrope"]
)


@pytest.fixture
def never_dense(monkeypatch):
    """Fail if a call copies its blocks to stock's tensors. The comparison afterwards may."""
    extend_dense = paged_cache.extend_dense

    def outside_calls_only(*args):
        assert "generate" not in [frame.name for frame in traceback.extract_stack()]
        extend_dense(*args)

    monkeypatch.setattr(paged_cache, "extend_dense", outside_calls_only)


@each_window
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"eos_token_id": [5, 9, 20], "length_penalty": 0.5}],
    ids=["search", "sampling", "eos"],
)
def test_beams_reorder_tables_and_share_the_prompt(window, options, never_dense):
    pair = build_pair("mistral", sliding_window=window)
    check(pair, **prompts(60, 7), num_beams=4, max_new_tokens=12, **options)
    assert_on_graphs(pair.fast)
    assert hfaccel.report(pair.fast).prefill_tokens == 67


@each_window
@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize("patch_assistant", [False, True])
def test_assisted_decoding(window, do_sample, patch_assistant, steps, never_dense):
    def scenario(model):
        assistant = build_model("mistral", sliding_window=window)
        assistant.lm_head.weight.data += 0.05 * build_model(seed=1).lm_head.weight
        assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
        if patch_assistant and model is pair.fast:
            hfaccel.patch(assistant, strict=True)
        options = {"do_sample": do_sample, "max_new_tokens": 30, **WITH_LOGITS}
        options["suppress_tokens"] = [0]  # An assistant would take that id for padding.
        return generate(model, **prompts(9 if window else 50), assistant_model=assistant, **options)

    pair = build_pair("mistral", sliding_window=window)
    try:
        scenario(pair.stock)
    except RuntimeError as error:
        # Older releases build a mask that is one column short of the keys.
        mismatch = re.search(rf"\({WINDOW + 1}\) must match the .*size.* \({WINDOW}\)", str(error))
        if not (mismatch and Version(transformers.__version__).minor < 27):
            raise
        pytest.skip("this transformers cannot draft with a sliding window")
    check_scenario(pair, scenario)
    assert_on_graphs(pair.fast)
    assert (1, 5) in steps


@each_window
def test_prompt_lookup_rolls_back_across_blocks(window, steps):
    ids = torch.arange(3, 101, device=DEVICE)[None]
    pair = build_pair("mistral", sliding_window=window)
    check(pair, input_ids=ids, prompt_lookup_num_tokens=6, max_new_tokens=40)
    assert (1, 7) in steps
    assert hfaccel.report(pair.fast).prefill_tokens == 98


def test_early_exit_drafts_with_the_first_layers():
    check(build_pair(num_hidden_layers=3), **prompts(9), assistant_early_exit=2)


@pytest.mark.parametrize("negative", [False, True])
def test_guidance_runs_both_passes_on_blocks(pair, negative, steps):
    other = {
        f"negative_prompt_{name.removeprefix('input_')}": x for name, x in prompts(5, 2).items()
    }
    check(pair, **prompts(9, 4), guidance_scale=2.0, **(other if negative else {}))
    assert len(steps) == 2 * 2 * 9


@pytest.mark.parametrize("offset", [0, 300])
def test_explicit_position_ids(pair, offset):
    positions = offset + 2 * torch.arange(9, device=DEVICE) * torch.tensor(
        [[1], [2]], device=DEVICE
    )
    check(pair, **prompts(9, 4), position_ids=positions)


@each_window
def test_masks_with_holes(window):
    inputs = prompts(90, 60, 90)
    inputs["attention_mask"][0, 70:85] = 0
    inputs["attention_mask"][2, 1:89:2] = 0
    check(build_pair("mistral", sliding_window=window), **inputs, max_new_tokens=20)


def test_repeated_prompts_are_computed_and_stored_once(pair, pools):
    inputs = {name: x[[0, 1, 0, 1]] for name, x in prompts(200, 130).items()}
    check(pair, **inputs, do_sample=True, num_return_sequences=2)
    assert hfaccel.report(pair.fast).prefill_tokens == 330
    assert pools[-1].num_used == 3 + 2 + 8  # Full blocks, and a tail each.


def test_equal_ids_with_other_positions_or_masks_are_not_shared(pair):
    inputs = {name: x.repeat(3, 1) for name, x in prompts(9).items()}
    inputs["attention_mask"][1, 0] = 0
    positions = torch.arange(9, device=DEVICE) * torch.tensor([[1], [1], [2]], device=DEVICE)
    check(pair, **inputs, position_ids=positions)
    assert hfaccel.report(pair.fast).prefill_tokens == 26


def test_copies_of_embeddings_are_computed_once_and_left_alone(pair):
    embeds = pair.stock.get_input_embeddings()(prompts(9, 9)["input_ids"]).detach()
    before = embeds.clone()
    check(
        pair, inputs_embeds=embeds, do_sample=True, num_return_sequences=3, repetition_penalty=1.2
    )
    assert hfaccel.report(pair.fast).prefill_tokens == 18
    assert torch.equal(embeds, before)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "min_new_tokens": 2}], ids=str)
def test_finished_rows_leave_the_batch(pair, steps, options):
    def scenario(model):
        ends = torch.tensor([12, 60, 30, 14], device=DEVICE)
        stop = transformers.StoppingCriteriaList([lambda ids, scores: ends <= ids.shape[1]])
        limits = {"stopping_criteria": stop, "eos_token_id": 101, "max_new_tokens": 80}
        return generate(model, **prompts(9, 4, 6, 2), **limits, **options)

    check_scenario(pair, scenario)
    assert [steps[index][0] for index in (0, 10, 40)] == [4, 2, 1]


def test_a_custom_processor_still_sees_finished_rows(pair):
    inputs = prompts(9, 4)
    eos = new_tokens(pair.stock, inputs)[1][1]

    def scenario(model):
        seen = []
        record = transformers.LogitsProcessorList([lambda ids, x: seen.append(x) or x])
        return generate(model, **inputs, eos_token_id=eos, logits_processor=record), seen

    check_scenario(pair, scenario)


@each_window
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 40}], ids=["own", "stocks"])
def test_chunks_attend_to_paged_history(monkeypatch, window, options):
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 50)
    check(build_pair("mistral", sliding_window=window), **prompts(170, 3, 20, 75), **options)


def test_blocks_that_leave_the_window_are_reused(monkeypatch, pools):
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 64)
    check(build_pair("mistral", sliding_window=WINDOW), **prompts(400), max_new_tokens=100)
    assert max(pool.capacity for pool in pools) <= 3


def test_memory_follows_the_tokens_not_the_limit(pair, pools):
    eos = new_tokens(pair.stock, prompts(6))[0][3]
    check(pair, **prompts(6), eos_token_id=eos, max_new_tokens=100_000)
    assert [pool.capacity for pool in pools] == [1, 1]


@each_changing_rope
def test_rope_that_changes_with_length(monkeypatch, rope):
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 16)
    limit = 24 if rope["rope_type"] == "dynamic" else 48
    pair = build_pair(rope_parameters={"rope_theta": 1e4} | rope, max_position_embeddings=limit)
    for lengths in [(20, 5), (40, 3), (30,), (5,)]:  # Dynamic RoPE remembers its longest call.
        check(pair, **prompts(*lengths), eos_token_id=list(range(3, 12)))
    check(pair, **prompts(20), num_beams=2)
    assert_on_graphs(pair.fast)


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_resized_between_calls(tied):
    pair = build_pair(tie_word_embeddings=tied)
    check(pair, **prompts(9, 4))
    for model in pair:
        torch.manual_seed(0)
        model.resize_token_embeddings(140, mean_resizing=False)
    check(pair, input_ids=ids_of(9) + 39, do_sample=True)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3, "temperature": 0.8, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "top_p": 0.8},
        {"typical_p": 0.7, "temperature": 1.5},
        {"renormalize_logits": True, "epsilon_cutoff": 0.01},
    ],
    ids=["all-fused", "penalty-called", "typical", "renormalised"],
)
def test_processors_fused_or_called(pair, options):
    check(pair, **prompts(30, 12), do_sample=True, max_new_tokens=20, **options)


def test_ids_on_the_cpu_and_in_int32(pair):
    inputs = {name: x.cpu().int() for name, x in prompts(9, 4).items()}
    check(pair, **inputs, do_sample=True)


def test_without_a_cache_none_is_returned(pair):
    for options in ({}, {"num_beams": 2}):
        check(pair, **prompts(9, 4), use_cache=False, **options)
    assert generate(pair.fast, **prompts(9), use_cache=False, **RETURNED).past_key_values is None


def test_a_stray_window_in_llamas_config_changes_nothing_without_a_cache():
    check(build_pair(sliding_window=WINDOW), **prompts(150, 90), use_cache=False)


def test_nan_in_one_row_stays_there(pair):
    inputs = prompts(5, 100)
    embeds = pair.stock.get_input_embeddings()(inputs.pop("input_ids")).detach()
    embeds[1, 3] = torch.nan
    check_scenario(pair, lambda model: generate(model, inputs_embeds=embeds, **inputs)[0])


def test_a_callback_may_generate_with_the_same_model(pair):
    def scenario(model):
        def consult(ids, scores):
            return scores + model.generate(ids[:, -3:], max_new_tokens=3, **WITH_LOGITS).logits[-1]

        processors = transformers.LogitsProcessorList([consult])
        return generate(model, **prompts(9, 9), logits_processor=processors, max_new_tokens=4)

    check_scenario(pair, scenario)


def test_inference_mode_then_not(pair):
    def scenario(model):
        with torch.inference_mode():
            first = generate(model, **prompts(9), do_sample=True, **RETURNED)
        ids = first.sequences.clone()
        return ids, generate(model, input_ids=ids, past_key_values=first.past_key_values)

    assert_same(scenario(pair.fast), scenario(pair.stock))


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")
@pytest.mark.parametrize("executor", ["fused", "generic"])
def test_a_repetition_penalty_after_padded_embeddings_alone(pair, executor):
    inputs = prompts(9, 4, 14, 2)
    embeds = pair.stock.get_input_embeddings()(inputs.pop("input_ids")).detach()
    options = {"inputs_embeds": embeds, "repetition_penalty": 0.3, "max_new_tokens": 16}
    hfaccel.patch(pair.fast, executor=executor)
    check_scenario(pair, lambda model: generate(model, **inputs, **options))
