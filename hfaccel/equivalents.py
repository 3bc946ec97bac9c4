"""Other libraries' kernels that are known to compute what transformers' own code does.

They count as that code: the fused executor stands in for them, and the generic executor traces
their PyTorch references. Any other replacement is the user's code.
"""

import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType
from typing import Any, Literal, NamedTuple

HUB_KERNELS = "transformers.integrations.hub_kernels"
_FLASH_ATTENTION = re.compile(r"flash_attention_[234]|[\w.-]+/(vllm-)?flash-attn.*")
_LIGER = "liger_kernel.transformers."


class LigerLayer(NamedTuple):
    """What one of Liger's forwards computes, whichever module it has been bound to."""

    part: Literal["RMSNorm", "LayerNorm", "MLP", "Experts"]
    activation: Literal["silu", "gelu_tanh"] = "silu"
    linears: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")


_LIGER_LAYERS = {
    "rms_norm.LigerRMSNorm.forward": LigerLayer("RMSNorm"),
    "rms_norm.LigerRMSNormForGemma4.forward": LigerLayer("RMSNorm"),
    "rms_norm.LigerRMSNormForMuseGlimmer.forward": LigerLayer("RMSNorm"),
    "layer_norm.LigerLayerNorm.forward": LigerLayer("LayerNorm"),
    "swiglu.LigerSwiGLUMLP.forward": LigerLayer("MLP"),
    "swiglu.LigerQwen3MoeSwiGLUMLP.forward": LigerLayer("MLP"),
    "swiglu.LigerHunyuanV1SwiGLUMLP.forward": LigerLayer("MLP"),
    "swiglu.LigerPhi3SwiGLUMLP.forward": LigerLayer("MLP", linears=("gate_up_proj", "down_proj")),
    "geglu.LigerGEGLUMLP.forward": LigerLayer("MLP", "gelu_tanh"),
    "swiglu.LigerExperts.forward": LigerLayer("Experts"),
}
LIGER_PARTS = {layer.part for layer in _LIGER_LAYERS.values()}
# Liger's RoPE pairs the halves of a head. These folders of `transformers.models` do so too.
_LIGER_ROPES = {
    "rope.liger_rotary_pos_emb": {
        *("llama", "mllama", "mistral", "ministral", "mixtral", "granite", "smollm3", "phi3"),
        *("gemma", "gemma2", "gemma3", "olmo2", "olmo3", "exaone4", "falcon_h1", "muse_glimmer"),
        *("qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "qwen3_next"),
        *("qwen3_5", "qwen3_5_moe", "hunyuan_v1_dense", "hunyuan_v1_moe"),
    },
    "rope.liger_rotary_pos_emb_gpt_oss": {"gpt_oss"},
}
# Liger's file of a model's forward has the name of transformers' folder, except for these.
_LIGER_MODEL_FILES = {"hunyuan_v1_dense": "hunyuan_v1", "hunyuan_v1_moe": "hunyuan_v1"}


@dataclass(eq=False)
class Switch:
    """Takes an equivalent's place while one thread traces. Other threads reach the original."""

    original: Any
    reference: Callable[..., Any]
    thread: int

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_tracing = self.thread == threading.get_ident()
        return (self.reference if is_tracing else self.original)(*args, **kwargs)


def function_of(method: Any) -> Any:
    """Return the function behind a bound method or a `Switch`."""
    function = getattr(method, "__func__", method)
    return function_of(function.original) if type(function) is Switch else function


def is_equivalent_forward(module: Any, forward: Any) -> bool:
    """Whether a forward that is set on this instance is a known equivalent."""
    if getattr(forward, "__self__", None) is not module:
        return False
    return is_default_hub_kernel(module, forward) or is_liger_forward(type(module), forward)


def is_default_hub_kernel(module: Any, forward: Any) -> bool:
    """Whether `forward` is the kernel from the Hub that transformers chooses by itself."""
    repository = vars(module).get("_kernel_repo")
    layer_name = getattr(module, "kernel_layer_name", None)  # Its class may have been changed.
    if repository is None or repository not in _default_repositories(layer_name):
        return False
    # `_kernel_repo` stays if somebody replaces the forward afterwards.
    layer = sys.modules["kernels._internals.layer.layer"]._CACHED_LAYER.get(repository)
    return layer is not None and function_of(forward) is layer.forward


def is_own_kernel_func(module: Any, name: str, entry: Any) -> bool:
    """Whether an entry of `_kernel_funcs` wraps the function that the module's class names."""
    cls = type(entry)
    homes = (base.__module__ for base in type(module).__mro__)
    return getattr(cls, "kernel_layer_name", None) == name and cls.__module__ in homes


def package_kernel_cell(value: Any) -> tuple[CellType, Callable[..., Any]] | None:
    """Find where a modelling file's function holds fla's, causal-conv1d's or mamba-ssm's kernel.

    Returns that cell and transformers' PyTorch version, or None if no package is in use.
    """
    if hasattr(type(value), "kernel_layer_name"):  # `kernels` has made the function a module.
        cell = _cells(type(value).forward).get("func")
        value = cell and cell.cell_contents
    if not inspect.isfunction(value) or value.__globals__.get("__name__") != HUB_KERNELS:
        return None
    cells = _cells(value)
    if not cells.keys() >= {"implementation", "torch_function"}:
        return None
    reference = cells["torch_function"].cell_contents
    cell = cells["implementation"]
    return None if cell.cell_contents is reference else (cell, reference)


def is_flash_attention(implementation: str) -> bool:
    """Whether an attention implementation is a FlashAttention package, or its copy on the Hub."""
    return bool(_FLASH_ATTENTION.fullmatch(implementation))


def liger_layer(forward: Any) -> LigerLayer | None:
    return _LIGER_LAYERS.get(_liger_name(forward))


def is_liger_forward(cls: type, forward: Any) -> bool:
    """Whether it is a layer's, or Liger's copy of this model's, which differs only in its loss."""
    name = _liger_name(forward)
    if not name.startswith("model."):
        return name in _LIGER_LAYERS
    folders = (_folder_of(base.__module__) for base in cls.__mro__)
    return name.split(".")[1] in {_LIGER_MODEL_FILES.get(x, x) for x in folders}


def is_liger_rope(home: str, name: str, function: Any) -> bool:
    """Whether `function` does what the name is bound to in stock's module `home`."""
    folders = _LIGER_ROPES.get(_liger_name(function), ())
    return name == "apply_rotary_pos_emb" and _folder_of(home) in folders


def _liger_name(method: Any) -> str:
    """Name a function within Liger's package, by its code, since wrappers copy `__name__`."""
    function = function_of(method)
    home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else ""
    if home == "transformers.utils.generic":  # A decorator, such as `can_return_tuple`.
        return _liger_name(getattr(function, "__wrapped__", None))
    if not home.startswith(_LIGER):
        return ""
    return f"{home.removeprefix(_LIGER)}.{function.__code__.co_qualname}"


def _folder_of(home: str) -> str:
    return home.split(".")[2] if home.startswith("transformers.models.") else ""


def _cells(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@functools.cache
def _default_repositories(layer_name: str | None) -> frozenset[Any]:
    mapping = sys.modules[HUB_KERNELS].get_kernel_mapping_transformers()
    by_device = mapping.get(layer_name, {})
    by_mode = (x if isinstance(x, dict) else {None: x} for x in by_device.values())
    return frozenset(repository for x in by_mode for repository in x.values())
