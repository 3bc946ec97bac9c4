"""Prefill: equal rows once, without padding, in chunks of bounded size."""

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from hfaccel.cache.batch_info import BatchInfo, Phase, place, upload, upload_pages
from hfaccel.executors.fused import decoder
from hfaccel.executors.fused.rotary import Rotary
from hfaccel.executors.fused.spec import ModelSpec
from hfaccel.patches.padded_batch import Sequences

MAX_PREFILL_TOKENS = 8192


def first_equal_rows(*arrays: np.ndarray) -> np.ndarray:
    """For each row, the first row that equals it in every array."""
    seen: dict[tuple[bytes, ...], int] = {}
    keys = (tuple(part.tobytes() for part in row) for row in zip(*arrays, strict=True))
    return np.array([seen.setdefault(key, index) for index, key in enumerate(keys)])


def prefill(
    weights: ModelSpec,
    rotary: Rotary,
    sequences: Sequences,
    embed: Callable[[np.ndarray, np.ndarray], Tensor],
    mask: np.ndarray,
    positions: np.ndarray,
    result: Tensor,
    slide: Callable[[np.ndarray], None] | None,
) -> None:
    """Compute the tokens that `mask` [rows, new columns] keeps; the columns are staged.

    `result` [rows, kept, width] receives the final hidden states of the last columns.
    `slide` is told each row's next column after every chunk.
    """
    window, device = weights.window, result.device
    past, first_kept = sequences.columns, mask.shape[1] - result.shape[1]
    all_rows, all_columns = np.nonzero(mask)
    highest, progress = int(positions.max()), np.zeros(len(mask), np.int64)
    for chunk in _chunks(all_rows):
        rows, columns = all_rows[chunk], all_columns[chunk]
        placement = place(sequences, rows, past + columns, window)
        cos_sin = rotary.cos_sin(positions[rows, columns], highest)
        batches = [
            BatchInfo(
                Phase.PREFILL,
                cos_sin.to(stage.block.device),
                upload_pages(placement, slabs),
                placement.varlen_metadata(window, stage.block.device) if stage.varlen else None,
            )
            for stage, slabs in zip(weights.stages, sequences.pool.parts, strict=True)
        ]
        kept = np.flatnonzero(columns >= first_kept)
        wanted = upload(kept if len(kept) else np.zeros(1, np.int64), device)
        hidden = decoder.forward(weights, embed(rows, columns), batches, wanted)
        if len(kept):
            places = rows[kept] * result.shape[1] + columns[kept] - first_kept
            result.flatten(0, 1).index_copy_(0, upload(places, device), hidden)
        if slide:
            np.maximum.at(progress, rows, columns + 1)
            slide(progress)


def _chunks(rows: np.ndarray) -> Iterator[slice]:
    """Only a row longer than a chunk is cut, since FlashAttention cannot read pages."""
    begin = 0
    while begin < len(rows):
        end = min(begin + MAX_PREFILL_TOKENS, len(rows))
        if end < len(rows) and rows[end] != rows[begin]:
            end = int(rows.searchsorted(rows[end]))
        yield slice(begin, end)
        begin = end
