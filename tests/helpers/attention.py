"""Attention metadata for calling kernels without an engine."""

import numpy as np

from hfaccel.cache.batch_info import pack_metadata, view_metadata
from hfaccel.cache.block_table import allocate_slots
from hfaccel.cache.shared_prefix import mark_shared_prefixes
from hfaccel.kernels.attention.paged_kv import VarlenMetadata
from hfaccel.kernels.runtime import upload


def metadata_for(tables, begins, ends):
    """Reserve and describe each table's tokens [begin, end). Those without any are left out."""
    pool, window = tables[0].pool, tables[0].pool.group.spec.sliding_window
    tables, begins, ends = zip(
        *(row for row in zip(tables, begins, ends, strict=True) if row[1] < row[2]), strict=True
    )
    allocate_slots(tables, begins, ends)
    seq_lens = np.concatenate([*map(np.arange, begins, ends)])[None] + 1
    window_starts = None if window is None else np.maximum(seq_lens - window, 0)
    query_lens, count = np.subtract(ends, begins), seq_lens.size
    packed = pack_metadata(tables, query_lens, seq_lens, window_starts, count)
    shares = mark_shared_prefixes(packed, pool.group, count, count)
    varlen = None if any(begins) else VarlenMetadata(max(ends), window)
    buffer = upload(packed[0], pool.layout.device)
    return view_metadata(buffer, pool.group, count, len(tables), pool.storage, varlen, 0, shares)
