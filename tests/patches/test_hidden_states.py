"""The fused executor returns the layers' hidden states, to callers and to stock's drafters."""

from types import SimpleNamespace

import pytest
import torch
import transformers

import hfaccel
from hfaccel.patches.compat.versions import SELECTS_HIDDEN_STATES
from tests.helpers.models import TINY
from tests.helpers.pairs import (
    DEVICE,
    FAMILIES,
    VOCAB_SIZE,
    WITH_LOGITS,
    build_pair,
    check_scenario,
    generate,
    prompts,
    rng_state,
)

pytestmark = pytest.mark.usefixtures("graphs")
LAYERS = WITH_LOGITS | {"output_hidden_states": True}
QUICK = ("llama", "gemma4", "qwen3_5", "solar")
selects = pytest.mark.skipif(
    not SELECTS_HIDDEN_STATES, reason="this release numbers them otherwise"
)
each_mode = pytest.mark.parametrize("mode", [{}, {"do_sample": True}], ids=["greedy", "sampled"])


def pair_of(family="llama", **options):
    pair = build_pair(family, **TINY.get(family, {}))
    hfaccel.patch(pair.fast, **options)
    return pair


def check_fused(pair, scenario):
    output = check_scenario(pair, scenario)
    assert hfaccel.report(pair.fast).executor == "fused"
    return output


@pytest.mark.parametrize(
    "family", [x if x in QUICK else pytest.param(x, marks=pytest.mark.exhaustive) for x in FAMILIES]
)
def test_each_step_has_every_layers(family):
    pair = pair_of(family)
    output = check_fused(pair, lambda x: generate(x, **prompts(20, 20), **LAYERS, max_new_tokens=4))
    assert len(output.hidden_states) == 4 and hfaccel.report(pair.fast).cuda_graph


def test_padding_keeps_stocks_hidden_states():
    pair = pair_of()
    check_scenario(pair, lambda model: generate(model, **prompts(9, 4), **LAYERS))
    assert hfaccel.report(pair.fast).executor == "generic"


@pytest.mark.parametrize(
    "asked", [True, *(pytest.param(x, marks=selects) for x in (1, -1, [1, -3, 9]))], ids=str
)
def test_a_plain_call(asked):
    ids = prompts(40, 40)["input_ids"]
    ids[1, :30] = ids[0, :30]

    @torch.no_grad()
    def scenario(model):
        first = model(ids, output_hidden_states=asked)
        step = model(ids[:, :1], past_key_values=first.past_key_values, output_hidden_states=asked)
        return step.hidden_states, first.hidden_states, model.model(ids, output_hidden_states=asked)

    pair = pair_of(forward=True, strict=True, prefix_cache="1MiB")
    check_fused(pair, scenario)
    assert hfaccel.report(pair.fast).prefill_tokens == 50


@selects
@each_mode
def test_multi_token_prediction(mode, monkeypatch):
    def random_layers(model, **options):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            layers = mtp_model(model, 1).to(DEVICE).eval()
            for weight in layers.layers.parameters():
                weight.data.normal_(0, 0.2)
            return layers

    mtp_model = transformers.modeling_layers.MtpModel
    monkeypatch.setattr(mtp_model, "from_pretrained", random_layers)
    pair = pair_of("glm4_moe")
    options = prompts(9) | mode | WITH_LOGITS | {"use_mtp": True}
    check_fused(pair, lambda model: (generate(model, **options).logits, rng_state()))


class BlockDrafter(transformers.LlamaPreTrainedModel, transformers.GenerationMixin):
    """Stands in for a DFlash model, and records the hidden states that it is given."""

    def forward(self, noise_embeds, context_hidden_states, cache, **ignored):
        self.seen.append(context_hidden_states)
        count = context_hidden_states.shape[1] + noise_embeds.shape[1]
        for layer in range(self.config.num_hidden_layers):
            cache.update(*noise_embeds.new_zeros(2, 1, 1, count, 1), layer)
        return SimpleNamespace(last_hidden_state=noise_embeds + context_hidden_states[:, -1:, :64])


@selects
def test_a_block_drafter():
    def scenario(model):
        settings = {"target_layer_ids": [0, 1], "block_size": 4, "mask_token_id": 2}
        drafter = BlockDrafter(transformers.LlamaConfig(vocab_size=VOCAB_SIZE, **settings))
        drafter.scale, drafter.seen = torch.nn.Parameter(torch.ones(1, device=DEVICE)), []
        options = {"assistant_model": drafter, "speculation_type": "dflash"}
        return generate(model, **prompts(9), **options), drafter.seen

    assert len(check_fused(pair_of(), scenario)[1]) > 2


@each_mode
@pytest.mark.parametrize("family", ["gemma4", "gemma4_unified"])
@pytest.mark.parametrize("slides", [True, False])
def test_gemma_4s_assistant(family, slides, mode):
    pair = pair_of(family)
    own = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    own |= {"num_kv_shared_layers": pair.stock.config.num_hidden_layers}
    name = type(pair.stock).__name__.replace("ForCausalLM", "Assistant")
    text_config = type(pair.stock.config).from_dict(pair.stock.config.to_dict() | own)
    config = getattr(transformers, f"{name}Config")(
        text_config=text_config, backbone_hidden_size=64
    )
    assistant = getattr(transformers, f"{name}ForCausalLM")(config).to(DEVICE).eval()
    assistant.generation_config.num_assistant_tokens = 3

    def scenario(model):
        seen = []
        record = assistant.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(dict(kwargs["shared_kv_states"])), with_kwargs=True
        )
        with record:
            options = {"assistant_model": assistant, "max_new_tokens": 20} | mode
            if not slides:
                options["past_key_values"] = transformers.DynamicCache()
            return generate(model, **prompts(19), **options), seen, rng_state()

    assert len(check_fused(pair, scenario)[1]) > 2
