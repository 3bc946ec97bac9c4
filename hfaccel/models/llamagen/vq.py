"""LlamaGen's image tokenizer, from codes to pixels. Modules have the original names."""

import math
from os import PathLike
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hfaccel.models.llamagen import checkpoints


class LlamaGenVQConfig(PreTrainedConfig):
    model_type = "llamagen_vq"

    codebook_size: int = 16384
    codebook_embed_dim: int = 8
    codebook_l2_norm: bool = True
    z_channels: int = 256
    decoder_ch_mult: list[int] | tuple[int, ...] = (1, 1, 2, 2, 4)
    ch: int = 128
    num_res_blocks: int = 2


def _conv(in_channels: int, out_channels: int, size: int = 3) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, size, padding=size // 2)


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-6)


class Residual(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.norm1 = _norm(in_channels)
        self.conv1 = _conv(in_channels, out_channels)
        self.norm2 = _norm(out_channels)
        self.conv2 = _conv(out_channels, out_channels)
        self.nin_shortcut = (
            nn.Identity() if in_channels == out_channels else _conv(in_channels, out_channels, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        inner = self.conv1(F.silu(self.norm1(x)))
        return self.nin_shortcut(x) + self.conv2(F.silu(self.norm2(inner)))


class PixelAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = _norm(channels)
        self.q, self.k, self.v, self.proj_out = (_conv(channels, channels, 1) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        query, key, value = (part(normed).flatten(2).mT for part in (self.q, self.k, self.v))
        return x + self.proj_out(F.scaled_dot_product_attention(query, key, value).mT.reshape_as(x))


class Level(nn.Module):
    """The blocks at one resolution."""

    def __init__(
        self, in_channels: int, channels: int, blocks: int, attends: bool, grows: bool
    ) -> None:
        super().__init__()
        self.res = nn.ModuleList(
            Residual(channels if i else in_channels, channels) for i in range(blocks)
        )
        self.attn = nn.ModuleList(
            PixelAttention(channels) if attends else nn.Identity() for _ in range(blocks)
        )
        self.upsample = nn.ModuleDict({"conv": _conv(channels, channels)}) if grows else None

    def forward(self, x: Tensor) -> Tensor:
        for residual, attention in zip(self.res, self.attn, strict=True):
            x = attention(residual(x))
        return self.upsample["conv"](F.interpolate(x, scale_factor=2)) if self.upsample else x


class PixelDecoder(nn.Module):
    def __init__(self, config: LlamaGenVQConfig) -> None:
        super().__init__()
        level_channels = [config.ch * multiple for multiple in reversed(config.decoder_ch_mult)]
        first = level_channels[0]
        last = level_channels[-1]
        blocks = config.num_res_blocks + 1
        self.conv_in = _conv(config.z_channels, first)
        self.mid = nn.Sequential(
            Residual(first, first), PixelAttention(first), Residual(first, first)
        )
        self.conv_blocks = nn.Sequential()
        for i, channels in enumerate(level_channels):
            grows = i < len(level_channels) - 1
            self.conv_blocks.append(
                Level(level_channels[max(i - 1, 0)], channels, blocks, i == 0, grows)
            )
        self.norm_out = _norm(last)
        self.conv_out = _conv(last, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv_out(F.silu(self.norm_out(self.conv_blocks(self.mid(self.conv_in(x))))))


class LlamaGenVQModel(PreTrainedModel):
    config_class = LlamaGenVQConfig
    main_input_name = "codes"
    _no_split_modules = ["Residual", "PixelAttention"]
    _keys_to_ignore_on_load_unexpected = [checkpoints.ENCODER_KEYS]

    def __init__(self, config: LlamaGenVQConfig) -> None:
        super().__init__(config)
        codebook = nn.Embedding(config.codebook_size, config.codebook_embed_dim)
        self.quantize = nn.ModuleDict({"embedding": codebook})
        self.post_quant_conv = _conv(config.codebook_embed_dim, config.z_channels, 1)
        self.decoder = PixelDecoder(config)
        self.post_init()

    @classmethod
    def from_original(cls, path: str | PathLike, **config_overrides: Any) -> Self:
        """Load one of the authors' .pt files, leaving its encoder out."""
        weights, fields = checkpoints.read_vq(path, config_overrides)
        return checkpoints.build(cls, fields, weights, path)

    def forward(self, codes: Tensor) -> Tensor:
        side = math.isqrt(codes.shape[-1])
        size = self.config.codebook_size
        if codes.ndim != 2 or side**2 != codes.shape[1]:
            raise ValueError(f"codes is {list(codes.shape)}, not [batch, a square number]")
        if ((codes < 0) | (codes >= size)).any():
            raise ValueError(f"a code is outside this tokenizer's codebook of {size}")
        vectors = self.quantize["embedding"](codes.to(self.device))
        if self.config.codebook_l2_norm:
            vectors = F.normalize(vectors, dim=-1)
        return self.decoder(self.post_quant_conv(vectors.mT.unflatten(2, (side, side))))

    @torch.no_grad()
    def decode(self, codes: Tensor) -> Tensor:
        """Turn codes in raster order into pixels [batch, 3, height, width], about -1 to 1."""
        return self(codes)

    @staticmethod
    def to_bytes(pixels: Tensor) -> Tensor:
        """Convert pixels to bytes, [batch, height, width, 3] on the CPU, for image libraries."""
        return (127.5 * pixels.float() + 128).clamp(0, 255).byte().permute(0, 2, 3, 1).cpu()
