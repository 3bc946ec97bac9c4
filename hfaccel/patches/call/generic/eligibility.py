"""Decides whether the generic executor can take a call, and with which cache."""

from typing import Any

import numpy as np
from torch import Tensor
from transformers import (
    Cache,
    DynamicCache,
    EncoderDecoderCache,
    GenerationMixin,
    PreTrainedModel,
    StaticCache,
)
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from hfaccel.engine import graph_capture
from hfaccel.errors import Unsupported
from hfaccel.executors.generic.dense_cache import halves_of
from hfaccel.executors.generic.dense_kv import has_plain_kv
from hfaccel.inspection import declares_static_cache, wraps_decoder
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.fused.eligibility import check_not_packed
from hfaccel.patches.call.generic.batch import BY_COLUMN, ONLY_FOR_PROMPTS
from hfaccel.patches.call.generic.examination import Facts
from hfaccel.patches.call.generic.sources import has_rows_first
from hfaccel.patches.call.prompts import host_mask
from hfaccel.patches.compat.outer_call import autocast_on

STATIC_LAYERS = (StaticLayer, StaticSlidingWindowLayer)
_TEXT_INPUTS = {
    "attention_mask",
    "position_ids",
    "labels",
    "logits_to_keep",
    "use_cache",
    "streamer",
    "synced_gpus",
}
_IMAGE_INPUTS = ("pixel_", "image_", "video_", "mm_")  # How their names begin.


def generating_models(model: Any) -> list[Any]:
    """List the models that generate: this one, or those that a wrapper holds."""
    found = [
        module
        for module in model.modules()
        if isinstance(module, GenerationMixin) and isinstance(module, PreTrainedModel)
    ]
    if not found or not hasattr(model, "generate"):
        raise Unsupported(
            f"{type(model).__name__} is not a supported architecture (one with `generate`)"
        )
    return found


def cache_to_run_on(model: Any, given: Any, is_returned: bool, is_cropped: bool = False) -> Cache:
    """Return the cache that generate() prepared, or a dynamic one that stands in for it."""
    if model.config.is_encoder_decoder:
        return _encoder_decoder_cache(model, given, is_returned)
    cache = given
    if type(given) is PagedCache:
        given.unpage()
    elif given is None:
        cache = DynamicCache(config=model.config)
    elif type(given) is StaticCache and not getattr(given, "_is_user_defined", False):
        cache = DynamicCache(config=model.config)
        pairs = zip(given.layers, cache.layers, strict=False)
        # A static window shows one column more than a dynamic one keeps, and cannot go back.
        is_shown = (is_returned or is_cropped) and any(given.is_sliding)
        if (
            is_shown
            or given.offloading
            or any(type(x) not in (*STATIC_LAYERS, type(y)) for x, y in pairs)
        ):
            cache = given
    _check_layers(model, cache)
    return cache


def _encoder_decoder_cache(model: Any, given: Any, is_returned: bool) -> Cache:
    cache = given
    is_private = not (is_returned or getattr(given, "_is_user_defined", False))
    is_static = all(type(x) is StaticCache and not x.offloading for x in halves_of(given))
    if given is None or (is_private and is_static):
        config = model.config.get_text_config(decoder=True)
        cache = EncoderDecoderCache(DynamicCache(config=config), DynamicCache())
    if [type(half) for half in halves_of(cache)] != [DynamicCache, DynamicCache]:
        raise Unsupported("the cache is not an EncoderDecoderCache of two DynamicCaches")
    for half in halves_of(cache):
        _check_layers(model, half)
    return cache


def _check_layers(model: Any, cache: Any) -> None:
    if getattr(cache, "offloading", False):
        raise Unsupported("the cache is offloaded")
    layers = getattr(cache, "layers", None)
    if layers is None or not (any(map(has_plain_kv, layers)) or cache.layer_class_to_replicate):
        if layers is None or not all(cache.is_linear):
            raise Unsupported(f"the cache is a {type(cache).__name__} with layers of its own kind")
        if not graph_capture.works_on(model.device):
            raise Unsupported("the model has no keys and values, and there are no graphs on a CPU")


