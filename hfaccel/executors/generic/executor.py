"""Runs a model's own forward on hfaccel's buffers: as it is, or with fixed shapes for a trace."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten
from transformers import Cache, PreTrainedModel
from transformers.utils import ModelOutput

from hfaccel.equivalents import is_flash_attention
from hfaccel.errors import OFFLOADED, SEVERAL_DEVICES, Uncapturable
from hfaccel.executors.generic.dense_cache import DenseCache
from hfaccel.executors.generic.lengths import LengthWatch, telltale_length
from hfaccel.executors.generic.observation import Observation
from hfaccel.executors.generic.plan import SourceBuffers, Trace
from hfaccel.executors.generic.python_state import Snapshot
from hfaccel.executors.generic.ranges import LengthRanges
from hfaccel.executors.generic.reach import CHECKPOINTS, TRUSTED
from hfaccel.executors.generic.recorder import UNSEEN_KERNEL, Recorder
from hfaccel.executors.generic.references import References
from hfaccel.executors.generic.step_inputs import StepInputs, step_names
from hfaccel.guards import Guard, guard_for, home_of, is_foreign
from hfaccel.inspection import (
    MODULE_METHODS,
    accelerate_hooks,
    declares_static_cache,
    forward_of,
    has_global_hooks,
    has_hooks,
    instance_forward,
    kernel_funcs,
    only_moves_tensors,
    package_of,
    replaced_kernel_func,
    unpatched,
)
from hfaccel.kernels.runtime import triton_runs_on

_LIBRARY_BASES = frozenset(PreTrainedModel.__mro__)
_SET_UP_METHODS = ("__init__", "reset_parameters", "extra_repr", "_get_name")
_JUDGED_APART = {"forward", "_old_forward", *_SET_UP_METHODS}
_SELF_ATTENTIONS = ("attentions", "decoder_attentions")


class Mask:
    """Stands for the attention mask in an output. A graph's own has another width."""


class OutputLayout(NamedTuple):
    """A step's output, without its tensors."""

    cls: type
    spec: TreeSpec
    leaves: list[Any]  # With `Tensor`, `Cache` or `Mask` itself in place of each such object.
    by_column: tuple[bool, ...]  # For each tensor, whether its last dimension is the cache's.
    logits: int  # Their place among the tensors.

    def fill(self, tensors: list[Tensor], cache: Cache, mask: Tensor | None) -> Any:
        remaining = iter(tensors)

        def filled(leaf: Any) -> Any:
            if leaf is Tensor:
                return next(remaining)
            return cache if leaf is Cache else mask if leaf is Mask else leaf

        return self.cls(**tree_unflatten(list(map(filled, self.leaves)), self.spec))


