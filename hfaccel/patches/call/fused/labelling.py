"""Gives ids to tokens that are not text, so that they can be compared and cached as text is.

Such an id is a hash of all that the decoder reads of the token, and is below `UNKNOWN_ID`.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from hfaccel.engine.sequence import UNKNOWN_ID, Embedded
from hfaccel.executors.base import Executor
from hfaccel.kernels.runtime import upload
from hfaccel.patches.call.fused.merging import MergedPrompt

MAX_VALUES = 1 << 23  # At a time, which bounds the temporary tensors.


class Labelled(NamedTuple):
    ids: np.ndarray  # [rows, columns]
    embedded: list[Embedded | None]  # Per row. Its tokens count from the row's first unmasked one.


def labelled(
    prompt: MergedPrompt, mask: np.ndarray, axes: np.ndarray | None, executor: Executor
) -> Labelled:
    """`axes` [3, rows, columns] are multimodal RoPE's positions, if they differ anywhere."""
    ids = np.full(mask.shape, UNKNOWN_ID) if prompt.ids is None else _host(prompt.ids)
    is_own = mask & ~_is_text(prompt, ids, axes, executor)
    lookaheads = prompt.lookaheads
    if lookaheads is not None:
        is_own |= lookaheads.any(2)
    places = np.flatnonzero(is_own)
    embeds = _rows_of(prompt.embeds.flatten(0, 1), places).to(executor.device)
    deep_features = _deep_features(prompt, places, embeds)
    own_axes = None if axes is None else axes[:, is_own].T
    parts = [embeds, deep_features, None if own_axes is None else upload(own_axes, embeds.device)]
    ids[is_own] = _hashes([x for x in parts if x is not None])
    if lookaheads is not None:
        _mix_runs(ids, lookaheads)

    rows: list[Embedded | None] = []
    end = 0
    for row, (own, shown) in enumerate(zip(is_own, mask, strict=True)):
        tokens = np.flatnonzero(own[shown])
        span = slice(end, end := end + len(tokens))
        features = None if deep_features is None else deep_features[span]
        positions = None if own_axes is None else own_axes[span]
        ahead = None if lookaheads is None else lookaheads[row, own]
        embedded = Embedded(tokens, embeds[span], positions, features, ahead)
        rows.append(embedded if len(tokens) else None)
    return Labelled(ids, rows)


def _mix_runs(ids: np.ndarray, lookaheads: np.ndarray) -> None:
    """Make the id of a token that attends both ways depend on all that it sees."""
    most = lookaheads.max(2)
    is_first = (most > 0) & (np.pad(most, ((0, 0), (1, 0)))[:, :-1] == 0)
    for row, first in np.argwhere(is_first).tolist():
        last = first + most[row, first]
        seen = (ids[row, first : last + 1], lookaheads[row, first : last + 1])
        digest = xxhash.xxh3_64_intdigest(b"".join(x.tobytes() for x in seen)) >> 1
        ids[row, first:last] = np.minimum(ids[row, first:last] ^ digest, UNKNOWN_ID - 1)


def _is_text(
    prompt: MergedPrompt, ids: np.ndarray, axes: np.ndarray | None, executor: Executor
) -> np.ndarray:
    """Find the tokens for which the decoder reads nothing but their ids' own embeddings."""
    if prompt.ids is None or not executor.embedding_is_lookup:
        return np.zeros(ids.shape, bool)
    known_ids = ids.clip(0, executor.vocab_size - 1)
    count = max(MAX_VALUES // prompt.embeds.shape[2], 1)
    given = prompt.embeds.flatten(0, 1).split(count)
    pairs = zip(upload(known_ids.ravel(), executor.device).split(count), given, strict=True)
    is_same = [(executor.embed(x[None])[0] == embeds.to(x.device)).all(1) for x, embeds in pairs]
    is_text = torch.cat(is_same).cpu().numpy().reshape(ids.shape) & (known_ids == ids)
    if axes is not None:
        is_text &= (axes == axes[0]).all(0)
    if prompt.is_visual is not None:
        is_text &= ~prompt.is_visual.cpu().numpy()
    return is_text


def _deep_features(prompt: MergedPrompt, places: np.ndarray, like: Tensor) -> Tensor | None:
    """Return [places, layers, hidden_size], with zeros for any token that is not visual."""
    if prompt.is_visual is None or not prompt.deep_features:
        return None
    is_visual = prompt.is_visual.cpu().numpy().ravel()
    sources = (is_visual.cumsum() - 1)[places[is_visual[places]]]
    targets = upload(np.flatnonzero(is_visual[places]), like.device)
    features = like.new_zeros(len(places), len(prompt.deep_features), like.shape[1])
    for layer, given in enumerate(prompt.deep_features):
        features[:, layer].index_copy_(0, targets, _rows_of(given, sources).to(like))
    return features


def _hashes(parts: list[Tensor]) -> np.ndarray:
    """Sum each token's 16-bit words, times random numbers. Two collide about once in 2^47."""
    if not len(parts[0]):
        return np.zeros(0, np.int64)
    totals = []
    for seed, part in enumerate(parts):
        words = part.flatten(1).contiguous().view(torch.int16)
        factors = upload(_factors(seed, words.shape[1]), part.device)
        chunks = words.split(max(MAX_VALUES // len(factors), 1))
        totals.append(torch.cat([(chunk * factors).sum(1) for chunk in chunks]))
    hashes = _host(torch.stack(totals).sum(0))
    return np.minimum(hashes | np.iinfo(np.int64).min, UNKNOWN_ID - 1)


@functools.lru_cache(8)
def _factors(seed: int, count: int) -> np.ndarray:
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(8 * count)), np.int64)


def _rows_of(tensor: Tensor, places: np.ndarray) -> Tensor:
    return tensor.index_select(0, upload(places, tensor.device))


def _host(ids: Tensor) -> np.ndarray:
    return ids.cpu().numpy().astype(np.int64)
