"""Reads the scales of an FP8 KV cache from a JSON file or a checkpoint folder."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hfaccel.quantization.weight_files import check_downloaded, read_tensors, weight_files

LayerScales = tuple[tuple[float, float], ...]  # For keys and for values.

# For keys and for values, in order of preference. The second is NVIDIA ModelOpt's.
_SPELLINGS = tuple(
    (f"{x}_scale", f"{x}_proj.{x}_scale", f"{x}_proj.output_scale", "kv_scale") for x in "kv"
)
_NAMES = "|".join(re.escape(name) for names in _SPELLINGS for name in names)
_KEY = re.compile(rf"(?:^|\.)layers\.(\d+)\.self_attn\.({_NAMES})$")
_FP32 = torch.finfo(torch.float32)


class KVScales(NamedTuple):
    path: Path
    by_rank: tuple[LayerScales, ...]
    lists_ranks: bool  # Otherwise its one entry serves every rank.

    def for_rank(self, rank: int, ranks: int) -> LayerScales:
        if self.lists_ranks and len(self.by_rank) != ranks:
            raise ValueError(
                f"{self.path} lists {len(self.by_rank)} tensor-parallel rank(s), and the model"
                f" has {ranks}"
            )
        return self.by_rank[rank if self.lists_ranks else 0]


def read_kv_scales(source: str | os.PathLike[str], config: Any) -> KVScales:
    path = Path(source).expanduser()
    layers = config.get_text_config().num_hidden_layers
    try:
        if path.is_dir():
            return KVScales(path, (_from_checkpoint(path, layers),), False)
        return KVScales(path, _from_json(_read_json(path), config), True)
    except ValueError as error:
        raise ValueError(f"cannot take KV scales from {path}: {error}") from None


def _read_json(path: Path) -> Any:
    data = path.read_bytes()
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        check_downloaded(path)
        raise ValueError(f"it is neither a checkpoint folder nor valid JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for name, value in pairs:
        if table.setdefault(name, value) is not value and table[name] != value:
            raise ValueError(f"{name!r} is listed twice, with different values")
    return table


def _from_json(document: Any, config: Any) -> tuple[LayerScales, ...]:
    section = _table(_table(document, "the file").get("kv_cache"), "kv_cache")
    ranks = _table(section.get("scaling_factor"), "scaling_factor")
    if section.get("dtype", "float8_e4m3fn") != "float8_e4m3fn":
        raise ValueError(f"its dtype is {section['dtype']!r}, not 'float8_e4m3fn'")
    if document.get("model_type") not in (None, config.model_type):
        raise ValueError(f"its model_type is {document['model_type']!r}, not {config.model_type!r}")
    result = []
    for rank in range(max(len(ranks), 1)):
        listed = _table(ranks.get(str(rank)), f"rank {rank}")
        layers = range(config.get_text_config().num_hidden_layers)
        scales = [_scale(listed.get(str(x)), f"layer {x} of rank {rank}") for x in layers]
        if len(listed) > len(layers):
            raise ValueError(f"rank {rank} lists {len(listed)} layers; the model has {len(layers)}")
        result.append(tuple((scale, scale) for scale in scales))
    return tuple(result)


def _from_checkpoint(folder: Path, layers: int) -> LayerScales:
    tensors: dict[str, torch.Tensor] = {}
    if not (files := weight_files(folder)):
        raise ValueError("it has no .safetensors or pytorch_model.bin file")
    for file in files:
        tensors |= read_tensors(file, _KEY.search)
    found = {
        (int(match[1]), match[2]): tensor.item() if tensor.numel() == 1 else tensor.shape
        for key, tensor in tensors.items()
        if (match := _KEY.search(key))
    }

    def scale(layer: int, names: tuple[str, ...]) -> float:
        value = next((found[layer, name] for name in names if (layer, name) in found), None)
        return _scale(value, f"layer {layer} ({names[0]})")

    return tuple((scale(x, _SPELLINGS[0]), scale(x, _SPELLINGS[1])) for x in range(layers))


def _table(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is {'missing' if value is None else 'not a JSON object'}")
    return value


def _scale(value: Any, name: str) -> float:
    if value is None:
        raise ValueError(f"the scale of {name} is missing")
    if type(value) not in (int, float) or not _FP32.tiny <= value <= _FP32.max:
        raise ValueError(f"the scale of {name} is {value!r}, not a positive finite number")
    return float(value)
