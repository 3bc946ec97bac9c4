"""Tiny models in pairs, one stock and one patched, and the means to compare their calls."""

import gc
import inspect
import os
import sys
import threading
import weakref
from concurrent.futures import Future
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
import transformers

import hfaccel
from hfaccel.models import ArcticForCausalLM, SolarForCausalLM
from tests.helpers.hub import as_loaded

DEVICE = torch.device(os.environ.get("HFACCEL_TEST_DEVICE", "cpu"))
PAD, BOS, FIRST_TEXT_ID = 0, 1, 3
VOCAB_SIZE = 101
WINDOW = 16
TIMEOUT_S = 120  # Only reached on a hang; leaves room for compiling kernels.

# fp32 rounding moves these logits by about 1e-5; a wrong mask or position, by about 1.
TOLERANCE = {"atol": 1e-3, "rtol": 1e-4}
WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}

FAMILIES = {
    "llama": transformers.LlamaForCausalLM,
    "mistral": transformers.MistralForCausalLM,
    "qwen2": transformers.Qwen2ForCausalLM,
    "qwen3": transformers.Qwen3ForCausalLM,
    "mixtral": transformers.MixtralForCausalLM,
    "qwen3_moe": transformers.Qwen3MoeForCausalLM,
    "arctic": ArcticForCausalLM,
    "solar": SolarForCausalLM,
    "ministral": transformers.MinistralForCausalLM,
    "qwen2_moe": transformers.Qwen2MoeForCausalLM,
    "qwen3_next": transformers.Qwen3NextForCausalLM,
    "qwen3_5": transformers.Qwen3_5ForCausalLM,
    "qwen3_5_moe": transformers.Qwen3_5MoeForCausalLM,
    "gemma2": transformers.Gemma2ForCausalLM,
    "gemma3": transformers.Gemma3ForCausalLM,
    "gemma4": transformers.Gemma4ForCausalLM,
    "phi3": transformers.Phi3ForCausalLM,
    "glm4": transformers.Glm4ForCausalLM,
    "olmo2": transformers.Olmo2ForCausalLM,
    "olmo3": transformers.Olmo3ForCausalLM,
    "granite": transformers.GraniteForCausalLM,
    "smollm3": transformers.SmolLM3ForCausalLM,
    "gpt_oss": transformers.GptOssForCausalLM,
    "deepseek_v2": transformers.DeepseekV2ForCausalLM,
    "deepseek_v3": transformers.DeepseekV3ForCausalLM,
    "ministral3": transformers.Ministral3ForCausalLM,
    "gemma4_moe": transformers.Gemma4ForCausalLM,
    "gemma4_unified": transformers.Gemma4UnifiedForCausalLM,
    "glm4_moe": transformers.Glm4MoeForCausalLM,
    "glm4_moe_lite": transformers.Glm4MoeLiteForCausalLM,
    "granite4": transformers.GraniteMoeHybridForCausalLM,
}

# Newer transformers renamed `past_key_values` to `cache` and accepts both.
CACHE_KEYWORDS = ["past_key_values"]
if "cache" in inspect.signature(transformers.LlamaForCausalLM.forward).parameters:
    CACHE_KEYWORDS.append("cache")

_PROMPT_MASKS = weakref.WeakKeyDictionary()  # By cache.


# Models and inputs


class Pair(NamedTuple):
    stock: transformers.PreTrainedModel
    fast: transformers.PreTrainedModel


def build_model(family="llama", seed=0, **overrides):
    """Build a tiny model whose output depends on context, positions and masks."""
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "pad_token_id": PAD,
        "bos_token_id": BOS,
        "eos_token_id": None,
    }
    model_class = FAMILIES[family]
    model = model_class(model_class.config_class(**settings | overrides))

    # The default initialisation gives near-uniform attention, all-ones norms and
    # all-zero biases, which would hide most mistakes.
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        buffers = (x for x in model.named_buffers() if x[0].endswith(("bias", "layer_scalar")))
        for name, parameter in (*model.named_parameters(), *buffers):
            noise = torch.randn(parameter.shape, generator=generator)
            if "norm" in name or name.endswith(("scalar", "scale")):
                parameter.copy_(parameter + 0.2 * noise)
            elif name.endswith("bias") or parameter.ndim == 1:
                parameter.copy_(0.2 * noise)
            else:
                gain = 0.7 if "o_proj" in name else 1.6
                parameter.copy_(gain * noise / parameter.shape[1] ** 0.5)
    return as_loaded(model.to(DEVICE).eval())


def build_pair(family="llama", **overrides):
    return Pair(
        build_model(family, **overrides),
        hfaccel.patch(build_model(family, **overrides)),
    )


def prompts(*lengths, side="left", seed=0):
    """Return `input_ids` and `attention_mask` for one random prompt per length."""
    width = max(lengths)
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(FIRST_TEXT_ID, VOCAB_SIZE, (len(lengths), width), generator=generator)
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    if side == "left":
        mask = mask.flip(1)
    return {
        "input_ids": ids.masked_fill(mask == 0, PAD).to(DEVICE),
        "attention_mask": mask.to(DEVICE),
    }


