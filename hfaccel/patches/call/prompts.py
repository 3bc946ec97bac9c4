"""Turns the rows of stock's padded batch into sequences."""

import numpy as np
from torch import Tensor

from hfaccel.engine.sequence import Sequence
from hfaccel.patches.cache.padded_batch import gaps_in
from hfaccel.patches.call.arguments import Call


def unpadded_rows(call: Call, has_sliding_window: bool) -> list[Sequence]:
    """Return a sequence for each row of plain ids. Equal neighbours repeat one another."""
    ids = call.input_ids.cpu().numpy().astype(np.int64)
    given = call.kwargs["position_ids"]
    given = given[-1] if given.ndim == 3 else given  # For text, RoPE's axes are equal.
    positions = np.broadcast_to(given[:, -ids.shape[1] :].cpu().numpy().astype(np.int64), ids.shape)
    return sequences_of(call, ids, ids, positions, has_sliding_window)


def sequences_of(
    call: Call,
    shown_ids: np.ndarray,
    ids: np.ndarray,
    positions: np.ndarray,
    has_sliding_window: bool,
) -> list[Sequence]:
    """`shown_ids` are the call's own. In `ids`, which are computed, an image's tokens differ."""
    mask = host_mask(call.kwargs.get("attention_mask"), *ids.shape)
    gaps = gaps_in(mask) if has_sliding_window else {}
    sequences = []
    for row, shown in enumerate(shown_prompts(shown_ids, ids, mask, positions)):
        sequence = Sequence(row=row, shown_prompt=shown, gaps=gaps.get(row, ()))
        sequence.give(ids[row, mask[row]], positions[row, mask[row]])
        sequences.append(sequence)
    return sequences


def shown_prompts(ids: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Split `ids` into rows. Neighbours that are equal in every array get the same object."""
    differs = np.any([(x[1:] != x[:-1]).any(1) for x in (ids, *others)], 0)
    rows = [ids[0]]
    for row, is_new in zip(ids[1:], differs.tolist(), strict=True):
        rows.append(row if is_new else rows[-1])
    return rows


def host_mask(attention_mask: Tensor | None, num_rows: int, num_columns: int) -> np.ndarray:
    mask = np.ones((num_rows, num_columns), bool)
    if attention_mask is not None:
        mask &= attention_mask.cpu().bool().numpy()
    return mask
