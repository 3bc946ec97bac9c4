"""Quantises a loaded model in place, a weight at a time."""

from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.quantizers import AutoHfQuantizer

from hfaccel.quantization import adapters, compress, deepspeed, mxfp4_experts, scaled
from hfaccel.quantization.dtensor import is_dtensor, local, split_group
from hfaccel.quantization.int4_experts import Int4Experts, Int4ExpertsQuantizer
from hfaccel.quantization.rollback import restored_on_error

FORMATS = (*scaled.FORMATS, *compress.FORMATS, mxfp4_experts.FORMAT, *deepspeed.FORMATS)
_PROJECTIONS = {
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("qkv_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"),
    *("in_proj_qkv", "in_proj_z", "in_proj_qkvz", "out_proj"),
    *("gate_up_proj", "w1", "w2", "w3", "wqkv", "wo", "input_linear", "output_linear"),
}


@torch.no_grad()
def quantize_model(model: Any, decoder: nn.Module, name: str) -> None:
    """Quantise the decoder's projections. Everything is checked before the first weight changes."""
    if name not in FORMATS:
        raise ValueError(f"{name!r} is not a weight format; choose from {', '.join(FORMATS)}")
    weights = dict(model.named_parameters())
    if getattr(model, "is_quantized", False) or any(map(scaled.is_torchao, weights.values())):
        raise ValueError("the model is already quantised")
    if any(hasattr(module, "mp_group") for module in model.modules()):
        raise ValueError("a model that DeepSpeed has sharded cannot be quantised")
    is_transposed = any(getattr(module, "is_transposed", False) for module in decoder.modules())
    if is_transposed and name != mxfp4_experts.FORMAT:
        raise ValueError('the experts are stored transposed, which only "mxfp4" covers')
    if name in deepspeed.FORMATS:
        deepspeed.check_unsharded(model)
    # Largest first: each leaves room for the next, so a lack of memory shows before any change.
    own = set(map(id, decoder.parameters()))  # Not a vision tower's.
    sizes = {key: x.numel() for key, x in weights.items() if id(x) in own and _is_projection(key)}
    keys = sorted(sizes, key=lambda key: -sizes[key])
    for key in keys:
        _check_weight(model, key)
    only_experts = name in (*deepspeed.FORMATS, mxfp4_experts.FORMAT)
    adapters.check_adapters(model, (key for key in keys if ".experts." in key or not only_experts))
    if name in scaled.FORMATS and not find_spec("torchao"):
        raise ImportError(f'{name} weights are torchao tensors: pip install "torchao>=0.18"')
    del weights  # Or the old weights would stay.

    with restored_on_error(model, keys):
        config = _convert(model, keys, name)
    model.config.quantization_config = config
    is_compressed = name in compress.FORMATS
    if any(isinstance(module, Int4Experts) for module in decoder.modules()):
        model.hf_quantizer = Int4ExpertsQuantizer(config, pre_quantized=True)
    # transformers' own for MXFP4 would save its own layout, and needs the Hub.
    elif name != mxfp4_experts.FORMAT:
        model.hf_quantizer = AutoHfQuantizer.from_config(config, pre_quantized=is_compressed)
    if is_compressed:
        model.hf_quantizer.compressor.add_decompress_hook(model)
    model.is_quantized = True
    model.quantization_method = config.quant_method


def _convert(model: Any, keys: list[str], name: str) -> Any:
    """Replace the weights, and return the model's `quantization_config`."""
    if name in deepspeed.FORMATS:
        config = deepspeed.DeepSpeedFPConfig(deepspeed.FORMATS[name])
        _group_experts(model, config)
        return config
    if name == mxfp4_experts.FORMAT:
        return mxfp4_experts.pack_experts(model)
    if name in compress.FORMATS:
        return compress.compress_weights(model, keys, name)
    linears = (path for path, module in model.named_modules() if isinstance(module, nn.Linear))
    config = scaled.scaled_config(name, [x for x in linears if f"{x}.weight" not in keys])
    for key in keys:
        _scale_weight(model, key, name)
    if any(key.endswith("gate_up_proj") for key in keys):
        # The others need operations that torchao lacks. The attribute is saved and loaded.
        model.set_experts_implementation("eager")
        model.config.experts_implementation = "eager"
    return config


def _is_projection(key: str) -> bool:
    path = key.removesuffix(".weight").replace(".base_layer", "")
    return path.rpartition(".")[2] in _PROJECTIONS


def _check_weight(model: nn.Module, key: str) -> None:
    weight = model.get_parameter(key)
    module = model.get_submodule(key.rpartition(".")[0])
    if weight.is_meta or hasattr(weight, "ds_id") or hasattr(module, "_is_fsdp_managed_module"):
        raise ValueError(f"{key} is offloaded, or gathered on demand; it cannot be quantised")
    if type(local(weight)) not in (Tensor, nn.Parameter) or weight.itemsize not in (2, 4):
        raise ValueError(f"{key} is a {type(local(weight)).__name__} of {weight.dtype}")


def _scale_weight(model: nn.Module, key: str, name: str) -> None:
    path, _, attribute = key.rpartition(".")
    module: Any = model.get_submodule(path)
    weight = getattr(module, attribute)
    group = split_group(weight, -1)

    def largest_across(largest: Tensor) -> None:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)

    tensor = scaled.scaled_tensor(local(weight), name, largest_across if group else None)
    if is_dtensor(weight):
        tensor = type(weight)(tensor, weight._spec, requires_grad=False)
    setattr(module, attribute, parameter := nn.Parameter(tensor, requires_grad=False))
    adapters.mark(module, attribute, name)
    if is_dtensor(weight):
        module._hf_quantized_needs_local_tp = True
        local(parameter)._is_param = True  # Or `to_local` takes a view, which int8 cannot give.


def _group_experts(model: nn.Module, config: deepspeed.DeepSpeedFPConfig) -> None:
    for path, module in deepspeed.deepspeed_fp_modules(model, config).items():
        for name in module.shapes:
            module.fill(name, module.encoded(name, model.get_parameter(f"{path}.{name}")))
        model.set_submodule(path, module)
