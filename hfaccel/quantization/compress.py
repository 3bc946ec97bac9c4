"""Makes "int4" and "fp8-dynamic": linears as compressed-tensors would have loaded them.

transformers saves, loads and runs those without hfaccel.
"""

from collections import defaultdict
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CompressedTensorsConfig

from hfaccel.kernels.eight_bit import FP8, FP8_MAX
from hfaccel.quantization import adapters
from hfaccel.quantization.dtensor import is_dtensor

FORMATS = {"int4": "pack-quantized", "fp8-dynamic": "float-quantized"}
GROUP_SIZES = (128, 64, 32)  # The first that divides a layer's inputs.
_CLIPS = (1.0, 0.95, 0.9, 0.85)  # The shares of a group's range that are tried.
_PIECE = 1 << 24  # Weights that are worked on at once, in fp32.


def compress_linears(model: nn.Module, keys: list[str], name: str) -> Any:
    """Quantise these weights, and return the model's `quantization_config`."""
    group_sizes = {key.removesuffix(".weight"): _group_size(model, key, name) for key in keys}
    if not find_spec("compressed_tensors"):
        raise ImportError(f'{name} needs a library: pip install "compressed-tensors>=0.21"')
    from compressed_tensors.quantization import QuantizationScheme, QuantizationStatus
    from compressed_tensors.quantization.lifecycle.forward import set_forward_quantized

    targets = defaultdict(list)
    for path, size in group_sizes.items():
        targets[size].append(path.replace(".base_layer", ""))
    schemes = {
        size: QuantizationScheme(targets=paths, format=FORMATS[name], **_settings(size))
        for size, paths in targets.items()
    }
    for path, size in group_sizes.items():
        module: Any = model.get_submodule(path)
        tensors = _int4(module.weight, size) if size else _fp8(module.weight)
        del module.weight
        for own, tensor in tensors.items():
            module.register_parameter(own, nn.Parameter(tensor, requires_grad=False))
        adapters.mark(module, "weight", name)
        module.quantization_scheme = schemes[size]
        module.quantization_status = QuantizationStatus.COMPRESSED
        if "_hf_hook" in vars(module):  # accelerate's forward stays outermost.
            moving, module.forward = module.forward, module._old_forward
            set_forward_quantized(module)
            module.forward, module._old_forward = moving, module.forward
        else:
            set_forward_quantized(module)
    groups = {f"group_{i}": scheme.model_dump() for i, scheme in enumerate(schemes.values())}
    return CompressedTensorsConfig(groups, format=FORMATS[name], quantization_status="compressed")


def _group_size(model: nn.Module, key: str, name: str) -> int:
    """Check that the weight can be converted, and choose its group size; 0 for FP8."""
    weight, module = model.get_parameter(key), model.get_submodule(key.rpartition(".")[0])
    if type(module) is not nn.Linear:
        raise ValueError(f"{name} is for linear layers, and {key} is not one; use fp8 or int8")
    if is_dtensor(weight):
        raise ValueError(f"{name} does not work under tensor parallelism; use fp8 or int8")
    if name != "int4":
        return 0
    sizes = [size for size in GROUP_SIZES if weight.shape[1] % size == 0]
    if not sizes or len(weight) % 16:
        raise ValueError(f"{key} is {list(weight.shape)}, and int4 needs multiples of [16, 32]")
    return sizes[0]


def _settings(group_size: int) -> dict[str, Any]:
    if group_size:
        own = {"strategy": "group", "group_size": group_size, "symmetric": False}
        return {"weights": {"num_bits": 4, "type": "int", **own}}
    fp8 = {"num_bits": 8, "type": "float"}
    return {
        "weights": {**fp8, "strategy": "channel"},
        "input_activations": {**fp8, "strategy": "token", "dynamic": True},
    }


def _fp8(weight: Tensor) -> dict[str, Tensor]:
    low, high = weight.aminmax(dim=1, keepdim=True)
    scales = _positive((torch.maximum(-low, high).float() / FP8_MAX).to(weight.dtype))
    codes, rows = torch.empty_like(weight, dtype=FP8), max(_PIECE // weight.shape[1], 1)
    for piece, scale, target in zip(*(x.split(rows) for x in (weight, scales, codes)), strict=True):
        target.copy_((piece / scale.float()).clamp_(-FP8_MAX, FP8_MAX))
    return {"weight": codes, "weight_scale": scales}


def _int4(weight: Tensor, group_size: int) -> dict[str, Tensor]:
    pieces = (_int4_rows(x, group_size) for x in weight.split(max(_PIECE // weight.shape[1], 1)))
    codes, scales, zeros = map(torch.cat, zip(*pieces, strict=True))
    return {
        "weight_packed": codes,
        "weight_scale": scales,
        "weight_zero_point": _words(zeros.T).T.contiguous(),
        "weight_shape": torch.tensor(weight.shape, device=weight.device),
    }


def _int4_rows(rows: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Round to the nearest of 16 levels, over the share of a group's range that errs least."""
    groups = rows.float().unflatten(1, (-1, group_size))
    low, high = groups.aminmax(dim=2, keepdim=True)
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales, zeros, least = (
        torch.ones_like(low),
        torch.zeros_like(low),
        torch.full_like(low, torch.inf),
    )

    def rounded(scale: Tensor, zero: Tensor) -> Tensor:
        return (groups / scale).round_().add_(zero).clamp_(0, 15)

    for clip in _CLIPS:
        scale = _positive(((high - low) * (clip / 15)).to(rows.dtype)).float()
        zero = (-low * clip / scale).round().clamp(0, 15)
        # Large errors count for more than their square: the outliers matter most.
        error = rounded(scale, zero).sub_(zero).mul_(scale).sub_(groups).norm(3, 2, keepdim=True)
        is_better = error < least
        scales, zeros = scale.where(is_better, scales), zero.where(is_better, zeros)
        least = error.where(is_better, least)
    return _words(rounded(scales, zeros).flatten(1)), scales[..., 0].to(rows.dtype), zeros[..., 0]


def _positive(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales == 0, 1)


def _words(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).flatten().view(torch.int32).view(len(codes), -1)
