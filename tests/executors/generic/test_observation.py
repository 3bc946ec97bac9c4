"""Code that is not stock's enters a graph only if it keeps no state and ignores the length."""

import collections
import contextvars
import functools
import inspect
import io
import math
import random
import sys
import threading
import types
from unittest import mock

import numpy as np
import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import hfaccel
from hfaccel.kernels.runtime import tl
from tests.helpers.changes import calling
from tests.helpers.pairs import DEVICE, WITH_LOGITS, Pair, check, check_scenario, generate
from tests.helpers.tiny_models import settings_for, text_model, text_prompts

pytestmark = [
    pytest.mark.usefixtures("graphs"),
    pytest.mark.filterwarnings("ignore:hfaccel is slow"),
]
SOME_STATE = types.ModuleType("some_state")


def pair_of(kind="phi"):
    return Pair(text_model(kind), hfaccel.patch(text_model(kind)))


class Scaled(torch.nn.Module):
    """Changes its output from the 12th call on, as `count` has it."""

    def __init__(self, inner, count):
        super().__init__()
        self.inner = inner
        self.count = count

    def forward(self, x):
        return self.inner(x) * (-3.0 if self.count() >= 12 else 1.0)


# Each makes a function that counts its calls.


def in_an_array(model):
    calls = np.zeros(1)
    return lambda: np.add(calls, 1, out=calls)[0]


def in_another_modules_dict(model):
    model.lm_head.notes = {"calls": 0}

    def count():
        notes = model.get_submodule("lm_head").notes
        notes["calls"] += 1
        return notes["calls"]

    return count


def in_a_python_module(model):
    SOME_STATE.notes = {"calls": []}
    return lambda: SOME_STATE.notes["calls"].append(0) or len(SOME_STATE.notes["calls"])


def on_a_class_of_stocks(model):
    def count():
        calls = torch.nn.Bilinear.calls
        calls[model] = calls.get(model, 0) + 1
        return calls[model]

    torch.nn.Bilinear.calls = {}
    return count


def deep_in_containers(model):
    notes = [{"a": (collections.deque([[[{"b": []}]]]),)}]
    return lambda: (calls := notes[0]["a"][0][0][0][0]["b"]).append(0) or len(calls)


def in_a_default_argument(model):
    return lambda calls=[]: calls.append(0) or len(calls)  # noqa: B006


def in_a_closure(model):
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


def in_a_class(model):
    class Counter:
        calls = 0

        def __call__(self):
            type(self).calls += 1
            return self.calls

    return Counter()


def in_slots(model):
    class Counter:
        __slots__ = ("calls",)

        def __call__(self):
            self.calls = getattr(self, "calls", 0) + 1
            return self.calls

    return Counter()


def on_a_function(model):
    def count():
        count.calls += 1
        return count.calls

    count.calls = 0
    return count


def on_a_weight(model):
    def count():
        weight = model.lm_head.weight
        weight.calls = getattr(weight, "calls", 0) + 1
        return weight.calls

    return count


def in_an_iterator(model):
    return functools.partial(next, iter(range(1, 1000)))


def in_a_generator(model):
    return (x for x in range(1, 1000)).__next__


def in_a_bytearray(model):
    calls = bytearray()
    return lambda: calls.append(0) or len(calls)


def in_a_file(model):
    file = io.StringIO()
    return lambda: file.write("x") and file.tell()


def in_a_thread_local(model):
    local = threading.local()
    return lambda: setattr(local, "calls", getattr(local, "calls", 0) + 1) or local.calls


def in_a_context_variable(model):
    calls = contextvars.ContextVar("calls", default=0)
    return lambda: calls.set(calls.get() + 1) and calls.get()


def behind_a_cache(model):
    notes = functools.cache(list)
    return lambda: notes().append(0) or len(notes())


def in_a_host_tensor(model):
    calls = torch.zeros(1, device="cpu")
    return lambda: np.add(calls.numpy(), 1, out=calls.numpy())[0]


def by_chance(model):
    generator = random.Random(0)
    return lambda: generator.randint(0, 24)


COUNTERS = [
    *(in_an_array, in_another_modules_dict, in_a_python_module, deep_in_containers),
    *(in_a_default_argument, in_a_closure, in_a_class, in_slots, on_a_function, on_a_weight),
    *(in_an_iterator, in_a_generator, in_a_bytearray, in_a_file, in_a_thread_local),
    *(in_a_context_variable, behind_a_cache, in_a_host_tensor, by_chance, on_a_class_of_stocks),
]


