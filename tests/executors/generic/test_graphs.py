"""Which steps the generic executor replays, and that the others are still stock's."""

import functools
import inspect
import itertools

import accelerate
import pytest
import torch
import transformers

import hfaccel
from hfaccel.engine import traced_graph
from hfaccel.executors.generic import dense_kv
from hfaccel.patches.call.generic.batch import DenseBatch
from hfaccel.patches.model.state import PATCH_STATES
from tests.helpers.changes import calling
from tests.helpers.pairs import (
    DEVICE,
    WITH_LOGITS,
    Pair,
    add_lora,
    assert_same,
    build_pair,
    check,
    check_scenario,
    generate,
    new_tokens,
    prompts,
)
from tests.helpers.tiny_models import (
    image_prompts,
    randomise,
    settings_for,
    text_model,
    text_prompts,
    vision_model,
)

pytestmark = pytest.mark.usefixtures("graphs")
SAMPLED = {"do_sample": True, "top_k": 0}
CALLS = []


def pair_of(kind, build=text_model, **overrides):
    return Pair(
        build(kind, **overrides), hfaccel.patch(build(kind, **overrides), executor="generic")
    )


def assert_replayed(model):
    report = hfaccel.report(model)
    assert (report.executor, report.cuda_graph) == ("generic", True), report
    assert not any("no CUDA graphs" in note for note in report.notes), report


def assert_not_replayed(model, word):
    report = hfaccel.report(model)
    assert report.accelerated and not report.cuda_graph and word in report.notes[-1], report


@pytest.mark.parametrize("kind", ["gemma3_text", "llama4_text", "mistral", "lfm2", "bloom"])
def test_buffers_that_grow_and_windows_that_move_back(kind, monkeypatch):
    monkeypatch.setattr(dense_kv, "SLIDING_SLACK", 6)
    monkeypatch.setattr(dense_kv, "MIN_SPARE_COLUMNS", 12)
    monkeypatch.setattr(dense_kv, "SPARE_TOKENS", 1)
    pair = pair_of(kind)
    check(pair, **text_prompts(9, 4), max_new_tokens=45, **SAMPLED)
    assert_replayed(pair.fast)
    assert len(PATCH_STATES[pair.fast].graphs.plans) > 1


def test_modules_are_called_for_the_prompt_and_one_trace(monkeypatch):
    pair, calls, run = pair_of("gemma2"), [], traced_graph.GenericExecutor.run
    check(pair, **text_prompts(9))
    monkeypatch.setattr(traced_graph, "make_plan", None)
    monkeypatch.setattr(traced_graph.GenericExecutor, "run", lambda *x: calls.append(0) or run(*x))
    generate(pair.fast, **text_prompts(9, seed=1))
    assert len(calls) == 1
    assert_replayed(pair.fast)


def test_a_setting_changed_between_calls_makes_another_plan():
    pair = pair_of("gemma2")

    def last_logits(model):
        return generate(model, **text_prompts(9), **WITH_LOGITS).logits[-1]

    before = check_scenario(pair, last_logits)
    for model in pair:
        model.model.layers[1].pre_feedforward_layernorm.eps = 50.0
    assert (check_scenario(pair, last_logits) - before).abs().max() > 0.01
    assert_replayed(pair.fast)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_a_returned_cache_has_no_step_too_many_and_no_spare_room(kind):
    pair, inputs = pair_of(kind), text_prompts(20)
    eos = new_tokens(pair.stock, inputs, **SAMPLED)[0][5]
    check(pair, **inputs, **SAMPLED, eos_token_id=eos, max_new_tokens=90)
    cache = generate(pair.fast, **inputs, return_dict_in_generate=True).past_key_values
    held = [layer.keys for layer in cache.layers if hasattr(layer, "keys")]
    assert all(keys.untyped_storage().nbytes() == keys.nbytes for keys in held)


