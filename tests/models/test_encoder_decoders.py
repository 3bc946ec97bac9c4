"""What encoder-decoders do beyond the contract: sharing, keeping, leaving, and their caches."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import hfaccel
from hfaccel.executors.generic import rewrites
from hfaccel.executors.generic.executor import GenericExecutor
from hfaccel.patches.call.device_rules import without_waits
from hfaccel.patches.compat.stock_code import loop_guard
from hfaccel.patches.model.state import PATCH_STATES
from tests.contract.test_encoder_decoders import FRAMES, TIMESTAMPS_FROM, audio, whisper
from tests.helpers.encoder_decoders import AUTO_CLASSES, encoder_decoder, sources
from tests.helpers.pairs import DEVICE, Pair, assert_same, check, check_scenario, generate

pytestmark = pytest.mark.usefixtures("graphs")
RETURNED = {"return_dict_in_generate": True}
LAYERS = RETURNED | {"output_attentions": True, "output_hidden_states": True, "output_scores": True}
SAMPLED = {"do_sample": True, "top_k": 0}
exhaustive = pytest.mark.exhaustive


def pair_of(kind, attention=None, **settings):
    stock, fast = (encoder_decoder(kind, attention, **settings) for _ in range(2))
    return Pair(stock, hfaccel.patch(fast, strict=True))


def whispers():
    return Pair(whisper(), hfaccel.patch(whisper(), strict=True))


def assert_replayed(model):
    report = hfaccel.report(model)
    assert report.cuda_graph and not report.graph_obstacle, report


def spy(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def recording(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, recording)
    return calls


@pytest.mark.parametrize(
    "kind",
    [
        *("moonshine", "vision-encoder-decoder", "encoder-decoder"),
        *(pytest.param(x, marks=exhaustive) for x in ("mbart", "umt5", "longt5", "t5gemma2")),
    ],
)
def test_other_kinds_decode_from_graphs(kind):
    pair = pair_of(kind)
    check(pair, **sources(pair.stock, 22, 9), num_beams=2)
    assert_replayed(pair.fast)


def test_sources_of_similar_lengths_use_one_graph(monkeypatch):
    pair, traces = pair_of("bart"), spy(monkeypatch, GenericExecutor, "trace")
    for seed, lengths in enumerate([(9, 4), (40, 40), (63, 1), (5, 17)]):
        check(pair, **sources(pair.stock, *lengths, seed=seed), **SAMPLED)
        assert_replayed(pair.fast)
    assert len(traces) == 1
    assert len(PATCH_STATES[pair.fast].keeper._kept.steps.idle) == 1


def test_a_source_without_a_mask_hides_its_spare_columns():
    pair = pair_of("t5")
    for length in (9, 30):
        check(pair, input_ids=sources(pair.stock, length, length)["input_ids"])
        assert_replayed(pair.fast)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("mode", [{"num_beams": 3}, SAMPLED | {"num_return_sequences": 3}], ids=str)
def test_rows_of_one_input_share_its_keys_and_values(attention, mode, monkeypatch):
    pair = pair_of("bart", attention)
    name = "shared_attention" if attention == "sdpa" else "shared_product"
    reads = spy(monkeypatch, rewrites, name)
    projected = []
    projection = pair.fast.model.decoder.layers[0].encoder_attn.k_proj
    inputs = sources(pair.stock, 22, 9)
    check(pair, **inputs, **mode)
    assert {len(args[2 if attention == "sdpa" else 1]) for args in reads} == {2}
    assert hfaccel.report(pair.fast).prefill_tokens == 2

    class Shapes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and args[1] is projection.weight:
                projected.append(tuple(args[0].shape[:2]))
            return function(*args, **kwargs or {})

    with Shapes():
        generate(pair.fast, **inputs, **mode, max_new_tokens=2)
    assert projected == [(2, 22)]


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=str)
def test_attention_weights_and_hidden_states_come_from_the_graph(mode):
    pair = pair_of("bart", "eager")
    check(pair, **sources(pair.stock, 22, 9), **LAYERS, **mode)
    assert_replayed(pair.fast)


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2, "early_stopping": True}], ids=str)
def test_a_pass_that_ran_ahead_is_not_in_the_returned_cache(mode):
    pair = pair_of("bart")
    inputs = sources(pair.stock, 22) | mode
    eos = generate(pair.stock, **inputs, max_new_tokens=9)[0, -3:].tolist()
    ids = check(pair, **inputs, eos_token_id=eos, min_new_tokens=6, max_new_tokens=40)
    assert ids.shape[1] < 40
    assert_replayed(pair.fast)


def test_a_returned_cache_outlives_later_calls_and_goes_on():
    def scenario(model):
        inputs = sources(model, 22, 22)
        first = generate(model, **inputs, **RETURNED, **SAMPLED)
        generate(model, **sources(model, 22, 22, seed=1), **SAMPLED)
        earlier = copy.deepcopy(first.past_key_values)
        ids, cache = first.sequences, first.past_key_values
        turn = {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids)}
        return earlier, generate(model, **inputs, **turn, past_key_values=cache, **RETURNED)

    check_scenario(pair_of("t5"), scenario)


@exhaustive
def test_finished_rows_leave(monkeypatch):
    pair = pair_of("bart")
    inputs = sources(pair.stock, *range(3, 43))
    traces = spy(monkeypatch, GenericExecutor, "trace")
    check(pair, **inputs, **SAMPLED, eos_token_id=list(range(5, 128, 12)), max_new_tokens=120)
    rows = [len(args[1].arguments["decoder_input_ids"]) for args in traces]
    assert rows[0] == 40 and min(rows) == 16


def test_supplied_encoder_outputs_and_a_padded_decoder_prompt():
    def scenario(model):
        inputs = sources(model, 22, 9)
        states = BaseModelOutput(model.get_encoder()(**inputs).last_hidden_state.detach())
        ids = torch.tensor([[1, 7, 8], [0, 1, 9]], device=DEVICE)
        prompt = {"decoder_input_ids": ids, "decoder_attention_mask": (ids != 0).long()}
        mask = inputs["attention_mask"]
        return generate(model, encoder_outputs=states, attention_mask=mask, **prompt, num_beams=2)

    pair = pair_of("bart")
    check_scenario(pair, scenario)
    assert_replayed(pair.fast)


@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_other_cache_settings(options):
    pair = pair_of("bart")
    inputs = sources(pair.stock, 22, 9) | options | {"disable_compile": True, "num_beams": 2}
    check_scenario(pair, lambda model: generate(model, **inputs))
    assert_replayed(pair.fast)


def test_lora_and_an_optimizer_step():
    def scenario(model):
        torch.manual_seed(0)
        config = LoraConfig("SEQ_2_SEQ_LM", target_modules=["q", "v"], init_lora_weights=False)
        adapted = get_peft_model(model, config).eval()
        inputs = sources(model, 22, 9)
        before = generate(adapted, **inputs, **RETURNED, output_logits=True)
        adapted(
            **inputs, decoder_input_ids=before.sequences, labels=before.sequences
        ).loss.backward()
        torch.optim.SGD(adapted.parameters(), lr=0.1).step()
        return before, generate(adapted, **inputs, **RETURNED, output_logits=True, num_beams=2)

    pair = pair_of("t5")
    check_scenario(pair, scenario)
    assert_replayed(pair.fast)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_decoder_that_draws_numbers_in_eval_mode(mode, monkeypatch):
    """Some releases do so for LayerDrop. Finding out what its rows may do must draw none."""
    pair = pair_of("bart")
    monkeypatch.setattr(GenericExecutor, "is_stock", lambda self: True)
    forward = type(pair.stock.model.decoder).forward

    def drawing(*args, **kwargs):
        torch.rand([], device=DEVICE)
        return forward(*args, **kwargs)

    monkeypatch.setattr(type(pair.stock.model.decoder), "forward", drawing)
    with mode():
        check(pair, **sources(pair.stock, 22, 9), **SAMPLED)
    (facts,) = PATCH_STATES[pair.fast].keeper._kept.facts.values()
    assert facts.probed and not facts.probed.rows_can_leave


def test_an_assistant():
    pair, assistant = pair_of("bart"), hfaccel.patch(encoder_decoder("bart", decoder_layers=1))
    check(pair, **sources(pair.stock, 22), assistant_model=assistant)


def test_a_row_with_an_empty_source_gets_stocks_result():
    pair = pair_of("t5")
    inputs = sources(pair.stock, 9, 4)
    inputs["attention_mask"][1] = 0
    check(pair, **inputs)
    assert "only zeros" in hfaccel.report(pair.fast).graph_obstacle


@pytest.mark.parametrize("kind", ["fsmt", "led"])
def test_a_decoder_that_does_not_mask_its_cache_gets_no_graph_even_in_bf16(kind):
    pair = Pair(*(model.bfloat16() for model in pair_of(kind)))
    generate(pair.fast, **sources(pair.stock, 22, 9))
    report = hfaccel.report(pair.fast)
    assert report.accelerated and not report.cuda_graph


@pytest.mark.skipif(DEVICE.type == "cuda", reason="there stock fails with an assertion on the card")
@pytest.mark.parametrize("kind", ["bart", "encoder-decoder"])
def test_the_last_position_is_reached_and_not_passed(kind):
    pair = pair_of(kind)
    limit = 512
    ids = torch.ones(1, limit - 8, dtype=torch.long)
    inputs = sources(pair.stock, 9) | {"decoder_input_ids": ids}
    check(pair, **inputs, max_new_tokens=9)
    with pytest.raises((IndexError, RuntimeError)) as stocks:
        generate(pair.stock, **inputs, max_new_tokens=20)
    with pytest.raises(stocks.type):
        generate(pair.fast, **inputs, max_new_tokens=20)


def test_whisper_raises_stocks_errors():
    long_prompt = torch.ones(1, 60, dtype=torch.long, device=DEVICE)
    wrong_bins = {"input_features": torch.zeros(1, 7, FRAMES, device=DEVICE)}
    for inputs in (wrong_bins, audio(FRAMES) | {"decoder_input_ids": long_prompt}):
        errors = []
        for model in whispers():
            with pytest.raises((ValueError, RuntimeError)) as raised:
                model.generate(**inputs, language="en", max_new_tokens=9)
            errors.append((raised.type, str(raised.value)))
        assert errors[0] == errors[1]


FALLBACK = {
    "return_timestamps": True, "temperature": (0.0, 0.4, 0.8), "logprob_threshold": -2.0,
    "compression_ratio_threshold": 1.35, "no_speech_threshold": 0.6, "max_new_tokens": 8,
}  # fmt: skip


def encoded_rows(model, **options):
    """Return the call's result, and each row of features that the encoder was given."""
    rows = []

    class Convolutions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.conv1d and args[1] is model.get_encoder().conv1.weight:
                rows.extend(row.cpu().numpy().tobytes() for row in args[0])
            return function(*args, **kwargs or {})

    with Convolutions():
        return generate(model, **audio(210, 70), **FALLBACK | options), rows


