"""Drafts from the call's own tokens: fewer steps, and nothing else that a caller could notice."""

import copy

import numpy as np
import pytest
import torch
import transformers

import hfaccel
from hfaccel.engine import drafts
from hfaccel.engine.drafts import Acceptance, DraftCosts, Drafter, draft_lengths
from tests.helpers.changes import FOLLOWED, LEFT_TO_STOCK, calling
from tests.helpers.models import RETURNED, TINY
from tests.helpers.pairs import (
    DEVICE,
    WITH_LOGITS,
    Pair,
    RecordingStreamer,
    build_model,
    check_scenario,
    generate,
    new_tokens,
    prompts,
    rng_state,
)

ESTIMATE_COSTS = drafts._estimate_costs
LONG = {"max_new_tokens": 70}
SAMPLED = {"do_sample": True, "temperature": 0.1}  # Most drafts are right, and some are not.
pytestmark = pytest.mark.usefixtures("graphs", "free_drafts")


def repeating(family="llama", **options):
    """With its layers nearly silenced, each token mostly decides the next."""
    models = [build_model(family, **TINY.get(family, {})) for _ in range(2)]
    for model in models:
        for name, parameter in model.named_parameters():
            if any(x in name for x in ("o_proj", "down_proj", "post_feedforward")):
                parameter.data *= 0.05
        model.lm_head.weight.data[16:] *= 0.01  # So that the cycle begins soon.
    return Pair(models[0], hfaccel.patch(models[1], **options))


def steps_saved(pair, scenario):
    output = check_scenario(pair, lambda model: (scenario(model), rng_state()))[0]
    output = output[0] if type(output) is tuple else output
    sequences = output if isinstance(output, torch.Tensor) else output.sequences
    return sequences.shape[1] - 10 - hfaccel.report(pair.fast).steps


