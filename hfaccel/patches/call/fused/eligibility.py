"""Decides, before a forward pass, whether a call can have stock's result on hfaccel."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from hfaccel.errors import Unsupported
from hfaccel.executors.base import Executor
from hfaccel.patches.cache.eligibility import check_cache
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.fused.hidden_states import LAYER_ARGUMENTS
from hfaccel.patches.call.fused.multimodal import (
    media_arguments,
    rope_positions,
    takes_three_positions,
)
from hfaccel.patches.call.fused.restart import may_restart, restarts_whole
from hfaccel.patches.call.fused.towers import towers_are_plain
from hfaccel.patches.compat.versions import CACHE_KEYWORD

_UNDERSTOOD = {
    CACHE_KEYWORD,
    "assistant_model",
    "assistant_tokenizer",
    "attention_mask",
    "inputs_embeds",
    "inputs_tensor",
    "labels",  # Trainers pass them, and generate() drops them.
    "logits_to_keep",
    "position_ids",
    "return_dict",
    "streamer",
    "synced_gpus",
    "tokenizer",
    "use_cache",
}
_ID_DTYPES = (torch.int32, torch.int64)


def check_call(call: Call, executor: Executor) -> tuple[int, int]:
    """Returns the prompt's columns, cached or not, and the most that there will be after it."""
    model = call.model
    input_ids = call.input_ids
    config = call.config
    kwargs = call.kwargs
    assisted = call.mode == "_assisted_decoding"
    _check_names(model, kwargs, executor)
    if config.output_attentions:
        raise Unsupported("`output_attentions` was given")
    if executor.shows_layers:
        _check_shown_layers(call)
    if not isinstance(kwargs.get("logits_to_keep", 1), int):
        raise Unsupported("`logits_to_keep` is not a number")

    embeds = kwargs.get("inputs_embeds")
    cache: Any = kwargs.get(CACHE_KEYWORD)
    embeds = None if config.is_assistant else embeds
    inputs = _check_inputs(input_ids, embeds, executor)
    if not config.use_cache and (cache is not None or assisted or config.prefill_chunk_size):
        raise Unsupported("use_cache=False is combined with an option that needs a cache")

    rows, query_len = inputs.shape[:2]
    is_supplied = getattr(cache, "_is_user_defined", False)
    if assisted and type(cache) is StaticCache and (is_supplied or any(cache.is_sliding)):
        raise Unsupported("a supplied or sliding StaticCache is combined with assisted decoding")
    mask = kwargs.get("attention_mask")
    positions = kwargs.get("position_ids")
    columns = getattr(config, "_mask_length", query_len) if mask is None else mask.shape[-1]
    max_columns = call.max_length + columns - input_ids.shape[-1]  # The limit counts only the ids.
    past = 0 if cache is None else check_cache(cache, executor, rows, max_columns)
    # After a cache, the ids may be the whole conversation or only what is new.
    whole = columns == query_len > past
    if whole and past and assisted:
        raise Unsupported("assisted decoding begins from a filled cache")
    only_new = columns == past + query_len and inputs is input_ids
    if not (whole or only_new) or (mask is not None and mask.shape != (rows, columns)):
        raise Unsupported("the inputs, the attention mask and the cache disagree in length")
    if config.prefill_chunk_size and (past or inputs is embeds):
        raise Unsupported("`prefill_chunk_size` is combined with a filled cache or embeddings")
    _check_positions(model, positions, rows, columns - past, None)
    text_config = model.config.get_text_config()
    check_mask(mask, executor, text_config, past)
    if executor.state_groups:
        _check_recurrent(config, mask, assisted)
    is_own_cache = type(cache) is DynamicCache and not is_supplied
    is_plain = is_own_cache and embeds is None and not (assisted or config.is_assistant)
    may_drop = config.use_cache and may_restart(model, past, max_columns)
    only_in_prefill = may_drop and not past and not may_restart(model, columns, max_columns)
    if may_drop and not (is_plain and (only_in_prefill or restarts_whole(model))):
        raise Unsupported("the model replaces its cache on passing its original context length")
    if not config.use_cache or "flash" in (text_config._attn_implementation or ""):
        check_not_packed(positions, mask)
    return columns, max_columns


def check_without_cache(executor: Executor, has_unwatched_code: bool) -> None:
    """Check use_cache=False, with which stock computes every token again at every step."""
    if executor.rope_depends_on_length:
        raise Unsupported("use_cache=False makes this RoPE kind rotate old keys anew")
    if executor.runs_user_code or has_unwatched_code:
        raise Unsupported(
            "use_cache=False shows your own code every token anew; set use_cache=True"
        )


def check_images_without_cache(call: Call, may_be_changed: bool) -> None:
    """Check that the tower, which stock then runs at every step, would give the same each time."""
    if may_be_changed or not (towers_are_plain(call.model) and call.ends_in_text()):
        raise Unsupported("use_cache=False reads the images anew; set use_cache=True")


