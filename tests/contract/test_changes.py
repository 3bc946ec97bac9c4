"""Code that users replace, and settings that they change while a call runs, act as on stock."""

import copy
import functools
import pickle
import warnings
from unittest import mock

import pytest
import torch
import transformers

import hfaccel
from tests.helpers.fixtures import with_and_without_graphs
from tests.helpers.pairs import (
    add_lora,
    build_model,
    build_pair,
    check,
    check_scenario,
    generate,
    prompts,
)

pytestmark = with_and_without_graphs


def at_third_step(action):
    calls = []

    def processor(ids, scores):
        calls.append(None)
        if len(calls) == 3:
            action()
        return scores

    return transformers.LogitsProcessorList([processor])


@pytest.mark.parametrize("owner", [transformers.LlamaForCausalLM, transformers.GenerationMixin])
def test_generation_step_replaced_on_a_class(owner):
    original = transformers.GenerationMixin.prepare_inputs_for_generation

    @functools.wraps(original)
    def stretched(self, *args, **kwargs):
        inputs = original(self, *args, **kwargs)
        return inputs | {"position_ids": inputs["position_ids"] * 3}

    pair = build_pair()
    with mock.patch.object(owner, "prepare_inputs_for_generation", stretched):
        check(pair, **prompts(9, 4), may_fall_back=True)


def test_cache_update_replaced_on_the_class():
    original = transformers.DynamicCache.update

    def rounded(self, keys, values, *args, **kwargs):
        return original(self, keys.round(), values.round(), *args, **kwargs)

    with mock.patch.object(transformers.DynamicCache, "update", rounded):
        check(build_pair(), **prompts(9), may_fall_back=True)


def test_activation_replaced_on_the_class():
    pair = build_pair()
    activation = type(pair.stock.model.layers[0].mlp.act_fn)
    with mock.patch.object(activation, "forward", lambda self, x: x.relu()):
        check(pair, **prompts(9), may_fall_back=True)


def test_linear_subclass_that_reads_the_position_axis():
    class SteersLastToken(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            y[:, -1] += 2 * torch.arange(y.shape[-1], device=y.device).sin()
            return y

    pair = build_pair()
    for model in pair:
        model.model.layers[0].mlp.down_proj.__class__ = SteersLastToken
    check(pair, **prompts(9, 4), may_fall_back=True)


def test_restarting_positions_without_a_cache():
    ids = prompts(9)["input_ids"]
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=ids.device)
    check(build_pair(), input_ids=ids, position_ids=positions, use_cache=False, may_fall_back=True)


def test_temperature_annealed_during_the_call():
    def scenario(model):
        warper = transformers.TemperatureLogitsWarper(3.0)
        processors = at_third_step(lambda: setattr(warper, "temperature", 0.01))
        processors.append(warper)
        return generate(model, **prompts(9), do_sample=True, top_k=0, logits_processor=processors)

    check_scenario(build_pair(), scenario)


def test_hook_added_during_the_call():
    def scenario(model):
        mlp = model.model.layers[0].mlp
        steer = at_third_step(lambda: mlp.register_forward_hook(lambda _, inputs, out: out + 3))
        return generate(model, **prompts(9, 4), logits_processor=steer)

    check_scenario(build_pair(), scenario, may_fall_back=True)


@pytest.mark.parametrize("change", ["merge_adapter", "disable_adapter_layers"])
def test_adapter_changed_during_the_call(change):
    def scenario(model):
        wrapped = add_lora(model)
        processors = at_third_step(getattr(wrapped.base_model, change))
        return generate(wrapped, **prompts(9, 4), logits_processor=processors)

    check_scenario(build_pair(), scenario)


def test_callback_copies_the_cache_in_use():
    def scenario(model):
        first = generate(model, **prompts(9), return_dict_in_generate=True)
        cache = first.past_key_values
        copier = at_third_step(lambda: copy.deepcopy(cache))
        out = generate(
            model, input_ids=first.sequences, past_key_values=cache, logits_processor=copier
        )
        return out, cache

    check_scenario(build_pair(), scenario, may_fall_back=True)


def test_leftover_sliding_window_in_a_llama_config():
    check(build_pair(sliding_window=4096), **prompts(9, 4))


def test_a_warning_points_at_the_callers_line():
    model = hfaccel.patch(build_model())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.generate(
            **prompts(9), max_new_tokens=2, custom_generate=transformers.GenerationMixin._sample
        )
    assert {x.filename for x in caught if "hfaccel" in str(x.message)} == {__file__}


def test_class_of_a_patched_model_can_be_pickled():
    assert issubclass(
        pickle.loads(pickle.dumps(type(build_pair().fast))), transformers.LlamaForCausalLM
    )
