"""What comes before LlamaGen's codes.

Both embedders return embeddings [rows, positions, dim] and their mask [rows, positions]. If
`guided`, the rows are the given conditions and then as many null ones.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ClassEmbedder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.classes = config.num_classes
        self.has_null = config.class_dropout_prob > 0
        self.embedding_table = nn.Embedding(self.classes + self.has_null, config.dim)

    def forward(
        self, class_ids: Any, captions: Tensor | None, mask: Tensor | None, guided: bool
    ) -> tuple[Tensor, Tensor]:
        if class_ids is None or captions is not None or mask is not None:
            raise ValueError("this model is conditioned on a class: give class_ids, not captions")
        ids = torch.as_tensor(class_ids, device=self.embedding_table.weight.device)
        if ids.ndim != 1 or not len(ids) or ids.is_floating_point():
            raise ValueError("class_ids must be a list of whole numbers, one per image")
        ids = ids.long()
        if len(outside := ids[(ids < 0) | (ids >= self.classes)]):
            raise ValueError(f"class id {int(outside[0])} is not from 0 to {self.classes - 1}")
        if guided:
            if not self.has_null:
                raise ValueError("cfg_scale needs a null class, but class_dropout_prob is 0")
            ids = torch.cat([ids, torch.full_like(ids, self.classes)])
        return self.embedding_table(ids[:, None]), torch.ones_like(ids[:, None], dtype=torch.bool)


class CaptionEmbedder(nn.Module):
    uncond_embedding: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        caption_dim = config.caption_dim
        dim = config.dim
        self.cap_proj = nn.ModuleDict(
            {"fc1": nn.Linear(caption_dim, dim, bias=False), "fc2": nn.Linear(dim, dim, bias=False)}
        )
        null = torch.randn(config.cls_token_num, caption_dim) / caption_dim**0.5
        self.register_buffer("uncond_embedding", null)

    def forward(
        self, class_ids: Any, captions: Tensor | None, mask: Tensor | None, guided: bool
    ) -> tuple[Tensor, Tensor]:
        null = self.uncond_embedding
        positions, caption_dim = null.shape
        if captions is None or class_ids is not None:
            raise ValueError(
                "this model is conditioned on text: give caption_embeds, not class_ids"
            )
        if (
            captions.shape[2:] != (caption_dim,)
            or not captions.numel()
            or captions.shape[1] > positions
        ):
            raise ValueError(
                f"caption_embeds is {list(captions.shape)}, but this model takes"
                f" [batch, at most {positions} tokens, caption_dim = {caption_dim}]"
            )
        mask = captions.new_ones(captions.shape[:2]) if mask is None else mask
        if mask.shape != captions.shape[:2]:
            raise ValueError(f"caption_mask is {list(mask.shape)}, not {list(captions.shape[:2])}")

        # Whichever side was padded, the real tokens go to the right end.
        missing = positions - captions.shape[1]
        mask, order = F.pad((mask != 0).to(null), (missing, 0)).sort(dim=1, stable=True)
        captions = F.pad(captions.to(null), (0, 0, missing, 0)).take_along_dim(order[..., None], 1)
        mask = mask.bool()
        captions = captions.masked_fill(~mask[..., None], 0)
        if guided:
            captions = torch.cat([captions, null.expand_as(captions)])
            mask = mask.repeat(2, 1)
        inner = F.gelu(self.cap_proj["fc1"](captions), approximate="tanh")
        return self.cap_proj["fc2"](inner), mask