@pytest.mark.parametrize("kind", ["phi", "qwen3_5_text"])
def test_a_static_cache_is_returned_filled(kind):
    pair, options = pair_of(kind), text_prompts(20, 3) | WITH_LOGITS
    options |= {"cache_implementation": "static", "disable_compile": True}
    check_scenario(pair, lambda model: generate(model, **options))
    assert_replayed(pair.fast)


@pytest.mark.parametrize("kind", ["phi", "granitemoehybrid"])
def test_inference_mode(kind):
    pair = pair_of(kind)
    with torch.inference_mode():
        check(pair, **text_prompts(9, 4))
    assert_replayed(pair.fast)


def test_autocast_is_part_of_the_trace():
    pair, options = pair_of("olmo2"), text_prompts(9) | WITH_LOGITS | {"max_new_tokens": 6}
    options["prefix_allowed_tokens_fn"] = lambda row, ids: [5]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        expected, actual = (torch.stack(generate(model, **options).logits) for model in pair)
    assert_replayed(pair.fast)
    assert torch.equal(actual, actual.bfloat16().float())
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_a_branch_on_positions_is_followed():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 32.0}
    pair = pair_of("llama", rope_parameters=rope)
    check(pair, **text_prompts(9), max_new_tokens=20, **SAMPLED)
    assert hfaccel.report(pair.fast).cuda_graph


def test_lora_and_hidden_states_are_replayed():
    pair = Pair(*map(add_lora, pair_of("gemma2")))
    check(pair, **text_prompts(9, 4), output_hidden_states=True)
    assert_replayed(pair.fast)


def test_what_the_fused_executor_declines_is_taken_with_a_note():
    pair = build_pair()
    check(pair, **prompts(9, 4, side="right"))
    assert_replayed(pair.fast)
    assert "padding_side='left'" in hfaccel.report(pair.fast).notes[0]
    check(pair, **prompts(9, 4))
    assert hfaccel.report(pair.fast).executor == "fused"


def test_offloaded_weights_are_not_built_into_a_graph():
    pair = pair_of("phi")
    accelerate.cpu_offload(pair.fast.model.layers[1], DEVICE)
    check(pair, **text_prompts(9, 4))
    assert_not_replayed(pair.fast, "moves weights")


@pytest.mark.parametrize("name", ["mlp.down_proj", "self_attn.v_proj", "input_layernorm"])
def test_a_weight_that_gets_new_data_during_a_call(name):
    def scenario(model):
        weight = model.model.layers[1].get_submodule(name).weight
        change = calling("criterion", {4: lambda: setattr(weight, "data", weight.data * -2)})
        return generate(model, **text_prompts(9), **WITH_LOGITS, **change)

    pair = pair_of("gemma2")
    check_scenario(pair, scenario)
    assert_replayed(pair.fast)


def test_float64():
    pair = Pair(*(model.double() for model in pair_of("phi")))
    check(pair, **text_prompts(9, 4), **SAMPLED)
    assert_replayed(pair.fast)


def test_adapter_names():
    pair = Pair(*map(add_lora, build_pair()))
    check(pair, **prompts(9, 4), adapter_names=["default", "__base__"])
    assert_not_replayed(pair.fast, "hook")


class Scaled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * self.scale(x)

    def scale(self, x):
        return 3.0


class CountsInAnAttribute(Scaled):
    calls = 0

    def scale(self, x):
        self.calls += 1
        return self.calls


class CountsInABuffer(Scaled):
    def __init__(self, inner):
        super().__init__(inner)
        self.register_buffer("calls", torch.zeros((), device=DEVICE))

    def scale(self, x):
        return self.calls.add_(1)


class CountsInAGlobal(Scaled):
    def scale(self, x):
        CALLS.append(None)
        return len(CALLS)


class CountsInAnIterator(Scaled):
    def __init__(self, inner):
        super().__init__(inner)
        self.counter = itertools.count()

    def scale(self, x):
        return next(self.counter)


class ReadsItsValues(Scaled):
    def scale(self, x):
        return 3.0 if x.sum() > 0 else -3.0


class Draws(Scaled):
    def scale(self, x):
        return torch.rand_like(x)


