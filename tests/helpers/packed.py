"""Random weights in each packed format. Their values are about in_features ** -0.5."""

import torch

from hfaccel.kernels.gemm import deepspeed_fp
from hfaccel.kernels.gemm.packed.scaled_bytes import scaled_bytes
from hfaccel.kernels.gemm.packed.weight import ActivationScheme, PackedWeight, Packing
from hfaccel.kernels.gemm.weights import DeepSpeedFPWeight, as_packed
from hfaccel.kernels.moe.operands import ClampedGating, Experts, RoutingRule
from hfaccel.quantization.formats import awq, bnb, compressed, gptq, mxfp4, mxfp4_hopper, nvfp4
from tests.helpers.kernels import scaled

WEIGHT_ONLY = (
    *("w4", "w4-zeros", "w4-channel", "w8-zeros", "gptq", "gptq8", "gptq-ordered", "awq"),
    *("nf4", "nf4-nested", "fp8-tensor", "fp8-block", "int8-channel", "nvfp4"),
)
WITH_ACTIVATIONS = ("fp8-dynamic", "fp8-static", "fp8-fine", "int8-dynamic")


def packed_weight(name, outputs, inputs, dtype, device, group=32):
    with torch.device(device):
        return _packed_weight(name, outputs, inputs, dtype, group)


def _packed_weight(name, outputs, inputs, dtype, group):
    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    def scales(*shape, size, dtype=dtype):
        return ((torch.rand(shape) + 0.5) / size * inputs**-0.5).to(dtype)

    family, _, variant = name.partition("-")
    bits, shape = 8 if family.endswith("8") else 4, (outputs, inputs)
    group = inputs if variant == "channel" else group
    groups, per_word, size = inputs // group, 32 // bits, 2**bits / 3
    if family in ("w4", "w8"):
        tensors = (words(outputs, inputs // per_word), scales(outputs, groups, size=size))
        tensors += (words(outputs // per_word, groups),) * (variant == "zeros")
        return PackedWeight(compressed.FORMAT, Packing(bits, group), shape, tensors)
    if family in ("gptq", "gptq8", "awq"):
        codes = (
            words(inputs, outputs // 8) if family == "awq" else words(inputs // per_word, outputs)
        )
        tensors = (codes, scales(groups, outputs, size=size), words(groups, outputs // per_word))
        tensors += (torch.randperm(inputs).int() // group,) * (variant == "ordered")
        format = awq.FORMAT if family == "awq" else gptq.FORMAT
        return PackedWeight(format, Packing(bits, group, kind=family), shape, tensors)
    if family == "nf4":
        blocks, codes = outputs * inputs // 64, words(outputs * inputs // 8).view(torch.uint8)
        tensors = (codes, scales(blocks, size=1, dtype=torch.float32), torch.randn(16))
        if variant == "nested":
            outer = scales(-(-blocks // 256), size=2, dtype=torch.float32)
            offset = scales(size=2, dtype=torch.float32)
            tensors = (codes, codes[:blocks].flip(0), tensors[2], torch.rand(256), outer, offset)
        return PackedWeight(bnb.FORMAT, Packing(4, 64), shape, tensors)
    if family == "nvfp4":
        codes = words(outputs, inputs // 8).view(torch.uint8)
        own = (torch.rand(outputs, inputs // 16) * 448).to(torch.float8_e4m3fn)
        rounding = (ActivationScheme("fp4", 16, True), torch.tensor([301.0])) if variant else ()
        return nvfp4.weight_of(codes, own, torch.tensor([700 * inputs**0.5]), *rounding)

    codes = (torch.randn(shape) * 40).clamp(-128, 127)
    codes = codes.to(torch.float8_e4m3fn if family == "fp8" else torch.int8)
    blocks = {"tensor": (0, 0), "static": (0, 0), "block": (group, group), "fine": (group, group)}
    block = blocks.get(variant, (1, 0))
    counts = (-(-size // (step or size)) for size, step in zip(shape, block, strict=True))
    own = scales(*counts, size=40, dtype=torch.float32 if variant == "fine" else dtype)
    if name not in WITH_ACTIVATIONS:
        return scaled_bytes(codes, own, block)
    scheme = ActivationScheme(family, block[1], rounds=variant != "fine")
    input_scale = torch.tensor([0.007], dtype=dtype) if variant == "static" else None
    return scaled_bytes(codes, own, block, scheme, input_scale)


def packed_experts(name, count, top_k, hidden, inner, dtype, device, group=32):
    """Experts without a router: gpt-oss's in MXFP4's layouts, and otherwise one weight for each."""
    gating = biases = None
    if name.startswith("mxfp4"):
        gate_up, down = (
            (
                torch.randint(
                    256, (count, outputs, inputs // 32, 16), device=device, dtype=torch.uint8
                ),
                torch.randint(120, 123, (count, outputs, inputs // 32), device=device).byte(),
            )
            for outputs, inputs in ((2 * inner, hidden), (hidden, inner))
        )
        matrices = (_mxfp4(name, *gate_up, 0), _mxfp4(name, *gate_up, 1), _mxfp4(name, *down))
        biases = tuple(torch.randn(count, x, device=device).to(dtype) for x in (2 * inner, hidden))
        gating = ClampedGating(1.702, 1.5)
    else:
        shapes = ((inner, hidden), (inner, hidden), (hidden, inner))
        matrices = tuple(
            [_expert(name, *shape, dtype, device, group) for _ in range(count)] for shape in shapes
        )
    tensors = [[as_packed(role[i], dtype).tensors for i in range(count)] for role in matrices]
    addresses = [
        [expert[index].data_ptr() for expert in role]
        for index in range(len(tensors[0][0]))
        for role in tensors
    ]
    table, rule = torch.tensor(addresses, device=device), RoutingRule(top_k, True)
    return Experts(None, matrices, table, True, rule, None, gating, biases)


def _mxfp4(name, blocks, exponents, first_row=None):
    if name == "mxfp4-hopper":
        lines = blocks.view(len(blocks), blocks.shape[1] // 4, -1)
        return mxfp4_hopper.stack_of(lines, exponents, first_row)
    if name == "mxfp4-padded":
        blocks = torch.nn.functional.pad(blocks, (0, 0, 0, 3))[:, :, :-3]
    return mxfp4.stack_of(blocks, exponents, first_row)


def _expert(name, outputs, inputs, dtype, device, group):
    if name in ("fp8", "int8"):  # As `quantize` makes them.
        return scaled(torch.randn(outputs, inputs, device=device) * inputs**-0.5, name)
    if not name.startswith("deepspeed"):
        return packed_weight(name, outputs, inputs, dtype, device, group)
    values, bits = torch.randn(outputs * inputs // 512, 512, device=device), int(name[-1])
    return DeepSpeedFPWeight(deepspeed_fp.encode(values * inputs**-0.5, bits), bits, inputs)
