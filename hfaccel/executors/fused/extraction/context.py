"""What extraction knows about the model, and what it learns on the way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.cache.spec import CacheSpec, Grouper, StateSpec
from hfaccel.distributed.device_map import device_of
from hfaccel.distributed.ranks import Ranks
from hfaccel.equivalents import LIGER_PARTS
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.family import Family
from hfaccel.executors.fused.layers import Attention
from hfaccel.executors.fused.spec import BatchShape
from hfaccel.guards import is_foreign
from hfaccel.inspection import call_alteration, liger_layer_of


def check_fit(shapes_agree: bool) -> None:
    """Decline shapes that torch would broadcast or refuse: a kernel would read out of bounds."""
    if not shapes_agree:
        raise Unsupported("the weights' shapes do not fit one another")


class _Children(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise Unsupported(f"`{name}` has been removed, or replaced by something that is no module")


class Context:
    """The state of one extraction. `ModelSpec` explains the facts that it collects."""

    def __init__(
        self, decoder: Any, family: Family, ranks: Ranks, autocast: torch.dtype | None
    ) -> None:
        self.family = family
        self.ranks = ranks
        self.config = decoder.config  # A script may have given the outer model another.
        self.dtype = next(x.dtype for x in decoder.parameters() if x.is_floating_point())
        self.compute_dtype = autocast or self.dtype
        self.device = device_of(decoder)  # Where the module that is being extracted has to run.

        self.graph_key: list[Any] = [self.device, self.compute_dtype]
        self.weights: list[Tensor] = []
        self.weights_are_known = self.tokens_are_independent = True
        self.graph_obstacle: str | None = None
        self.num_opaque_modules = 0
        self.casts_inputs = False
        self.depends_on_values = False
        self.rounds_kv = False
        self.packed_modules: set[nn.Module] = set()  # Those whose packed weights are read.
        self.notes: tuple[str, ...] = ()
        self.cache_grouper = Grouper[CacheSpec]()
        self.state_grouper = Grouper[StateSpec]()
        self.rotary: Any = None  # The module.
        self.rope_pairs: dict[str | None, slice] = {}  # By layer type; see `RotarySpec`.
        # By layer type, the attention whose KV later layers read.
        self.kv_sources: dict[str, Attention] = {}
        self.kv_scales: dict[int, tuple[Tensor, Tensor]] = {}  # By layer, a checkpoint's own.
        self.batch_shape = BatchShape()
        # Those whose forwards the decoder stands in for, in the order that they were met.
        self.classes: dict[type, None] = {nn.Linear: None, nn.Embedding: None}

    def record(self, tensor: Tensor) -> Tensor:
        """Note a tensor that the forward pass reads."""
        self.graph_key += (tensor.data_ptr(), tensor.shape, tensor.dtype)
        self.weights.append(tensor)
        return tensor

    def note(self, text: str) -> None:
        """Say, once, what costs this model speed."""
        if text not in self.notes:
            self.notes += (text,)

    def prevent_graphs(self, obstacle: str) -> None:
        """Say why a decode step cannot be captured, with the remedy. The first cause stands."""
        self.graph_obstacle = self.graph_obstacle or obstacle

    def is_stock(self, module: Any, part: str) -> bool:
        """Whether `module` is the family's own version of this part, such as "MLP", or Liger's."""
        if part in LIGER_PARTS and (liger := liger_layer_of(module)):
            return liger.part == part
        cls = type(module)
        return self.family.defines(cls, part) and not is_foreign(cls.forward)

    def children(self, module: Any, part: str, hooks_from: str | None = None) -> dict[str, Any]:
        """Check that the decoder may stand in for `module`, and return its submodules."""
        if not self.is_stock(module, part):
            raise Unsupported(f"{self.family.class_name(part)} has been replaced")
        self.stand_in_for(module, hooks_from)
        return _Children(module._modules)

    def stand_in_for(self, module: nn.Module, hooks_from: str | None = None) -> None:
        """Check that skipping the module's own call would skip nothing of the user's."""
        if change := call_alteration(module, hooks_from=hooks_from):
            raise Unsupported(f"a {type(module).__name__} module has {change}")
        self.classes[type(module)] = None

    @contextmanager
    def outside_graphs(self) -> Iterator[None]:
        """Extract modules that a graph can do without: the embedding and the head."""
        obstacle = self.graph_obstacle
        yield
        self.graph_obstacle = obstacle
