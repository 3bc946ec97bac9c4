"""Experts in DeepSpeed's FP8 and FP6 layout: their modules, and how transformers loads them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from hfaccel import pickle_aliases
from hfaccel.kernels.gemm.deepspeed_fp import SCALE_BYTES, encode, group_size
from hfaccel.kernels.gemm.weights import DeepSpeedFPWeight, dequantize_reference
from hfaccel.kernels.moe.experts import mix_experts_reference
from hfaccel.kernels.moe.routing import Routing
from hfaccel.quantization import adapters
from hfaccel.quantization.formats.stored import Stored, attribute, first_fault

METHOD = "deepspeedfp"
FORMATS = {"deepspeed-fp8": 8, "deepspeed-fp6": 6}


class DeepSpeedFPConfig(QuantizationConfigMixin):
    """The `quantization_config` that stores a model's experts in DeepSpeed's FP8 or FP6."""

    def __init__(self, bits: int = 8, group_size: int = 512, quant_method: str = METHOD) -> None:
        if bits not in (6, 8):
            raise ValueError(f"bits is {bits!r}, not 6 or 8")
        if not isinstance(group_size, int) or group_size < 4 or group_size % 4:
            raise ValueError(f"group_size is {group_size!r}, not a positive multiple of 4")
        self.quant_method = METHOD
        self.bits = bits
        self.group_size = group_size
        register_quantizer()

    def fitting_size(self, values: int) -> int:
        """Return the group size for a matrix of so many values. No group spans two matrices."""
        size = math.gcd(self.group_size, values)
        if size * self.bits % 8:
            raise ValueError(f"an expert's {values} weights do not fill whole bytes at 6 bits")
        return size


class DeepSpeedFPModule(nn.Module):
    """A module whose weights are in DeepSpeed's layout: uint8, [groups, bytes] per matrix."""

    def __init__(self, original: nn.Module, config: DeepSpeedFPConfig) -> None:
        """Mirror `original`'s parameters with empty ones, which `fill` replaces."""
        super().__init__()
        self.format = config
        self.shapes = {name: tuple(x.shape) for name, x in original.named_parameters(recurse=False)}
        for name in self.shapes:
            shape = self._stored_shape(name, self._group_size(name))
            self.fill(name, torch.empty(shape, dtype=torch.uint8, device="meta"))
            adapters.mark(self, name, f"deepspeed-fp{config.bits}")
        self.train(original.training)

    def fill(self, name: str, groups: Tensor) -> None:
        self.register_parameter(name, nn.Parameter(groups, requires_grad=False))

    def encoded(self, name: str, weight: Tensor) -> Tensor:
        if weight.shape != self.shapes[name]:
            expected = list(self.shapes[name])
            raise ValueError(f"an expert's weight is {list(weight.shape)}, not {expected}")
        matrices = weight.detach().reshape(-1, math.prod(weight.shape[-2:]))
        size = self._group_size(name)
        bits = self.format.bits
        groups = torch.stack([encode(matrix.view(-1, size), bits) for matrix in matrices])
        return groups if weight.ndim == 3 else groups[0]

    def stored(self) -> list[Stored]:
        """List the tensors. Those that were joined from ranks may have smaller groups."""
        tensors = []
        for name, shape in self.shapes.items():
            size = group_size(getattr(self, name), self.format.bits)
            if size <= 0 or math.prod(shape[-2:]) % size:
                size = self._group_size(name)
            tensors.append(attribute(self, name, self._stored_shape(name, size), torch.uint8))
        return tensors

    def matrix(self, name: str) -> DeepSpeedFPWeight:
        return DeepSpeedFPWeight(getattr(self, name), self.format.bits, self.shapes[name][-1])

    def _stored_shape(self, name: str, size: int) -> tuple[int, ...]:
        *stack, out_features, in_features = self.shapes[name]
        count = out_features * in_features // size
        return (*stack, count, size * self.format.bits // 8 + SCALE_BYTES)

    def _group_size(self, name: str) -> int:
        out_features, in_features = self.shapes[name][-2:]
        return self.format.fitting_size(
            out_features * in_features // (2 if name == "gate_up_proj" else 1)
        )


class DeepSpeedFPLinear(DeepSpeedFPModule):
    """One of an Arctic expert's projections."""

    def __init__(self, original: nn.Linear, config: DeepSpeedFPConfig) -> None:
        super().__init__(original, config)
        self.in_features = original.in_features
        self.out_features = original.out_features

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, dequantize_reference(self.matrix("weight"), x.dtype))


