"""Changes that a callback can make to a model, and callbacks that make them at a chosen step."""

import torch
import transformers

import hfaccel
from tests.helpers.pairs import RecordingStreamer


def layer_of(model, index=-1):
    return model.get_decoder().layers[index]


def norm_of(layer):
    return getattr(layer, "input_layernorm", layer.post_attention_layernorm)


def scale_in_place(model):
    norm_of(layer_of(model)).weight.data.mul_(-1.5)


def scale_by_foreach(model):
    torch._foreach_mul_([layer_of(model, 0).post_attention_layernorm.weight.data], -1.5)


def rebind_data(model):
    weight = model.get_decoder().norm.weight
    weight.data = -weight.data


def rebind_parameter(model):
    norm = norm_of(layer_of(model, 0))
    norm.weight = torch.nn.Parameter(-norm.weight.data)


def change_a_setting(model):
    layer_of(model).self_attn.scaling *= 4


def stretch_rope(model):
    for buffer in model.get_decoder().rotary_emb.buffers():
        buffer.data.mul_(0.3)


def hook_the_head(model):
    model.get_output_embeddings().register_forward_hook(lambda module, args, output: -output)


def hook_a_layer(model):
    norm_of(layer_of(model)).register_forward_hook(lambda module, args, output: output + 1)


def replace_a_forward(model):
    layer_of(model).self_attn.o_proj.forward = lambda x: x.new_zeros(
        *x.shape[:-1], model.config.hidden_size
    )


def unpatch(model):
    hfaccel.unpatch(model)


def release(model):
    hfaccel.release(model)


# The call goes on accelerated after the first kind, and on stock after the second.
FOLLOWED = [
    *(scale_in_place, scale_by_foreach, rebind_data, rebind_parameter, change_a_setting),
    *(stretch_rope, hook_the_head, release),
]
LEFT_TO_STOCK = [hook_a_layer, replace_a_forward, unpatch]
CALLBACKS = ["processor", "criterion", "streamer"]


def calling(kind, actions):
    """Return generate()'s argument for a callback that runs `actions[n]()` at its n-th call."""
    calls = []

    def act():
        calls.append(None)
        actions.get(len(calls), lambda: None)()

    def processor(input_ids, scores):
        act()
        return scores

    def criterion(input_ids, scores, **kwargs):
        act()
        return torch.zeros_like(input_ids[:, 0], dtype=torch.bool)

    if kind == "processor":
        return {"logits_processor": transformers.LogitsProcessorList([processor])}
    if kind == "criterion":
        return {"stopping_criteria": transformers.StoppingCriteriaList([criterion])}
    streamer = RecordingStreamer()
    streamer.put = lambda tokens: act()
    return {"streamer": streamer}
