"""Drafts: fewer steps, and nothing else that a caller could notice."""

import copy

import numpy as np
import pytest
import torch
import transformers

import hfaccel
from hfaccel.engine import graph_capture
from hfaccel.engine.drafts import forest
from hfaccel.engine.drafts.costs import DraftCosts
from hfaccel.engine.drafts.repeats import Acceptance, Repeats
from hfaccel.engine.drafts.sizing import TreeSizer
from hfaccel.engine.engine import Engine
from hfaccel.engine.sequence import Request, Sequence
from hfaccel.engine.usage import Usage
from hfaccel.executors.fused import bits
from hfaccel.kernels import backend
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.model.state import PATCH_STATES
from tests.helpers.changes import FOLLOWED, LEFT_TO_STOCK, calling
from tests.helpers.models import RETURNED, TINY
from tests.helpers.pairs import (
    DEVICE,
    VOCAB_SIZE,
    WITH_LOGITS,
    Pair,
    RecordingStreamer,
    assert_same,
    build_model,
    build_pair,
    check_scenario,
    generate,
    new_tokens,
    prompts,
    rng_state,
)

LONG = {"max_new_tokens": 70}
SAMPLED = {"do_sample": True, "temperature": 0.1}  # Most drafts are right, and some are not.
REFERENCES = backend.TORCH  # The `graphs` fixture puts others in their place.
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


FREE_FAMILIES = ["llama", "gemma3", "gemma4", "qwen3_moe", "deepseek_v3", "qwen3_5"]
FREE_OPTIONS = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 8, "repetition_penalty": 1.3},
    "in step": WITH_LOGITS,
}


def few_words(family="llama", **options):
    """It does not repeat itself, but nearly all its tokens are among a few."""
    pair = build_pair(family, **TINY.get(family, {}))
    for model in pair:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        model.lm_head.weight.data[12:] *= 0.2
    hfaccel.patch(pair.fast, **options)
    return pair


@pytest.mark.parametrize("family", FREE_FAMILIES)
@pytest.mark.parametrize("options", FREE_OPTIONS.values(), ids=FREE_OPTIONS)
def test_text_that_does_not_repeat(family, options):
    assert (
        steps_saved(few_words(family), lambda x: generate(x, **prompts(9), **LONG, **options)) > 5
    )


@pytest.mark.parametrize("family", FREE_FAMILIES)
@pytest.mark.parametrize("mode", ["greedy", "sampled"])
def test_a_batch_whose_rows_end_one_by_one(family, mode, steps):
    options = FREE_OPTIONS[mode] | {"eos_token_id": 5, "max_new_tokens": 40}
    pair = few_words(family)
    check_scenario(pair, lambda x: (generate(x, **prompts(9, 4, 6, 2), **options), rng_state()))
    assert len({rows for rows, size in steps if size > 1}) > 1


def test_trees_without_graphs(monkeypatch):
    monkeypatch.setattr("hfaccel.engine.graph_capture.works_on", lambda device: False)
    for family in ("gemma3", "qwen3_5"):
        scenario = lambda x: generate(x, **prompts(9, 3), **LONG)  # noqa: E731
        assert steps_saved(few_words(family), scenario) > 5


def test_a_pass_is_queued_before_the_one_before_is_read(monkeypatch):
    unread, launch_trees = [], Engine.launch_trees

    def recording(self, step, trees):
        (sequence,) = step.decodes.sequences
        unread.append(int(trees.seq_lens[0]) - 1 - sequence.seq_len)
        return launch_trees(self, step, trees)

    monkeypatch.setattr(Engine, "launch_trees", recording)
    check_scenario(few_words(), lambda x: generate(x, **prompts(9), **LONG))
    assert min(unread[1:-2]) == 1 and max(unread) > 1


def test_a_text_that_outgrows_the_devices_copy(monkeypatch):
    monkeypatch.setattr(forest, "MAX_GROWTH", 80)
    options = {"max_new_tokens": 200, "do_sample": True, "top_k": 2}
    assert steps_saved(few_words(), lambda x: generate(x, **prompts(9), **options)) > 9


def test_recurrent_state_is_returned_whole():
    pair = few_words("qwen3_5")
    for options in (RETURNED, WITH_LOGITS):
        stop = {"eos_token_id": new_tokens(pair.stock, prompts(9), **LONG)[0][-1]} | options
        check_scenario(pair, lambda x, stop=stop: generate(x, **prompts(9), **LONG, **stop))


