"""compressed-tensors: 4-bit and 8-bit integers packed into words, FP8 or int8 bytes, and NVFP4.

A packed weight's tensors are [outputs, words] codes, [outputs, groups] scales and, if it is
asymmetric, [words, groups] zero points. Codes and zero points are stored with half their range
added. A layer stays an `nn.Linear`, with a `forward` of its own that quantises the input.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from hfaccel.guards import home_of
from hfaccel.inspection import call_alteration, instance_forward
from hfaccel.kernels.eight_bit import FP8
from hfaccel.kernels.gemm.packed.codes import (
    group_of,
    integers,
    load_run,
    scaled,
    shifted,
    zero_point,
)
from hfaccel.kernels.gemm.packed.ptx import pair_of
from hfaccel.kernels.gemm.packed.scaled_bytes import SCALE_DTYPES, load_scales, scaled_bytes
from hfaccel.kernels.gemm.packed.weight import (
    ActivationScheme,
    InputRounding,
    PackedFormat,
    PackedWeight,
    Packing,
    spread_reference,
    unpack_reference,
)
from hfaccel.kernels.runtime import ceil_div, jit, tl
from hfaccel.quantization.formats import nvfp4
from hfaccel.quantization.formats.stored import FLOATS, FP8_OR_CAST, Stored, attribute

_KNOWN_TENSORS = {
    *("weight", "weight_packed", "weight_scale", "weight_shape", "weight_zero_point"),
    *("bias", "input_scale", "weight_global_scale", "input_global_scale"),
}
KV_CACHE_HOME = "compressed_tensors.modeling.kvcache"
_FORWARD_HOMES = (
    "compressed_tensors.quantization.lifecycle.forward",
    "hfaccel.quantization.staying_packed",
)


def is_quantized_forward(forward: Any) -> bool:
    """Whether this is the `forward` that the library gives each of its layers, or its stand-in."""
    return home_of(forward) in _FORWARD_HOMES


def is_compressed(module: nn.Module) -> bool:
    """Whether the module cannot run until the library has unpacked it."""
    state = vars(module)
    return state.get("quantization_status") == "compressed" and bool(
        getattr(state.get("quantization_scheme"), "weights", None)
    )


def stored(module: Any) -> list[Stored]:
    if not (is_compressed(module) and isinstance(module._parameters, dict)):
        return []
    scheme = module.quantization_scheme
    tensors = _stored_weight(module, scheme.weights)
    is_by_tensor = getattr(scheme.input_activations, "strategy", None) == "tensor"
    names = ("input_global_scale", "input_scale") if is_by_tensor else ("input_global_scale",)
    inputs = [attribute(module, x, 1, *FLOATS) for x in names if x in module._parameters]
    return tensors and tensors + inputs


def stored_by_attention(module: Any) -> list[Stored]:
    """List the scales of an attention layer's queries, keys and values."""
    if vars(module).get("quantization_status") != "compressed":
        return []
    names = (x for x in ("q_scale", "k_scale", "v_scale") if x in module._parameters)
    return [attribute(module, x, module._parameters[x].numel(), *FLOATS) for x in names]


