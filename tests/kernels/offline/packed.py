"""Launches the kernels for packed weights, on the shapes of `8b` and `oss`."""

from dataclasses import replace

import torch

from hfaccel.kernels.backend import TRITON
from hfaccel.kernels.gemm.packed.dequantize import dequantize_packed
from hfaccel.kernels.gemm.weights import as_packed
from hfaccel.kernels.operands import Linear, Lora, RMSNorm
from hfaccel.kernels.residual import Residual
from tests.helpers.cards import has_fast_dot
from tests.helpers.packed import WEIGHT_ONLY, WITH_ACTIVATIONS, packed_experts, packed_weight
from tests.kernels.offline.experts import launch

KERNELS = {
    "_dequantize_packed",
    "_eight_bit_gemm",
    "_packed_grouped_gemm",
    "_packed_skinny_gemm",
    "_quantize_activations",
}


def linear(name, outputs, inputs, dtype, rank=0):
    weight = replace(packed_weight(name, 128, 128, dtype, "cpu", 128), shape=(outputs, inputs))
    adapters = (Lora(torch.empty(rank, inputs), torch.empty(outputs, rank), 2.0),) * bool(rank)
    return Linear(weight, None, dtype, adapters)


def launch_layer(name, rows, dtype=torch.bfloat16, rank=0, parts=("qkv", "gate_up", "down")):
    ops = TRITON.decode_ops if rows <= 256 else TRITON.prefill_ops
    residual, norm = (
        Residual(torch.empty(rows, 4096, dtype=dtype)),
        RMSNorm(torch.empty(4096, dtype=dtype), 1e-5),
    )
    if "qkv" in parts:
        ops.norm_linears(
            residual, norm, [linear(name, n, 4096, dtype, rank) for n in (4096, 1024, 1024)]
        )
    if "gate_up" in parts:
        ops.norm_glu(residual, norm, [linear(name, 14336, 4096, dtype, rank)] * 2, "silu")
    if "down" in parts:
        x = torch.empty(rows, 14336, dtype=dtype)
        ops.add_linear(residual, x, linear(name, 4096, 14336, dtype, rank))


def launch_experts(name, tokens, skinny):
    experts = packed_experts(name, 2, 2, 1024, 1024, torch.bfloat16, "cpu")
    launch(experts, tokens, skinny, torch.bfloat16, torch.bfloat16)


def launch_each_kernel():
    launch_layer("w4-zeros", 1, parts=["qkv"])
    launch_layer("fp8-dynamic", 64, parts=["down"])
    dequantize_packed(linear("nf4-nested", 4096, 4096, torch.bfloat16).weight, torch.bfloat16)
    launch_experts("mxfp4", 1, True)


def launch_every_variant():
    for rows in (1, 16, 32):
        launch_layer("w4-zeros", rows)
    if has_fast_dot():  # Otherwise the CPU would really multiply.
        launch_layer("w4-channel", 1024, parts=["gate_up", "down"])
        launch_experts("fp8", 1, True)
    launch_layer("nf4-nested", 1, torch.float16, rank=16)
    for name in WEIGHT_ONLY:
        launch_layer(name, 1, torch.float16, parts=["down"])
    ops, x = TRITON.decode_ops, torch.empty(12, 128, dtype=torch.bfloat16)
    for name in ("gptq", "w4"):  # So few inputs that the loop runs once.
        ops.linear(x, linear(name, 128, 128, x.dtype))
    launch_layer("awq", 32, parts=["down"])
    for name in WITH_ACTIVATIONS:
        for rows in (64, 300):
            launch_layer(name, rows, parts=["gate_up", "down"])
    launch_layer("fp8-dynamic", 1)
    launch_layer("nvfp4-inputs", 1, parts=["down"])
    launch_experts("fp8-fine", 8, True)
    launch_experts("mxfp4", 8, False)
    launch_experts("mxfp4-hopper", 1, True)
    launch_experts("deepspeed6", 8, True)
    matrix = packed_experts("deepspeed6", 2, 2, 1024, 1024, torch.bfloat16, "cpu").matrices[0][0]
    dequantize_packed(as_packed(matrix, torch.bfloat16), torch.bfloat16)
