"""RoPE, the cache write and both attention kernels against their references."""

from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from hfaccel.cache import shared_prefix
from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable
from hfaccel.cache.spec import CacheGroup, CacheSpec
from hfaccel.kernels.attention import decode
from hfaccel.kernels.attention.flash import bundled_varlen, flash_attention
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.backend import TORCH, TRITON
from hfaccel.kernels.operands import AttentionParams, RMSNorm
from tests.helpers.attention import metadata_for
from tests.helpers.cards import has_fast_dot
from tests.helpers.kernels import assert_as_accurate, each_dtype, in_fp32, random
from tests.helpers.pairs import DEVICE

pytestmark = pytest.mark.pairwise(strength=1)  # Interpreting a case takes seconds.


class Shape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None
    norms: str | None = None
    rope_dim: int | None = None  # None for the whole head.
    interleaved: bool = False
    softcap: float | None = None
    sinks: bool = False


SHAPES = {
    "4:1": Shape(4, 1, 128),
    "5:1-window-norms": Shape(10, 2, 64, 70, "per head"),
    "head100-norms-interleaved": Shape(3, 3, 100, None, "per head", interleaved=True),
    "head256-window-softcap": Shape(2, 1, 256, 5, softcap=2.0),
    "18:1-head6-sinks": Shape(18, 1, 6, sinks=True),
    "partial-zero-centered": Shape(4, 2, 32, None, "zero-centered", rope_dim=12),
    "partial-interleaved-sinks": Shape(4, 2, 24, 70, rope_dim=8, interleaved=True, sinks=True),
    "norms-across-heads-no-rope": Shape(10, 5, 12, None, "across heads", rope_dim=0),
    "head512-value-norm": Shape(2, 1, 512, None, "values too"),
}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


