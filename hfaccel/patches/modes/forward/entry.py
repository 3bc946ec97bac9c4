"""Decides who makes a plain call of a patched model, or of its base model."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hfaccel.executors.fused.families import has_family, wrapper_of
from hfaccel.patches.compat.outer_call import is_transformed
from hfaccel.patches.model.in_flight import in_flight, is_calling, state_of
from hfaccel.patches.model.report import Report, report_of_error
from hfaccel.patches.model.state import PatchState
from hfaccel.patches.modes.forward.arguments import ForwardCall
from hfaccel.patches.modes.forward.fused import run_fused
from hfaccel.patches.modes.forward.generic import run_generic
from hfaccel.patches.modes.forward.wrapped import is_wrapped_text, run_wrapped
from hfaccel.quantization.idle_offloading import drop_idle_offloading
from hfaccel.quantization.staying_packed import staying_packed

# By base model, the patched model that has it.
OWNERS = weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]()
_IGNORED_LABEL = -100
_UNREACHED = Report(False, "the call did not reach the model's decoder")


class _Thread(threading.local):
    awaited: nn.Module | None = None  # A base model whose owner's own forward is about to call it.


_THREAD = _Thread()


def plain_call(module: Any, stock_call: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """Stand in for a call that no `generate()` has claimed."""
    if is_transformed():
        return stock_call(*args, **kwargs)
    model: Any = OWNERS[module]() if module in OWNERS else module
    state = None if model is None else state_of(model)
    if state is None or not state.options.forward:
        return stock_call(*args, **kwargs)
    call = ForwardCall(model, module, stock_call, args, kwargs)
    if _THREAD.awaited is module:
        _THREAD.awaited = None
        return run_fused(state, call, is_for_head=True)
    if is_calling(model) or not (module is model or module is model.model):
        return call.run_as_stock()
    drop_idle_offloading(model)
    with in_flight(model), staying_packed(model):
        state.latest.report = _UNREACHED
        try:
            output = _run(state, call)
        except BaseException as error:
            if state.latest.report is _UNREACHED:
                state.latest.report = report_of_error(error)
            raise
    state.warn_if_slow()
    return output


def _run(state: PatchState, call: ForwardCall) -> Any:
    model = call.model
    is_fused = state.options.executor != "generic" and has_family(model)
    is_fused = is_fused and (not wrapper_of(model) or is_wrapped_text(call))
    if call.module is not model:
        if is_fused:
            return run_fused(state, call, is_for_head=False)
        state.decline("only the fused executor takes a call of the base model")
    elif not is_fused:
        return run_generic(state, call)
    elif _loss_reads_padding(call):
        state.decline("`labels` count a prediction from a masked column; set those to -100")
    elif wrapper_of(model):
        return run_wrapped(state, call)
    else:  # The model's own forward then runs the head, and computes any loss.
        _THREAD.awaited = model.model
    try:
        return call.run_as_stock()
    finally:
        _THREAD.awaited = None


def _loss_reads_padding(call: ForwardCall) -> bool:
    given = call.named()
    mask = given.get("attention_mask")
    labels = given.get("shift_labels", given.get("labels"))
    if not (isinstance(mask, Tensor) and mask.ndim == 2 and isinstance(labels, Tensor)):
        return False
    is_masked = mask[:, -labels.shape[-1] :].to(labels.device) == 0
    is_counted = labels != given.get("ignore_index", _IGNORED_LABEL)
    if is_masked.shape != is_counted.shape:
        return bool(is_masked.any())
    if "shift_labels" in given:
        return bool((is_masked & is_counted).any())
    return bool((is_masked[:, :-1] & is_counted[:, 1:]).any())
