"""The generation code of transformers that hfaccel stands in for, as guards.

The executor guards the modules' own code. `tests/patches/test_replaced_code.py` traces stock calls,
and fails on any function that is missing from both.
"""

import inspect
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, activations, cache_utils
from transformers.generation import utils as generation

from hfaccel.errors import Unsupported
from hfaccel.guards import Guard, guard_for, home_of, instance_override, is_foreign
from hfaccel.inspection import MODULE_METHODS, package_of

# The processors that the sampler stands in for, in its order, each with the name of its setting.
FUSABLE_PROCESSORS = {
    transformers.RepetitionPenaltyLogitsProcessor: "penalty",
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
FUSABLE_CRITERIA = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)

# These decide what each forward pass is given.
_STEP_METHODS = (
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
)
# Whisper's counts its positions from the mask, which comes to the same.
_PLAIN_STEP_HOMES = {generation.__name__, "transformers.models.whisper.modeling_whisper"}
_MODEL_PROPERTIES = ("device", "dtype", "is_remote_code", "is_custom_code")
_CACHE_METHODS = (
    *("update", "lazy_initialization", "get_seq_length", "get_mask_sizes", "get_query_offset"),
    *("get_max_length", "reorder_cache", "crop", "__len__"),
    *("is_compileable", "is_croppable", "is_dummy", "is_linear", "is_sliding"),
    *("get_conv_state", "get_recurrent_state", "get_recurrent_states_to_keep", "increase_count"),
    *("update_conv_state", "update_recurrent_state", "is_recording_past"),
)
_CACHE_CLASSES = (
    *(transformers.DynamicCache, cache_utils.DynamicSlidingWindowLayer),
    *(transformers.StaticCache, cache_utils.StaticSlidingWindowLayer),
    cache_utils.LinearAttentionLayer,
)
_OUTPUT_METHODS = (
    "__post_init__",
    "__getitem__",
    "__setitem__",
    "__setattr__",
    "__contains__",
    "_replace_old_cache_name",
    "get",
)
_CONFIG_METHODS = (
    *("__getattribute__", "_attn_implementation", "_experts_implementation"),
    *("output_attentions", "get_text_config", "skips"),
)

# What only stock's loops call. If any of it is replaced, they run, on hfaccel's forward pass.
_LOOP_METHODS = (
    "_sample",
    "_valid_auto_compile_criteria",
    # On a GPU, older releases switch the experts' implementation for decoding.
    *("_optimize_model_for_decode", "get_experts_implementation", "set_experts_implementation"),
    *("get_correct_experts_implementation", "_check_and_adjust_experts_implementation"),
    *("_can_set_experts_implementation", "_grouped_mm_can_dispatch", "modules"),
)
BEAM_METHODS = (
    "_beam_search",
    "_get_top_k_continuations",
    "_get_running_beams_for_next_iteration",
    "_update_finished_beams",
    "_check_early_stop_heuristic",
    "_beam_search_has_unfinished_sequences",
    "_gather_beams",
    "_flatten_beam_dim",
    "_unflatten_beam_dim",
)
_LOOP_CLASSES = (
    *(transformers.LogitsProcessorList, *FUSABLE_PROCESSORS),
    *(transformers.StoppingCriteriaList, *FUSABLE_CRITERIA),
    *(generation.StopCheck, generation.DeferredStopCheck),
)
_ASSISTED_METHODS = ("_assisted_decoding", "_get_candidate_generator")
_DRAFTER_METHODS = ("__init__", "get_candidates", "num_drafting_tokens")
_DRAFTERS = (
    (generation.AssistedCandidateGenerator, _DRAFTER_METHODS),
    (generation.PromptLookupCandidateGenerator, (*_DRAFTER_METHODS, "update_candidate_strategy")),
)
IMAGE_LOOP_METHODS = (
    *((cls, _CACHE_METHODS) for cls in _CACHE_CLASSES[:2]),
    *((cls, ("__call__",)) for cls in FUSABLE_PROCESSORS),
)
_CALLBACK_METHODS = ("__call__", "put", "end", "on_finalized_text", "_is_chinese_char")


def check_forward_code(model: Any, cache: Any) -> Guard:
    """Decline if the model's own call, its generation steps or the cache's code is not stock."""
    if name := instance_override(model, (*_STEP_METHODS, *MODULE_METHODS[1:])):
        raise Unsupported(f"the model has its own {name}")
    for holder in (cache, *cache.layers) if cache is not None else ():
        if name := instance_override(holder, _CACHE_METHODS):
            raise Unsupported(f"the cache has its own {name}")
    guard = guard_for(
        (
            (type(model), (*MODULE_METHODS, *_STEP_METHODS, *_MODEL_PROPERTIES)),
            *((cls, _CACHE_METHODS) for cls in _CACHE_CLASSES),
            (transformers.DynamicCache, ("has_previous_state",)),  # On a layer, it is data.
            (transformers.utils.ModelOutput, _OUTPUT_METHODS),
            (type(activations.ACT2FN), ("__getitem__",)),
            (type(model.config), _CONFIG_METHODS),
        )
    )
    if guard.replaced:
        raise Unsupported(f"{guard.replaced} has been replaced")
    return guard


def loop_guard(model: Any, is_beam_search: bool) -> Guard | None:
    """Return the guard of stock's loop, or None if some of that has been replaced."""
    names = _LOOP_METHODS + (BEAM_METHODS if is_beam_search else ())
    others = ((cls, ("__call__", "__init__", "finish", "is_supported")) for cls in _LOOP_CLASSES)
    guard = guard_for(((type(model), names), (PreTrainedConfig, ("__setattr__",)), *others))
    # Some speech models have a loop of their own under stock's name.
    loop = inspect.unwrap(getattr(type(model), "_beam_search" if is_beam_search else "_sample"))
    is_stocks = home_of(loop) == generation.__name__
    return guard if is_stocks and not (guard.replaced or instance_override(model, names)) else None


def assists_as_stock(model: Any) -> bool:
    """Whether assisted decoding's loop, and what makes its drafts, are transformers' own."""
    caches = ((cls, ("activate_past_recording",)) for cls in _CACHE_CLASSES)
    guard = guard_for(((type(model), _ASSISTED_METHODS), *_DRAFTERS, *caches))
    return not (guard.replaced or instance_override(model, _ASSISTED_METHODS))


def has_own_steps(model: Any) -> bool:
    """Whether code of the user's prepares the model's inputs between passes."""
    names = (*_STEP_METHODS, "_prefill", "_reorder_cache")
    own = [vars(model)[name] for name in names if name in vars(model)]
    return any(map(is_foreign, own)) or bool(guard_for(((type(model), names),)).replaced)


def steps_plainly(model: Any) -> bool:
    """Whether a step's inputs are the last one's, with a new token, position and masked column."""
    names = _STEP_METHODS[:2]
    homes = {home_of(inspect.unwrap(getattr(type(model), name))) for name in names}
    return homes <= _PLAIN_STEP_HOMES and not instance_override(model, names)


def runs_user_code(callback: Any, model: nn.Module) -> bool:
    """Whether calling a processor, a criterion or a streamer can run anything of the user's."""
    if package_of(type(callback)) != "transformers":
        return True
    if guard_for(((type(callback), _CALLBACK_METHODS),)).replaced:
        return True
    held = (x for x in vars(callback).values() if x is not model)
    return any(
        callable(x) and not isinstance(x, transformers.PreTrainedTokenizerBase) for x in held
    )
