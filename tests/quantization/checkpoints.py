"""Tiny checkpoints, each written by its format's own library."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.helpers.pairs import DEVICE, build_model

_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
_INT8, _FP8 = ({"num_bits": 8, "type": kind} for kind in ("int", "float"))
_TOKENS = {"strategy": "token", "dynamic": True}
# The weights' arguments, and the inputs'.
COMPRESSED = {
    "w4a16": (_INT4, None),
    "w4a16-zeros-ordered": (_INT4 | {"symmetric": False, "actorder": "weight"}, None),
    "w8a16": (_INT8 | {"strategy": "channel"}, None),
    "w8a16-zeros": (_INT4 | {"num_bits": 8, "symmetric": False}, None),
    "w8a8": (_INT8 | {"strategy": "channel"}, _INT8 | _TOKENS),
    "fp8-tensor": (_FP8 | {"strategy": "tensor"}, _FP8 | {"strategy": "tensor"}),
    "fp8-channel": (_FP8 | {"strategy": "channel"}, _FP8 | _TOKENS),
    "fp8-block": (
        _FP8 | {"strategy": "block", "block_structure": [32, 32]},
        _FP8 | {"strategy": "group", "group_size": 32, "dynamic": True},
    ),
}
_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_FP4 |= {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}
# The library unpacks these to bf16, whatever the model's type.
NVFP4 = {"nvfp4a16": (_FP4, None), "nvfp4": (_FP4, _FP4 | {"dynamic": "local"})}
FP8_KV = _FP8 | {"strategy": "tensor"}
WITHOUT_KERNEL = {"w2a16": (_INT4 | {"num_bits": 2}, None)}


def small_model(family="llama", **overrides):
    return build_model(family, **{"intermediate_size": 96, "num_hidden_layers": 1} | overrides)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE, **options)


def aligned(model):
    """Move the tensors out of their file, as a card does, so that interpreted kernels take them."""
    states = [x.quant_state for x in model.parameters() if hasattr(x, "quant_state")]
    states += [state.state2 for state in states if state.nested]
    held = (x for state in states for x in (state.absmax, state.code))
    for tensor in (*model.parameters(), *model.buffers(), *held):
        tensor.data = tensor.data.clone()
    return model


def write_compressed(folder, name, model, ignore=("lm_head",), kv_scheme=None):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    weights, inputs = (COMPRESSED | NVFP4 | WITHOUT_KERNEL)[name]
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = quantization.QuantizationConfig(
        config_groups={"all": scheme}, ignore=list(ignore), kv_cache_scheme=kv_scheme
    )
    quantization.apply_quantization_config(model.cpu(), config)
    for module in model.modules():
        if hasattr(module, "k_scale"):
            for scale in (module.k_scale, module.v_scale):  # The largest values saturate.
                scale.data = 0.005 + 0.005 * torch.rand_like(scale)
        if not hasattr(module, "weight_scale"):
            continue
        blocks, groups = torch.atleast_2d(module.weight_scale).shape
        parts = module.weight.data.unflatten(1, (groups, -1)).unflatten(0, (blocks, -1))
        args = module.quantization_scheme.weights
        if (divisor := getattr(module, "weight_global_scale", None)) is not None:
            divisor.data.fill_(6 * 448 / parts.abs().max().item())
        if hasattr(module, "input_global_scale"):
            module.input_global_scale.data.uniform_(200, 400)
        found = calculate_qparams(parts.amin((1, 3)), parts.amax((1, 3)), args, divisor)
        for target, value in zip(
            (module.weight_scale, module.weight_zero_point), found, strict=True
        ):
            target.data = value.view(target.shape)
        if hasattr(module, "input_scale"):
            module.input_scale.data = 0.01 + 0.01 * torch.rand_like(module.input_scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def pack_experts(folder, name):
    """Pack each expert's matrices too, as in published checkpoints. They are not linear layers."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=(COMPRESSED | NVFP4)[name][0])
    layout = "nvfp4-pack-quantized" if name in NVFP4 else "pack-quantized"
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    for key in [x for x in tensors if ".experts." in x]:
        weight = tensors.pop(key)
        largest = weight.unflatten(1, (-1, scheme.weights.group_size)).abs().amax(2)
        state = {"weight": weight, "weight_scale": largest / 7.5}
        if name in NVFP4:
            state["weight_global_scale"] = divisor = 6 * 448 / largest.max().float().view(1)
            state["weight_scale"] = (largest * divisor / 6).to(torch.float8_e4m3fn).float()
        packed = compressor.compress(state, scheme)
        tensors |= {key.removesuffix("weight") + own: x for own, x in packed.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_gptqmodel(folder, method, bits=4, desc_act=False, model=None):
    """Round a model to the nearest codes, and have GPTQModel pack them."""
    pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear

    model = (model or small_model(attention_bias=True)).cpu().half()
    for path, linear in list(model.model.named_modules()):
        if not isinstance(linear, torch.nn.Linear) or linear.out_features % 32:
            continue
        outputs, inputs = linear.weight.shape
        order = torch.randperm(inputs) if desc_act else torch.arange(inputs)
        groups = linear.weight.data[:, order].float().unflatten(1, (-1, 32))
        scales = (groups.amax(2) - groups.amin(2)) / (2**bits - 2)
        zeros = (-groups.amin(2) / scales).round()
        cls = TorchLinear if method == "gptq" else AwqTorchLinear
        sizes = {"in_features": inputs, "out_features": outputs, "bias": linear.bias is not None}
        packed = cls(bits, 32, sym=False, desc_act=desc_act, register_buffers=True, **sizes)
        pack = packed.pack_original if method == "gptq" else packed.pack
        pack(linear, scales, zeros, order.argsort().int() // 32)
        model.model.set_submodule(path, packed)
    tensors = {key: tensor.contiguous() for key, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    packing = {"quant_method": method, "bits": bits, "group_size": 32}
    if method == "gptq":
        packing |= {"sym": False, "desc_act": desc_act, "checkpoint_format": "gptq_v2"}
    else:
        packing |= {"version": "gemm"}
    # The default back ends repack on a GPU, and on a CPU with AVX512-BF16. These keep the layout.
    if DEVICE.type == "cuda":
        packing["backend"] = "gptq_triton" if method == "gptq" else "gemm_triton"
    else:
        packing["backend"] = "gptq_torch" if method == "gptq" else "torch_awq"
    settings = model.config.to_dict() | {"quantization_config": packing, "dtype": "float16"}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def write_bitsandbytes(folder, kind, nested, dtype):
    pytest.importorskip("bitsandbytes")
    small_model(intermediate_size=128, attention_bias=True).to(dtype).save_pretrained(
        folder / "plain"
    )
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype=dtype,
    )
    load(folder / "plain", quantization_config=config).save_pretrained(folder / "packed")
    return folder / "packed"