@pytest.mark.parametrize("family", ["llama", "ministral", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("options", [RETURNED, WITH_LOGITS], ids=["apart", "in-step"])
def test_tokens_caches_and_logits(family, options):
    assert (
        steps_saved(repeating(family), lambda x: generate(x, **prompts(9), **LONG, **options)) > 9
    )


@pytest.mark.parametrize("lengths", [(9,), (9, 4, 6)], ids=str)
@pytest.mark.parametrize(
    "options", [SAMPLED, {"repetition_penalty": 1.02}], ids=["sampled", "penalty"]
)
def test_each_row_has_its_own_drafts(lengths, options):
    assert (
        steps_saved(repeating(), lambda x: generate(x, **prompts(*lengths), **LONG, **options)) > 0
    )


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("options", [WITH_LOGITS, SAMPLED], ids=["greedy", "sampled"])
def test_the_generic_executor(family, options):
    pair = repeating(family, executor="generic")
    saved = steps_saved(pair, lambda x: generate(x, **prompts(9), **LONG, **options))
    assert saved > 0 or family == "gpt_oss"  # Its window ends the drafts early.


def test_the_generic_executor_stops_drafts_at_a_window_that_only_the_cache_has():
    pair = repeating(executor="generic")
    for model in pair:
        model.config.sliding_window = 50
    assert steps_saved(pair, lambda x: generate(x, **prompts(9), **LONG, **WITH_LOGITS)) > 0


@pytest.mark.parametrize("change", ["is_causal", "rope", "hook"])
def test_the_generic_executor_uses_no_draft_that_would_differ(change):
    pair = repeating(executor="generic")
    for model in pair:
        if change == "is_causal":
            model.config.is_causal = False
        elif change == "rope":
            model.config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
            model.config.max_position_embeddings = 20
            model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(DEVICE).eval()
        else:
            model.model.norm.register_forward_hook(lambda module, _, x: x * x.shape[1])
    assert steps_saved(pair, lambda x: generate(x, **prompts(9), **LONG, **WITH_LOGITS)) <= 0
    notes = hfaccel.report(pair.fast).notes
    assert any("speculation stopped" in note for note in notes) == (change == "is_causal")


def test_a_stop_in_the_middle_of_a_draft(tokenizer):
    pair, ids = repeating(), prompts(9)["input_ids"]
    for _ in range(2):  # The prompt then has the cycle twice, so drafts begin at once.
        ids = generate(pair.stock, input_ids=ids, max_new_tokens=30)
    last = new_tokens(pair.stock, {"input_ids": ids})[0][1:3]
    stops = [{"eos_token_id": last[1]}, {"stop_strings": tokenizer.decode(last), "eos_token_id": 2}]
    for stop in stops:
        options = stop | SAMPLED | RETURNED | LONG | {"input_ids": ids, "tokenizer": tokenizer}
        check_scenario(pair, lambda x, options=options: (generate(x, **options), rng_state()))


def test_callbacks_get_stocks_calls_in_order():
    def scenario(model):
        streamer, cache = RecordingStreamer(), transformers.DynamicCache(config=model.config)

        def processor(input_ids, scores):
            streamer.events.append((input_ids, scores, cache.get_seq_length(), torch.rand(1)))
            return scores

        options = {"streamer": streamer, "logits_processor": [processor], "past_key_values": cache}
        return generate(model, **prompts(9), **LONG, **SAMPLED, **options), streamer.events, cache

    assert steps_saved(repeating(), scenario) > 9


def test_a_stock_streamer(tokenizer):
    def scenario(model):
        streamer = transformers.TextIteratorStreamer(tokenizer)
        return generate(model, **prompts(9), **LONG, streamer=streamer), list(streamer)

    assert steps_saved(repeating(), scenario) > 9


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize("change", [FOLLOWED[2], LEFT_TO_STOCK[0]], ids=lambda x: x.__name__)
def test_a_change_to_the_model_drops_what_was_verified(change):
    def scenario(model):
        callback = calling("streamer", {60: lambda: change(model)})
        return generate(model, **prompts(9), **LONG, **WITH_LOGITS, **callback)

    check_scenario(repeating(), scenario, may_fall_back=True)


def test_the_prefix_cache_gets_only_accepted_tokens():
    pair = repeating(prefix_cache="1MiB")
    ids = generate(pair.fast, **prompts(9), **LONG, **SAMPLED)
    turn = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    check_scenario(pair, lambda model: generate(model, **turn, **WITH_LOGITS))
    assert hfaccel.report(pair.fast).prefill_tokens == 1


@pytest.mark.parametrize("case", ["recurrent", "many rows"])
def test_where_there_are_no_drafts(case):
    pair = repeating("qwen3_5" if case == "recurrent" else "llama")
    inputs = prompts(*[9] * (1 if case == "recurrent" else 17))
    assert steps_saved(pair, lambda x: generate(x, **inputs, max_new_tokens=40)) == 0


@pytest.mark.parametrize("options", [{}, RETURNED], ids=["in step", "apart"])
def test_on_a_gpu_only_a_lone_row_drafts(options, steps, monkeypatch):
    def on_a_gpu(executor):
        on_the_card = copy.copy(executor)
        on_the_card.device = torch.device("cuda")
        return ESTIMATE_COSTS(on_the_card)._replace(step=0, token=1e-3)

    monkeypatch.setattr(drafts, "_estimate_costs", on_a_gpu)
    pair, inputs = repeating(), prompts(9, 5, 7)
    first, second, last = map(set, new_tokens(pair.stock, inputs, **LONG))
    ends = list((first | second) - last)  # The last row goes on alone.
    check_scenario(pair, lambda x: generate(x, **inputs, **LONG, **options, eos_token_id=ends))
    assert min(steps) == (1, 1) and {tokens for _, tokens in steps} == {1}
    assert steps_saved(pair, lambda x: generate(x, **prompts(9), **LONG, **options)) > 9


@pytest.mark.parametrize("seed", range(5))
def test_the_match_is_the_longest(seed):
    ids = np.random.default_rng(seed).choice([5, 0xD800, 200_000], 120).tolist()
    drafter = Drafter(np.array(ids[:2]), Acceptance())
    for end in range(3, len(ids)):
        drafter.add(ids[end - 1])
        followers = {}  # By the length of a match.
        for length in range(2, end):
            for stop in range(length, end):
                if ids[stop - length : stop] == ids[end - length : end]:
                    followers.setdefault(length, set()).add(ids[stop])
        assert drafter.match == max(followers, default=0)
        assert not drafter.match or drafter.draft(1, 10**6)[0] in followers[drafter.match]


def test_another_sample_of_the_prompt_is_a_source():
    acceptance = Acceptance()
    ahead, behind = (Drafter(np.array(ids), acceptance) for ids in ([1, 2, 3, 4, 5, 6], [1, 2]))
    behind.siblings = [ahead]
    behind.add(3)
    assert (behind.match, behind.draft(5, 100)) == (3, [4, 5, 6])


def test_drafts_follow_the_acceptance_so_far():
    drafter, costs = Drafter(np.arange(40) % 20, Acceptance()), DraftCosts(0.5, 0.01)
    assert draft_lengths([drafter], [5], costs) == [5]
    for _ in range(30):
        drafter.acceptance.record(drafter.match, False)
    assert draft_lengths([drafter], [5], costs) is None