def test_whisper_encodes_each_window_once():
    (expected, stocks), (actual, own) = map(encoded_rows, whispers())
    assert_same(actual, expected)
    assert sorted(own) == sorted(set(stocks)) and len(stocks) > len(own)


def test_whispers_report_covers_all_windows():
    model = whispers().fast
    generate(model, **audio(310), return_timestamps=True, max_new_tokens=8)
    assert hfaccel.report(model).steps > 8


def test_whisper_encodes_again_for_a_hook_or_after_a_callbacks_change():
    def hooked(model):
        calls = []
        model.get_encoder().layers[0].register_forward_hook(lambda *_: calls.append(None))
        return generate(model, **audio(FRAMES), max_new_tokens=6), len(calls)

    def changed(model):
        weight = model.get_encoder().layer_norm.weight
        progress = {"monitor_progress": lambda _: weight.data.neg_()}
        return generate(model, **audio(FRAMES), **progress, **RETURNED, output_logits=True).logits

    check_scenario(whispers(), hooked)
    check_scenario(whispers(), changed)


def test_whisper_encodes_again_after_its_features_are_masked_in_place():
    def scenario(model):
        model.config.apply_spec_augment = True
        model.config.mask_time_prob = 0.3
        model.train().get_encoder().eval()
        np.random.seed(0)
        options = {"temperature": (0.0, 0.4), "logprob_threshold": 0.0, "no_speech_threshold": 1.0}
        return generate(model, **audio(FRAMES), **options)

    assert_same(*map(scenario, whispers()))


