"""gpt-oss's experts in MXFP4, held and saved as its published checkpoints have them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Mxfp4Config

from hfaccel.kernels.gemm.packed.weight import PackedStack
from hfaccel.kernels.moe.experts import apply_experts_reference
from hfaccel.kernels.moe.operands import ClampedGating, Experts
from hfaccel.kernels.moe.routing import Routing
from hfaccel.quantization import adapters
from hfaccel.quantization.dtensor import is_dtensor
from hfaccel.quantization.formats import mxfp4
from hfaccel.quantization.formats.stored import FLOATS, Stored, attribute

FORMAT = "mxfp4"
_MATRICES = ("gate_up_proj", "down_proj")


class Mxfp4Experts(nn.Module):
    """A replacement for `GptOssExperts`."""

    gate_up_proj_blocks: Tensor
    gate_up_proj_scales: Tensor
    down_proj_blocks: Tensor
    down_proj_scales: Tensor

    def __init__(self, original: Any) -> None:
        super().__init__()
        for name in _MATRICES:
            blocks, scales = _encode_stack(getattr(original, name))
            self.register_parameter(f"{name}_blocks", nn.Parameter(blocks, requires_grad=False))
            self.register_parameter(f"{name}_scales", nn.Parameter(scales, requires_grad=False))
            adapters.mark(self, name, FORMAT)
        self.gate_up_proj_bias = original.gate_up_proj_bias
        self.down_proj_bias = original.down_proj_bias
        self.alpha = original.alpha
        self.limit = original.limit
        self.train(original.training)

    def stored(self) -> list[Stored]:
        """List the tensors, with the shapes that the biases imply."""
        count, hidden = self.down_proj_bias.shape
        inner = self.gate_up_proj_bias.shape[1] // 2
        tensors = [
            attribute(self, "gate_up_proj_bias", (count, 2 * inner), *FLOATS),
            attribute(self, "down_proj_bias", (count, hidden), *FLOATS),
        ]
        for name, sizes in zip(_MATRICES, ((2 * inner, hidden), (hidden, inner)), strict=True):
            shape = (count, sizes[0], sizes[1] // mxfp4.GROUP_SIZE)
            tensors.append(attribute(self, f"{name}_blocks", (*shape, 16), torch.uint8))
            tensors.append(attribute(self, f"{name}_scales", shape, torch.uint8))
        return tensors

    def matrices(self) -> tuple[PackedStack, ...]:
        """Return the gate, up and down weights."""
        gate_up = self.gate_up_proj_blocks, self.gate_up_proj_scales
        down = self.down_proj_blocks, self.down_proj_scales
        return mxfp4.stack_of(*gate_up, 0), mxfp4.stack_of(*gate_up, 1), mxfp4.stack_of(*down)

    def biases(self) -> tuple[Tensor, Tensor]:
        return self.gate_up_proj_bias, self.down_proj_bias

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        unused: Any = None  # The router has run, and the reference follows no addresses.
        gating = ClampedGating(self.alpha, self.limit)
        experts = Experts(
            unused, self.matrices(), unused, True, unused, None, gating, self.biases()
        )
        return apply_experts_reference(x, experts, Routing(topk_ids, topk_weights))[0]


def _encode_stack(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Encode [experts, inputs, outputs], an expert at a time."""
    num_experts, in_features, out_features = weights.shape
    shape = (num_experts, out_features, in_features // mxfp4.GROUP_SIZE)
    blocks = weights.new_empty(*shape, mxfp4.GROUP_SIZE // 2, dtype=torch.uint8)
    scales = weights.new_empty(shape, dtype=torch.uint8)
    if not weights.is_meta:
        for expert, matrix in enumerate(weights):
            blocks[expert], scales[expert] = mxfp4.encode(matrix.T)
    return blocks, scales


def pack_experts(model: nn.Module) -> Any:
    """Replace a gpt-oss's experts, and return its `quantization_config`."""
    paths = [path for path, x in model.named_modules() if type(x).__name__ == "GptOssExperts"]
    if not paths:
        raise ValueError(f"mxfp4 is for gpt-oss's experts, and {type(model).__name__} has none")
    for down in (model.get_parameter(f"{path}.down_proj") for path in paths):
        if is_dtensor(down):
            raise ValueError("mxfp4 does not work under tensor parallelism")
        if any(size % mxfp4.GROUP_SIZE for size in down.shape[1:]):
            raise ValueError(
                f"mxfp4 needs multiples of 32, and an expert is {list(down.shape[1:])}"
            )
    del down  # Or the last layer's old weight would stay.
    for path in paths:
        model.set_submodule(path, Mxfp4Experts(model.get_submodule(path)))
    return Mxfp4Config()
