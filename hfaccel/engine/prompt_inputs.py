"""Packs a pass's prompt tokens, of which some may have been given as embeddings."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.runner import Batch
from hfaccel.engine.sequence import Embedded
from hfaccel.executors.base import Executor
from hfaccel.kernels.runtime import upload


class PromptInputs(NamedTuple):
    tokens: Tensor  # Ids, or else embeddings that may be overwritten.
    positions: np.ndarray  # [tokens], or [3, tokens] for multimodal RoPE.
    deep_features: Tensor | None = None  # See `BatchInfo`.
    lookaheads: np.ndarray | None = None  # See `Embedded`.


def prompt_inputs(
    batch: Batch, positions: np.ndarray, decoded: Tensor | None, executor: Executor
) -> PromptInputs:
    """The `decoded` ids come first, and `positions` include theirs."""
    device = executor.device
    pairs = zip(batch.sequences, batch.query_lens.tolist(), strict=True)
    own_ids = np.concatenate([x.ids[x.seq_len : x.seq_len + count] for x, count in pairs])
    parts = list(_embedded_parts(batch, len(positions) - len(own_ids)))
    ids = upload(own_ids.clip(0) if parts else own_ids, device)
    ids = ids if decoded is None else torch.cat([decoded, ids])
    if not parts:
        return PromptInputs(ids, positions)

    places = upload(np.concatenate([x.tokens for x in parts]), device)
    embeds = torch.cat([x.embeds for x in parts])
    if len(embeds) < len(ids):
        embeds = executor.embed(ids[None])[0].index_copy_(0, places, embeds)
    if any(x.axes is not None for x in parts):
        positions = np.tile(positions, (3, 1))
    deep_features = None
    lookaheads = np.zeros((len(ids), len(executor.cache_groups)), np.int64)
    for part in parts:
        if part.lookaheads is not None:
            lookaheads[part.tokens] = part.lookaheads
        if part.axes is not None:
            positions[:, part.tokens] = part.axes.T
        if (features := part.deep_features) is not None:
            if deep_features is None:
                deep_features = features.new_zeros(len(ids), *features.shape[1:])
            deep_features.index_copy_(0, upload(part.tokens, device), features)
    return PromptInputs(embeds, positions, deep_features, lookaheads if lookaheads.any() else None)


def _embedded_parts(batch: Batch, begin: int) -> Iterator[Embedded]:
    """Yield those of each chunk, with their places in the pass."""
    for sequence, count in zip(batch.sequences, batch.query_lens.tolist(), strict=True):
        if sequence.embedded:
            part = sequence.embedded.between(sequence.seq_len, sequence.seq_len + count)
            if len(part.tokens):
                yield part.moved(begin - sequence.seq_len)
        begin += count
