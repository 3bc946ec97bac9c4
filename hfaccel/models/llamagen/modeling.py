"""LlamaGen's GPT: Llama layers over image codes, after a class or a caption.

Modules have the original checkpoints' names. It is for inference, so there is no dropout.
"""

import math
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hfaccel.models.llamagen import checkpoints
from hfaccel.models.llamagen.conditioning import CaptionEmbedder, ClassEmbedder


class LlamaGenConfig(PreTrainedConfig):
    """LlamaGen's settings, under the authors' names. Their `model_type` is `gpt_type` here."""

    model_type = "llamagen"
    attribute_map = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "num_key_value_heads": "n_kv_head",
    }

    gpt_type: str = "c2i"
    dim: int = 4096
    n_layer: int = 32
    n_head: int = 32
    n_kv_head: int | None = None
    multiple_of: int = 256
    ffn_dim_multiplier: float | None = None
    rope_base: float = 10000
    norm_eps: float = 1e-5
    initializer_range: float = 0.02
    vocab_size: int = 16384
    num_classes: int = 1000
    class_dropout_prob: float = 0.1  # Above 0, there is a null class to guide by.
    caption_dim: int = 2048
    cls_token_num: int | None = None  # The condition's positions: 1 for a class, else 120.
    block_size: int = 256  # Codes per image.

    def __post_init__(self, **kwargs: Any) -> None:
        self.cls_token_num = self.cls_token_num or (120 if self.gpt_type == "t2i" else 1)
        super().__post_init__(**kwargs)

    def check_fields(self) -> None:
        if self.gpt_type not in ("c2i", "t2i"):
            raise ValueError(f"gpt_type is {self.gpt_type!r}, not 'c2i' or 't2i'")
        if self.block_size < 1 or math.isqrt(self.block_size) ** 2 != self.block_size:
            raise ValueError(f"block_size is {self.block_size}, which is not a square")
        if self.dim % (4 * self.n_head):
            raise ValueError(f"n_head is {self.n_head}, but dim / n_head must be a multiple of 4")

    @property
    def feed_forward_width(self) -> int:
        width = int(8 * self.dim // 3 * (self.ffn_dim_multiplier or 1))
        return -(-width // self.multiple_of) * self.multiple_of


class Sampling(NamedTuple):
    """The settings of one `generate()` call."""

    cfg_scale: float
    guided_codes: int  # How many of the first codes are guided.
    do_sample: bool
    processors: list[Any]
    on_code: Callable[[], Any] | None

    def mix(self, logits: Tensor, index: int) -> Tensor:
        """Apply guidance, where the second half of `logits` is the null branch."""
        if not self.guided_codes:
            return logits.float()
        conditioned, null = logits.float().chunk(2)
        if index >= self.guided_codes:
            return conditioned
        return null + self.cfg_scale * (conditioned - null)

    def for_both_branches(self, codes: Tensor) -> Tensor:
        return codes.repeat(2) if self.guided_codes else codes


class LlamaGenRotaryEmbedding(nn.Module):
    """2-D RoPE in fp32: half the channel pairs turn with the row, and half with the column."""

    rope_type = "default"

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        size = config.dim // config.n_head
        side = math.isqrt(config.block_size)
        inv_freq = config.rope_base ** (-torch.arange(0, size, 4, device=x.device).float() / size)
        code = position_ids[..., None] - config.cls_token_num
        angles = torch.cat([code // side * inv_freq, code % side * inv_freq], -1)
        angles = angles.repeat_interleave(2, -1)
        # At the condition both are 0, so its queries and keys vanish.
        return angles.cos() * (code >= 0), angles.sin() * (code >= 0)


class LlamaGenAttention(nn.Module):
    def __init__(self, config: LlamaGenConfig, layer_idx: int) -> None:
        super().__init__()
        self.layer_idx = layer_idx
        self.head_dim = config.dim // config.n_head
        kv_size = (config.n_kv_head or config.n_head) * self.head_dim
        self.widths = (config.dim, kv_size, kv_size)
        self.wqkv = nn.Linear(config.dim, sum(self.widths), bias=False)
        self.wo = nn.Linear(config.dim, config.dim, bias=False)

    def forward(self, x: Tensor, cos_sin: Sequence[Tensor], visible: Tensor, cache: Any) -> Tensor:
        query, key, value = (
            part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for part in self.wqkv(x).split(self.widths, -1)
        )

        def rotate(heads: Tensor) -> Tensor:
            partners = torch.stack([-heads[..., 1::2], heads[..., ::2]], -1).flatten(-2)
            return (heads * cos_sin[0] + partners * cos_sin[1]).to(heads.dtype)

        key, value = cache.update(rotate(key), value, self.layer_idx)
        attended = F.scaled_dot_product_attention(
            rotate(query), key, value, visible, enable_gqa=True
        )
        return self.wo(attended.transpose(1, 2).flatten(2))


class LlamaGenMLP(nn.Module):
    def __init__(self, config: LlamaGenConfig) -> None:
        super().__init__()
        self.w1 = nn.Linear(config.dim, config.feed_forward_width, bias=False)  # Gate.
        self.w3 = nn.Linear(config.dim, config.feed_forward_width, bias=False)  # Up.
        self.w2 = nn.Linear(config.feed_forward_width, config.dim, bias=False)  # Down.
        self.act_fn = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(self.act_fn(self.w1(x)) * self.w3(x))


class LlamaGenDecoderLayer(nn.Module):
    def __init__(self, config: LlamaGenConfig, layer_idx: int) -> None:
        super().__init__()
        self.attention = LlamaGenAttention(config, layer_idx)
        self.feed_forward = LlamaGenMLP(config)
        self.attention_norm = LlamaRMSNorm(config.dim, config.norm_eps)
        self.ffn_norm = LlamaRMSNorm(config.dim, config.norm_eps)

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        x = x + self.attention(self.attention_norm(x), *context)
        return x + self.feed_forward(self.ffn_norm(x))


class LlamaGenForImageGeneration(PreTrainedModel):
    config_class = LlamaGenConfig
    main_input_name = "codes"
    _no_split_modules = ["LlamaGenDecoderLayer"]
    _keys_to_ignore_on_load_unexpected = ["freqs_cis"]
    _supports_sdpa = True

    def __init__(self, config: LlamaGenConfig) -> None:
        config.check_fields()
        super().__init__(config)
        self.cls_embedding = (ClassEmbedder if config.gpt_type == "c2i" else CaptionEmbedder)(
            config
        )
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(LlamaGenDecoderLayer(config, i) for i in range(config.n_layer))
        self.norm = LlamaRMSNorm(config.dim, config.norm_eps)
        self.output = nn.Linear(config.dim, config.vocab_size, bias=False)
        self.rotary_emb = LlamaGenRotaryEmbedding(config)
        self.post_init()

    @classmethod
    def from_original(cls, path: str | PathLike, **config_overrides: Any) -> Self:
        """Load one of the authors' .pt files. `image_size` may stand in for `block_size`."""
        weights, fields = checkpoints.read_gpt(path, config_overrides)
        return checkpoints.build(cls, fields, weights, path)

    @classmethod
    def can_generate(cls) -> bool:
        return False  # Not with transformers' loop, so it has no generation config.

    def get_input_embeddings(self) -> nn.Module:
        return self.tok_embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self.output

    def forward(
        self,
        codes: Tensor,
        class_ids: Any = None,
        caption_embeds: Tensor | None = None,
        caption_mask: Tensor | None = None,
    ) -> CausalLMOutput:
        """Compute logits [batch, codes, vocab], whose entry n predicts code n."""
        condition, mask = self.cls_embedding(class_ids, caption_embeds, caption_mask, guided=False)
        embedded = torch.cat([condition, self.tok_embeddings(codes[:, :-1])], 1)
        return CausalLMOutput(logits=self._logits(embedded, mask, DynamicCache(), codes.shape[1]))

    @torch.no_grad()
    def generate(
        self,
        class_ids: Any = None,
        *,
        caption_embeds: Tensor | None = None,
        caption_mask: Tensor | None = None,
        cfg_scale: float = 1.0,
        cfg_interval: int = -1,
        do_sample: bool = True,
        temperature: float = 1.0,
        top_k: int | None = 0,
        top_p: float = 1.0,
        on_code: Callable[[], Any] | None = None,
    ) -> Tensor:
        """Generate an image's codes for each class or caption: [batch, block_size].

        A `cfg_scale` above 1 guides every code, or with `cfg_interval` k >= 0 the first k + 2.
        `on_code` is called after each step.
        """
        processors = []
        if do_sample:
            processors.append(transformers.TemperatureLogitsWarper(max(float(temperature), 1e-5)))
            if top_k:
                processors.append(transformers.TopKLogitsWarper(top_k))
            if top_p != 1:
                processors.append(transformers.TopPLogitsWarper(top_p))
        guided_codes = self.config.block_size if cfg_interval < 0 else cfg_interval + 2
        guided = cfg_scale > 1
        condition, mask = self.cls_embedding(class_ids, caption_embeds, caption_mask, guided)
        sampling = Sampling(cfg_scale, guided_codes * guided, do_sample, processors, on_code)
        return self._sample_codes(condition, mask, sampling)

    def _sample_codes(
        self,
        condition: Tensor,
        mask: Tensor,
        sampling: Sampling,
        cache: Any = None,
        earlier_codes: Tensor | None = None,
    ) -> Tensor:
        """Generate codes, or go on after `earlier_codes`, all but the last of which are cached.

        `condition` is then the embedding of that last one.
        """
        cache = DynamicCache() if cache is None else cache
        embedded = condition
        codes = []
        if earlier_codes is not None:
            codes = list(earlier_codes.T)
        for index in range(len(codes), self.config.block_size):
            scores = sampling.mix(self._logits(embedded, mask, cache, 1)[:, 0], index)
            for processor in sampling.processors:
                scores = processor(None, scores)
            drawn = scores.softmax(-1).multinomial(1)[:, 0] if sampling.do_sample else None
            codes.append(scores.argmax(-1) if drawn is None else drawn)
            embedded = self.tok_embeddings(sampling.for_both_branches(codes[-1])[:, None])
            if sampling.on_code:
                sampling.on_code()
        return torch.stack(codes, 1)

    def _logits(self, x: Tensor, condition_mask: Tensor, cache: Any, kept: int) -> Tensor:
        past = cache.get_seq_length()
        key = torch.arange(past + x.shape[1], device=x.device)
        query = key[past:, None]
        real = F.pad(condition_mask, (0, len(key) - condition_mask.shape[1]), value=True)
        # Padding is hidden from all but itself, and does not shift positions.
        visible = (key <= query) & real[:, None, None] | (key == query)
        cos_sin = self.rotary_emb(x, key[past:])
        for layer in self.layers:
            x = layer(x, cos_sin, visible, cache)
        return self.output(self.norm(x[:, -kept:]))