class DeepSpeedFPExperts(DeepSpeedFPModule):
    """A replacement for transformers' module of stacked experts."""

    def __init__(self, original: Any, config: DeepSpeedFPConfig) -> None:
        super().__init__(original, config)
        self.act_fn = original.act_fn

    def matrices(self) -> tuple[DeepSpeedFPWeight, ...]:
        """Return the gate, up and down weights."""
        joined = self.matrix("gate_up_proj")
        half = joined.groups.shape[1] // 2
        return joined[:, :half], joined[:, half:], self.matrix("down_proj")

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return mix_experts_reference(
            x, self.matrices(), Routing(topk_ids, topk_weights), self.act_fn
        )


def check_unsharded(model: nn.Module) -> None:
    if (getattr(model, "_tp_size", None) or 1) > 1:
        raise ValueError(
            "DeepSpeed's formats do not work under tensor parallelism; use fp8 or int8"
        )


def deepspeed_fp_modules(
    model: nn.Module, config: DeepSpeedFPConfig
) -> dict[str, DeepSpeedFPModule]:
    """Make empty replacements for the model's experts, by name."""
    replacements: dict[str, DeepSpeedFPModule] = {}
    for name, module in model.named_modules():
        if name.endswith(".experts") and "gate_up_proj" in module._parameters:
            replacements[name] = DeepSpeedFPExperts(module, config)
        elif ".experts." in name and type(module) is nn.Linear and ".lora_" not in name:
            replacements[name] = DeepSpeedFPLinear(module, config)
    if not replacements:
        raise ValueError(
            f"DeepSpeed's formats are for experts, and {type(model).__name__} has none"
        )
    return replacements


class DeepSpeedFPQuantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return True

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        check_unsharded(model)  # The first hook that runs after sharding.
        return isinstance(model.get_submodule(param_name.rpartition(".")[0]), DeepSpeedFPModule)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        packed = self.param_needs_quantization(model, param_name)
        return 1 if packed else param.element_size()

    def get_quantize_ops(self) -> Any:
        return _Encode()

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, module in deepspeed_fp_modules(model, self.quantization_config).items():
            if not self.pre_quantized:  # The loader casts what it reads to the stand-in's type.
                for own, parameter in list(module.named_parameters(recurse=False)):
                    module.fill(own, torch.empty_like(parameter, dtype=model.dtype))
            model.set_submodule(name, module)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        """Check the loaded shapes, which transformers leaves to a quantizer."""
        check_unsharded(model)
        for path, module in model.named_modules():
            if isinstance(module, DeepSpeedFPModule) and (fault := first_fault(module.stored())):
                raise ValueError(f"the checkpoint is damaged: {path}.{fault}")
        return model


class _Encode(ConversionOps):
    def convert(self, input_dict: dict[str, Any], model: Any, **kwargs: Any) -> dict[str, Tensor]:
        result = {}
        for key, weight in input_dict.items():
            path, _, name = key.rpartition(".")
            weight = weight[0] if isinstance(weight, list) else weight
            result[key] = model.get_submodule(path).encoded(name, weight)
        return result


def register_quantizer() -> None:
    """Let `from_pretrained` read and make this format, in this whole process."""
    if METHOD not in auto.AUTO_QUANTIZER_MAPPING:
        auto.register_quantization_config(METHOD)(DeepSpeedFPConfig)
        auto.register_quantizer(METHOD)(DeepSpeedFPQuantizer)


pickle_aliases.add_to_deepspeed()
