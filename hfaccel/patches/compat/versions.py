"""Where transformers' releases differ. Features are probed; numbers decide only a warning."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import transformers
from packaging.version import Version
from transformers.utils import deprecation, output_capturing

from hfaccel.errors import warn
from hfaccel.guards import is_foreign

OLDEST = (5, 17)
NEWEST = (5, 27)

_PREPARE = inspect.signature(transformers.GenerationMixin.prepare_inputs_for_generation)

# In generate()'s keywords, forwards and outputs.
CACHE_KEYWORD = "cache" if "cache" in _PREPARE.parameters else "past_key_values"
# `output_hidden_states` may be indices into them all. In older releases, a list names layers.
SELECTS_HIDDEN_STATES = hasattr(output_capturing, "resolve_hidden_states_indices")

_DECODING = "self input_ids logits_processor stopping_criteria generation_config synced_gpus"
# The private methods that hfaccel overrides or calls, with the parameters that it knows.
_RELIED_ON = {
    "_sample": f"{_DECODING} streamer model_kwargs",
    "_beam_search": f"{_DECODING} model_kwargs",
    "_assisted_decoding": (
        f"{_DECODING} streamer inputs_tensor assistant_model assistant_tokenizer tokenizer"
        " model_kwargs"
    ),
    "_prefill": "self input_ids generation_config model_kwargs is_first_iteration",
    "_update_model_kwargs_for_generation": None,
}


def changed_internals() -> str | None:
    """Say why hfaccel cannot attach to this transformers, if it cannot."""
    for name, known in _RELIED_ON.items():
        method = getattr(transformers.GenerationMixin, name, None)
        if method is None:
            return f"transformers {transformers.__version__} has no {name}"
        if is_foreign(method) or known not in (None, _parameters(method)):
            return f"{name} has changed in transformers {transformers.__version__}, or was replaced"
    return None


def next_kwargs(model: Any, outputs: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Extend generate()'s arguments by a step, with the very call that stock's loops make."""
    return model._update_model_kwargs_for_generation(
        outputs, kwargs, is_encoder_decoder=model.config.is_encoder_decoder
    )


def warn_if_untested() -> None:
    """Warn, once per process, if transformers is outside the tested range."""
    _warn_if_untested(sys.modules["transformers"].__version__)  # It replaces its own module.


@functools.cache
def _warn_if_untested(version: str) -> None:
    if not OLDEST <= Version(version).release[:2] <= NEWEST:
        tested = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        warn(
            f"hfaccel is tested with transformers {tested}, and this is {version};"
            " `hfaccel check MODEL` compares it with stock"
        )


@functools.cache
def _parameters(method: Any) -> str:
    return " ".join(inspect.signature(method).parameters)


def with_deprecations(wrapper: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    """Repeat stock's renaming of an argument outside `wrapper`, so that it warns the caller."""
    if getattr(stock, "__globals__", None) is not vars(deprecation):
        return wrapper
    if "func" not in stock.__code__.co_freevars:
        return wrapper
    cells = zip(stock.__code__.co_freevars, stock.__closure__ or (), strict=True)
    closure = tuple(CellType(wrapper) if name == "func" else cell for name, cell in cells)
    return functools.wraps(wrapper)(
        FunctionType(stock.__code__, vars(deprecation), closure=closure)
    )