@pytest.mark.filterwarnings("ignore:hfaccel")
@pytest.mark.parametrize("change", ["own half", "cross half", "values set aside"])
def test_a_callback_changes_a_supplied_cache(change):
    def scenario(model):
        cache = transformers.EncoderDecoderCache(DynamicCache(), DynamicCache())
        aside = []

        def processor(ids, scores):
            cross = cache.cross_attention_cache
            if ids.shape[1] == 4 and change == "own half":
                cache.self_attention_cache = copy.deepcopy(cache.self_attention_cache)
            elif ids.shape[1] == 4:
                aside.append(cross.layers[0].values)
                if change == "cross half":
                    cross = cache.cross_attention_cache = copy.deepcopy(cross)
                cross.layers[0].values = -2 * cross.layers[0].values
            return scores

        options = {"past_key_values": cache, "logits_processor": [processor], "max_new_tokens": 12}
        output = generate(model, **sources(model, 12), **options, **RETURNED, output_logits=True)
        return output.logits, aside, cache.get_seq_length()

    check_scenario(pair_of("bart"), scenario)


def test_a_plain_call_says_that_only_generate_gains():
    model = hfaccel.patch(pair_of("t5").fast, forward=True)
    inputs = sources(model, 5)
    with torch.no_grad():
        model(**inputs, decoder_input_ids=inputs["input_ids"][:, :1])
    assert "only generate()" in hfaccel.report(model).reason


