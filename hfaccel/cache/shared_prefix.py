"""Finds the tokens of a step that read the same blocks: a row's drafts, or a prompt's samples."""

import numpy as np

from hfaccel.cache.batch_info import split_metadata
from hfaccel.cache.spec import CacheGroup
from hfaccel.kernels import runtime
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.attention.segments import whole_segments
from hfaccel.kernels.runtime import joined_ranges

MIN_SAVED_BYTES = 48 << 20  # Per layer. Fewer come from L2 in the time of the extra launch.


def can_share(group: CacheGroup) -> bool:
    """Only the kernels do, and only with tensor cores; see `shared_tile`."""
    spec = group.spec
    has_kernel = not spec.single_slab and runtime.gpu_properties(spec.device).has_fast_dot
    return has_kernel and spec.sliding_window is None and not spec.latent_dim


def mark_shared_prefixes(
    buffers: np.ndarray, group: CacheGroup, num_tokens: int, num_padded: int
) -> bool:
    """Fill in `SharedPrefixes` in the result of `pack_metadata`. False if that would not pay."""
    if num_tokens == 1 or not can_share(group):
        return False
    parts = split_metadata(buffers, num_padded)
    min_saved = MIN_SAVED_BYTES * len(group.layers) / (group.token_bytes * BLOCK_SIZE)
    num_full = (parts.seq_lens[0, :num_tokens] - 1) // BLOCK_SIZE
    table = parts.block_table[0]
    starts = parts.table_starts[0, :num_tokens]
    limits = np.minimum(num_full[:-1], num_full[1:]) * (table[starts[:-1]] == table[starts[1:]])
    if limits.sum() <= min_saved:
        return False

    common = _common_blocks(table, starts, limits)
    # A few blocks that everything shares must not shorten what a prompt's samples share.
    around = np.pad(common, 1)
    is_linked = (common > 0) & (2 * common >= np.maximum(around[:-2], around[2:]))
    bounds = np.flatnonzero(np.concatenate([[True], ~is_linked, [True]]))
    sizes = np.diff(bounds)
    links = np.append(np.where(is_linked, common, len(table)), len(table))
    shared = np.minimum.reduceat(links, bounds[:-1]) * (sizes > 1)
    shared = whole_segments(shared * BLOCK_SIZE)
    if shared @ (sizes - 1) <= min_saved * BLOCK_SIZE:
        return False
    parts.shared_lens[:, :num_tokens] = shared.repeat(sizes)
    parts.run_starts[:, :num_tokens] = bounds[:-1].repeat(sizes)
    parts.run_ends[:, :num_tokens] = bounds[1:].repeat(sizes)
    return True


def _common_blocks(table: np.ndarray, starts: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Count the first blocks that each token has in common with the next, up to `limits`."""
    own, others = (table[joined_ranges(x, limits)] for x in (starts[:-1], starts[1:]))
    differences = np.append(np.flatnonzero(own != others), len(own))
    begins = limits.cumsum() - limits
    return np.minimum(differences[differences.searchsorted(begins)] - begins, limits)
