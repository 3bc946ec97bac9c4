"""The LlamaGen authors' .pt files. They have no config, so it is told from their shapes."""

import argparse
import math
import pickle
import re
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Weights = dict[str, Tensor]

ENCODER_KEYS = r"^(encoder\.|quant_conv\.|quantize\.codebook_used)"
PIXELS_PER_CODE = 16
# No weight's shape shows the number of heads. GPT-B, L, XL, XXL, 1B, XXXL, 3B and 7B:
HEADS_BY_DIM = {768: 12, 1024: 16, 1280: 20, 1536: 24, 2048: 32, 2560: 40, 3200: 32, 4096: 32}
_GPT_KEY = "tok_embeddings.weight"
_VQ_KEY = "quantize.embedding.weight"


def read_gpt(path: str | PathLike, overrides: dict[str, Any]) -> tuple[Weights, dict[str, Any]]:
    weights, training_args = _read(path, _GPT_KEY)
    weights.pop("freqs_cis", None)
    vocab, dim = weights[_GPT_KEY].shape
    fields: dict[str, Any] = {"vocab_size": vocab, "dim": dim, "n_layer": _count(weights, "layers")}
    if (null := weights.get("cls_embedding.uncond_embedding")) is not None:
        fields |= {"gpt_type": "t2i", "cls_token_num": len(null), "caption_dim": null.shape[1]}
    elif (table := weights.get("cls_embedding.embedding_table.weight")) is not None:
        fields["num_classes"] = len(table) - (overrides.get("class_dropout_prob", 0.1) > 0)
    if (gate := weights.get("layers.0.feed_forward.w1.weight")) is not None:
        fields["multiple_of"] = 256 if len(gate) == -(-(8 * dim // 3) // 256) * 256 else len(gate)
    fields |= overrides

    if "n_head" not in fields:
        if dim not in HEADS_BY_DIM:
            raise ValueError(f"{path}: no published size has dim {dim}, so pass n_head")
        fields["n_head"] = HEADS_BY_DIM[dim]
    image_size = fields.pop("image_size", None)
    if "block_size" not in fields:
        fields["block_size"] = _side(path, image_size, training_args) ** 2
    return weights, fields


def read_vq(path: str | PathLike, overrides: dict[str, Any]) -> tuple[Weights, dict[str, Any]]:
    weights = {k: v for k, v in _read(path, _VQ_KEY)[0].items() if not re.match(ENCODER_KEYS, k)}
    levels = "decoder.conv_blocks"
    try:
        count = max(_count(weights, levels), 1)
        widths = [len(weights[f"{levels}.{i}.res.0.conv1.weight"]) for i in range(count)]
        z_channels = len(weights["post_quant_conv.weight"])
    except KeyError as key:
        raise ValueError(f"{path} lacks {key}") from None
    unit = overrides.get("ch", math.gcd(*widths))
    fields = {
        "codebook_size": len(weights[_VQ_KEY]),
        "codebook_embed_dim": weights[_VQ_KEY].shape[1],
        "z_channels": z_channels,
        "ch": unit,
        "decoder_ch_mult": [width // unit for width in reversed(widths)],
        "num_res_blocks": _count(weights, f"{levels}.0.res") - 1,
    }
    return weights, fields | overrides


def build(model_class: Any, fields: dict[str, Any], weights: Weights, path: str | PathLike) -> Any:
    if unknown := [name for name in fields if not hasattr(model_class.config_class, name)]:
        raise TypeError(f"{unknown[0]} is not a field of {model_class.config_class.__name__}")
    with torch.device("meta"):
        model = model_class(model_class.config_class(**fields))
    wanted = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    found = {key: list(tensor.shape) for key, tensor in weights.items()}
    for key in wanted | found:
        if wanted.get(key) != found.get(key):
            raise ValueError(
                f"{path}: {key} is {found.get(key, 'absent')}, but should be"
                f" {wanted.get(key, 'absent')}"
            )
    model.load_state_dict(weights, assign=True)
    return model.eval()


def _read(path: str | PathLike, telltale: str) -> tuple[Weights, Any]:
    """The state dict, and the training script's arguments if they were saved."""
    with open(path, "rb") as file, torch.serialization.safe_globals([argparse.Namespace]):
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise ValueError(f"{path} is not a checkpoint of plain tensors") from error
        except (RuntimeError, EOFError, OSError, LookupError) as error:
            raise ValueError(f"{path} is truncated or damaged") from error
    saved = saved if isinstance(saved, dict) else {}
    weights = next((saved[key] for key in ("model", "module", "state_dict") if key in saved), saved)
    if isinstance(weights, dict) and telltale in weights:
        return dict(weights), saved.get("args")
    kinds = {_GPT_KEY: "a LlamaGen GPT", _VQ_KEY: "a LlamaGen image tokenizer (VQ)"}
    other = [kind for key, kind in kinds.items() if isinstance(weights, dict) and key in weights]
    raise ValueError(f"{path} is {f'{other[0]}, ' if other else ''}not {kinds[telltale]}")


def _count(weights: Weights, prefix: str) -> int:
    numbers = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", key) for key in weights)
    return max((int(match[1]) + 1 for match in numbers if match), default=0)


def _side(path: str | PathLike, image_size: int | None, training_args: Any) -> int:
    """Codes along an image's side."""
    named = set(re.findall(r"(?<![^\W_])(256|384|512)(?![^\W_])", Path(path).stem))
    size = image_size or getattr(training_args, "image_size", None)
    if size is None and len(named) != 1:
        raise ValueError(
            f"the image size cannot be told from {path}, so pass image_size or block_size"
        )
    size = int(size or named.pop())
    scale = getattr(training_args, "downsample_size", PIXELS_PER_CODE)
    if size < scale or size % scale:
        raise ValueError(f"image_size is {size}, which is not a multiple of {scale}")
    return size // scale
