"""A checksum of tensors' contents, at the speed of reading them.

Each chunk gives a 64-bit sum of its 32-bit words, weighted by a hash of their places. So it
notices words that trade places and signs that flip together, which a plain sum does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from hfaccel.kernels.runtime import jit, tl

CHUNK_WORDS = 1 << 17
THREAD_BYTES = 1 << 24  # The most that a CPU thread hashes at once, and the least worth a thread.


def checksums_reference(tensors: Sequence[Tensor]) -> Tensor:
    """Return one int64 per chunk. The tensors are on one device."""
    index = torch.arange(CHUNK_WORDS, dtype=torch.int32, device=tensors[0].device)
    index = (index + 1) * 0x2C1B3C6D
    weights = (((index ^ (index >> 15)) * 0x297A2D39) | 1).long()
    chunks = (chunk for tensor in tensors for chunk in _words(tensor).split(CHUNK_WORDS))
    return torch.stack([chunk.long().mul_(weights[: len(chunk)]).sum() for chunk in chunks])


def checksums_without_triton(tensors: Sequence[Tensor]) -> Tensor:
    """Return int64 checksums. On a CPU they are XXH3's, several times faster than the reference."""
    if not tensors[0].is_cpu:
        return checksums_reference(tensors)
    arrays = (_words(tensor).numpy() for tensor in tensors)
    size = THREAD_BYTES // 4
    parts = [x[begin : begin + size].data for x in arrays for begin in range(0, len(x), size)]
    num_threads = min(torch.get_num_threads(), sum(x.nbytes for x in parts) // THREAD_BYTES)
    with ThreadPoolExecutor(max(num_threads, 1)) as pool:  # xxhash releases the GIL.
        digests = list((pool.map if num_threads > 1 else map)(xxhash.xxh3_64_intdigest, parts))
    return torch.from_numpy(np.array(digests, np.uint64).view(np.int64))


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    tensors = [tensor if _is_words(tensor) else _words(tensor) for tensor in tensors]
    starts, sizes = np.array([(x.data_ptr(), x.nbytes // 4) for x in tensors]).T
    counts = -(-sizes // CHUNK_WORDS)
    owner = np.repeat(np.arange(len(tensors)), counts)
    offsets = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * CHUNK_WORDS
    chunks = [starts[owner] + 4 * offsets, np.minimum(sizes[owner] - offsets, CHUNK_WORDS)]
    table = torch.from_numpy(np.stack(chunks, 1)).to(tensors[0].device)
    sums = table.new_empty(len(table))
    _checksums[(len(table),)](table, sums, TILE=4096, num_warps=8, enable_fp_fusion=True)
    return sums


def _is_words(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.nbytes % 16 or tensor.data_ptr() % 16)


def _words(tensor: Tensor) -> Tensor:
    """Return a tensor's bytes as int32, copied and padded unless they fill whole 16-byte lines."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    return (data if _is_words(data) else F.pad(data, (0, 16 - len(data) % 16))).view(torch.int32)


@jit()
def _checksums(table: tl.tensor, sums: tl.tensor, TILE: tl.constexpr) -> None:
    table += 2 * tl.program_id(0)
    words = tl.multiple_of(tl.load(table).to(tl.pointer_type(tl.int32)), 16)
    count = tl.load(table + 1).to(tl.int32) // 4 * 4
    acc = tl.zeros((TILE,), tl.int64)
    for start in range(0, count, TILE):
        index = start + tl.arange(0, TILE)
        values = tl.load(words + index, index < count, 0, eviction_policy="evict_first")
        mixed = (index + 1) * 0x2C1B3C6D
        acc += values.to(tl.int64) * (((mixed ^ (mixed >> 15)) * 0x297A2D39) | 1).to(tl.int64)
    tl.store(sums + tl.program_id(0), tl.sum(acc))
