"""Both forms' kernels against the reference, and against stock's own error."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F

from hfaccel.kernels.latent_attention.decode import decode_latent_attention
from hfaccel.kernels.latent_attention.operands import LatentDims
from hfaccel.kernels.latent_attention.prefill import prefill_latent_attention
from hfaccel.kernels.latent_attention.reference import latent_attention_reference
from hfaccel.kernels.latent_attention.tiles import kernels_fit
from tests.helpers.kernels import assert_as_accurate, each_dtype, in_fp32, random
from tests.kernels.latent_attention.cases import (
    REAL,
    Sequences,
    random_operands,
    run_stock,
    stock_model,
)

pytestmark = pytest.mark.pairwise

ODD = LatentDims(3, 40, 6, 10, 12)

each_shape = pytest.mark.parametrize(
    ("dims", "style"),
    [
        pytest.param(ODD, "v3", id="odd"),
        pytest.param(LatentDims(1, 81, 20, 7, 40), "v3-halves", id="one-head-unaligned"),
        pytest.param(LatentDims(2, 32, 16, 16, 16), "v2", id="powers-of-two"),
        pytest.param(
            LatentDims(35, 16, 2, 4, 4), "v2", id="35-heads", marks=pytest.mark.exhaustive
        ),
    ],
)
each_form = pytest.mark.parametrize(
    "attend", [decode_latent_attention, prefill_latent_attention], ids=["decode", "prefill"]
)


def compare(attend, tokens, params, context_lens, lengths):
    """Check the pass that follows a context, and the cache after it."""

    def run(attend, tokens, params):
        sequences = Sequences(attend, tokens, params, lengths)
        sequences.fill(context_lens, context)
        return sequences.extend(lengths), sequences.entries()

    context = random(sum(context_lens), tokens[1].shape[2], dtype=tokens[1].dtype)
    for results in zip(
        run(attend, tokens, params),
        run(latent_attention_reference, tokens, params),
        run(latent_attention_reference, *in_fp32((tokens, params))),
        strict=True,
    ):
        assert_as_accurate(*results)


@each_dtype
@each_shape
@pytest.mark.parametrize(
    ("context_lens", "lengths"),
    [([599], [600]), ([0, 63, 64, 129], [1, 64, 65, 130]), ([62, 2], [66, 5]), ([6, 3], [7, 4])],
    ids=["split", "ragged", "verify", "small-blocks"],
)
def test_decode(dtype, dims, style, context_lens, lengths):
    operands = random_operands(dims, style, lengths, dtype)
    compare(decode_latent_attention, *operands, context_lens, lengths)


def test_decode_of_many_rows():
    lengths = [1 + 3 * row for row in range(27)]
    operands = random_operands(LatentDims(5, 20, 4, 6, 6), "v2", lengths, torch.float32)
    compare(decode_latent_attention, *operands, [length - 1 for length in lengths], lengths)


@each_dtype
@each_shape
@pytest.mark.parametrize(
    ("context_lens", "lengths"),
    [([0, 0], [1, 67]), ([130, 0, 64], [137, 2, 65]), ([3, 0], [7, 4])],
    ids=["whole", "after-context", "small-blocks"],
)
def test_prefill(dtype, dims, style, context_lens, lengths):
    operands = random_operands(dims, style, lengths, dtype)
    compare(prefill_latent_attention, *operands, context_lens, lengths)


@each_form
def test_fp32_weights_under_autocast(attend):
    (query, compressed_kv, cos_sin), params = random_operands(ODD, "v2", [9], torch.float32)
    compare(attend, (query.half(), compressed_kv.half(), cos_sin), params, [6], [9])


@pytest.mark.parametrize(
    "attend",
    [decode_latent_attention, prefill_latent_attention, latent_attention_reference],
    ids=["decode", "prefill", "reference"],
)
def test_nan_stays_in_its_sequence(attend):
    tokens, params = random_operands(ODD, "v3", [3, 3, 3], torch.float32)

    def outputs():
        sequences = Sequences(attend, tokens, params, [3, 3, 3])
        return sequences.extend([1, 2, 2]), sequences.extend([2, 3, 3])

    expected = outputs()
    tokens[0][1] = tokens[1][1] = torch.nan
    for actual, clean, others in zip(outputs(), expected, ([0, 3, 4], [0, 2]), strict=True):
        assert actual[1].isnan().all()
        torch.testing.assert_close(actual[others], clean[others])


def test_sizes_beyond_the_tiles_are_refused():
    assert kernels_fit(REAL._replace(num_heads=128))
    assert not kernels_fit(REAL._replace(latent=1024))


def test_padding_rows_are_harmless():
    tokens, params = random_operands(ODD, "v2", [70], torch.float32)
    plain, padded = (Sequences(decode_latent_attention, tokens, params, [70]) for _ in range(2))
    context = random(69, ODD.latent + ODD.rope, dtype=torch.float32)
    plain.fill([69], context)
    padded.fill([69], context)
    *inputs, _, metadata = padded.operands([70])
    inputs = [torch.cat([x, x * torch.nan, x * torch.nan]) for x in inputs]
    metadata = dataclasses.replace(
        metadata,
        seq_lens=F.pad(metadata.seq_lens, (0, 2)),
        block_table_starts=F.pad(metadata.block_table_starts, (0, 2)),
    )
    output = decode_latent_attention(*inputs, params, metadata)
    torch.testing.assert_close(output, F.pad(plain.extend([70]), (0, 0, 0, 2)))
    assert torch.equal(padded.entries(), plain.entries())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dims", "dtype"),
    [
        (REAL, torch.bfloat16),
        (REAL._replace(num_heads=128), torch.float16),
        (REAL._replace(num_heads=20, nope=192, value=256), torch.bfloat16),
        (REAL, torch.float32),
    ],
    ids=["v2-lite", "v3", "wide-heads", "fp32"],
)
@pytest.mark.parametrize(
    ("attend", "new", "context_lens"),
    [
        (decode_latent_attention, 1, [9000]),
        (decode_latent_attention, 1, [700, 63, 300] * 11),
        (prefill_latent_attention, 300, [0, 500, 64]),
    ],
    ids=["long", "many", "prefill"],
)
def test_real_sizes(dims, dtype, attend, new, context_lens):
    lengths = [length + new for length in context_lens]
    compare(attend, *random_operands(dims, "v3", lengths, dtype), context_lens, lengths)


@pytest.mark.gpu
def test_a_graph_follows_lengths_and_weights():
    tokens, params = random_operands(REAL, "v2", [300, 40], torch.bfloat16)
    sequences = Sequences(decode_latent_attention, tokens, params, [300, 40])
    sequences.fill([299, 39], random(338, REAL.latent + REAL.rope, dtype=torch.bfloat16))
    operands, graph = sequences.operands([300, 40]), torch.cuda.CUDAGraph()
    before = decode_latent_attention(*operands)
    with torch.cuda.graph(graph):
        replayed = decode_latent_attention(*operands)
    operands[-1].seq_lens.floor_divide_(3)
    params.up_projection.mul_(2)
    graph.replay()
    assert torch.equal(replayed, decode_latent_attention(*operands))
    assert not torch.equal(replayed, before)


@pytest.mark.gpu
@pytest.mark.parametrize("style", ["v2", "v3"])
@pytest.mark.parametrize("length", [200, 4000])
def test_bf16_error_is_about_stocks(style, length):
    model = stock_model(REAL, style)
    embeds = random(1, length, model.config.hidden_size, dtype=torch.bfloat16)
    _, _, exact, _ = run_stock(model, embeds.float(), style)
    half = copy.deepcopy(model)
    half.layers.bfloat16()  # RoPE's frequencies stay in fp32, as in a loaded model.
    half.norm.bfloat16()
    tokens, params, stock, _ = run_stock(half, embeds, style)
    sequences = Sequences(prefill_latent_attention, tokens, params, [length])
    prefilled = sequences.extend([length - 32])
    sequences.attend = decode_latent_attention
    decoded = torch.cat([sequences.extend([end + 1]) for end in range(length - 32, length)])
    for actual, rows in ((prefilled, slice(-32)), (decoded, slice(-32, None))):
        error, stock_error = ((x - exact[0, rows]).norm() for x in (actual, stock[0, rows]))
        assert error <= 1.25 * stock_error
