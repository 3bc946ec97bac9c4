"""Makes "int4" and "fp8-dynamic": linears as compressed-tensors would have loaded them.

transformers saves, loads and runs those without hfaccel. Stacked experts become `Int4Experts`.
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
from hfaccel.quantization.int4_experts import MATRICES, TARGET, Int4Experts

FORMATS = {"int4": "pack-quantized", "fp8-dynamic": "float-quantized"}
GROUP_SIZES: tuple[int, ...] = (128, 64, 32)  # The first that divides a layer's inputs.
_CLIPS = (1.0, 0.95, 0.9, 0.85)  # The shares of a group's range that are tried.
_PIECE = 1 << 24  # Weights that are worked on at once, in fp32.


def compress_weights(model: nn.Module, keys: list[str], name: str) -> Any:
    """Quantise these weights, and return the model's `quantization_config`."""
    stacks = [key for key in keys if name == "int4" and _is_stack(model, key)]
    linears = [key for key in keys if key not in stacks]
    group_sizes = {_path_of(key): _group_size(model, [key], name) for key in linears}
    stack_group_size = _group_size(model, stacks, name)  # A checkpoint's experts have one scheme.
    if not find_spec("compressed_tensors"):
        raise ImportError(f'{name} needs a library: pip install "compressed-tensors>=0.21"')
    from compressed_tensors.quantization import QuantizationScheme

    targets = defaultdict(list)
    for path, size in group_sizes.items():
        targets[size].append(path.replace(".base_layer", ""))
    schemes = {
        size: QuantizationScheme(targets=paths, format=FORMATS[name], **_settings(size))
        for size, paths in targets.items()
    }
    groups = {f"group_{i}": scheme for i, scheme in enumerate(schemes.values())}
    if stacks:
        settings = _settings(stack_group_size, is_symmetric=True)
        groups["experts"] = QuantizationScheme(targets=[TARGET], format=FORMATS[name], **settings)
    for path in dict.fromkeys(map(_path_of, keys)):
        if path in group_sizes:
            _compress_linear(model.get_submodule(path), schemes[group_sizes[path]], name)
        else:
            model.set_submodule(path, _int4_experts(model.get_submodule(path), stack_group_size))
    dumped = {key: scheme.model_dump() for key, scheme in groups.items()}
    return CompressedTensorsConfig(dumped, format=FORMATS[name], quantization_status="compressed")


def _path_of(key: str) -> str:
    return key.rpartition(".")[0]


def _is_stack(model: nn.Module, key: str) -> bool:
    return _path_of(key).endswith(".experts") and model.get_parameter(key).ndim == 3


def _group_size(model: nn.Module, keys: list[str], name: str) -> int:
    """Check that the weights can be converted, and choose a group size for them all; 0 for FP8."""
    sizes = GROUP_SIZES
    for key in keys:
        weight = model.get_parameter(key)
        is_stack = name == "int4" and _is_stack(model, key)
        if not is_stack and type(model.get_submodule(_path_of(key))) is not nn.Linear:
            raise ValueError(f"{name} is for linear layers, and {key} is not one; use fp8 or int8")
        if is_dtensor(weight):
            raise ValueError(f"{name} does not work under tensor parallelism; use fp8 or int8")
        sizes = tuple(size for size in sizes if weight.shape[-1] % size == 0)
        if name == "int4" and (not sizes or weight.shape[-2] % 16):
            raise ValueError(f"{key} is {list(weight.shape)}, and int4 needs multiples of [16, 32]")
    return sizes[0] if name == "int4" else 0


def _settings(group_size: int, is_symmetric: bool = False) -> dict[str, Any]:
    if group_size:
        own = {"strategy": "group", "group_size": group_size, "symmetric": is_symmetric}
        return {"weights": {"num_bits": 4, "type": "int", **own}}
    fp8 = {"num_bits": 8, "type": "float"}
    return {
        "weights": {**fp8, "strategy": "channel"},
        "input_activations": {**fp8, "strategy": "token", "dynamic": True},
    }


