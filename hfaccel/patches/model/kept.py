"""What calls have built from a model, for later calls that find it unchanged.

Nothing here keeps a module or a weight alive: those are named by their places in a `Snapshot`.
"""

import dataclasses
import threading
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.distributed.ranks import Ranks
from hfaccel.engine.traced_graph import KeptSteps
from hfaccel.executors.fused.extraction.model import extract_model
from hfaccel.executors.fused.spec import ModelSpec
from hfaccel.forks import cached_property, free_in_child
from hfaccel.inspection import has_hooks
from hfaccel.kernels.attention.flash import bundled_varlen
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.gemm.packed.weight import PackedFormat
from hfaccel.patches.model.snapshot import Contents, Snapshot

# A model that is different at every call would pay for a snapshot each time, and gain nothing.
MAX_MISSES = 3
CALLS_PER_RETRY = 8
_CONSTANTS = (type(None), bool, int, float, str, slice, torch.Size, torch.dtype, torch.device)
Builder = Callable[[list[Any]], Any]  # Given the model's objects and tensors.


@dataclasses.dataclass(eq=False)
class Kept:
    snapshot: Snapshot
    specs: dict[Hashable, Builder | None] = dataclasses.field(default_factory=dict)
    facts: dict[Hashable, Any] = dataclasses.field(default_factory=dict)  # Of the generic executor.
    steps: KeptSteps = dataclasses.field(default_factory=KeptSteps)


class Look:
    """The model as one call finds it."""

    def __init__(self, model: nn.Module, kept: Kept | None = None) -> None:
        self.model = model
        self.kept = kept

    @cached_property
    def snapshot(self) -> Snapshot:
        return self.kept.snapshot if self.kept else Snapshot(self.model)

    @cached_property
    def contents(self) -> Contents:
        while (contents := self.snapshot.read(self.model)) is None:  # It has changed meanwhile.
            self.kept = None
            del self.snapshot
        return contents

    @cached_property
    def has_hooks(self) -> bool:
        found = self.contents.objects if self.kept else self.model.modules()  # That walk is slow.
        return any(has_hooks(x) for x in found if isinstance(x, nn.Module))

    def spec(self, ranks: Ranks, autocast: torch.dtype | None, with_head: bool) -> ModelSpec:
        """Describe the model for the fused decoder, or raise Unsupported."""
        if self.kept is None or ranks.are_several:
            return extract_model(self.model, ranks, autocast, with_head)
        found = [*self.contents.objects, *self.contents.tensors]
        key = (autocast, with_head)
        if build := self.kept.specs.get(key):
            spec = build(found)
            is_same_backend = all(x.backend is backend_for(x.device) for x in spec.stages)
            if is_same_backend and spec.guard.is_current():
                return spec
        spec = extract_model(self.model, ranks, autocast, with_head)
        if build or key not in self.kept.specs:
            self.kept.specs[key] = _builder_of_spec(spec, found)
            self.confirm()
        return spec

    def confirm(self) -> None:
        """Drop what is kept, if the model has changed while something was being built from it."""
        if self.kept and self.kept.snapshot.read(self.model) is None:
            self.kept.snapshot.expire()


class Keeper:
    def __init__(self) -> None:
        self._lock = free_in_child(threading.Lock())
        self._kept: Kept | None = None
        self._num_misses = 0

    def look_at(self, model: nn.Module) -> Look:
        with self._lock:
            if self._kept and (contents := self._kept.snapshot.read(model)):
                self._num_misses = 0
                look = Look(model, self._kept)
                look.contents = contents
                return look
            self._num_misses += 1
            look = Look(model)
            is_worth_it = self._num_misses <= MAX_MISSES or self._num_misses % CALLS_PER_RETRY == 0
            if is_worth_it and look.contents and look.snapshot.may_be_kept:
                look.kept = Kept(look.snapshot)
            self._kept = look.kept
            return look

    def clear(self) -> None:
        self._kept = None
        self._num_misses = 0


class _CannotBeKept(Exception):
    pass


def _builder_of_spec(spec: ModelSpec, found: list[Any]) -> Builder | None:
    """Take the model's modules and tensors out of a spec. Returns what puts them in again.

    None if the spec has anything else that may refer to the model, such as a layer that is called.
    """
    places = {id(x): index for index, x in enumerate(found)}
    tensors = ((i, x) for i, x in enumerate(found) if type(x) in (Tensor, nn.Parameter))
    storages = {x.untyped_storage(): index for index, x in tensors}
    backends = (stage.backend for stage in spec.stages)
    shared = (spec.guard, spec.batch_shape, bundled_varlen, *backends, *spec.own_tensors)
    shared_ids = set(map(id, shared))

    def builder(value: Any) -> Builder | None:
        """None stands for a constant."""
        if isinstance(value, (*_CONSTANTS, PackedFormat)) or id(value) in shared_ids:
            return None
        if id(value) in places:
            return itemgetter(places[id(value)])
        if type(value) is Tensor and value.untyped_storage() in storages:
            return _view_builder(value, storages[value.untyped_storage()])
        cls = type(value)
        if isinstance(value, tuple):
            return _parts_builder(list(value), builder, lambda parts: tuple.__new__(cls, parts))
        if dataclasses.is_dataclass(value):
            fields = [getattr(value, x.name) for x in dataclasses.fields(value)]
            return _parts_builder(fields, builder, lambda parts: cls(*parts))
        raise _CannotBeKept

    try:
        return None if spec.depends_on_values else builder(spec)
    except _CannotBeKept:
        return None
    finally:
        storages.clear()  # `builder` refers to itself, so it lives until garbage is collected.


def _parts_builder(
    parts: list[Any], builder: Callable[[Any], Builder | None], join: Callable[[list[Any]], Any]
) -> Builder | None:
    builders = [(index, build) for index, part in enumerate(parts) if (build := builder(part))]
    for index, _ in builders:
        parts[index] = None

    def build_whole(found: list[Any]) -> Any:
        whole = parts.copy()
        for index, build in builders:
            whole[index] = build(found)
        return join(whole)

    return build_whole if builders else None


def _view_builder(view: Tensor, place: int) -> Builder:
    dtype = view.dtype
    layout = (view.storage_offset(), view.shape, view.stride())

    def build(found: list[Any]) -> Tensor:
        storage = found[place].untyped_storage()
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)

    return build