def check_static_masks(call: Call, given: Any) -> None:
    """With a static cache stock takes the model's own masks, which may differ for media."""
    has_own_masks = type(given) is StaticCache and hasattr(call.model, "create_masks_for_generate")
    if has_own_masks and not _has_only_text(call):
        raise Unsupported("a static cache gives this model's inputs other masks; leave it out")


def check_without_cache(call: Call, facts: Facts, cache: Any, has_callbacks: bool) -> None:
    """Check use_cache=False. A cache gives the same only if no token depends on later ones."""
    config = call.config
    text_config = call.model.config.get_text_config(decoder=True)
    is_plain = call.mode != "_assisted_decoding" and not (
        has_callbacks or config.prefill_chunk_size
    )
    is_plain &= not (config.output_attentions or config.output_hidden_states)
    # An encoder's output is the same at every step.
    is_plain &= facts.traits.has_encoder or _has_only_text(call) or _has_causal_images(call)
    is_plain &= declares_static_cache(call.model) and getattr(text_config, "is_causal", True)
    is_plain &= not getattr(text_config, "use_bidirectional_attention", False)
    layers = halves_of(cache)[0].layers
    is_plain &= all(has_plain_kv(x) and "Dynamic" in type(x).__name__ for x in layers)
    is_plain &= not (facts.traits.rope_depends_on_length or facts.traits.draws_numbers)
    if not (is_plain and facts.is_stock) or facts.graph_obstacle:
        raise Unsupported(
            "use_cache=False, and a cache could change this result; set use_cache=True"
        )
    if (positions := call.kwargs.get("position_ids")) is not None:
        check_not_packed(positions, call.kwargs.get("attention_mask"))


def whole_input(call: Call) -> str | None:
    """Name an argument of the model that cannot be split by row."""
    if call.input_ids.ndim != 2:
        return "input_ids"
    if call.model.config.is_encoder_decoder:
        given = call.model_kwargs.items()
        return next((k for k, x in given if not has_rows_first(x, len(call.input_ids))), None)
    for name, value in call.model_kwargs.items():
        is_known = name in ONLY_FOR_PROMPTS or (
            name in BY_COLUMN and getattr(value, "ndim", 0) == 2
        )
        is_by_row = is_known and getattr(value, "shape", ())[:1] == call.input_ids.shape[:1]
        if isinstance(value, Tensor | dict | list) and _is_given(value) and not is_by_row:
            return name
    return None


def has_only_prompts(call: Call, sees_padding: bool) -> bool:
    """Whether each row's own tokens and positions say all, so that it can be padded anew."""
    mask = call.kwargs.get("attention_mask")
    positions = call.kwargs.get("position_ids")
    if not _has_only_text(call) or autocast_on(call.model.device) or call.config.prefill_chunk_size:
        return False
    if any(x is not None and x.shape != call.input_ids.shape for x in (mask, positions)):
        return False
    if positions is None or not call.input_ids.numel():
        return False
    real = host_mask(mask, *call.input_ids.shape)
    if sees_padding and not real.all():
        return False
    steps = np.diff(positions.cpu().numpy())  # A jump could mark packed rows.
    return bool(real[:, -1].all() and (real[:, :-1] <= (real[:, 1:] & (steps == 1))).all())


def _has_only_text(call: Call) -> bool:
    return not _other_inputs(call)


def _has_causal_images(call: Call) -> bool:
    """Whether all else is images, which become tokens under the decoder's own mask."""
    if not wraps_decoder(call.model) or hasattr(call.model, "create_masks_for_generate"):
        return False
    return all(x.startswith(_IMAGE_INPUTS) for x in _other_inputs(call)) and call.ends_in_text()


def _other_inputs(call: Call) -> set[str]:
    given = {name for name, x in call.kwargs.items() if _is_given(x) and not isinstance(x, Cache)}
    return given - _TEXT_INPUTS


def _is_given(value: Any) -> bool:
    """generate() itself gives a model with a tower an empty dict of its outputs."""
    return bool(value) if isinstance(value, dict) else value is not None


def fill_static(static: StaticCache, dynamic: Cache) -> None:
    """Give a static cache what its dynamic stand-in holds."""
    for index, (layer, own) in enumerate(zip(static.layers, dynamic.layers, strict=True)):
        if type(layer) not in STATIC_LAYERS:
            static.layers[index] = own
        elif own.get_seq_length():
            layer.update(own.keys, own.values)
