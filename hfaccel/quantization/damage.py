"""Refuses a model whose quantised checkpoint is damaged, with an error that names the tensor.

transformers checks no quantised tensor's type, and in older releases no shape. It fills one that
the checkpoint lacks with whatever was in memory.
"""

import functools
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from torch import nn

from hfaccel.kernels.eight_bit import FP8_MAX
from hfaccel.quantization.deepspeed import DeepSpeedFPModule
from hfaccel.quantization.dtensor import is_dtensor, local
from hfaccel.quantization.formats import finegrained_fp8, gptq, mxfp4_hub
from hfaccel.quantization.formats.compressed import stored_by_attention
from hfaccel.quantization.formats.stored import Stored, first_fault
from hfaccel.quantization.int4_experts import Int4Experts
from hfaccel.quantization.mxfp4_experts import Mxfp4Experts
from hfaccel.quantization.packed import stored_by_linear
from hfaccel.quantization.scaled import stored_by_torchao
from hfaccel.quantization.weight_files import weight_files

_WORDS = ("weight_packed", "qweight", "qzeros", "g_idx")
_FIRST_EXPERT = {  # What a checkpoint may have in place of a stack.
    "experts.gate_up_proj": ("experts.0.gate_proj.weight", "experts.0.w1.weight"),
    "experts.down_proj": ("experts.0.down_proj.weight", "experts.0.w2.weight"),
}


def check_undamaged(model: Any) -> None:
    """Raise ValueError if a quantised tensor is missing, or does not fit its layer."""
    checkpoint_keys = functools.cache(lambda: _checkpoint_keys(model))
    keys_of_layer = functools.cache(lambda layer: [x for x in checkpoint_keys() if layer in x])
    for path, module in model.named_modules():
        stored = stored_by(module)
        if any(_is_scattered(x.tensor) for x in stored):
            continue
        fault = _never_loaded(path, module, stored, keys_of_layer) or fault_of(module, stored)
        if fault:
            raise ValueError(f"the checkpoint is damaged: {path}.{fault}")
    if getattr(model, "is_quantized", False):
        _check_files(checkpoint_keys())
        _check_stacks(model, checkpoint_keys())


def stored_by(module: Any) -> list[Stored]:
    """List a quantised module's own tensors. There are none, if its layout is not known."""
    if isinstance(module, Int4Experts | Mxfp4Experts | DeepSpeedFPModule):
        return module.stored()
    if finegrained_fp8.is_fp8_experts(module):
        return finegrained_fp8.stored_by_experts(module)
    if mxfp4_hub.is_hub_experts(module):
        return mxfp4_hub.stored(module)
    return stored_by_linear(module) or stored_by_torchao(module) or stored_by_attention(module)


def fault_of(module: Any, stored: list[Stored]) -> str | None:
    if fault := first_fault(stored):
        return fault
    has_order = any(x.name == "g_idx" and not x.tensor.is_meta for x in stored)
    if has_order and gptq.is_reordered(module) is None:
        return f"g_idx names a group that is not among the {len(module.scales)} of its scales"
    return None


def _is_scattered(tensor: Any) -> bool:
    """Whether the tensor is split over ranks, which may each see another shape."""
    return is_dtensor(tensor) or hasattr(tensor, "ds_id") or hasattr(tensor, "_fsdp_flattened")


def _was_loaded(tensor: Any) -> bool:
    """Whether it has the loader's mark, which a tensor loses when it is cast or replaced."""
    return getattr(tensor, "_is_hf_initialized", False)


