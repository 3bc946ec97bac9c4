"""Stands in for the Hub's FP8 kernels, and writes checkpoints that transformers loads for them."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8 as library
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from hfaccel.quantization.formats.finegrained_fp8 import uses_static_scale

FP8 = torch.float8_e4m3fn


def install(monkeypatch, keeps_static_scale=True):
    def matmul(x, codes, scales, block_size, output_dtype=None, activation_scale=None):
        rows, columns = block_size or codes.shape
        groups = x.float().unflatten(-1, (-1, columns))
        if activation_scale is None or not keeps_static_scale:
            activation_scale = (groups.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-12)
        rounded = (groups / activation_scale).clamp(-448, 448).to(FP8).float() * activation_scale
        scales = torch.atleast_2d(scales).repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        return (rounded.flatten(-2) @ (codes.float() * scales[: len(codes)]).T).to(x.dtype)

    kernels = SimpleNamespace(matmul=matmul)
    monkeypatch.setattr(library, "_FINEGRAINED_FP8", kernels)
    monkeypatch.setenv("TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR", "1")
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *x, **y: None)
    uses_static_scale.cache_clear()


def write(folder, model, is_static=False):
    """Save the model as DeepSeek and Qwen publish theirs, or `is_static` as Mistral does."""
    model.save_pretrained(folder)
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    for key in [x for x in tensors if "_proj" in x and x.endswith(".weight")]:
        weight = tensors[key].float()
        rows, columns = weight.shape if is_static else (128, 128)
        padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[key] = (blocks / scales).view_as(padded)[: len(weight)].clamp(-448, 448).to(FP8)
        tensors[f"{key}_scale_inv"] = scales.view(()) if is_static else scales[:, 0, :, 0]
        if is_static:  # The largest inputs saturate.
            tensors[key.replace("weight", "activation_scale")] = 0.003 + 0.002 * torch.rand(())
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "static" if is_static else "dynamic",
        "weight_block_size": None if is_static else [128, 128],
    }
    (folder / "config.json").write_text(json.dumps(settings))
    return folder