@pytest.mark.parametrize("new_counter", COUNTERS)
def test_a_module_that_counts_its_calls(new_counter):
    def scenario(model):
        mlp, count = model.model.layers[2].mlp, new_counter(model)
        mlp.activation_fn = Scaled(mlp.activation_fn, count)
        return generate(model, **text_prompts(9), **WITH_LOGITS, max_new_tokens=16), float(count())

    pair = pair_of()
    check_scenario(pair, scenario)
    assert hfaccel.report(pair.fast).graph_obstacle


def test_waves_show_it_no_extra_call_and_no_part_of_the_batch():
    def scenario(model):
        mlp = model.model.layers[2].mlp
        mlp.activation_fn = Scaled(mlp.activation_fn, in_an_array(model))
        return generate(model, **text_prompts(9, 9, 4), max_new_tokens=16)

    pair = pair_of()
    hfaccel.patch(pair.fast, kv_memory="1GiB")
    check_scenario(pair, scenario)


def test_a_result_that_the_dispatcher_has_not_seen():
    class Hidden(torch.nn.Module):
        def forward(self, x):
            with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.Python)):
                return x.relu()

    pair = pair_of()
    for model in pair:
        model.model.layers[2].mlp.activation_fn = Hidden()
    check(pair, **text_prompts(9))
    assert "dispatcher" in hfaccel.report(pair.fast).graph_obstacle


def scaling_logits(model, scale):
    """Give the model a forward that scales its logits by a function of the mask and the cache."""

    def forward(**inputs):
        cache = inputs.get("cache", inputs.get("past_key_values"))
        factor = scale(inputs["attention_mask"], cache)
        output = type(model).forward(model, **inputs)
        return type(output)(**{**output, "logits": output.logits * factor})

    forward.__signature__ = inspect.signature(model.forward)
    model.forward = forward


def columns_of(keys):
    return 0 if keys is None else keys.shape[2]


FACTORS = [1.0] * 20 + [-1.0] + [1.0] * 300
OF_THE_LENGTH = {
    "threshold": lambda mask, cache: -1.0 if mask.shape[-1] > 40 else 1.0,
    "one length": lambda mask, cache: -1.0 if mask.size(1) == 20 else 1.0,
    "remainder": lambda mask, cache: -1.0 if len(mask[0]) % 7 == 0 else 1.0,
    "range": lambda mask, cache: -1.0 if 20 in range(mask.shape[1] - 1, mask.shape[1]) else 1.0,
    "subscript": lambda mask, cache: FACTORS[mask.shape[1]],
    "math": lambda mask, cache: -1.0 if math.isclose(mask.shape[1], 20) else 1.0,
    "numel": lambda mask, cache: -1.0 if mask.numel() == 40 else 1.0,
    "mean": lambda mask, cache: 1 + (mask.float().mean() > 0.9) * 1e-2,
    "last column": lambda mask, cache: 1 + mask[:, -18:].sum() * 1e-4,
    "keys": lambda mask, cache: -1.0 if columns_of(cache.layers[0].keys) == 20 else 1.0,
    "cache": lambda mask, cache: -1.0 if cache.get_seq_length() % 7 == 0 else 1.0,
    "in a set": lambda mask, cache: -1.0 if cache.get_seq_length() in {20, 21} else 1.0,
    "power": lambda mask, cache: 2 ** -(cache.get_seq_length() // 20 % 2),
    "truths": lambda mask, cache: 1 + (((n := cache.get_seq_length()) > 50) + (n > 55)),
}


@pytest.mark.parametrize("name", OF_THE_LENGTH)
def test_code_that_depends_on_the_length(name):
    pair = pair_of()
    for model in pair:
        scaling_logits(model, OF_THE_LENGTH[name])
    for length in (44, 9):
        options = text_prompts(length, length - 2) | WITH_LOGITS | {"max_length": 64}
        check_scenario(pair, lambda model, options=options: generate(model, **options))


class Rebinding(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.data = self.calls.data + 1
        return x * (1 + self.calls / 10)


class Averaging(torch.nn.BatchNorm1d):
    def forward(self, x):
        super().forward(x.reshape(-1, self.num_features))
        return x + self.running_var.mean()


WITH_STATE = {
    "data": Rebinding,
    "running statistics": lambda: Averaging(8),
    "observer": torch.ao.quantization.HistogramObserver,
}


@pytest.mark.parametrize("name", WITH_STATE)
def test_trial_passes_leave_no_mark_on_tensors(name):
    def scenario(model):
        layer = model.model.layers[0]
        layer.mlp = torch.nn.Sequential(layer.mlp, added := WITH_STATE[name]().to(DEVICE))
        return generate(model, **text_prompts(9, 9), max_new_tokens=24), [*added.buffers()]

    check_scenario(pair_of(), scenario)


def test_attention_that_needs_no_mask_for_one_row_is_not_replayed():
    def unmasked(module, query, key, value, *args, **kwargs):
        options = {"is_causal": query.shape[2] > 1, "enable_gqa": True}
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)
        return output.transpose(1, 2), None

    model = hfaccel.patch(text_model("phi").bfloat16())  # Its rounding would hide a few zeros.
    with mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping, sdpa=unmasked):
        generate(model, **text_prompts(200), max_new_tokens=20)
    assert "computes something else" in hfaccel.report(model).graph_obstacle


