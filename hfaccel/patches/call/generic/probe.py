"""Finds out, in a few tiny passes, how freely an unknown model's rows may be rearranged."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GenerationMixin

from hfaccel.engine.noise import DRAW_LOCK
from hfaccel.engine.traced_graph import is_close
from hfaccel.executors.generic.dense_cache import DenseCache, held_bytes
from hfaccel.executors.generic.operations import Operation, draws_numbers
from hfaccel.executors.generic.python_state import Snapshot
from hfaccel.executors.generic.references import SWITCH_LOCK
from hfaccel.executors.generic.row_selection import can_select
from hfaccel.patches.call.generic.batch import DenseBatch, Forward, batch_of, gather
from hfaccel.patches.call.generic.sources import rows_of
from hfaccel.patches.compat.outer_call import autocast_on

_IDS = ((5, 6, 7, 8), (11, 9, 12, 10))
_SHIFT = 5
_SPAN = 32


class Probed(NamedTuple):
    fixed_bytes: int  # Of one row's cache.
    column_bytes: int
    rows_can_leave: bool = False
    rows_can_join: bool = False

    def row_bytes(self, num_columns: int) -> int:
        return self.fixed_bytes + self.column_bytes * num_columns


def probe(model: Any, keyword: str, forward: Forward, has_known_layers: bool) -> Probed:
    """Unless it `has_known_layers`, only the cache is measured. The model is left as it was."""
    vocab_size = model.config.get_text_config(decoder=True).vocab_size
    ids = torch.tensor(_IDS, device=model.device) % vocab_size
    parameters = inspect.signature(type(model).forward).parameters
    kwargs = {"attention_mask": torch.ones_like(ids[:, 1:])}
    kwargs["position_ids"] = kwargs["attention_mask"].cumsum(1) - 1
    kwargs = {name: x for name, x in kwargs.items() if name in parameters}
    with _undone(model) as trial:
        batch = batch_of(model, keyword, ids[:, :-1], kwargs, 0)
        batch.prefill(forward)
        before = held_bytes(batch.cache) // len(ids)
        may_leave = has_known_layers and before > 0 and can_select(batch.cache)
        may_join = may_leave and len(kwargs) == 2 and not _prepares_by_length(model)
        alone = shifted = None
        with suppress(RuntimeError, IndexError):  # A tensor does not have the rows first.
            alone = gather({batch: [1]}, 3, 0, consumes=False) if may_leave else None
            shifted = gather({batch: [1]}, 3 + _SHIFT, 0, consumes=False) if may_join else None
        expected = batch.run(ids[:, -1:], forward)[1:]
        column_bytes = max(held_bytes(batch.cache) // len(ids) - before, 0)
        if not can_select(batch.cache):  # A layer of another kind may grow only now and then.
            longer = batch_of(model, keyword, ids[:1, :1].repeat(1, 3 + _SPAN), {}, 0)
            longer.prefill(forward)
            column_bytes = max(column_bytes, (held_bytes(longer.cache) - before) // _SPAN)
        can_leave = _agrees(alone, ids[1:, -1:], forward, expected) and not trial.had_effects
        readers = _note_readers_of_length(shifted.cache) if shifted else []
        can_join = can_leave and _agrees(shifted, ids[1:, -1:], forward, expected) and not readers
    return Probed(max(before - 3 * column_bytes, 0), column_bytes, can_leave, can_join)


def probe_with_encoder(whole: DenseBatch, forward: Forward) -> Probed:
    """Try the first and the last row of a batch that has not begun. Rows can never join."""
    rows = torch.tensor([0, len(whole) - 1], device=whole.input_ids.device)
    source = {k: x for k, x in whole.kwargs.items() if not k.startswith("decoder_")}
    # The first pass that collects outputs installs hooks, which could not be undone.
    source |= {name: False for name in source if name.startswith("output_")}
    cache = copy.deepcopy(whole.cache)
    kwargs = rows_of(source, rows) | {whole.cache_keyword: cache, "use_cache": True}
    ids = whole.input_ids[rows, :1]
    batch = DenseBatch(whole.model, whole.cache_keyword, ids, kwargs, DenseCache(cache, 0), 1)
    with _undone(whole.model) as trial:
        batch.prefill(forward)
        alone = None
        if batch.cache is cache and can_select(cache) and held_bytes(cache):
            with suppress(RuntimeError, IndexError):  # A tensor does not have the rows first.
                alone = gather({batch: [1]}, 1, 0, consumes=False)
        expected = batch.run(ids, forward)[1:]
        can_leave = _agrees(alone, ids[1:], forward, expected) and not trial.had_effects
    return Probed(0, 0, can_leave)


class _Trial(TorchDispatchMode):
    """Passes that leave the modules and the random generators as they were."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.snapshot = Snapshot()
        self.snapshot.add_objects(model.modules())
        self._device = model.device
        self._has_drawn = False

    @property
    def had_effects(self) -> bool:
        return self._has_drawn or self.snapshot.has_changed()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not draws_numbers(Operation(function, args, tuple(kwargs.items()))):
            return function(*args, **kwargs)
        self._has_drawn = True  # As some decoders do for LayerDrop, even in eval mode.
        cards = [self._device] if self._device.type == "cuda" else []
        with DRAW_LOCK, torch.random.fork_rng(cards):
            return function(*args, **kwargs)


@contextmanager
def _undone(model: Any) -> Iterator[_Trial]:
    with SWITCH_LOCK, torch.no_grad():
        trial = _Trial(model)
        try:
            with trial:
                yield trial
        finally:
            trial.snapshot.restore()


def _agrees(batch: DenseBatch | None, ids: Tensor, forward: Forward, expected: Tensor) -> bool:
    if batch is None:
        return False
    try:
        logits = batch.run(ids, forward)
    except (RuntimeError, IndexError, ValueError):  # The model has kept something of the others.
        return False
    return is_close(logits, expected, {autocast_on(ids.device) or batch.model.dtype})


def _prepares_by_length(model: Any) -> bool:
    """Whether the model's own preparation of a step might look at the padded length."""
    methods = (vars(cls).get("prepare_inputs_for_generation") for cls in type(model).__mro__)
    stocks = vars(GenerationMixin)["prepare_inputs_for_generation"]
    own = (inspect.unwrap(x) for x in methods if x not in (None, stocks))
    return any({"shape", "size", "get_seq_length"} & {*x.__code__.co_names} for x in own)


def _note_readers_of_length(cache: Any) -> list[str]:
    """Collect the model's files that ask for the padded length, which may matter at any size."""
    readers: list[str] = []

    def ask(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals["__name__"]
        if caller.startswith("transformers.models."):
            readers.append(caller)
        return method(*args, **kwargs)

    for holder in (cache, *cache.layers):
        for name in ("get_seq_length", "get_query_offset", "get_mask_sizes"):
            if method := getattr(holder, name, None):
                setattr(holder, name, functools.partial(ask, method))
    return readers
