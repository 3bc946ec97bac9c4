"""Stacked experts in compressed-tensors' W4A16, and how they are saved.

They have no zero points, because transformers loads none for experts.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Transpose
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer

from hfaccel.kernels.gemm.packed.scaled_bytes import SCALE_DTYPES
from hfaccel.kernels.gemm.packed.weight import PackedStack, PackedWeight, Packing
from hfaccel.kernels.gemm.weights import dequantize_reference
from hfaccel.kernels.moe.experts import mix_experts_reference
from hfaccel.kernels.moe.routing import Routing
from hfaccel.quantization import adapters
from hfaccel.quantization.formats import compressed
from hfaccel.quantization.formats.stored import Stored, attribute

MATRICES = ("gate_up_proj", "down_proj")
TARGET = r"re:.*\.experts\..*"  # By this, transformers tells the experts' scheme from the others.


class Int4Experts(nn.Module):
    """A replacement for transformers' module of stacked experts."""

    def __init__(self, original: Any, group_size: int, stacks: dict[str, list[Tensor]]) -> None:
        """`stacks` has the codes and the scales of each of `MATRICES`."""
        super().__init__()
        self.act_fn = original.act_fn
        self.group_size = group_size
        self.shapes = {name: tuple(getattr(original, name).shape) for name in MATRICES}
        for name, (codes, scales) in stacks.items():
            self.register_parameter(f"{name}_packed", nn.Parameter(codes, requires_grad=False))
            self.register_parameter(f"{name}_scale", nn.Parameter(scales, requires_grad=False))
            adapters.mark(self, name, "int4")
        self.train(original.training)

    def stored(self) -> list[Stored]:
        tensors = []
        for name, (*rows, inputs) in self.shapes.items():
            groups = inputs // self.group_size
            tensors.append(attribute(self, f"{name}_packed", (*rows, inputs // 8), torch.int32))
            tensors.append(attribute(self, f"{name}_scale", (*rows, groups), *SCALE_DTYPES))
        return tensors

    def stack(self, name: str, rows: slice = slice(None)) -> PackedStack:
        codes, scales = (getattr(self, f"{name}_{x}")[:, rows] for x in ("packed", "scale"))
        shape = (codes.shape[1], self.shapes[name][2])
        packing = Packing(4, self.group_size)
        return PackedStack(PackedWeight(compressed.FORMAT, packing, shape, (codes, scales)))

    def matrices(self) -> tuple[PackedStack, ...]:
        """Return the gate, up and down weights."""
        half = self.shapes["gate_up_proj"][1] // 2
        gate = self.stack("gate_up_proj", slice(half))
        up = self.stack("gate_up_proj", slice(half, None))
        return gate, up, self.stack("down_proj")

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        routing = Routing(topk_ids, topk_weights)
        return mix_experts_reference(x, self.matrices(), routing, self.act_fn)


class Int4ExpertsQuantizer(CompressedTensorsHfQuantizer):
    """Saves `Int4Experts` in a form that plain transformers loads."""

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
        state = model.state_dict()
        names = _names_in_checkpoints(model)
        for path, module in model.named_modules():
            if isinstance(module, Int4Experts):
                for name in module._parameters:
                    del state[f"{path}.{name}"]
                own = _one_by_one(module, names) if names else _unpacked(module)
                state |= {f"{path}.{name}": tensor for name, tensor in own.items()}
        _drop_transposes(model)
        return state, {}


def _drop_transposes(model: Any) -> None:
    """Saving transposes a stack only if it differs from the model's, which it would look up."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
    kept = [x for x in conversions if Transpose not in map(type, getattr(x, "operations", ()))]
    if len(kept) < len(conversions):
        model._weight_conversions = kept


def _names_in_checkpoints(model: Any) -> list[str]:
    """Name an expert's gate, up and down, unless the family's checkpoints only have stacks."""
    sources = [x for each in get_model_conversion_mapping(model) for x in each.source_patterns]
    found = (re.search(r"experts\W+(\w+)\W+weight", pattern) for pattern in sources)
    return list(dict.fromkeys(match[1] for match in found if match))


def _one_by_one(module: Int4Experts, names: list[str]) -> dict[str, Tensor]:
    tensors = {}
    for name, stack in zip(names, module.matrices(), strict=True):
        for expert in range(len(stack)):
            codes, scales = (x.to("cpu", copy=True) for x in stack[expert].tensors)
            tensors[f"{expert}.{name}.weight_packed"] = codes
            tensors[f"{expert}.{name}.weight_scale"] = scales
            tensors[f"{expert}.{name}.weight_shape"] = torch.tensor(stack.shape[1:], device="cpu")
    return tensors


def _unpacked(module: Int4Experts) -> dict[str, Tensor]:
    tensors = {}
    for name in MATRICES:
        stack = module.stack(name)
        dtype = stack.stacked.tensors[1].dtype
        matrices = [dequantize_reference(stack[i], dtype).cpu() for i in range(len(stack))]
        tensors[name] = torch.stack(matrices)
    return tensors
