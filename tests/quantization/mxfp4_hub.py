"""Stands in for the Hub's MXFP4 kernels, which transformers gives gpt-oss on a GPU."""

import importlib
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from transformers.integrations import hub_kernels, mxfp4
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from tests.quantization.checkpoints import load


class StridedLayout:
    """Tensors are [experts, inputs, outputs], with the inputs contiguous."""

    def __init__(self, shape):
        self.shape = shape

    def swizzle_data(self, data):
        return data

    def unswizzle_data(self, data):
        return data


class BlackwellMXValueLayout(StridedLayout):
    def swizzle_data(self, data):
        return torch.nn.functional.pad(data.mT, (0, -data.shape[1] % 128)).mT

    def unswizzle_data(self, data):
        return data[:, : self.shape[1]]


class HopperMXValueLayout(StridedLayout):
    """Moves each bit by itself, to the place that `places` gives it."""

    BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))

    def places(self, outputs, inputs, device):
        ranges = (torch.arange(x, device=device) for x in (outputs, inputs, 4))
        n, k, bit = torch.meshgrid(*ranges, indexing="ij")
        line = n // 16 * 4 + n % 8 // 2
        word = (line * (inputs // 64) + k // 64) * 32 + n % 2 * 16 + k % 8 // 2 * 4 + k % 64 // 16
        within = torch.tensor(self.BITS, device=device)[k % 16 // 8 * 2 + n % 16 // 8, bit]
        return (word * 32 + k % 2 * 16 + within).flatten()

    def swizzle_data(self, data):
        count, size, outputs = data.shape
        moved = _gather_bits(data.mT, self.places(outputs, 2 * size, data.device).argsort())
        return moved.view(count, outputs // 4, 4 * size).mT

    def unswizzle_data(self, data):
        count, size, lines = data.shape
        moved = _gather_bits(data.mT, self.places(4 * lines, size // 2, data.device))
        return moved.view(count, 4 * lines, -1).mT


def _gather_bits(data, sources):
    shifts = torch.arange(8, dtype=torch.uint8, device=data.device)
    bits = (data[..., None] >> shifts & 1).flatten(1)[:, sources]
    return (bits.unflatten(1, (-1, 8)) << shifts).sum(2, dtype=torch.uint8)


LAYOUTS = {
    "ampere": StridedLayout,
    "hopper": HopperMXValueLayout,
    "blackwell": BlackwellMXValueLayout,
}


@dataclass
class Wrapped:
    storage: object


def convert_layout(data, layout_class):
    layout = layout_class(data.shape)
    return Wrapped(SimpleNamespace(data=layout.swizzle_data(data), layout=layout))


def routing(logits, top_k):
    values, experts = logits.topk(top_k)
    return SimpleNamespace(experts=experts, gate_scal=values.softmax(1)), None, None


def matmul_ogs(x, weight, bias, routes, precision_config, gammas, fused_activation=None, **indices):
    codes = weight.storage.layout.unswizzle_data(weight.storage.data).mT
    scales = precision_config.weight_scale.storage.data.mT
    blocks = codes.reshape(*scales.shape, 16)
    matrices = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    rows = x.float().view(len(x), -1, 1, x.shape[-1])
    result = (rows @ matrices[routes.experts])[:, :, 0] + bias[routes.experts]
    if fused_activation is None:
        return (result * gammas[..., None]).sum(1).to(x.dtype)
    alpha, limit = fused_activation
    gate = result[..., ::2].clamp(max=limit)
    up = result[..., 1::2].clamp(-limit, limit)
    return (gate * torch.sigmoid(alpha * gate) * (up + 1)).to(x.dtype)


def stand_in(layout_class):
    layouts = SimpleNamespace(
        StridedLayout=StridedLayout,
        make_default_matmul_mxfp4_w_layout=lambda mx_axis: (layout_class, {}),
    )
    return SimpleNamespace(
        tensor=SimpleNamespace(
            FP4=None, convert_layout=convert_layout, wrap_torch_tensor=lambda x, dtype=None: x
        ),
        tensor_details=SimpleNamespace(layout=layouts),
        routing=SimpleNamespace(routing=routing),
        swiglu=SimpleNamespace(swiglu_fn=None),
        matmul_ogs=SimpleNamespace(
            **dict.fromkeys(("PrecisionConfig", "FlexCtx", "InFlexData"), SimpleNamespace),
            FnSpecs=lambda *arguments: None,
            FusedActivation=lambda specs, arguments, reduction: arguments,
            matmul_ogs=matmul_ogs,
        ),
    )


def triton_kernels():
    """Import Triton 3.5's `triton_kernels`, of which the Hub's kernels are a copy."""
    for name in ("tensor", "tensor_details.layout", "routing", "swiglu", "matmul_ogs"):
        importlib.import_module(f"triton_kernels.{name}")
    return importlib.import_module("triton_kernels")


def install(monkeypatch, kernels, load=load):
    """Return a function that loads a checkpoint as on a GPU with a network."""
    monkeypatch.setattr(Mxfp4HfQuantizer, "validate_environment", lambda *x, **y: None)
    # On a CPU, older releases would dequantise here.
    monkeypatch.setattr(Mxfp4HfQuantizer, "_process_model_before_weight_loading", _replace_experts)
    monkeypatch.setattr(mxfp4, "triton_kernels_hub", kernels, raising=False)
    if hasattr(mxfp4, "MegaBlocks"):  # A CPU gets yet another kernel.
        monkeypatch.setattr(mxfp4, "_MEGABLOCKS", mxfp4.MegaBlocks(_as_on_a_gpu, None))
    return mock.patch.object(hub_kernels, "get_kernel", lambda *x, **y: kernels)(load)


def _replace_experts(quantizer, model, **options):
    mxfp4.replace_with_mxfp4_linear(model, quantizer.quantization_config)


def _as_on_a_gpu(block, x):
    logits = torch.nn.functional.linear(x.flatten(0, 1), block.router.weight, block.router.bias)
    routes = routing(logits, block.router.top_k)
    return block.experts.forward_routed(x.flatten(0, 1), *routes).view_as(x), logits