def _stored_weight(module: Any, args: Any) -> list[Stored]:
    outputs, inputs = shape = (module.out_features, module.in_features)
    is_packed = "weight_packed" in module._parameters
    if _is_nvfp4(args) and is_packed:
        return [
            attribute(module, "weight_packed", (outputs, inputs // 2), torch.uint8),
            attribute(module, "weight_scale", (outputs, inputs // nvfp4.GROUP_SIZE), *FP8_OR_CAST),
            attribute(module, "weight_global_scale", 1, *FLOATS),
        ]
    block = _block_of(args)
    if block is None or getattr(args, "scale_dtype", None) not in (None, *FLOATS):
        return []
    blocks = tuple(ceil_div(size, step or size) for size, step in zip(shape, block, strict=True))
    scales = attribute(module, "weight_scale", blocks, *FLOATS)
    if not is_packed:
        dtypes = FP8_OR_CAST if args.type == "float" else (torch.int8, *FLOATS)
        return [attribute(module, "weight", shape, *dtypes), scales] if args.num_bits == 8 else []
    if args.type != "int" or 32 % args.num_bits or block[0] != 1:
        return []
    per_word = 32 // args.num_bits
    codes = attribute(module, "weight_packed", (outputs, ceil_div(inputs, per_word)), torch.int32)
    zeros_shape = (ceil_div(outputs, per_word), blocks[1])
    zeros = attribute(module, "weight_zero_point", zeros_shape, torch.int32)
    return [codes, scales] if args.symmetric else [codes, scales, zeros]


def read(module: Any) -> PackedWeight | None:
    """Read an `nn.Linear`."""
    tensors: Any = module._parameters
    if not (_has_known_tensors(module) and _is_enabled(module)):
        return None
    scheme = module.quantization_scheme
    rounding = _input_rounding(module)
    if rounding is None or scheme.output_activations:
        return None
    if _is_nvfp4(scheme.weights):
        return _read_nvfp4(tensors, rounding)
    if (block := _block_of(scheme.weights)) is None or "weight_global_scale" in tensors:
        return None
    if "weight_packed" in tensors:
        return None if rounding.activations else _read_words(module, scheme.weights, block)
    codes, scales = (tensors.get(x) for x in ("weight", "weight_scale"))
    if "weight_zero_point" in tensors:
        return None
    return scaled_bytes(codes, scales, block, *rounding)


def read_unpacked(module: Any) -> InputRounding | None:
    """Return all that an unpacked layer adds to a plain linear, or None if it is not one."""
    if type(module) is not nn.Linear or not is_quantized_forward(instance_forward(module)):
        return None
    if vars(module).get("quantization_status") != "decompressed":
        return None
    if not _is_enabled(module):
        return InputRounding(None, None)
    scheme = vars(module)["quantization_scheme"]
    if scheme.output_activations or (scheme.input_activations and not _has_known_tensors(module)):
        return None
    return _input_rounding(module)


def read_kv_scales(attention: Any) -> tuple[Tensor, Tensor] | None:
    """Return the scales with which the library rounds this layer's keys and values to FP8."""
    args = getattr(vars(attention).get("quantization_scheme"), "input_activations", None)
    cache = attention._modules.get("kv_cache")
    if args is None or cache is None or attention._modules.get("impl") is not None:
        return None
    is_hooked = KV_CACHE_HOME in map(home_of, attention._forward_pre_hooks.values())
    if not is_hooked or type(cache).__module__ != KV_CACHE_HOME or call_alteration(cache):
        return None
    is_fp8 = _activation_scheme(args) == ActivationScheme("fp8", 0, rounds=True)
    if not (is_fp8 and args.dynamic is False and _is_enabled(attention)):
        return None
    tensors = attention._parameters
    scales = (tensors.get("k_scale"), tensors.get("v_scale"))
    return scales if all(x is not None and x.numel() == 1 for x in scales) else None


def _is_enabled(module: nn.Module) -> bool:
    return vars(module).get("quantization_enabled", True)


def _has_known_tensors(module: nn.Module) -> bool:
    tensors = module._parameters  # Offloading replaces the dictionary.
    return isinstance(tensors, dict) and _KNOWN_TENSORS.issuperset(tensors) and not module._buffers


def _input_rounding(module: Any) -> InputRounding | None:
    """Say how the layer quantises its input, if at all. None if no kernel does it so."""
    inputs = module.quantization_scheme.input_activations
    if inputs is None:
        return InputRounding(None, None)
    activations = _activation_scheme(inputs)
    scale_name = "input_global_scale" if _is_nvfp4(inputs) else "input_scale"
    held = {"input_global_scale", "input_scale"} & module._parameters.keys()
    if activations is None or held != (set() if inputs.dynamic is True else {scale_name}):
        return None
    input_scale = module._parameters.get(scale_name)
    if module.in_features % (activations.group_size or 1):
        return None
    if input_scale is not None and input_scale.numel() != 1:
        return None
    return InputRounding(activations, input_scale)


def _block_of(args: Any) -> tuple[int, int] | None:
    """Return the outputs and inputs that share a scale; 0 for all."""
    if args.strategy == "block":
        return args.block_structure[0], args.block_structure[1]
    return {"tensor": (0, 0), "channel": (1, 0), "group": (1, args.group_size)}.get(args.strategy)


def _is_nvfp4(args: Any) -> bool:
    is_fp4 = (args.type, args.num_bits, args.symmetric) == ("float", 4, True)
    return is_fp4 and (args.strategy, args.group_size) == ("tensor_group", nvfp4.GROUP_SIZE)


def _activation_scheme(args: Any) -> ActivationScheme | None:
    if _is_nvfp4(args) and (args.dynamic, args.scale_dtype) == ("local", FP8):
        return ActivationScheme("fp4", nvfp4.GROUP_SIZE, rounds=True)
    strategies = ("token", "group") if args.dynamic is True else ("tensor",)
    if not args.symmetric or args.num_bits != 8 or args.strategy not in strategies:
        return None
    if getattr(args, "scale_dtype", None) is not None or args.dynamic not in (True, False):
        return None
    group_size = args.group_size if args.strategy == "group" else 0
    if group_size not in (0, 32, 64, 128):
        return None
    return ActivationScheme("fp8" if args.type == "float" else "int8", group_size, rounds=True)


def _read_nvfp4(tensors: Any, rounding: InputRounding) -> PackedWeight | None:
    codes = tensors.get("weight_packed")
    divisor = tensors.get("weight_global_scale")
    takes_fp4 = rounding.activations is None or rounding.activations.kind == "fp4"
    if codes is None or divisor is None or not takes_fp4:
        return None
    return nvfp4.weight_of(codes, tensors["weight_scale"], divisor, *rounding)


def _read_words(module: Any, args: Any, block: tuple[int, int]) -> PackedWeight | None:
    shape = (module.out_features, module.in_features)
    group_size = block[1] or shape[1]
    tensors = (module.weight_packed, module.weight_scale)
    if args.num_bits not in (4, 8) or shape[1] % group_size or tensors[1].dtype not in SCALE_DTYPES:
        return None
    zeros = () if args.symmetric else (module.weight_zero_point,)
    return PackedWeight(FORMAT, Packing(args.num_bits, group_size), shape, tensors + zeros)


def _dequantize_reference(weight: PackedWeight) -> Tensor:
    codes, scales, *zeros = weight.tensors
    bits = weight.packing.bits
    zero: Any = 1 << bits - 1
    if zeros:
        zero = spread_reference(unpack_reference(zeros[0].T, bits).T, weight)
    return (unpack_reference(codes, bits).to(scales.dtype) - zero) * spread_reference(
        scales, weight
    )


@jit()
def _load(
    tensors: tl.tuple,
    n: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    PACKING: tl.constexpr,
) -> tl.tuple:
    per_word: tl.constexpr = 32 // PACKING.bits
    loaded = ()
    for row in tl.static_range(ROWS):
        own = (
            load_run(tensors[0], n + row, k, K, PACKING.bits),
            load_scales(tensors, n + row, k, K, PACKING),
        )
        if len(tensors) == 3:
            first = group_of(n + row // per_word * per_word, per_word) * (K // PACKING.group_size)
            own += (tl.load(tensors[2] + first + group_of(k, PACKING.group_size)),)
        loaded += (own,)
    return loaded


@jit()
def _unpack(
    loaded: tl.tuple,
    tensors: tl.tuple,
    n: tl.tensor,
    N: tl.tensor,
    ROW: tl.constexpr,
    PART: tl.constexpr,
    PACKING: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    BITS: tl.constexpr = PACKING.bits
    zero = tl.full(n.shape, 1 << (BITS - 1), tl.int32)
    if len(tensors) == 3:
        zero = loaded[ROW][2] >> ((n + ROW) * BITS & 31)
    pairs = shifted(
        integers(loaded[ROW][0], PART, BITS, DTYPE), zero_point(zero, BITS, DTYPE), DTYPE
    )
    return scaled(pairs, pair_of(loaded[ROW][1], DTYPE), DTYPE)


FORMAT = PackedFormat(_dequantize_reference, _load, _unpack)