def split_output(output: Any, cache: Cache, mask: Any) -> tuple[OutputLayout, list[Tensor]]:
    """Leave out the encoder's results, which a step only passes on and no loop reads."""
    if not (isinstance(output, ModelOutput) and isinstance(output.get("logits"), Tensor)):
        raise Uncapturable("the model's output is not a ModelOutput with logits")
    fields = {name: x for name, x in output.items() if not name.startswith("encoder_")}
    leaves, spec = tree_flatten(fields, is_leaf=lambda x: isinstance(x, Cache))

    def kind_of(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Mask if leaf is mask else Tensor
        return Cache if leaf is cache else leaf

    tensors = [x for x in leaves if kind_of(x) is Tensor]
    weights = {id(x) for x in tree_leaves([fields.get(name) for name in _SELF_ATTENTIONS])}
    by_column = tuple(id(x) in weights for x in tensors)
    logits = next(index for index, x in enumerate(tensors) if x is output["logits"])
    return OutputLayout(type(output), spec, list(map(kind_of, leaves)), by_column, logits), tensors


class GenericExecutor:
    """Knows no model family. It lasts for one `generate()` call."""

    def __init__(self, model: Any, call: Callable[..., Any], cache: DenseCache) -> None:
        """`call` is the model's own call, beneath the patch."""
        self.model = model
        self.call = call
        self.cache = cache
        self.device: torch.device = model.device
        self.uses_triton = triton_runs_on(self.device)
        self.names = step_names(model)

    def step_inputs(self, inputs: dict[str, Any], pads_source: bool) -> StepInputs:
        takes_mask = self.names.mask in _parameters(type(self.model).forward)
        return StepInputs(self.cache, inputs, self.device, self.names, takes_mask, pads_source)

    def run(self, inputs: dict[str, Any]) -> Any:
        """Run a forward pass of any shape. Every module sees stock's tensors."""
        with self.cache.growing_in_place():
            return self.call(**inputs)

    def graph_obstacle(self) -> str | None:
        """Say why the model, as it is now, has to be called at every step."""
        if has_global_hooks():
            return "a global module hook is called at every step; remove it"
        for name, module in self.model.named_modules():
            if has_hooks(module):
                hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
                if all(package_of(hook) == "compressed_tensors" for hook in hooks):
                    return "compressed-tensors has put in a hook for the checkpoint's scheme"
                return f"a hook on {name or 'the model'} is called at every step; remove it"
            for hook in accelerate_hooks(module):
                if not only_moves_tensors(hook) or hook.offload:
                    return OFFLOADED
            if any(x is not None and x.device != self.device for x in module._parameters.values()):
                return SEVERAL_DEVICES
        attention = self.model.config.get_text_config(decoder=True)._attn_implementation
        if attention not in ("sdpa", "eager", None) and not is_flash_attention(attention):
            return f'{attention} needs the length on the host; use attn_implementation="sdpa"'
        return None

    def guard(self) -> Guard:
        """Return the guard of the code that a graph stands in for."""
        classes = dict.fromkeys(type(x) for x in (*self.model.modules(), *self.cache.holders()))
        methods = tuple((cls, _method_names(cls)) for cls in classes)
        config = self.model.config.get_text_config(decoder=True)
        keys = (config._attn_implementation, getattr(config, "_experts_implementation", None))
        return guard_for(methods, tuple(filter(None, keys)))

    def is_stock(self) -> bool:
        """Whether all the code is stock's, which keeps state only in attributes, or equivalent."""
        return not self._added_packages()

    def has_scripts(self) -> bool:
        """Whether some of the code is neither a known library's nor a checkpoint's."""
        return not self._added_packages() <= {*TRUSTED, CHECKPOINTS, "liger_kernel"}

    def _added_packages(self) -> set[str]:
        """Name the packages of all that has been put into the model, or in place of its code."""
        added: list[Any] = []
        for module in self.model.modules():
            own = (value for name, value in vars(module).items() if name not in _JUDGED_APART)
            added += filter(_is_foreign_function, own)
            added += filter(_is_foreign_tensor, _tensors_of(module))
            if forward := instance_forward(module):
                added.append(forward)
            if name := replaced_kernel_func(module):
                added.append(forward_of(kernel_funcs(module)[name]) or kernel_funcs(module)[name])
        homes = {home_of(getattr(x, "func", x)) for x in added} | self.guard().homes
        return {home.partition(".")[0] for home in homes}

    def model_tensors(self) -> list[Tensor]:
        """List what the modules hold. A trace has only views, which miss a new `.data`."""
        modules = self.model.modules()
        held = (
            x
            for m in modules
            for x in (*_tensors_of(m), *vars(m).values())
            if isinstance(x, Tensor)
        )
        return [
            x for x in held if x.layout == torch.strided and not is_traceable_wrapper_subclass(x)
        ]

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot()
        snapshot.add_objects((*self.model.modules(), *self.cache.holders()))
        return snapshot

    def observation(self, references: References) -> Observation:
        known_code = {*references.known_code(), Recorder.__torch_dispatch__.__code__}
        return Observation(list(self.model.modules()), known_code)

    def trace(
        self, inputs: StepInputs, references: References, observation: Observation | None
    ) -> tuple[Trace, Recorder, OutputLayout]:
        """Record a decode step with fixed shapes. The model and the cache are left as they were."""
        with references.in_place():
            recorder, layout, tensors = self._record(inputs, observation)
            if observation and observation.ran_foreign_code:
                self._check_in_a_trial(inputs, observation, recorder)
        has_window = any(kv.window for kv in inputs.layers)
        if has_window and any(layout.by_column):
            raise Uncapturable("`output_attentions` follows a sliding window; leave it out")
        kv_buffers = [buffer for kv in inputs.layers for buffer in kv.buffers]
        source = None
        if given := inputs.source:
            constants = frozenset(recorder.view_of(x).buffer for x in given.tensors())
            source = SourceBuffers(constants, recorder.view_of(given.blank).buffer, given.is_padded)
        trace = Trace(
            tuple(recorder.operations),
            tuple(recorder.branches),
            tuple(map(recorder.view_of, tensors)),
            frozenset(recorder.view_of(buffer).buffer for buffer in kv_buffers),
            frozenset(~i for i, x in enumerate(recorder.externals) if x.device != self.device),
            self.device,
            self.uses_triton,
            declares_static_cache(self.model) or bool(source and not has_window),
            source,
        )
        return trace, recorder, layout

    def _check_in_a_trial(
        self, inputs: StepInputs, observation: Observation, traced: Recorder
    ) -> None:
        tensors = (*self.model_tensors(), inputs.arguments[self.names.ids])
        length = telltale_length(size for tensor in tensors for size in tensor.shape)
        trial = self._record(inputs, observation, length)[0]
        if [x.value for x in trial.branches] != [x.value for x in traced.branches]:
            raise Uncapturable("a decode step branches on the mask or the cache")
        # What one pass alone has read, and no operation has made, comes from such a kernel.
        lasting = {*trial.externals, *traced.constants}
        if any(
            x.device == self.device and not (x.untyped_storage() in lasting or inputs.owns(x))
            for x in traced.tensors
        ):
            raise Uncapturable(UNSEEN_KERNEL)

    def _record(
        self, inputs: StepInputs, observation: Observation | None, trial_length: int | None = None
    ) -> tuple[Recorder, OutputLayout, list[Tensor]]:
        kv_buffers = [buffer for kv in inputs.layers for buffer in kv.buffers]
        recorder = Recorder(self.device, kv_buffers, inputs.states())
        recorder.view_of(inputs.counters)
        arguments = inputs.traced_arguments(trial_length)
        snapshot = self.snapshot()
        try:
            with observation.trial() if observation else nullcontext():
                with ExitStack() as stack:
                    all_counters = inputs.layer_counters()
                    for kv, counters in zip(inputs.layers, all_counters, strict=True):
                        stack.enter_context(kv.fixed_shapes(counters, trial_length))
                    if not declares_static_cache(self.model):
                        stack.enter_context(LengthRanges(x.length for x in all_counters))
                    if source := inputs.source:
                        stack.enter_context(
                            source.cross.fixed_shapes(source.bias, source.is_padded)
                        )
                    if observation and trial_length:
                        stack.enter_context(LengthWatch(observation, trial_length))
                    with recorder:
                        output = self.call(**arguments)
                    mask = arguments.get(self.names.mask)
                    layout, tensors = split_output(output, self.cache.cache, mask)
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
        return recorder, layout, tensors


@functools.lru_cache(maxsize=256)
def _parameters(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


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


def _tensors_of(module: nn.Module) -> tuple[Tensor | None, ...]:
    return (*module._parameters.values(), *module._buffers.values())


def _is_foreign_tensor(tensor: Tensor | None) -> bool:
    return type(tensor) not in (nn.Parameter, Tensor) and is_foreign(type(tensor))


def _is_foreign_function(value: Any) -> bool:
    return (
        callable(value)
        and not isinstance(value, type)
        and is_foreign(getattr(value, "func", value))
    )