class Case:
    """Random tokens for sequences of the given lengths, attended to in several passes."""

    def __init__(self, lengths, dtype, shape, shared=None):
        """`shared` says for some rows how many first blocks they take from the row before."""
        self.shared = shared or {}
        num_heads, num_kv_heads, head_dim, window, norms, rope_dim = shape[:6]
        self.lengths, device = lengths, torch.empty(0, device=DEVICE).device
        self.group = CacheGroup(CacheSpec(num_kv_heads, head_dim, dtype, device, window), (0, 1))
        grid, counts = (len(lengths), max(lengths)), (num_heads, num_kv_heads, num_kv_heads)
        pairs = (head_dim if rope_dim is None else rope_dim) // 2
        angles = random(*grid, pairs, dtype=torch.float32, scale=3)
        self.tokens = (
            *(random(*grid, count, head_dim, dtype=dtype) for count in counts),
            torch.stack([angles.cos(), angles.sin()], 2).to(dtype) if pairs else None,
        )

        def norm(count):
            size = count * head_dim if norms == "across heads" else head_dim
            weight = random(size, dtype=dtype, scale=0.2) + (norms != "zero-centered")
            return RMSNorm(weight, 0.01, norms == "zero-centered") if norms else None

        self.params = AttentionParams(
            1,
            head_dim**-0.5,
            norm(num_heads),
            norm(num_kv_heads),
            RMSNorm(None, 0.01) if norms == "values too" else None,
            norms_span_heads=norms == "across heads",
            interleaved_rope=shape.interleaved,
            softcap=shape.softcap,
            sinks=random(num_heads, dtype=dtype, scale=3) if shape.sinks else None,
        )

    def passes(self, backend, new, exact=False):
        """Store all but each sequence's last `new` tokens; return the operands for those."""
        group, tokens, params = self.group, self.tokens, self.params
        if exact:
            group, tokens, params = in_fp32((group, tokens, params))
        pool = BlockPool(group._replace(spec=group.spec._replace(single_slab=backend is TORCH)))
        pool.fit(max(self.lengths))
        if backend is TRITON:  # Several slabs, full of what must never be read.
            for count in (1, 2, 40):
                pool.free(pool.allocate(count))
                pool.slabs[-1].view(torch.uint8).fill_(255)
        self.tables = [BlockTable(pool) for _ in self.lengths]

        def operands(begins, ends):
            rows = np.repeat(np.arange(len(ends)), np.subtract(ends, begins))
            indices = np.concatenate([*map(np.arange, begins, ends)])
            metadata = metadata_for(self.tables, begins, ends)
            return (
                *(None if x is None else as_slice(x[rows, indices]) for x in tokens),
                params,
                metadata,
            )

        context_lens = [max(length - new, 0) for length in self.lengths]
        if any(context_lens):
            backend.rope_and_write_kv(*operands([0] * len(self.lengths), context_lens))
        for row, count in self.shared.items():
            self.tables[row].blocks[:count] = blocks = self.tables[row - 1].blocks[:count]
            pool.share(blocks)
        return operands(context_lens, self.lengths)

    def compare(self, new, attend, reference=None):
        reference = reference or attend
        assert_as_accurate(
            attend(TRITON, *self.passes(TRITON, new)),
            reference(TORCH, *self.passes(TORCH, new)),
            reference(TORCH, *self.passes(TORCH, new, exact=True)),
        )

    def stored(self):
        """Return the layer's keys and values of every token, sequence by sequence."""
        places = [
            (table.blocks[token // BLOCK_SIZE], token % BLOCK_SIZE)
            for table, length in zip(self.tables, self.lengths, strict=True)
            for token in range(length)
        ]
        pool = self.tables[0].pool
        return pool.read(1, pool.locate(*np.array(places).T)).movedim(0, 1)


def as_slice(x):
    """Return the same values inside a wider tensor, as a gated query or a joined projection has."""
    return torch.cat([x, x * torch.nan], -1)[..., : x.shape[-1]]


def rotated_attention(name):
    def attend(backend, *operands):
        query, _ = backend.rope_and_write_kv(*operands)
        return getattr(backend, name)(query, *operands[-2:])

    return attend


@each_dtype
@each_shape
def test_rope_and_cache_write(dtype, shape):
    case = Case([66, 1, 3], dtype, shape)

    def everything(backend, *operands):
        results = (*backend.rope_and_write_kv(*operands), case.stored())
        return torch.cat([x.flatten() for x in results])

    case.compare(66, everything)


@each_dtype
@each_shape
@pytest.mark.parametrize("lengths", [[330], [1, 64, 65, 2]], ids=["split", "ragged"])
def test_decode_attention(dtype, shape, lengths):
    case = Case(lengths, dtype, shape)

    def twice(backend, *operands):  # The first launch has to leave its counters reusable.
        backend.decode_attention(*operands)
        mixed = backend.decode_attention(*operands)
        return torch.cat([mixed.flatten(), case.stored()[-1].flatten()])

    case.compare(1, twice)


@pytest.mark.exhaustive  # `test_small_blocks` and `test_fp8_blocks` run it too.
@each_dtype
@each_shape
def test_verify_attention(dtype, shape):
    case = Case([130, 9], dtype, shape)
    case.compare(4, rotated_attention("verify_attention"))


@pytest.fixture
def shared_launches(monkeypatch):
    monkeypatch.setattr(shared_prefix, "MIN_SAVED_BYTES", 0)
    monkeypatch.setattr(decode, "attend_to_shared", spy := mock.Mock(wraps=decode.attend_to_shared))
    return spy


@each_dtype
@pytest.mark.parametrize(
    "shape",
    [
        Shape(4, 1, 128),
        Shape(3, 1, 24, None, "zero-centered", rope_dim=8, interleaved=True, sinks=True),
        Shape(2, 1, 256, softcap=2.0),
    ],
    ids=["4:1", "3:1-odd", "head256"],
)
@pytest.mark.parametrize("new", [1, 5], ids=["samples", "drafts"])
@pytest.mark.exhaustive
def test_shared_prefixes(dtype, shape, new, shared_launches):
    case = Case([140, 200, 134, 9, 70, 70], dtype, shape, {1: 2, 2: 2, 5: 1})
    if new == 1:
        case.compare(1, lambda backend, *operands: backend.decode_attention(*operands))
    else:
        case.compare(new, rotated_attention("verify_attention"))
    assert shared_launches.call_count == has_fast_dot()


@each_dtype
@pytest.mark.exhaustive
def test_a_long_draft_in_fp8_blocks(dtype, shared_launches):
    case = Case([330], dtype, Shape(8, 1, 32, rope_dim=0))
    case.group = case.group._replace(scales=((1.0, 1.0), (0.25, 2**-8)))
    case.compare(17, rotated_attention("verify_attention"))
    assert shared_launches.call_count == has_fast_dot()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("new", [1, 9], ids=["samples", "drafts"])
def test_shared_prefixes_at_real_sizes(new, shared_launches):
    lengths = [1100] * 48 if new == 1 else [9000]
    shared = {row: 16 for row in range(len(lengths)) if row % 24}
    case = Case(lengths, torch.bfloat16, Shape(32, 8, 128), shared)
    case.compare(new, rotated_attention("verify_attention"))
    assert shared_launches.call_count == has_fast_dot()


@each_dtype
@each_shape
@pytest.mark.parametrize("new", [150, 70], ids=["whole", "after-history"])
def test_prefill_attention(dtype, shape, new):
    case = Case([3, 150, 1, 33], dtype, shape)
    case.compare(new, rotated_attention("prefill_attention"))


@each_dtype
@each_shape
@pytest.mark.parametrize("name", ["decode_attention", "verify_attention", "prefill_attention"])
@pytest.mark.exhaustive
def test_fp8_blocks(dtype, shape, name):
    case = Case([150, 5], dtype, shape._replace(norms=None))
    case.group = case.group._replace(scales=((1.0, 1.0), (0.25, 2**-8)))  # Some values saturate.
    if case.tokens[3] is not None:
        # Quarter turns are exact, so every precision rounds the same keys to FP8.
        cosines = (case.tokens[3][:, :, 0] > 0).to(dtype)
        case.tokens = (*case.tokens[:3], torch.stack([cosines, 1 - cosines], 2))
    if name == "decode_attention":
        case.compare(1, lambda backend, *operands: backend.decode_attention(*operands))
    else:
        case.compare(4 if name == "verify_attention" else 70, rotated_attention(name))


@each_dtype
@each_shape
@pytest.mark.parametrize("name", ["decode_attention", "verify_attention", "prefill_attention"])
def test_small_blocks(dtype, shape, name):
    case = Case([7, 4], dtype, shape)
    if name == "decode_attention":
        case.compare(1, lambda backend, *operands: backend.decode_attention(*operands))
    else:
        case.compare(4, rotated_attention(name))
    assert case.tables[0].pool.block_size == 12


@each_dtype
@pytest.mark.parametrize("name", ["decode_attention", "prefill_attention"])
def test_a_layer_that_reads_anothers_kv(dtype, name):
    case = Case([70, 4], dtype, Shape(4, 2, 32, 20, "values too"))

    def attend(backend, query, key, value, *others):
        backend.rope_and_write_kv(query, key, value, *others)
        if name == "decode_attention":
            return backend.decode_attention(-query, None, None, *others)
        return rotated_attention(name)(backend, -query, None, None, *others)

    case.compare(1 if name == "decode_attention" else 30, attend)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 70])