def add_lora(model):
    """Wrap `model` in a LoRA adapter that visibly changes its output."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=4,
        target_modules=["q_proj", "v_proj", "down_proj"],
        init_lora_weights=False,
    )
    torch.manual_seed(0)
    return peft.get_peft_model(model, config).eval()


# Running and comparing


def generate(model, **kwargs):
    """Call `generate` from a fixed seed, for 10 new tokens unless told otherwise."""
    if not kwargs.keys() & {"max_length", "generation_config"}:
        kwargs.setdefault("max_new_tokens", 10)
    torch.manual_seed(1234)
    return generate_unseeded(model, **kwargs)


def generate_unseeded(model, **kwargs):
    """Call `generate`, and note which columns of its caches are padding."""
    output, mask = model.generate(**kwargs), kwargs.get("attention_mask")
    if mask is None and "input_ids" in kwargs:
        mask = kwargs["input_ids"] != PAD  # What generate() may infer.
    for value in (*kwargs.values(), *(output.values() if isinstance(output, dict) else ())):
        if isinstance(value, transformers.Cache) and mask is not None:
            _PROMPT_MASKS[value] = mask.bool().clone()
    return output


def new_tokens(model, inputs, **kwargs):
    """Return the generated ids, without the prompt, as one list per row."""
    prompt_width = inputs["input_ids"].shape[1]
    return generate(model, **inputs, **kwargs)[:, prompt_width:].tolist()


def rng_state():
    states = [torch.get_rng_state()]
    if DEVICE.type == "cuda":
        states.append(torch.cuda.get_rng_state(DEVICE))
    return torch.cat(states)


def assert_accelerated(model):
    report = hfaccel.report(model)
    assert report.accelerated is True, f"ran on the stock path: {report.reason}"
    assert report.reason is None


def assert_same_cache(actual, expected):
    """Compare every layer's keys and values, except at padding, which hfaccel never computes."""
    assert isinstance(actual, transformers.Cache)
    if isinstance(expected, transformers.EncoderDecoderCache):
        assert type(actual) is type(expected) and actual.is_updated == expected.is_updated
        assert_same_cache(actual.self_attention_cache, expected.self_attention_cache)
        return assert_same_cache(actual.cross_attention_cache, expected.cross_attention_cache)
    assert (length := int(actual.get_seq_length())) == expected.get_seq_length()
    for own, stock in zip(actual.layers, expected.layers, strict=True):
        assert type(own) is type(stock)
        for name in ("conv_states", "recurrent_states"):
            assert_same(getattr(own, name, None), getattr(stock, name, None))
        if getattr(stock, "keys", None) is None:
            assert getattr(own, "keys", None) is None or not own.get_seq_length()
            continue
        rows, _, room, _ = stock.keys.shape
        is_token = torch.ones(rows, length, dtype=torch.bool, device="cpu")
        if (mask := _PROMPT_MASKS.get(expected)) is not None:
            is_token[:, : mask.shape[1]] = mask.repeat_interleave(rows // len(mask), 0)[:, :length]
        # A sliding layer holds only its last columns, and a static one has room to spare.
        is_token = torch.nn.functional.pad(
            is_token[:, -room:], (0, max(room - length, 0)), value=True
        )
        for states, wanted in ((own.keys, stock.keys), (own.values, stock.values)):
            assert_same_states(states.cpu(), wanted.cpu(), is_token)


def assert_same_states(actual, expected, is_token):
    assert actual.shape == expected.shape
    shown = (states.transpose(1, 2)[is_token] for states in (actual, expected))
    torch.testing.assert_close(*shown, **TOLERANCE)


def assert_same(actual, expected):
    """Compare recursively: floats within TOLERANCE, in caches too; ids exactly."""
    if isinstance(expected, transformers.Cache):
        return assert_same_cache(actual, expected)
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        tolerance = TOLERANCE if expected.is_floating_point() else {}
        torch.testing.assert_close(actual, expected, **tolerance)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same(actual_item, expected_item)
    else:
        assert actual == expected


def check_scenario(pair, scenario, *, may_fall_back=False):
    """Run `scenario(model)` on both models, compare the results and return stock's."""
    expected = scenario(pair.stock)
    assert_same(scenario(pair.fast), expected)
    if not may_fall_back:
        assert_accelerated(pair.fast)
    return expected


def check(pair, *, may_fall_back=False, **kwargs):
    """Compare one `generate` call and the RNG state after it; return stock's sequences.

    The call is made twice, as written and with logits, because asking for logits may
    select a different code path.
    """
    for extra in ({}, WITH_LOGITS):
        expected = generate(pair.stock, **kwargs | extra)
        expected_rng = rng_state()
        assert_same(generate(pair.fast, **kwargs | extra), expected)
        assert torch.equal(rng_state(), expected_rng), "RNG left in a different state"
        if not may_fall_back:
            assert_accelerated(pair.fast)
    return expected.sequences


def in_thread(function):
    """Start `function` on a daemon thread, so that a deadlock cannot hang the run."""
    future = Future()

    def run():
        try:
            future.set_result(function())
        except Exception as error:  # noqa: BLE001 - raised again by future.result()
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def garbage_collector_off():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def assert_runs_no_hfaccel_code(model):
    packages = set()

    def record(frame, event, arg):
        packages.add(frame.f_globals.get("__name__", "").partition(".")[0])

    def traced_call():
        sys.setprofile(record)  # Lasts only as long as this thread.
        generate(model, **prompts(4), max_new_tokens=2)

    with garbage_collector_off():  # Keeps earlier models' finalizers off the record.
        in_thread(traced_call).result(TIMEOUT_S)
    assert "transformers" in packages
    assert "hfaccel" not in packages


class RecordingStreamer:
    def __init__(self):
        self.events = []

    def put(self, value):
        self.events.append(value)  # Not cloned: a consumer may keep what it is given.

    def end(self):
        self.events.append("end")
