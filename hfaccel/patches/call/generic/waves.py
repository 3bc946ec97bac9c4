"""A batch that is too large for `kv_memory`, on the generic executor: some rows at a time.

Every wave keeps the batch's padded width, and draws its rows' part of stock's noise.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from hfaccel.engine import memory
from hfaccel.engine.noise import StockNoise, borrow_generator
from hfaccel.engine.scheduler import MAX_RUNNING_ROWS
from hfaccel.executors.generic.dense_cache import capacity_for, held_bytes
from hfaccel.inspection import rope_depends_on_length
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.callbacks import TextRequest
from hfaccel.patches.call.generic.forward import GenericForward
from hfaccel.patches.call.generic.own_loop import run_request
from hfaccel.patches.call.logits_processors import for_rows
from hfaccel.patches.call.plan import why_in_step

_BY_ROW = ("attention_mask", "position_ids", "token_type_ids", "inputs_embeds", "labels")
_LONG_ANSWER = 4096
_ACTIVATIONS_PER_CHANNEL = 32  # A prompt's token needs about so many numbers in a layer.


def why_not_in_waves(forward: GenericForward, call: Call, kwargs: dict[str, Any]) -> str | None:
    """Name what needs the whole batch at once, with its remedy."""
    if call.config.return_dict_in_generate or getattr(forward.cache, "_is_user_defined", False):
        return "the cache is kept; leave out `return_dict_in_generate` and `past_key_values`"
    request = TextRequest(*call[1:], kwargs.get("streamer"))
    config = call.model.config.get_text_config(decoder=True)
    if cause := why_in_step(request, getattr(config, "vocab_size", 0)):
        return cause
    executor = forward.runner.executor
    if forward.has_callbacks or executor.graph_obstacle() or executor.has_scripts():
        return "a hook or other code of yours is shown every row at every step; remove it"
    for name, value in kwargs.items():
        is_by_row = name in _BY_ROW and getattr(value, "shape", ())[:1] == call.input_ids.shape[:1]
        if isinstance(value, Tensor | dict | list) and not is_by_row:
            return f"`{name}` cannot be split by row; pass fewer rows"
    if any(map(rope_depends_on_length, call.model.modules())):
        return "this kind of RoPE depends on the batch's longest row"
    return None


def may_exceed(forward: GenericForward, num_rows: int) -> bool:
    """Make a quick guess, which errs on the large side, of whether the KV could be too much."""
    config, state = forward.model.config.get_text_config(decoder=True), forward.state
    size = getattr(config, "hidden_size", 0) * getattr(config, "num_hidden_layers", 0)
    guess = 16 * size * num_rows * (forward.dense.max_columns + 256)
    if state.kv_memory or guess <= memory.SURELY_FREE_BYTES:
        return bool(state.kv_memory)
    return guess > memory.free_bytes(forward.model.device) / 4


def rows_per_wave(forward: GenericForward, call: Call) -> int:
    """Measure the cache on one token and on two, and count the rows that fit."""
    model, sizes = forward.model, []
    for count in (1, 2):
        ids, cache = call.input_ids.new_zeros(1, count), DynamicCache(config=model.config)
        forward.runner.executor.call(
            input_ids=ids, use_cache=True, **{forward.cache_keyword: cache}
        )
        sizes.append(held_bytes(cache))
    config = model.config.get_text_config(decoder=True)
    # A limit far beyond the model's positions, such as a tokenizer's, stands for none.
    positions = getattr(config, "max_position_embeddings", None) or 0
    longest = forward.prompt_columns + max(positions, _LONG_ANSWER)
    max_columns = min(forward.dense.max_columns, longest)
    columns = capacity_for(max_columns, 1, max_columns)
    row_bytes = sizes[0] + (sizes[1] - sizes[0]) * (columns - 1)
    if forward.state.kv_memory:
        return max(forward.state.kv_memory // row_bytes, 1)
    channels = _ACTIVATIONS_PER_CHANNEL * config.hidden_size
    per_token = (channels + forward.prompt_columns) * model.dtype.itemsize
    row_bytes += row_bytes // 4 + per_token * forward.prompt_columns + 16 * config.vocab_size
    return min(max(int(0.9 * memory.free_bytes(model.device)) // row_bytes, 1), MAX_RUNNING_ROWS)


def generate_in_waves(
    forward: GenericForward, call: Call, kwargs: dict[str, Any], size: int
) -> Tensor:
    """Stand in for stock's `_sample`."""
    num_rows, columns = call.input_ids.shape
    noise = borrow_generator(call.input_ids.device, num_rows) if call.config.do_sample else None
    outputs: list[Tensor] = []
    num_steps = 0
    try:
        for start in range(0, num_rows, size):
            rows = np.arange(start, min(start + size, num_rows))
            own = {
                name: value[start : start + size] if isinstance(value, Tensor) else value
                for name, value in kwargs.items()
            }
            own[forward.cache_keyword] = forward.begin_wave(DynamicCache(config=call.model.config))
            request = TextRequest(
                call.input_ids[start : start + size],
                for_rows(call.processors, rows),
                *call[3:],
                None,
            )
            if noise:
                request.sampler.draw_noise = functools.partial(
                    _draw, noise, itertools.count(), rows
                )
            try:
                run_request(forward, request, own, cache_is_kept=False)
            finally:
                num_steps = request.num_generated  # After an error, stock has made no more.
            outputs.append(request.sequences())
        width = max(output.shape[1] for output in outputs)
        num_steps = width - columns
    finally:
        if noise:
            noise.give_back(num_steps)
    pad = request.stopping.pad_token_id
    return torch.cat(
        [torch.nn.functional.pad(x, (0, width - x.shape[1]), value=pad) for x in outputs]
    )


def _draw(noise: StockNoise, steps: Iterator[int], rows: np.ndarray, vocab_size: int) -> Tensor:
    return noise.draw(np.full(len(rows), next(steps)), rows, vocab_size)