@pytest.mark.parametrize("do_sample", [False, True])
def test_generate_batch_has_the_same_tokens_in_fewer_steps(do_sample):
    config = transformers.GenerationConfig(max_new_tokens=50, do_sample=do_sample, top_k=3)
    model, results = few_words().fast, []
    for speculate in (False, True):
        hfaccel.patch(model, speculate=speculate)
        batching = transformers.ContinuousBatchingConfig(seed=3)
        outputs = model.generate_batch(
            [[3, 4, 5], [6, 7]] * 2, config, batching, progress_bar=False
        )
        results.append(
            ([x.generated_tokens for x in outputs.values()], hfaccel.report(model).steps)
        )
    (plain, num_steps), (drafted, num_passes) = results
    assert plain == drafted and num_passes < num_steps - 5
    assert (plain[0] != plain[2]) == do_sample


@pytest.mark.parametrize("keeps_bits", [True, False])
def test_the_table_outlives_a_call_only_where_drafts_change_no_bit(keeps_bits, monkeypatch):
    monkeypatch.setattr(bits, "why_bits_vary", lambda *_, **__: None if keeps_bits else "a test")
    pair, counts = build_pair(), []
    for _ in range(3):
        counts.append(steps_saved(pair, lambda x: generate(x, **prompts(9), **LONG)))
        if len(counts) == 2:
            hfaccel.release(pair.fast)
            assert not PATCH_STATES[pair.fast].candidates
    assert counts[0] == counts[2] and (
        counts[1] > counts[0] if keeps_bits else counts[1] == counts[0]
    )


def test_foreign_entries_change_no_token(monkeypatch):
    monkeypatch.setattr(bits, "why_bits_vary", lambda *_, **__: None)
    pair = few_words()
    generate(pair.fast, **prompts(9), **LONG)
    (table,) = PATCH_STATES[pair.fast].candidates.values()
    table.tokens.random_(0, 1 << 20)
    table.weights.uniform_(0, 1e6)
    check_scenario(pair, lambda x: generate(x, **prompts(9), **LONG))


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("seed", [0, 1], ids=["right", "wrong"])
def test_an_assistant_drafts_in_the_same_loop(seed, is_patched, monkeypatch):
    pair, assistant = build_pair(), build_model(seed=seed)
    assistant.generation_config.num_assistant_tokens = 4
    expected = generate(pair.stock, **prompts(9), **LONG, assistant_model=assistant)
    hfaccel.patch(pair.fast, speculate=False)
    if is_patched:
        hfaccel.patch(assistant)
    monkeypatch.setattr(Call, "run_as_stock", None)
    actual = generate(pair.fast, **prompts(9), **LONG, assistant_model=assistant)
    assert torch.equal(actual, expected)
    assert (
        hfaccel.report(pair.fast).steps == 14 if seed == 0 else hfaccel.report(pair.fast).steps > 55
    )
    assert hfaccel.report(assistant).accelerated == is_patched


@pytest.mark.parametrize("case", ["eos", "penalty", "window", "streamer", "heuristic", "lookup"])
def test_assisted_calls_are_stocks(case):
    family = "mistral" if case == "window" else "llama"
    pair = repeating(family)
    last = new_tokens(pair.stock, prompts(9))[0][6]

    def scenario(model):
        assistant, streamer = copy.deepcopy(pair.stock), RecordingStreamer()
        assistant.model.norm.weight.data[::3] *= 0.5  # It is right only at times.
        assistant.generation_config.assistant_confidence_threshold = 0
        if case == "heuristic":
            assistant.generation_config.num_assistant_tokens_schedule = "heuristic"
        options = {
            "eos": {"eos_token_id": last},
            "penalty": {"repetition_penalty": 1.2},
            "streamer": {"streamer": streamer},
            "lookup": {"assistant_model": None, "prompt_lookup_num_tokens": 3},
        }
        options = {"assistant_model": assistant} | options.get(case, {})
        ids = generate(model, **prompts(9), **LONG, **options)
        return ids, streamer.events, assistant.generation_config.num_assistant_tokens

    assert steps_saved(pair, scenario) > 0


@pytest.mark.parametrize("case", ["length", "eos", "early exit", "static window"])
@pytest.mark.filterwarnings("ignore:hfaccel")
def test_stocks_assisted_loop_keeps_its_oddities(case):
    """Its drafts overshoot a criterion of the caller's, and some caches cannot take them back."""
    pair = repeating("gemma3" if case == "static window" else "llama")
    assistant = copy.deepcopy(pair.stock)
    assistant.generation_config.assistant_confidence_threshold = 0
    eos = transformers.EosTokenCriteria(new_tokens(pair.stock, prompts(9))[0][3])
    options = {
        "length": {"stopping_criteria": [transformers.MaxLengthCriteria(14)]},
        "eos": {"stopping_criteria": [eos]},
        "early exit": {"assistant_model": None, "assistant_early_exit": 0},
        "static window": {"cache_implementation": "static"},
    }
    options = prompts(9) | {"assistant_model": assistant, "max_new_tokens": 30} | options[case]

    def scenario(model):
        try:
            return generate(model, **options)
        except ValueError as error:
            return str(error)

    assert_same(*map(scenario, pair))


