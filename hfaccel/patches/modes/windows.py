"""Whisper's `generate`, which decodes its audio window by window, some of them several times.

Stock encodes a window to find the language, again to check for speech, and again for each
temperature. Here the encoder remembers its latest rows until the call ends.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hfaccel.forks import cached_property
from hfaccel.patches.compat.stock_code import runs_user_code
from hfaccel.patches.model.kept import Look
from hfaccel.patches.model.overrides import overridden
from hfaccel.patches.model.path_to_model import path_to_model
from hfaccel.patches.model.purity import are_pure

_LAYER_OUTPUTS = ("attentions", "hidden_states")
# The encoder ignores the mask, which spans the whole audio.
_UNDERSTOOD = {"input_features", "attention_mask", "return_dict"}
_UNDERSTOOD |= {f"output_{name}" for name in _LAYER_OUTPUTS}


class _Calls(threading.local):
    def __init__(self) -> None:
        self.windows: dict[nn.Module, _Windows] = {}  # By encoder.


_CALLS = _Calls()


def window_encoder(model: Any) -> nn.Module | None:
    """Return the encoder, if the model is one whose `generate` works in windows."""
    has_windows = model.config.is_encoder_decoder and model.config.model_type == "whisper"
    return model.get_encoder() if has_windows else None


def is_in_windows(model: Any) -> bool:
    """Whether this thread's call of the model may decode more than once."""
    return bool(_CALLS.windows) and window_encoder(model) in _CALLS.windows


@contextmanager
def encoding_once(model: Any, arguments: list[Any]) -> Iterator[None]:
    """Surround a call of `generate` that has these arguments."""
    earlier = _CALLS.windows
    try:
        if (encoder := window_encoder(model)) is not None:
            _CALLS.windows = earlier | {encoder: _Windows(model, encoder, arguments)}
        yield
    finally:
        _CALLS.windows = earlier


def encoder_members(user_class: Any) -> dict[str, Any]:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock_call = overridden(user_class, "__call__", self)
        windows = None if torch.compiler.is_compiling() else _CALLS.windows.get(self)
        if windows is None or torch.is_grad_enabled() or len(args) > 1:
            return stock_call(*args, **kwargs)
        given = dict(zip(["input_features"], args, strict=False), **kwargs)
        if not given.keys() <= _UNDERSTOOD or given.get("return_dict") is False:
            return stock_call(*args, **kwargs)
        return windows.encode(lambda: stock_call(*args, **kwargs), stock_call, given)

    return {"__call__": __call__}


class _Windows:
    def __init__(self, model: Any, encoder: Any, arguments: list[Any]) -> None:
        self._model = model
        self._encoder = encoder
        self._arguments = arguments
        self._features: Tensor | None = None  # [rows, mel bins, frames] Those last encoded.
        self._fields: dict[str, Any] = {}  # Of the encoder's output for them.
        self._output_class: Any = None

    def encode(
        self, as_given: Callable[[], Any], stock_call: Callable[..., Any], given: dict[str, Any]
    ) -> Any:
        features = given["input_features"]
        names = ["last_hidden_state", *(x for x in _LAYER_OUTPUTS if self._is_wanted(x, given))]
        places = self._places_of(features) if self._fields.keys() >= set(names) else []
        missing = [row for row, place in enumerate(places) if place is None]
        if len(missing) == len(places):
            self._fields = {}  # Freed before the new ones are made.
            output = as_given()
            self._output_class = type(output)
            self._fields = dict(output)
        else:
            fields = {name: self._fields[name] for name in names}
            if missing:
                new = stock_call(**given | {"input_features": features[missing]})
                fields = tree_map(lambda *x: torch.cat(x), fields, {x: new[x] for x in names})
            count = len(tree_leaves(fields)[0])
            later = iter(range(count - len(missing), count))
            order = [next(later) if place is None else place for place in places]
            is_in_order = order == list(range(count))
            self._fields = fields if is_in_order else tree_map(lambda x: x[order], fields)
        self._features = features.clone()  # SpecAugment masks them in place.
        return self._output_class(**self._fields)  # A new one: beams are expanded in place.

    def _is_wanted(self, name: str, given: dict[str, Any]) -> bool:
        asked = given.get(f"output_{name}")
        return bool(getattr(self._encoder.config, f"output_{name}") if asked is None else asked)

    def _places_of(self, features: Tensor) -> list[int | None]:
        """Find each row among those last encoded."""
        earlier = self._features
        if earlier is None or _layout(earlier) != _layout(features) or not self._is_pure:
            return []
        places = {digest: place for place, digest in enumerate(_digests(earlier))}
        return [places.get(digest) for digest in _digests(features)]

    @cached_property
    def _is_pure(self) -> bool:
        """Whether the encoder gives the same for the same row, unseen, until the call ends."""
        if not are_pure(list(self._encoder.modules())):
            return False
        listed = (x if isinstance(x, list) else [x] for x in self._arguments)
        callbacks = [x for own in listed for x in own if _is_users_callback(x, self._model)]
        if not callbacks:
            return True
        contents = Look(self._model).contents
        return path_to_model(callbacks, contents, contents.tensors) is None


def _is_users_callback(value: Any, model: Any) -> bool:
    if isinstance(value, PreTrainedModel | PreTrainedTokenizerBase):
        return False
    return (callable(value) or hasattr(value, "put")) and runs_user_code(value, model)


def _layout(features: Tensor) -> tuple[Any, ...]:
    return features.shape[1:], features.dtype, features.device


def _digests(features: Tensor) -> list[bytes]:
    rows = features.detach().contiguous().view(torch.uint8).cpu().numpy()
    return [xxhash.xxh3_128_digest(row) for row in rows]