def check_forward(
    model: Any, executor: Executor, args: tuple, kwargs: dict, is_beneath_wrappers: bool
) -> None:
    """Check one forward pass's arguments, after a wrapper or a callback has had its say."""
    if args:
        raise Unsupported("a wrapper passes positional arguments to the model")
    _check_names(
        model, {name: value for name, value in kwargs.items() if name != "input_ids"}, executor
    )
    inputs = _check_inputs(kwargs.get("input_ids"), kwargs.get("inputs_embeds"), executor)
    rows, query_len = inputs.shape[:2]
    cache = kwargs[CACHE_KEYWORD]
    mask = kwargs.get("attention_mask")
    positions = kwargs.get("position_ids")
    if (mask is not None and mask.shape != (rows, cache.get_seq_length() + query_len)) or (
        cache.batch is not None and len(cache.batch) != rows
    ):
        raise Unsupported("a wrapper or a callback changes the shape of the batch, mask or cache")
    if positions is not None:
        _check_positions(model, positions, rows, query_len, query_len)
    if is_beneath_wrappers or not executor.tokens_are_independent:
        check_mask(mask, executor, model.config.get_text_config(), cache.get_seq_length())


def ends_in_tokens(mask: Tensor | None) -> bool:
    """Whether every row's last column is a token. Otherwise stock predicts from padding."""
    return mask is None or bool(mask[:, -1].all())


def _check_recurrent(config: Any, mask: Tensor | None, assisted: bool) -> None:
    if assisted or config.is_assistant:
        raise Unsupported("assisted decoding rolls back, and recurrent layers keep no past states")
    if config.prefill_chunk_size and mask is not None and not mask.all():
        raise Unsupported("`prefill_chunk_size` is combined with padding and recurrent layers")


def _check_shown_layers(call: Call) -> None:
    mask = call.kwargs.get("attention_mask")
    if mask is not None and not mask.all():
        raise Unsupported("`output_hidden_states` would have those of padding too")
    if call.mode == "_beam_search" or not call.config.use_cache:
        raise Unsupported("`output_hidden_states` is combined with beams or use_cache=False")


def _check_names(model: Any, kwargs: dict, executor: Executor) -> None:
    known = {*_UNDERSTOOD, *LAYER_ARGUMENTS} if executor.shows_layers else _UNDERSTOOD
    for name, value in kwargs.items():
        is_off = value is None or (value is False and name.startswith("output_"))
        if name not in known and not is_off and name not in media_arguments(model):
            raise Unsupported(f"`{name}` was given")


def _check_inputs(ids: Tensor | None, embeds: Tensor | None, executor: Executor) -> Tensor:
    """Check the ids or the embeddings, and return whichever the model reads."""
    if embeds is not None:
        if executor.embedding_size != executor.hidden_size:
            raise Unsupported("`inputs_embeds` was given, and each layer needs the tokens' ids")
        if embeds.numel() and (*embeds.shape[2:], embeds.dtype) == (
            executor.hidden_size,
            executor.dtype,
        ):
            return embeds
    elif ids is not None and ids.numel() and ids.ndim == 2 and ids.dtype in _ID_DTYPES:
        return ids
    raise Unsupported("the inputs have an unexpected shape or dtype")


def _check_positions(
    model: Any, positions: Tensor | None, rows: int, least: int, most: int | None
) -> None:
    if positions is not None and positions.ndim == 3 and takes_three_positions(model):
        if len(positions) not in (1, 3, 4) or rope_positions(positions[..., -1:]) is None:
            raise Unsupported("the prompt does not end in text")
        positions = positions[-1]
    if positions is None or positions.dtype not in _ID_DTYPES or positions.ndim != 2:
        raise Unsupported("`position_ids` are not a matrix of integers")
    if len(positions) not in (1, rows) or not least <= positions.shape[1] <= (most or math.inf):
        raise Unsupported("`position_ids` do not fit the inputs")


def check_not_packed(positions: Any, mask: Tensor | None) -> None:
    """Decline positions in which stock would see several sequences, packed into one row."""
    positions = positions[0] if positions.ndim == 3 else positions
    if (mask is None or mask.all()) and (positions.diff() != 1).any():
        raise Unsupported("`position_ids` jump, which without a cache or padding marks packed rows")


def check_mask_values(mask: Tensor, executor: Executor) -> None:
    if executor.state_groups and (mask != mask.bool()).any():
        raise Unsupported("recurrent layers multiply by the attention mask; pass only 0 and 1")


def check_mask(mask: Tensor | None, executor: Executor, config: Any, past: int = 0) -> None:
    """Check a mask whose first `past` columns are in the cache."""
    if mask is None:
        return
    check_mask_values(mask := mask.cpu(), executor)
    mask = mask.bool()
    attention = config._attn_implementation or ""
    if not ends_in_tokens(mask):
        raise Unsupported("the batch is padded on the right; set padding_side='left'")
    if not (executor.tokens_are_independent or mask.all()):
        raise Unsupported(
            "the batch is padded, and a module is not known to treat each token alone;"
            " generate prompts of one length together"
        )
    has_holes = (mask[:, :-1] > mask[:, 1:]).any()
    if executor.has_sliding_window and "flash" in attention and has_holes:
        raise Unsupported("FlashAttention's sliding window meets holes in the attention mask")
    # On stock, a masked column still decays the state and moves the convolution.
    if executor.state_groups and (has_holes or past) and not mask[:, past:].all():
        raise Unsupported("recurrent layers meet holes in the attention mask; pad on the left")