def _compress_linear(module: Any, scheme: Any, name: str) -> None:
    from compressed_tensors.quantization import QuantizationStatus
    from compressed_tensors.quantization.lifecycle.forward import set_forward_quantized

    size = scheme.weights.group_size
    tensors = _int4(module.weight, size) if name == "int4" else _fp8(module.weight)
    del module.weight
    for own, tensor in tensors.items():
        module.register_parameter(own, nn.Parameter(tensor, requires_grad=False))
    adapters.mark(module, "weight", name)
    module.quantization_scheme = scheme
    module.quantization_status = QuantizationStatus.COMPRESSED
    if "_hf_hook" in vars(module):  # accelerate's forward stays outermost.
        moving = module.forward
        module.forward = module._old_forward
        set_forward_quantized(module)
        module._old_forward = module.forward
        module.forward = moving
    else:
        set_forward_quantized(module)


def _int4_experts(module: Any, group_size: int) -> Int4Experts:
    stacks = {}
    for name in MATRICES:
        weights = getattr(module, name)
        tensors = _int4_pieces(weights.flatten(0, 1), group_size, is_symmetric=True)[:2]
        stacks[name] = [x.unflatten(0, weights.shape[:2]) for x in tensors]
    return Int4Experts(module, group_size, stacks)


def _fp8(weight: Tensor) -> dict[str, Tensor]:
    low, high = weight.aminmax(dim=1, keepdim=True)
    scales = _positive((torch.maximum(-low, high).float() / FP8_MAX).to(weight.dtype))
    codes = torch.empty_like(weight, dtype=FP8)
    rows = max(_PIECE // weight.shape[1], 1)
    for piece, scale, target in zip(*(x.split(rows) for x in (weight, scales, codes)), strict=True):
        target.copy_((piece / scale.float()).clamp_(-FP8_MAX, FP8_MAX))
    return {"weight": codes, "weight_scale": scales}


def _int4(weight: Tensor, group_size: int) -> dict[str, Tensor]:
    codes, scales, zeros = _int4_pieces(weight, group_size, is_symmetric=False)
    return {
        "weight_packed": codes,
        "weight_scale": scales,
        "weight_zero_point": _words(zeros.T).T.contiguous(),
        "weight_shape": torch.tensor(weight.shape, device=weight.device),
    }


def _int4_pieces(weight: Tensor, group_size: int, is_symmetric: bool) -> list[Tensor]:
    """Return a matrix's packed codes, its scales and its zero points."""
    pieces = weight.split(max(_PIECE // weight.shape[1], 1))
    results = (_int4_rows(rows, group_size, is_symmetric) for rows in pieces)
    return list(map(torch.cat, zip(*results, strict=True)))


def _int4_rows(rows: Tensor, group_size: int, is_symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Round to the nearest of 16 levels, over the share of a group's range that errs least."""
    groups = rows.float().unflatten(1, (-1, group_size))
    low, high = groups.aminmax(dim=2, keepdim=True)
    low = low.clamp(max=0)
    high = high.clamp(min=0)
    if is_symmetric:
        high = torch.maximum(-low, high)
        low = -high
    scales = torch.ones_like(low)
    zeros = torch.zeros_like(low)
    least = torch.full_like(low, torch.inf)

    def rounded(scale: Tensor, zero: Tensor) -> Tensor:
        return (groups / scale).round_().add_(zero).clamp_(0, 15)

    for clip in _CLIPS:
        scale = _positive(((high - low) * (clip / 15)).to(rows.dtype)).float()
        zero = (-low * clip / scale).round().clamp(0, 15)
        if is_symmetric:
            zero.fill_(8)
        # Large errors count for more than their square: the outliers matter most.
        error = rounded(scale, zero).sub_(zero).mul_(scale).sub_(groups).norm(3, 2, keepdim=True)
        is_better = error < least
        scales = scale.where(is_better, scales)
        zeros = zero.where(is_better, zeros)
        least = error.where(is_better, least)
    return _words(rounded(scales, zeros).flatten(1)), scales[..., 0].to(rows.dtype), zeros[..., 0]


def _positive(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales == 0, 1)


def _words(codes: Tensor) -> Tensor:
    codes = codes.to(torch.uint8)
    return (codes[:, ::2] | codes[:, 1::2] << 4).flatten().view(torch.int32).view(len(codes), -1)