def _never_loaded(
    path: str, module: Any, stored: list[Stored], keys_of_layer: Callable[[str], list[str]]
) -> str | None:
    """Name a tensor that the loader has not marked, unlike its fellows, and that no file has."""
    unmarked = [x.name for x in stored if not _was_loaded(x.tensor)]
    if not unmarked:
        return None
    fellows = [(x.name, x.tensor) for x in stored]
    for name, child in module.named_children():
        fellows += child.named_parameters(name, recurse=False)
        fellows += ((f"{name}.{x.name}", x.tensor) for x in stored_by(child))
    marked = (name for name, tensor in fellows if _was_loaded(tensor) and not name.endswith("bias"))
    number = re.search(r"\.\d+\.", path)
    layer = number[0] if number else ""
    prefixes = {x for name in marked for x in _prefixes_of(keys_of_layer(layer), path, name)}
    if not prefixes:  # The model came from other files, or the loader has renamed the module.
        return None
    # A tower may have a layer of the same number and names.
    own = min(sorted(prefixes), key=lambda x: len({*x.split(".")} ^ {*path.split(".")}))
    lacking = (x for x in unmarked if own not in _prefixes_of(keys_of_layer(layer), path, x))
    return next((f"{name} is missing" for name in lacking), None)


def _prefixes_of(keys: Collection[str], path: str, name: str) -> set[str]:
    """Find a tensor among its layer's keys by its last names, and return what precedes those."""
    ending = f"{path.rpartition('.')[2]}.{name}"
    endings = {ending}
    for stack, firsts in _FIRST_EXPERT.items():
        endings |= {ending.replace(stack, first) for first in firsts}
    return {key.removesuffix(x) for key in keys for x in endings if key.endswith(x)}


def _check_files(keys: dict[str, str]) -> None:
    """Look for damage that the loader hides: it casts tensors, and unpacks experts into stacks."""
    for key in sorted(keys):
        path, _, name = key.rpartition(".")
        is_integer = keys[key].startswith(("I", "U"))
        are_scales = name == "scales" and f"{path}.qweight" in keys
        are_zeros = name == "weight_zero_point" and keys.get(f"{path}.weight_packed") == "I32"
        if ((name in _WORDS or are_zeros) and not is_integer) or (are_scales and is_integer):
            raise ValueError(f"the checkpoint is damaged: {key} is stored as {keys[key]}")
        if name == "weight_packed" and f"{path}.weight_scale" not in keys:
            raise ValueError(f"the checkpoint is damaged: {path}.weight_scale is missing")


def _check_stacks(model: nn.Module, keys: Collection[str]) -> None:
    """Look for experts' tensors that the loader drops without a word."""
    stacks = [x for key, x in model.named_parameters() if key.endswith("experts.down_proj")]
    # The first key of each name.
    firsts = {x.rpartition(".")[2]: x for x in sorted(keys, reverse=True) if ".experts." in x}
    if (key := firsts.get("qweight")) and stacks and not any(map(_was_loaded, stacks)):
        raise ValueError(
            f"transformers has dropped {key}, and the experts are random: it loads no GPTQ or"
            " AWQ experts; load with gptqmodel.GPTQModel.load, and patch the result's .model"
        )
    if (key := firsts.get("weight_global_scale")) and any(map(_lacks_global_scale, stacks)):
        raise ValueError(
            f"transformers has dropped {key}, and the experts' weights are far too large: it"
            " loads no NVFP4 experts; use a copy of the model in another format"
        )


def _lacks_global_scale(stack: Any) -> bool:
    """Without NVFP4's divisor, an expert's largest weight is about 6 times FP8's largest number."""
    first = local(stack)[:1]
    return bool(first.numel() and not first.is_meta and first.abs().max() > FP8_MAX)


def _checkpoint_keys(model: Any) -> dict[str, str]:
    """Return each tensor's type in the files that the model came from, if those are at hand."""
    name = str(getattr(model, "name_or_path", ""))
    try:
        config = Path(name, "config.json")
        if not (name and config.is_file()):
            revision = getattr(model.config, "_commit_hash", None)
            cached: Any = try_to_load_from_cache(name, "config.json", revision=revision)
            config = Path(cached)
        keys: dict[str, str] = {}
        for file in weight_files(config.parent):
            with safe_open(file, "pt") as tensors:
                names = tensors.keys()
                keys |= {name: tensors.get_slice(name).get_dtype() for name in names}
        return keys
    except (OSError, SafetensorError, TypeError, ValueError):
        return {}
