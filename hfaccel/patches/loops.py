"""Which loop drives an accelerated call: one of hfaccel's, or stock's on hfaccel's forward."""

from collections.abc import Callable
from typing import Any

import torch

from hfaccel.inspection import is_foreign, package_of
from hfaccel.patches.beam_search.loop import beam_loop
from hfaccel.patches.padded_forward import PaddedForward
from hfaccel.patches.stopping import Stopping, pads_finished_rows
from hfaccel.patches.text_request import generate_text

# What stock's beam search calls, and hfaccel's would skip.
_BEAM_METHODS = (
    "_get_top_k_continuations",
    "_get_running_beams_for_next_iteration",
    "_update_finished_beams",
    "_check_early_stop_heuristic",
    "_beam_search_has_unfinished_sequences",
    "_gather_beams",
)


def run_loop(
    stock_method: Callable[..., Any],
    forward: PaddedForward,
    arguments: tuple,
    kwargs: dict,
    kept: bool,
) -> Any:
    """Run the call. `arguments` are the model, ids, processors, criteria and config."""
    (model, input_ids, processors, criteria, config), mode = arguments, stock_method.__name__
    kwargs["use_cache"] = True
    lacks_pad = pads_finished_rows(criteria) and config._pad_token_tensor is None
    if forward.outer.skipped and not kwargs.get("synced_gpus") and not lacks_pad:
        own_kwargs = {name: value for name, value in kwargs.items() if name != "synced_gpus"}
        if mode == "_sample":
            return generate_text(*arguments, cache_is_kept=kept, **own_kwargs)
        if mode == "_beam_search" and not is_foreign(stock_method):
            stopping = Stopping(criteria, config, torch.device("cpu"))
            if _is_plain_search(model, processors, stopping, config):
                return beam_loop(model, input_ids, processors, stopping, config, **own_kwargs)
    if mode == "_beam_search" and forward.outer.skipped:
        # Stock's loop extends these at every step, and only the host reads them.
        for name in ("attention_mask", "position_ids"):
            kwargs[name] = None if kwargs.get(name) is None else kwargs[name].cpu()
    return stock_method(*arguments, **kwargs)


def _is_plain_search(model: Any, processors: list[Any], stopping: Stopping, config: Any) -> bool:
    # Beam sampling differs between releases, and stock's penalties have the default dtype.
    if config.do_sample or config.low_memory or torch.get_default_dtype() != torch.float32:
        return False
    replaced = any(is_foreign(getattr(model, name, None)) for name in _BEAM_METHODS)
    if replaced or hasattr(model, "_reorder_cache"):
        return False
    # Users' callbacks are handed stock's own buffers, and may write to them.
    if stopping.called or any(package_of(type(x)) != "transformers" for x in processors):
        return False
    return stopping.max_length <= config.max_length  # Or stock overruns those buffers.
