"""RoPE, the cache write and both attention kernels against their references."""

import numpy as np
import pytest
import torch

from hfaccel.cache.batch_info import place, upload_pages
from hfaccel.cache.block_pool import KVPool
from hfaccel.kernels.attention.flash import bundled_varlen, flash_attention
from hfaccel.kernels.attention.paged_kv import BlockLayout
from hfaccel.kernels.backend import TORCH, TRITON
from hfaccel.kernels.operands import AttentionParams, RMSNorm
from hfaccel.patches.padded_batch import Sequences
from tests.helpers.kernels import assert_as_accurate, each_dtype, random, widened
from tests.helpers.pairs import DEVICE

each_shape = pytest.mark.parametrize(
    ("query_heads", "kv_heads", "size", "window", "norms"),
    [
        (4, 1, 128, None, False),
        (10, 2, 64, 70, True),
        (3, 3, 100, None, True),
        (2, 1, 256, 5, False),
        (18, 1, 6, None, False),
    ],
    ids=["4:1", "5:1-window-norms", "head100-norms-adjacent", "head256-window", "18:1-head6"],
)


class Case:
    """Random tokens for rows of the given lengths, attended to in several passes."""

    def __init__(self, lengths, dtype, query_heads, num_kv_heads, size, window, norms):
        self.lengths, self.window = np.array(lengths), window
        self.shape = BlockLayout(2, num_kv_heads, size, dtype, torch.empty(0, device=DEVICE).device)
        grid = (len(lengths), max(lengths))
        turns = random(*grid, size // 2, dtype=torch.float32, scale=3).repeat(1, 1, 2)
        self.tokens = (
            *(
                random(*grid, n * size, dtype=dtype)
                for n in (query_heads, num_kv_heads, num_kv_heads)
            ),
            torch.stack([turns.cos(), turns.sin()], 2).to(dtype),
        )
        gains = [RMSNorm(1 + random(size, dtype=dtype, scale=0.2), 0.01) for _ in range(2 * norms)]
        self.heads = AttentionParams(
            1, size**-0.5, window is not None, *gains, interleaved_rope=size == 100
        )

    def passes(self, backend, new, exact=False):
        """Store all but the last `new` columns; return the operands for those."""
        shape, tokens, heads = self.shape, self.tokens, self.heads
        if exact:
            shape, tokens, heads = widened((shape, tokens, heads))
        sequences = Sequences(
            KVPool([shape._replace(single_slab=backend is TORCH)]), len(self.lengths)
        )
        width = self.lengths.max()
        mask = np.arange(width) >= width - self.lengths[:, None]
        sequences.stage(mask)
        if backend is TRITON:  # Several slabs, full of what must never be read.
            for count in (1, 2, 40):
                sequences.pool.make_available(count)
                sequences.pool.parts[0].tensors[-1].view(torch.uint8).fill_(255)

        def operands(wanted):
            rows, columns = np.nonzero(mask & wanted)
            self.placement = place(sequences, rows, columns, self.window)
            metadata = upload_pages(self.placement, sequences.pool.parts[0])
            return *(x[rows, columns] for x in tokens), heads, metadata

        self.sequences = sequences
        if new < width:
            backend.rope_and_write_kv(*operands(np.arange(width) < width - new))
        return operands(np.arange(width) >= width - new)

    def compare(self, new, attend, reference=None):
        reference = reference or attend
        assert_as_accurate(
            attend(TRITON, *self.passes(TRITON, new)),
            reference(TORCH, *self.passes(TORCH, new)),
            reference(TORCH, *self.passes(TORCH, new, exact=True)),
        )

    def stored(self):
        """Every entry of the layer, row by row."""
        rows = np.repeat(np.arange(len(self.lengths)), self.lengths)
        entries = np.concatenate([np.arange(length) for length in self.lengths])
        places = (self.sequences.tables[rows, entries // 64], entries % 64)
        (slabs,) = self.sequences.pool.parts
        return slabs.read(1, *(torch.tensor(x, device=DEVICE) for x in places)).movedim(0, 1)


def rotated_attention(name):
    def attend(backend, *operands):
        query, _ = backend.rope_and_write_kv(*operands)
        return getattr(backend, name)(query, *operands[-2:])

    return attend


@each_dtype
@each_shape
def test_rope_and_cache_write(dtype, query_heads, num_kv_heads, size, window, norms):
    case = Case([66, 1, 3], dtype, query_heads, num_kv_heads, size, window, norms)

    def everything(backend, *operands):
        results = (*backend.rope_and_write_kv(*operands), case.stored())
        return torch.cat([x.flatten() for x in results])

    case.compare(66, everything)


@each_dtype
@each_shape
@pytest.mark.parametrize("lengths", [[330], [1, 64, 65, 2]], ids=["split", "ragged"])
def test_decode_attention(dtype, query_heads, num_kv_heads, size, window, norms, lengths):
    case = Case(lengths, dtype, query_heads, num_kv_heads, size, window, norms)

    def twice(backend, *operands):  # The first launch has to leave its counters reusable.
        backend.decode_attention(*operands)
        mixed = backend.decode_attention(*operands)
        return torch.cat([mixed.flatten(), case.stored()[-1].flatten()])

    case.compare(1, twice)


@each_dtype
@each_shape
def test_verify_attention(dtype, query_heads, num_kv_heads, size, window, norms):
    case = Case([130, 9], dtype, query_heads, num_kv_heads, size, window, norms)
    case.compare(4, rotated_attention("verify_attention"))


@each_dtype
@each_shape
@pytest.mark.parametrize("new", [150, 70], ids=["whole", "after-history"])
def test_prefill_attention(dtype, query_heads, num_kv_heads, size, window, norms, new):
    case = Case([3, 150, 1, 33], dtype, query_heads, num_kv_heads, size, window, norms)
    case.compare(new, rotated_attention("prefill_attention"))


@each_dtype
@each_shape
@pytest.mark.parametrize("name", ["decode_attention", "verify_attention", "prefill_attention"])
def test_fp8_pages(dtype, query_heads, num_kv_heads, size, window, norms, name):
    case = Case([150, 5], dtype, query_heads, num_kv_heads, size, window, False)
    case.shape = case.shape._replace(scales=((1.0, 1.0), (0.25, 2**-8)))  # Some values saturate.
    # Quarter turns are exact, so every precision rounds the same keys to FP8.
    cosines = (case.tokens[3][:, :, 0] > 0).to(dtype)
    case.tokens = (*case.tokens[:3], torch.stack([cosines, 1 - cosines], 2))
    if name == "decode_attention":
        case.compare(1, lambda backend, *operands: backend.decode_attention(*operands))
    else:
        case.compare(4 if name == "verify_attention" else 70, rotated_attention(name))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 70])
def test_bundled_flash_attention(window):
    case = Case([3, 150, 1, 33], torch.bfloat16, 8, 2, 64, window, False)

    def attend(backend, *operands):
        query, key = backend.rope_and_write_kv(*operands)
        spans = case.placement.varlen_metadata(window, DEVICE)
        value = operands[2].view_as(key)
        return flash_attention(bundled_varlen, query, key, value, case.heads, spans)

    case.compare(150, attend, rotated_attention("prefill_attention"))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("lengths", [[20_000], [700, 64, 3000] * 11], ids=["long", "many"])
def test_decode_attention_at_real_sizes(lengths):
    case = Case(lengths, torch.bfloat16, 32, 8, 128, None, False)
    case.compare(1, lambda backend, *operands: backend.decode_attention(*operands))