CHECKPOINT = """
import math
import warnings

import numpy as np
import torch
from transformers.utils import logging

logger = logging.get_logger(__name__)
SETTINGS = {"scale": 1.0}


def repeat_kv(states, count):
    rows, heads, length, size = states.shape
    states = states[:, :, None].expand(rows, heads, count, length, size)
    return states.reshape(rows, heads * count, length, size)


def attention(module, query, key, value, attention_mask, **kwargs):
    if kwargs.pop("output_attentions", False):
        logger.warning("no attentions")
        warnings.warn("no attentions")
    count = getattr(module, "num_key_value_groups", 1)
    key, value = [repeat_kv(x, count) for x in (key, value)]
    scores = torch.matmul(query, key.transpose(2, 3)) / math.sqrt(query.size(-1)) * np.sqrt(1.0)
    if attention_mask is not None:
        scores = scores + attention_mask[:, :, :, : key.shape[-2]]
    weights = torch.nn.functional.softmax(scores, dim=-1, dtype=torch.float32)
    output = weights.to(next(module.parameters()).dtype) @ value
    return output.transpose(1, 2).contiguous() * SETTINGS["scale"], weights
"""


@pytest.fixture
def checkpoint(monkeypatch):
    """Phi, with attention such as a checkpoint's own code has."""
    module = types.ModuleType("transformers_modules.some_checkpoint")
    exec(CHECKPOINT, vars(module))
    pair = Pair(*(text_model("phi", attn_implementation="eager") for _ in range(2)))
    home = sys.modules[type(pair.stock).__module__]
    monkeypatch.setattr(home, "eager_attention_forward", module.attention)
    hfaccel.patch(pair.fast)
    return pair, module.SETTINGS


@pytest.mark.parametrize("lengths", [(9,), (9, 4)])
def test_a_checkpoints_own_attention_is_replayed(checkpoint, lengths):
    pair, _ = checkpoint
    check(pair, **text_prompts(*lengths), max_length=settings_for("phi")["hidden_size"])
    assert hfaccel.report(pair.fast).cuda_graph, hfaccel.report(pair.fast)


def test_a_callback_may_change_a_global_of_the_checkpoints(checkpoint):
    pair, settings = checkpoint

    def scenario(model):
        settings["scale"] = 1.0
        change = calling("streamer", {6: lambda: settings.update(scale=-2.0)})
        return generate(model, **text_prompts(9), **WITH_LOGITS, **change, max_new_tokens=16)

    check_scenario(pair, scenario)
    assert hfaccel.report(pair.fast).cuda_graph, hfaccel.report(pair.fast)


def test_a_debugger_or_coverage_keeps_its_trace_function(checkpoint):
    earlier = sys.gettrace()
    sys.settrace(tracer := lambda *args: None)
    try:
        generate(checkpoint[0].fast, **text_prompts(9))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(earlier)
    assert hfaccel.report(checkpoint[0].fast).cuda_graph


def _clear_first(values):
    tl.store(values, 0.0)


def test_a_module_that_calls_triton_is_not_replayed():
    clear_first = pytest.importorskip("triton").jit(_clear_first)

    class Launches(torch.nn.Module):
        def forward(self, x):
            result = x.clone()
            clear_first[(1,)](result)
            return result

    pair = pair_of()
    for model in pair:
        model.model.layers[2].mlp.activation_fn = Launches().to(DEVICE)
    check(pair, **text_prompts(9))
    assert "Launches.forward" in hfaccel.report(pair.fast).graph_obstacle


@pytest.mark.pairwise(strength=1)
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_moe"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_whole_model_that_is_a_checkpoints_code_is_replayed(kind, attention, monkeypatch):
    stock = text_model(kind, attn_implementation=attention)
    home = sys.modules[type(stock).__module__]
    module = types.ModuleType(f"transformers_modules.{kind}")
    module.__package__, module.__file__ = home.__package__, home.__file__
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(inspect.getsource(home), home.__file__, "exec"), vars(module))
    own = getattr(module, type(stock).__name__)(stock.config).to(DEVICE).eval()
    own.load_state_dict(stock.state_dict())
    own.generation_config = stock.generation_config
    check(Pair(stock, hfaccel.patch(own)), **text_prompts(9, 4))
    assert hfaccel.report(own).cuda_graph, hfaccel.report(own).graph_obstacle