def test_bundled_attention(window):
    case = Case([3, 150, 1, 33], torch.float16, Shape(8, 2, 64, window))

    def attend(backend, *operands):
        query, key = backend.rope_and_write_kv(*operands)
        return flash_attention(bundled_varlen, query, key, operands[2], *operands[-2:])

    case.compare(150, attend, rotated_attention("prefill_attention"))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("shape", [Shape(32, 8, 128), Shape(64, 8, 64), Shape(16, 4, 256)], ids=str)
@pytest.mark.parametrize(
    "lengths", [[20_000], [700, 64, 3000] * 3, [700, 64, 3000] * 11], ids=["long", "some", "many"]
)
def test_decode_attention_at_real_sizes(lengths, shape):
    case = Case(lengths, torch.bfloat16, shape)
    case.compare(1, lambda backend, *operands: backend.decode_attention(*operands))


@each_dtype
@pytest.mark.parametrize("window", [None, 20])
def test_prefill_with_tokens_that_attend_both_ways(dtype, window):
    def attend(backend, query, key, value, cos_sin, params, metadata):
        ahead = torch.zeros_like(metadata.seq_lens)
        ahead[10:100] = torch.arange(89, -1, -1)
        query, _ = backend.rope_and_write_kv(query, key, value, cos_sin, params, metadata)
        causal = backend.prefill_attention(query, params, metadata)
        output = backend.prefill_attention(query, params, replace(metadata, lookaheads=ahead))
        assert ((output - causal).abs().amax(1) > 1e-2)[ahead > 20].all()
        return output

    Case([150, 9], dtype, Shape(2, 1, 32, window)).compare(120, attend)