@pytest.mark.parametrize(
    ("cls", "word"),
    [
        (Scaled, None),
        (CountsInABuffer, None),
        (CountsInAnAttribute, "state"),
        (CountsInAGlobal, "state"),
        (CountsInAnIterator, "next()"),
        (ReadsItsValues, "branches"),
        (Draws, "random"),
    ],
)
def test_modules_of_the_users_own(cls, word):
    pair, inputs = pair_of("gemma2"), text_prompts(9)
    eos = {"eos_token_id": list(range(0, 128, 9)), "min_new_tokens": 7, "max_new_tokens": 40}
    for model in pair:
        model.model.layers[2].mlp.act_fn = cls(model.model.layers[2].mlp.act_fn)

    def scenario(model):
        CALLS.clear()
        outputs = [generate(model, **inputs, **SAMPLED, **eos, **x) for x in ({}, WITH_LOGITS)]
        return outputs, len(CALLS), getattr(model.model.layers[2].mlp.act_fn, "calls", None)

    check_scenario(pair, scenario)
    assert_not_replayed(pair.fast, word) if word else assert_replayed(pair.fast)


def test_a_callback_may_change_what_the_users_code_reads():
    def scenario(model):
        scale, mlp = [1.0], model.model.layers[0].mlp
        mlp.forward = lambda x: x * scale[0]
        change = calling("streamer", {5: lambda: scale.insert(0, -9.0)})
        return generate(model, **text_prompts(9), **WITH_LOGITS, **change)

    check_scenario(pair_of("gemma2"), scenario)


@pytest.mark.parametrize("kind", ["phi", "bloom"])
def test_a_model_that_counts_the_masks_columns_is_not_replayed(kind):
    pair = pair_of(kind)
    for model in pair:

        def forward(model=model, **inputs):
            output = type(model).forward(model, **inputs)
            return type(output)(
                **{**output, "logits": output.logits / inputs["attention_mask"].shape[1]}
            )

        forward.__signature__ = inspect.signature(model.forward)
        model.forward = forward
    check(pair, **text_prompts(9, 4))
    assert_not_replayed(pair.fast, "something else")


def test_attention_that_is_not_known_to_mask_spare_columns_is_not_replayed():
    pair = pair_of("gpt_neo")
    check(pair, **text_prompts(20, 4))
    assert_not_replayed(pair.fast, "fixed size")


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss", "qwen3_5_text", "bert"])
def test_use_cache_false_is_stocks_or_falls_back(kind):
    check(pair_of(kind), **text_prompts(20, 4), use_cache=False, may_fall_back=kind[0] != "g")


def test_two_images_with_one_prompt_and_a_prefix_cache():
    pair = pair_of("llava", vision_model)
    hfaccel.patch(pair.fast, prefix_cache="1MiB")
    inputs = image_prompts("llava", 24)
    first = check(pair, **inputs, **SAMPLED)
    other = inputs | {"pixel_values": -3 * inputs["pixel_values"]}
    assert not torch.equal(check(pair, **other, **SAMPLED), first)
    assert hfaccel.report(pair.fast).prefill_tokens == 1  # `check` makes each call twice.


