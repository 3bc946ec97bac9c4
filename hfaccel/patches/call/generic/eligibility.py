"""Decides whether the generic executor can take a call, and with which cache."""

from typing import Any

from torch import nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel, StaticCache
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from hfaccel.distributed.ranks import ranks_of
from hfaccel.engine import graph_capture
from hfaccel.errors import Unsupported
from hfaccel.executors.generic.dense_cache import has_plain_kv
from hfaccel.executors.generic.executor import GenericExecutor
from hfaccel.inspection import rope_depends_on_length
from hfaccel.patches.cache.paged_cache import PagedCache
from hfaccel.patches.call.fused.eligibility import check_not_packed
from hfaccel.patches.compat.wrappers import check_resident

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


def generating_models(model: Any) -> list[Any]:
    """List the decoder-only models that generate: this one, or those that a wrapper holds."""
    found = [
        module
        for module in model.modules()
        if isinstance(module, GenerationMixin)
        and isinstance(module, PreTrainedModel)
        and not module.config.is_encoder_decoder
    ]
    if not found or not hasattr(model, "generate"):
        raise Unsupported(
            f"{type(model).__name__} is not a supported architecture"
            " (a model with a decoder and no encoder, which generates text)"
        )
    return found


def check_model(model: Any) -> None:
    check_resident(model)
    if ranks_of(model).are_several:
        raise Unsupported("only the fused executor runs a model that is split over ranks")
    for module in model.modules():
        if module._compiled_call_impl or hasattr(
            vars(module).get("forward"), "_torchdynamo_orig_callable"
        ):
            raise Unsupported("a module is compiled; leave torch.compile out")


def cache_to_run_on(model: Any, given: Any, is_returned: bool) -> Cache:
    """Return the cache that generate() prepared, or a dynamic one that stands in for it."""
    cache = given
    if type(given) is PagedCache:
        given.unpage()
    elif given is None:
        cache = DynamicCache(config=model.config)
    elif type(given) is StaticCache and not getattr(given, "_is_user_defined", False):
        cache = DynamicCache(config=model.config)
        pairs = zip(given.layers, cache.layers, strict=False)
        # A static window shows one column more than a dynamic one keeps.
        is_shown = is_returned and any(given.is_sliding)
        if (
            is_shown
            or given.offloading
            or any(type(x) not in (*STATIC_LAYERS, type(y)) for x, y in pairs)
        ):
            cache = given
    if getattr(cache, "offloading", False):
        raise Unsupported("the cache is offloaded")
    layers = getattr(cache, "layers", None)
    if layers is None or not (any(map(has_plain_kv, layers)) or cache.layer_class_to_replicate):
        if layers is None or not all(cache.is_linear):
            raise Unsupported(f"the cache is a {type(cache).__name__} with layers of its own kind")
        if not graph_capture.works_on(model.device):
            raise Unsupported("the model has no keys and values, and there are no graphs on a CPU")
    return cache


def check_without_cache(
    executor: GenericExecutor, kwargs: dict[str, Any], is_plain_call: bool
) -> None:
    """Check use_cache=False. A cache gives the same only if no token depends on later ones."""
    model, layers = executor.model, executor.cache.cache.layers
    config = model.config.get_text_config(decoder=True)
    is_plain = (
        is_plain_call and {x for x, value in kwargs.items() if value is not None} <= _TEXT_INPUTS
    )
    is_plain &= model._can_compile_fullgraph and getattr(config, "is_causal", True)
    is_plain &= not getattr(config, "use_bidirectional_attention", False)
    is_plain &= all(has_plain_kv(x) and "Dynamic" in type(x).__name__ for x in layers)
    is_plain &= not any(map(_depends_on_length_or_chance, model.modules()))
    if not is_plain or executor.graph_obstacle() or not executor.is_stock():
        raise Unsupported(
            "use_cache=False, and a cache could change this result; set use_cache=True"
        )
    if (positions := kwargs.get("position_ids")) is not None:
        check_not_packed(positions, kwargs.get("attention_mask"))


def _depends_on_length_or_chance(module: nn.Module) -> bool:
    attributes = vars(module)
    if rope_depends_on_length(module):
        return True
    rates = [
        x for name, x in attributes.items() if name == "p" or "drop" in name or "jitter" in name
    ]
    return module.training and any(isinstance(x, float) and x > 0 for x in rates)


def fill_static(static: StaticCache, dynamic: Cache) -> None:
    """Give a static cache what its dynamic stand-in holds."""
    for index, (layer, own) in enumerate(zip(static.layers, dynamic.layers, strict=True)):
        if type(layer) not in STATIC_LAYERS:
            static.layers[index] = own
        elif own.get_seq_length():
            layer.update(own.keys, own.values)
