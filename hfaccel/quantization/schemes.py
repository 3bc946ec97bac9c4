"""Names a module's quantisation scheme and shape, for a note that it has no kernel."""

from typing import Any

from torch import nn

from hfaccel.inspection import package_of
from hfaccel.kernels.gemm.packed.weight import RUN
from hfaccel.quantization.damage import fault_of, stored_by
from hfaccel.quantization.formats import finegrained_fp8, mxfp4_hub
from hfaccel.quantization.int4_experts import Int4Experts
from hfaccel.quantization.mxfp4_experts import Mxfp4Experts
from hfaccel.quantization.scaled import is_torchao


def describe(module: nn.Module) -> str:
    """Name the module's class, and the scheme of its first part that is quantised."""
    name = type(module).__name__
    parts = (*getattr(module, "experts", nn.Identity()).modules(), *module.modules())
    for part in parts:
        if scheme := _scheme_of(part):
            details = (scheme, _shape_of(part), fault_of(part, stored_by(part)))
            return f"{name} ({', '.join(filter(None, details))})"
    return name


def _scheme_of(module: Any) -> str | None:
    package = package_of(type(module))
    weight = module._parameters.get("weight") if isinstance(module._parameters, dict) else None
    if getattr(vars(module).get("quantization_scheme"), "weights", None):
        return _compressed_scheme(module.quantization_scheme)
    if package == "gptqmodel" and hasattr(module, "bits"):
        method = "AWQ" if "Awq" in type(module).__name__ else "GPTQ"
        return f"{module.bits}-bit {method} in groups of {module.group_size}"
    if package == "bitsandbytes":
        return f"bitsandbytes' {getattr(weight, 'quant_type', 'int8')}"
    if type(module).__module__ == finegrained_fp8.HOME and hasattr(module, "block_size"):
        blocks = f"in blocks of {list(module.block_size)}" if module.block_size else "by tensor"
        return f"FP8 {blocks} with {module.activation_scheme} input scales"
    if mxfp4_hub.is_hub_experts(module):
        return f"MXFP4 in {mxfp4_hub.layout_of(mxfp4_hub.storages_of(module, 'down_proj')[0])}"
    if isinstance(module, Int4Experts | Mxfp4Experts):
        return "int4" if isinstance(module, Int4Experts) else "MXFP4"
    if weight is not None and is_torchao(weight):
        blocks = f" in blocks of {list(weight.block_size)}" if hasattr(weight, "block_size") else ""
        return f"torchao's {type(weight).__name__}{blocks}"
    return None


def _compressed_scheme(scheme: Any) -> str:
    parts = {
        "weights": scheme.weights,
        "inputs": scheme.input_activations,
        "outputs": scheme.output_activations,
    }
    return ", ".join(
        f"{args.num_bits}-bit {args.type} {name} by {args.strategy}"
        + (f" of {size}" if (size := args.group_size or args.block_structure) else "")
        for name, args in parts.items()
        if args
    )


def _shape_of(module: Any) -> str | None:
    """Give an expert's sizes, or a linear layer's if they may be why it has no kernel."""
    if hasattr(module, "in_features"):
        is_odd = module.out_features % RUN or module.in_features % RUN
        return f"{module.out_features} by {module.in_features}" if is_odd else None
    for inner, hidden in (("intermediate_dim", "hidden_dim"), ("intermediate_size", "hidden_size")):
        if hasattr(module, inner):
            return f"{getattr(module, inner)} by {getattr(module, hidden)}"
    return None
