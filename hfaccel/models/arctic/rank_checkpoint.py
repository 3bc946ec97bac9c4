"""Joins an Arctic checkpoint that was split over ranks and quantised in DeepSpeed's layout.

The experts' codes and scales are kept bit for bit. The few other quantised weights are decoded.
"""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from hfaccel.kernels.gemm.deepspeed_fp import SCALE_BYTES, decode_reference, encode, regroup
from hfaccel.quantization.deepspeed import DeepSpeedFPConfig

_FILE = re.compile(r"model-rank-(\d+)-part-(\d+)\.safetensors")
_SETTINGS = ("quant_config.json", "quantize_config.json")


def rank_files(folder: Path) -> list[Path]:
    return sorted(x for x in folder.glob("model-rank-*") if _FILE.fullmatch(x.name))


class RankCheckpoint:
    def __init__(self, folder: Path, config: Any) -> None:
        self.config = config
        self.format = _read_format(folder)
        by_rank: dict[int, dict[str, Tensor]] = {}
        for file in rank_files(folder):
            try:
                by_rank.setdefault(int(file.name.split("-")[2]), {}).update(load_file(file))
            except SafetensorError as error:
                raise ValueError(f"cannot read {file}: {error}") from error
        # A missing last rank shows only in the size of the others' slices.
        whole = config.hidden_size * config.num_attention_heads * config.head_dim
        slices = [x for own in by_rank.values() for k, x in own.items() if ".o_proj." in k]
        count = max(max(by_rank) + 1, whole // self._count(slices[0]) if slices else 1)
        self.keys = sorted(set().union(*by_rank.values()))
        for rank in range(count):
            if rank not in by_rank:
                raise ValueError(f"{folder} lacks the shard of rank {rank} of {count}")
            if lacking := [key for key in self.keys if key not in by_rank[rank]]:
                raise ValueError(f"{folder} lacks a shard of rank {rank}: it has no {lacking[0]}")
        self.ranks = [by_rank[rank] for rank in range(count)]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the joined weights, under the published model's keys."""
        result: dict[str, Tensor] = {}
        for key in self.keys:
            try:
                result.update(self._joined(key, [own.pop(key) for own in self.ranks]))
            except RuntimeError as error:
                raise ValueError(f"{key} does not fit the config's sizes: {error}") from error
        return result

    def _joined(self, key: str, slices: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        config = self.config
        hidden_size = self.config.hidden_size
        path, _, name = key.removesuffix(".weight").rpartition(".")
        if name in ("ws", "w2s"):
            yield from self._experts(path, name, slices)
        elif name in ("o_proj", "w2"):
            yield key, torch.cat([self._values(x).view(hidden_size, -1) for x in slices], 1)
        elif name in ("embed_tokens", "lm_head"):  # Padded, to a multiple of 64 rows.
            yield key, torch.cat(self._rows(slices))[: config.vocab_size]
        elif name == "w13":
            halves = zip(*(x.chunk(2) for x in self._rows(slices)), strict=True)
            for own, parts in zip(("w1", "w3"), halves, strict=True):
                yield f"{path}.{own}.weight", torch.cat(parts)
        elif name == "qkv_proj":
            ranks = len(slices)
            num_kv_heads = config.num_key_value_heads
            heads = (config.num_attention_heads // ranks, *[max(num_kv_heads // ranks, 1)] * 2)
            sizes = [count * config.head_dim for count in heads]
            thirds = zip(*(x.split(sizes) for x in self._rows(slices)), strict=True)
            for own, parts in zip("qkv", thirds, strict=True):
                copies = 1 if own == "q" else max(ranks // num_kv_heads, 1)
                yield f"{path}.{own}_proj.weight", torch.cat(parts[::copies])
        else:  # Norms and routers are whole on every rank.
            yield key, self._rows(slices[:1])[0] if name == "gate" else self._values(slices[0])

    def _experts(self, path: str, name: str, slices: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        config = self.config
        bits = self.format.bits
        intermediate_size = config.intermediate_size // len(slices)
        hidden_size = config.hidden_size
        # A rank's values run on unbroken in the whole matrix for this long. Smaller groups, with
        # their scale repeated, can be put in the whole matrix's order.
        roles, runs, run = (
            (("w1", "w3"), 1, intermediate_size * hidden_size)
            if name == "ws"
            else (("w2",), hidden_size, intermediate_size)
        )
        size = self.format.fitting_size(run)
        shape = (config.num_local_experts, len(roles), runs, run // size)
        pieces = [regroup(self._groups(x), bits, size) for x in slices]
        joined = torch.cat([x.view(*shape, x.shape[1]) for x in pieces], 3).flatten(2, 3)
        for expert, matrices in enumerate(joined):
            for role, groups in zip(roles, matrices, strict=True):
                yield f"{path}.experts.{expert}.{role}.weight", groups.clone()

    def _rows(self, slices: list[Tensor]) -> list[Tensor]:
        return [self._values(x).view(-1, self.config.hidden_size) for x in slices]

    def _values(self, stored: Tensor) -> Tensor:
        if stored.is_floating_point():
            return stored
        return decode_reference(self._groups(stored), self.format.bits).flatten()

    def _groups(self, stored: Tensor) -> Tensor:
        bits = self.format.bits
        size = self.format.group_size
        if stored.is_floating_point():
            return encode(stored.view(-1, size), bits)
        if stored.shape[-1] != size * bits // 8 + SCALE_BYTES:
            raise ValueError(
                f"groups of {stored.shape[-1]} bytes do not fit bits={bits}, group_size={size}"
            )
        return stored.view(torch.uint8).view(-1, stored.shape[-1])

    def _count(self, stored: Tensor) -> int:
        if stored.is_floating_point():
            return stored.numel()
        return math.prod(stored.shape[:-1]) * self.format.group_size


def _read_format(folder: Path) -> DeepSpeedFPConfig:
    file = next((folder / name for name in _SETTINGS if (folder / name).is_file()), None)
    if file is None:
        raise ValueError(f"{folder} has neither {' nor '.join(_SETTINGS)}")
    try:
        settings = json.loads(file.read_bytes())
        return DeepSpeedFPConfig(settings["bits"], settings["group_size"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} gives no usable bits and group_size: {error}") from error