def llama_vision():
    text = settings_for("llama") | {"cross_attention_layers": [1]}
    tower = {"hidden_size": 16, "intermediate_size": 16, "attention_heads": 2, "max_num_tiles": 1}
    tower |= {"num_hidden_layers": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    tower |= {"image_size": 8, "patch_size": 4, "supported_aspect_ratios": [[1, 1]]}
    config = transformers.MllamaConfig(
        text_config=text, vision_config=tower | {"vision_output_dim": 32}, image_token_index=120
    )
    torch.manual_seed(0)
    return randomise(transformers.MllamaForConditionalGeneration(config), 0)


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.filterwarnings("ignore:hfaccel is slow")
@pytest.mark.parametrize("lengths", [(9,), (9, 4)])
@pytest.mark.parametrize("with_image", [False, True])
def test_llama_3_2_vision(lengths, with_image):
    inputs, rows = text_prompts(*lengths), len(lengths)
    if with_image:
        ones = functools.partial(torch.ones, dtype=torch.long, device=DEVICE)
        inputs |= {
            "pixel_values": torch.linspace(-2, 2, rows * 192, device=DEVICE).view(
                -1, 1, 1, 3, 8, 8
            ),
            "aspect_ratio_ids": ones(rows, 1),
            "aspect_ratio_mask": ones(rows, 1, 1),
            "cross_attention_mask": ones(rows, 9, 1, 1),
        }
    check(Pair(llama_vision(), hfaccel.patch(llama_vision())), **inputs, max_new_tokens=16)


@pytest.mark.parametrize("kind", ["gemma3_text", "gemma3n_text"])
def test_a_rope_of_one_layer_type_that_depends_on_the_length_rules_waves_out(kind):
    rope = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    rope["full_attention"] = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
    pair = pair_of(kind, rope_parameters=rope, max_position_embeddings=16)
    inputs = text_prompts(40, 5, 6, 7)
    check(pair, **inputs, **SAMPLED)
    hfaccel.patch(
        pair.fast, executor="generic", kv_memory=hfaccel.report(pair.fast).peak_kv_bytes // 2
    )
    with pytest.raises(torch.OutOfMemoryError, match="RoPE depends on the batch's longest row"):
        generate(pair.fast, **inputs)


@pytest.mark.parametrize(("kind", "executor"), [("llama", "fused"), ("opt", "generic")])
def test_a_wrapper_whose_inner_model_generates(kind, executor):
    class Wrapper(transformers.PreTrainedModel):
        def __init__(self, inner):
            super().__init__(transformers.PreTrainedConfig())
            self.language_model = inner

        def generate(self, input_ids, **kwargs):
            embeds = self.language_model.get_input_embeddings()(input_ids).detach() * 2
            return self.language_model.generate(inputs_embeds=embeds, **kwargs)

    pair = Pair(Wrapper(text_model(kind)), hfaccel.patch(Wrapper(text_model(kind))))
    check(pair, **text_prompts(9, 4))
    assert hfaccel.report(pair.fast).executor == executor
    hfaccel.unpatch(pair.fast)
    assert type(pair.fast.language_model) is type(pair.stock.language_model)


def test_the_executor_argument():
    with pytest.raises(ValueError, match="executor is 'fast'"):
        hfaccel.patch(text_model("gpt2"), executor="fast")
    with pytest.raises(NotImplementedError, match="no fused decoder for GPT2"):
        hfaccel.patch(text_model("gpt2"), executor="fused", strict=True)


@pytest.mark.download
@pytest.mark.exhaustive
def test_trained_gpt2():
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(["The sky is", "Once upon a time, in"], padding=True, return_tensors="pt")
    modes = [inputs.to(DEVICE) | {"max_new_tokens": 24, "do_sample": x} for x in (False, True)]
    expected = [generate(model, **mode) for mode in modes]
    assert_same([generate(hfaccel.patch(model), **mode) for mode in modes], expected)
    assert_replayed(model)


@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text"])
@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}], ids=str)
def test_steps_follow_one_another_without_the_models_call(kind, mode, monkeypatch):
    """The window passes its slack, and the buffers have to grow."""
    monkeypatch.setattr(dense_kv, "SLIDING_SLACK", 12)
    monkeypatch.setattr(dense_kv, "SPARE_TOKENS", 0)
    monkeypatch.setattr(dense_kv, "MIN_SPARE_COLUMNS", 24)
    calls, run = [], DenseBatch.run
    monkeypatch.setattr(DenseBatch, "run", lambda *args: calls.append(None) or run(*args))
    pair = Pair(text_model(kind), hfaccel.patch(text_model(kind), executor="generic"))
    check(pair, **text_prompts(9, 4), **mode, max_new_tokens=60)
    assert hfaccel.report(pair.fast).steps >= 59 and len(calls) < 30