def test_whispers_encoder_is_stock_again_after_unpatch():
    model = whispers().fast
    assert type(copy.deepcopy(model).get_encoder()) is WhisperEncoder
    assert type(hfaccel.unpatch(model).get_encoder()) is WhisperEncoder


def test_whispers_word_times_with_beams(monkeypatch):
    def scenario(model):
        options = {"return_token_timestamps": True, "return_timestamps": True, "num_beams": 3}
        output = generate(model, **audio(FRAMES, FRAMES), **options)
        return output["sequences"], output["token_timestamps"]

    pair, products = whispers(), spy(monkeypatch, rewrites, "shared_product")
    check_scenario(pair, scenario)
    assert_replayed(pair.fast)
    assert products


@pytest.mark.parametrize("seed", range(4))
def test_stand_ins_give_their_processors_scores(seed):
    random = torch.Generator().manual_seed(seed)
    config = whisper().generation_config
    config._detect_timestamp_from_logprob = seed > 0
    processors = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensAtBeginLogitsProcessor([2, 300], 3, DEVICE),
            transformers.SuppressTokensLogitsProcessor(range(-1, 200, 3), DEVICE),
            transformers.WhisperTimeStampLogitsProcessor(config, 3),
        ]
    )
    stand_ins = without_waits(processors)
    assert not set(map(id, stand_ins)) & set(map(id, processors))
    for length in range(3, 12):
        ids = torch.randint(TIMESTAMPS_FROM - 40, 128, (64, length), generator=random).to(DEVICE)
        scores = 3 * torch.randn(64, 128, generator=random).to(DEVICE)
        assert torch.equal(stand_ins(ids, scores), processors(ids, scores))


@pytest.mark.gpu
@pytest.mark.parametrize("beams", [1, 3])
def test_no_step_of_whisper_waits_for_the_card(beams):
    def count_waits(num_tokens):
        lengths = {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens}
        generate(model, **inputs, **lengths)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning) as caught:
                generate(model, **inputs, **lengths)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        # Whisper's own code reads each result once it is whole.
        files = [x.filename for x in caught if "synchroniz" in str(x.message)]
        return sum("generation_whisper" not in file for file in files)

    model = whispers().fast
    model.generation_config.suppress_tokens = list(range(3, 60))
    inputs = audio(FRAMES, FRAMES) | {"num_beams": beams, "no_repeat_ngram_size": 3}
    inputs |= {"return_timestamps": True, "force_unique_generate_call": True, "language": "en"}
    assert count_waits(40) == count_waits(10)


@exhaustive
@pytest.mark.filterwarnings("ignore")
def test_a_loop_of_the_models_own_is_not_replaced():
    """Some of transformers' speech models have a `_sample` that writes several codes a step."""
    assert loop_guard(encoder_decoder("bart"), is_beam_search=False)
    assert loop_guard(object.__new__(transformers.CsmForConditionalGeneration), False) is None


@exhaustive
@pytest.mark.survey
@pytest.mark.filterwarnings("ignore")
def test_every_encoder_decoder_type():
    from benchmarks.model_types import survey

    results = [result for kind in AUTO_CLASSES if (result := survey(kind, 24, has_encoder=True))]
    assert [x["type"] for x in results if not x["same_tokens"]] == []
    assert sum(x["graphs"] for x in results) >= 0.75 * len(results) > 20


@exhaustive
@pytest.mark.filterwarnings("ignore")
def test_musicgens_guidance_runs_in_stocks_loop():
    def build():
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "ffn_dim": 16}
        tokens = {"vocab_size": 32, "pad_token_id": 32, "bos_token_id": 32, "num_codebooks": 2}
        torch.manual_seed(0)
        config = transformers.MusicgenDecoderConfig(**sizes, **tokens)
        return transformers.MusicgenForCausalLM(config).to(DEVICE).eval()

    ids = torch.full((2, 1), 32, device=DEVICE)
    options = {"input_ids": ids, "guidance_scale": 3.0, "decoder_start_token_id": 32, **SAMPLED}
    options["num_return_sequences"] = 1
    check_scenario(Pair(build(), hfaccel.patch(build())), lambda x: generate(x, **options))