@pytest.mark.parametrize("executor", ["fused", "generic"])
def test_the_default_device_plays_no_part(executor):
    pair = repeating(executor=executor)
    options = prompts(9) | LONG
    with torch.device("meta"):
        assert_same(*(model.generate(**options) for model in pair))
    assert hfaccel.report(pair.fast).steps < 60


@pytest.mark.parametrize("has_graphs", [False, True])
@pytest.mark.parametrize(
    ("family", "executor"), [("llama", "fused"), ("deepseek_v3", "fused"), ("llama", "generic")]
)
def test_a_wrong_draft_that_gives_nan_changes_no_token(family, executor, has_graphs, monkeypatch):
    if not has_graphs:
        monkeypatch.setattr(graph_capture, "works_on", lambda device: False)
        monkeypatch.setattr(backend, "TORCH", REFERENCES)
    pair = repeating(family, executor=executor)
    expected = generate(pair.stock, **prompts(9), **LONG)
    unread = min(set(range(3, VOCAB_SIZE)) - set(expected[0].tolist()))
    pair.fast.get_input_embeddings().weight.data[unread] = torch.nan
    spoilt, draft = [], forest.Forest.draft

    def draft_with_nan(self, sizes, *args):
        drafted = draft(self, sizes, *args)
        if sizes[0] > 2 and len(spoilt) < 2:
            drafted.trees.tokens[2] = unread
            spoilt.append(drafted)
        return drafted

    monkeypatch.setattr(forest.Forest, "draft", draft_with_nan)
    assert torch.equal(generate(pair.fast, **prompts(9), **LONG), expected)
    assert len(spoilt) == 2


@pytest.mark.parametrize("seed", range(5))
def test_the_match_is_the_longest(seed):
    ids = np.random.default_rng(seed).choice([5, 0xD800, 200_000], 120).tolist()
    repeats = Repeats(np.array(ids[:2]), Acceptance())
    for end in range(3, len(ids)):
        repeats.add(ids[end - 1])
        if end % (seed + 1):  # It then catches up with several tokens.
            continue
        pairs = ((length, stop) for length in range(2, end) for stop in range(length, end))
        found = (n for n, stop in pairs if ids[stop - n : stop] == ids[end - n : end])
        assert repeats.longest_match() == max(found, default=0)


def rows(count, ids=None):
    ids = np.arange(40) if ids is None else ids
    return [Sequence(request=Request(Usage()), shown_prompt=ids) for _ in range(count)]


def test_the_size_follows_the_rows_and_the_costs():
    large, small = DraftCosts(0.1, 0.002), DraftCosts(1.2, 0.002)
    assert [TreeSizer(large).size(rows(count), False) for count in (1, 8, 33)] == [32, 8, 1]
    assert TreeSizer(small).size(rows(1), False) == 1
    assert TreeSizer(small).size(rows(1, np.arange(60) % 20), False) == 32
    with_experts = large._replace(experts=3.6, routed=0.25)
    assert TreeSizer(with_experts).size(rows(1), False) == 1


def test_a_small_model_seldom_stops_to_look_for_repeats(monkeypatch):
    sizer, sequences = TreeSizer(DraftCosts(3, 0.002, choice=0.2, match=0.03)), rows(8)
    looks = []
    monkeypatch.setattr(Repeats, "longest_match", lambda _: looks.append(step) or 0)
    for step in range(60):  # noqa: B007 - the stand-in reads it
        assert sizer.size(sequences, False) == 1
        sizer.count_pass(False)
    assert sorted(set(looks)) == [0, 22, 44]


@pytest.mark.parametrize("num_rows", [1, 8])
def test_drafting_outlasts_the_first_passes_on_an_empty_table(num_rows):
    sizer, sequences = TreeSizer(DraftCosts(0.1, 0.001, wait=0.5)), rows(num_rows)
    for number in range(40):
        assert (size := sizer.size(sequences, False)) > 1
        sizer.count_pass(True)
        for _ in sequences:
            sizer.record(size, number > 8 and number % 2)


def test_drafts_that_are_never_right_are_seldom_tried():
    sizer, sequences, sizes = TreeSizer(DraftCosts(0.1, 0.002, wait=0.2)), rows(1), []
    for _ in range(2000):
        sizes.append(sizer.size(sequences, False))
        sizer.count_pass(sizes[-1] > 1)
        if sizes[-1] > 1:
            sizer.record(sizes[-1], 0)
    assert 0 < sum(size > 1 for size in sizes[100:]) < 100
