"""Puts PyTorch references in the place of known equivalents while one thread traces a step.

A trace cannot see a kernel that is launched outside torch's dispatcher, or undo what it writes.
"""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CellType, CodeType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import masking_utils, modeling_flash_attention_utils

from hfaccel.equivalents import (
    Switch,
    function_of,
    is_default_hub_kernel,
    is_liger_forward,
    is_liger_rope,
    package_kernel_cell,
)
from hfaccel.executors.generic import flash_reference
from hfaccel.forks import free_in_child
from hfaccel.inspection import (
    forward_name,
    forward_of,
    liger_layer_of,
    modules_and_kernel_funcs,
    unpatched,
)
from hfaccel.quantization.stand_ins import replace_item

# Held while switches are in place, and by whoever may restore a module's attributes.
SWITCH_LOCK = free_in_child(threading.RLock())
_FLASH_WRAPPER = "transformers.integrations.flash_attention"


class _Place(NamedTuple):
    """Where an equivalent is bound."""

    holder: dict[str, Any] | CellType
    name: str
    original: Any
    reference: Callable[..., Any]
    module: nn.Module | None = None  # Set for a forward, which has to stay a bound method.


class References:
    def __init__(self, model: Any) -> None:
        modules = modules_and_kernel_funcs(model)
        classes = {base for cls in set(map(type, modules)) for base in unpatched(cls).__mro__}
        homes = {cls.__module__ for cls in classes} | {_FLASH_WRAPPER}
        self._places = [place for module in modules if (place := _forward_place(module))]
        self._places += [place for home in homes for place in _global_places(home)]
        self._places += _mask_places(model)
        forward = inspect.unwrap(forward_of(model))  # Liger's launches no kernel without labels.
        self._model_forward = forward if is_liger_forward(type(model), forward) else None

    def known_code(self) -> set[CodeType]:
        """Return the equivalents' code, which is known to keep no state of its own."""
        functions = (self._model_forward, *(place.original for place in self._places))
        return {x.__code__ for x in map(function_of, functions) if hasattr(x, "__code__")}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with SWITCH_LOCK, ExitStack() as stack:
            for place in self._places:
                _put_switch(place, stack)
            yield


def _put_switch(place: _Place, undo: ExitStack) -> None:
    holder, name, original, reference, module = place
    switch = Switch(function_of(original), reference, threading.get_ident())
    if isinstance(holder, CellType):
        undo.callback(setattr, holder, "cell_contents", original)
        holder.cell_contents = switch
    else:
        replace_item(undo, holder, name, switch if module is None else MethodType(switch, module))


def _forward_place(module: Any) -> _Place | None:
    name = forward_name(module)
    forward = forward_of(module)
    if getattr(forward, "__self__", None) is not module:
        return None
    if is_default_hub_kernel(module, forward):
        cls: Any = type(module)
        return _Place(vars(module), name, forward, cls.forward, module)
    if liger := liger_layer_of(module):
        return _Place(vars(module), name, forward, _LIGER_REFERENCES[liger.part], module)
    return None


def _global_places(home: str) -> Iterator[_Place]:
    namespace = getattr(sys.modules.get(home), "__dict__", {})
    flash_attention = modeling_flash_attention_utils._flash_attention_forward
    for name, value in list(namespace.items()):
        if value is flash_attention:
            yield _Place(namespace, name, value, flash_reference.attention)
        elif is_liger_rope(home, name, value):
            yield _Place(namespace, name, value, _pair_rope if "gpt_oss" in home else _rope)
        elif found := package_kernel_cell(value):
            cell, reference = found
            yield _Place(cell, name, cell.cell_contents, reference)


def _mask_places(model: Any) -> Iterator[_Place]:
    masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping
    name = model.config.get_text_config(decoder=True)._attn_implementation
    if masks.get(name) is masking_utils.flash_attention_mask:
        yield _Place(masks, name, masks[name], flash_reference.mask)


def _rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    x = hidden_states.float()
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
    weight = getattr(self, "weight", None)
    if weight is None:
        return x.to(hidden_states.dtype)
    if self.casting_mode == "gemma":
        return (x * (weight.float() + self.offset)).to(hidden_states.dtype)
    return (x.to(hidden_states.dtype) * (weight + self.offset)).to(hidden_states.dtype)


def _layer_norm(self: Any, hidden_states: Tensor) -> Tensor:
    shape = self.weight.shape
    return functional.layer_norm(
        hidden_states, shape, self.weight, self.bias, self.variance_epsilon
    )


def _mlp(self: Any, x: Tensor) -> Tensor:
    liger = liger_layer_of(self)
    assert liger is not None
    *inputs, down = (getattr(self, name) for name in liger.linears)
    gate, up = [linear(x) for linear in inputs] if len(inputs) == 2 else inputs[0](x).chunk(2, -1)
    return down(_ACTIVATIONS[liger.activation](gate) * up)


def _experts(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    top_k = top_k_index.shape[-1]
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    experts, order = top_k_index.flatten().sort()  # [tokens * top_k]
    all_experts = torch.arange(len(self.gate_up_proj), device=x.device)
    ends = (experts <= all_experts[:, None]).sum(1, dtype=torch.int32)
    gate, up = functional.grouped_mm(x[order // top_k], self.gate_up_proj.mT, offs=ends).chunk(
        2, -1
    )
    outputs = functional.grouped_mm(functional.silu(gate) * up, self.down_proj.mT, offs=ends)
    weighted = outputs[order.argsort()] * top_k_weights.reshape(-1, 1)
    return weighted.unflatten(0, (-1, top_k)).sum(1).to(x.dtype).view_as(hidden_states)


def _rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Any = None, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    cos = cos.unsqueeze(unsqueeze_dim)
    sin = sin.unsqueeze(unsqueeze_dim)
    half = cos.shape[-1] // 2

    def rotated(x: Tensor) -> Tensor:
        first = x[..., :half]
        second = x[..., half : 2 * half]
        rest = x[..., 2 * half :]
        turned = x[..., : 2 * half] * cos + torch.cat([-second, first], -1) * sin
        return (torch.cat([turned, rest], -1) if rest.numel() else turned).to(x.dtype)

    return rotated(q), rotated(k)


def _pair_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """RoPE from one cosine and sine per pair of channels."""
    return _rope(q, k, torch.cat([cos, cos], -1), torch.cat([sin, sin], -1))


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_LIGER_REFERENCES: dict[str, Callable[..., Tensor]] = {
    "RMSNorm": _rms_norm,
    "LayerNorm": _layer_norm,
    "MLP": _mlp,
    "Experts": _experts,
}
