"""Runs a model's own forward on hfaccel's buffers: as it is, or with fixed shapes for a trace."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from hfaccel.errors import Uncapturable
from hfaccel.executors.generic.dense_cache import DenseCache
from hfaccel.executors.generic.packed_linears import calling_kernels
from hfaccel.executors.generic.plan import Trace
from hfaccel.executors.generic.python_state import Observation, Snapshot
from hfaccel.executors.generic.recorder import Recorder
from hfaccel.executors.generic.step_inputs import StepInputs
from hfaccel.guards import Guard, guard_for, is_foreign
from hfaccel.inspection import (
    MODULE_METHODS,
    accelerate_hooks,
    has_global_hooks,
    has_hooks,
    instance_forward,
    only_moves_tensors,
    unpatched,
)
from hfaccel.kernels.runtime import triton_runs_on

_LIBRARY_BASES = frozenset(PreTrainedModel.__mro__)
_SET_UP_METHODS = ("__init__", "reset_parameters")


class OutputLayout(NamedTuple):
    """A step's output, without its tensors."""

    cls: type
    spec: TreeSpec
    leaves: list[Any]  # With `Tensor` itself in place of each tensor.

    def fill(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if leaf is Tensor else leaf for leaf in self.leaves]
        return self.cls(**tree_unflatten(leaves, self.spec))


def split_output(output: Any) -> tuple[OutputLayout, list[Tensor]]:
    if not isinstance(output, ModelOutput):
        raise Uncapturable("the model's output is not a ModelOutput")
    leaves, spec = tree_flatten(dict(output), is_leaf=lambda x: isinstance(x, Cache))
    others = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return OutputLayout(type(output), spec, others), [x for x in leaves if isinstance(x, Tensor)]


class GenericExecutor:
    """Knows no model family. It lasts for one `generate()` call."""

    def __init__(self, model: Any, call: Callable[..., Any], cache: DenseCache) -> None:
        """`call` is the model's own call, beneath the patch."""
        self.model, self.call, self.cache = model, calling_kernels(model, call), cache
        self.device: torch.device = model.device
        self.uses_triton = triton_runs_on(self.device)
        self.takes_mask = "attention_mask" in inspect.signature(type(model).forward).parameters

    def run(self, inputs: dict[str, Any]) -> Any:
        """Run a forward pass of any shape. Every module sees stock's tensors."""
        with self.cache.growing_in_place():
            return self.call(**inputs)

    def run_observed(self, inputs: dict[str, Any]) -> tuple[Any, Observation]:
        observation = Observation(self.model.modules())
        with self.cache.growing_in_place(), observation.watching():
            return self.call(**inputs), observation

    def graph_obstacle(self) -> str | None:
        """Say why the model, as it is now, has to be called at every step."""
        if has_global_hooks():
            return "a global module hook is called at every step; remove it"
        for name, module in self.model.named_modules():
            if has_hooks(module):
                return f"a hook on {name or 'the model'} is called at every step; remove it"
            for hook in accelerate_hooks(module):
                if not only_moves_tensors(hook) or hook.offload:
                    return "accelerate moves weights in every step; keep them on one GPU"
        attention = self.model.config.get_text_config(decoder=True)._attn_implementation
        if attention not in ("sdpa", "eager", None):
            return f'{attention} needs the length on the host; use attn_implementation="sdpa"'
        return None

    def guard(self) -> Guard:
        """Return the guard of the code that a graph stands in for."""
        classes = dict.fromkeys(type(x) for x in (*self.model.modules(), *self.cache.cache.layers))
        methods = tuple((cls, _method_names(cls)) for cls in (*classes, type(self.cache.cache)))
        config = self.model.config.get_text_config(decoder=True)
        keys = (config._attn_implementation, getattr(config, "_experts_implementation", None))
        return guard_for(methods, tuple(filter(None, keys)))

    def is_stock(self) -> bool:
        """Whether all the code is transformers' or PEFT's, which keeps state only in attributes."""
        for module in self.model.modules():
            own = (value for name, value in vars(module).items() if name != "forward")
            if instance_forward(module) or any(map(_is_foreign_function, own)):
                return False
        return not self.guard().replaced

    def model_tensors(self) -> list[Tensor]:
        """List what the modules hold. A trace has only views, which miss a new `.data`."""
        holders = (x for m in self.model.modules() for x in (m._parameters, m._buffers, vars(m)))
        held = (x for holder in holders for x in holder.values() if isinstance(x, Tensor))
        return [
            x for x in held if x.layout == torch.strided and not is_traceable_wrapper_subclass(x)
        ]

    def snapshot(self) -> Snapshot:
        snapshot, cache = Snapshot(), self.cache.cache
        snapshot.add_objects((*self.model.modules(), cache, *cache.layers))
        return snapshot

    def trace(self, inputs: StepInputs) -> tuple[Trace, Recorder, OutputLayout]:
        """Record a decode step with fixed shapes. The model and the cache are left as they were."""
        kv_buffers = [buffer for kv in inputs.layers for buffer in kv.buffers]
        recorder, snapshot = Recorder(self.device, kv_buffers), self.snapshot()
        recorder.view_of(inputs.counters)
        try:
            with ExitStack() as stack:
                for kv, counters in zip(inputs.layers, inputs.layer_counters(), strict=True):
                    stack.enter_context(kv.fixed_shapes(counters))
                with recorder:
                    layout, tensors = split_output(self.call(**inputs.arguments))
            if recorder.refusal:
                raise Uncapturable(recorder.refusal)
            if snapshot.has_changed():
                raise Uncapturable("the model or its cache keeps state in Python between steps")
        except (Uncapturable, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # If the fault is not in the fixed shapes, the plain step raises it again.
            problem = f"the model's code fails on a cache of fixed size ({type(error).__name__})"
            raise Uncapturable(recorder.refusal or problem) from None
        finally:
            snapshot.restore()
            recorder.undo()
        trace = Trace(
            tuple(recorder.operations),
            tuple(recorder.branches),
            tuple(map(recorder.view_of, tensors)),
            frozenset(recorder.view_of(buffer).buffer for buffer in kv_buffers),
            frozenset(~i for i, x in enumerate(recorder.externals) if x.device != self.device),
            self.device,
            self.uses_triton,
            bool(self.model._can_compile_fullgraph),
        )
        return trace, recorder, layout


def _method_names(cls: type) -> tuple[str, ...]:
    """Name what a forward pass may call on an instance of a module's or a cache's class."""
    methods = {
        name: inspect.unwrap(value)
        for base in reversed(unpatched(cls).__mro__)
        if base not in _LIBRARY_BASES
        for name, value in vars(base).items()
        if inspect.isfunction(value) and name not in _SET_UP_METHODS
    }
    names = set(methods)
    if issubclass(cls, PreTrainedModel):  # Most of its methods are for other uses.
        names, found = set(), {"forward"} & names
        while found:
            names |= found
            codes = (getattr(methods[name], "__code__", None) for name in found)
            found = {x for code in codes if code for x in code.co_names if x in methods} - names
    return (*(MODULE_METHODS if issubclass(cls, nn.Module) else ()), *sorted(names))


def _is_foreign_function(value: Any) -> bool:
    return (
        callable(value)
        and not isinstance(value, type)
        and is_foreign(getattr(value, "func", value))
    )
