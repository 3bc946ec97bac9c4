"""The reference against stock's modules: the same outputs, and the same cache."""

import pytest
import torch

from hfaccel.kernels.latent_attention.operands import LatentDims
from hfaccel.kernels.latent_attention.reference import latent_attention_reference
from tests.helpers.kernels import random
from tests.kernels.latent_attention.cases import ROPE_STYLES, Sequences, run_stock, stock_model


def packed(x, begins, ends):
    return torch.cat([row[begin:end] for row, begin, end in zip(x, begins, ends, strict=True)])


@pytest.mark.parametrize("style", ROPE_STYLES)
@pytest.mark.parametrize(
    "dims",
    [LatentDims(3, 40, 6, 10, 12), LatentDims(1, 24, 4, 6, 20)],
    ids=["3-heads", "wide-value"],
)
def test_matches_stock(dims, style):
    model = stock_model(dims, style)
    model.set_attn_implementation("eager")  # On a GPU, SDPA fails on stock's unaligned values.
    embeds = random(3, 140, model.config.hidden_size, dtype=torch.float32)
    tokens, params, output, entries = run_stock(model, embeds, style)
    # Prefill, decode, a few tokens after a context, and many.
    passes = [[63, 1, 20], [64, 2, 21], [67, 2, 23], [140, 70, 24]]
    sequences = Sequences(latent_attention_reference, tokens, params, passes[-1])
    for ends in passes:
        expected = packed(output, sequences.lengths, ends)
        torch.testing.assert_close(sequences.extend(ends), expected)
    torch.testing.assert_close(sequences.entries(), packed(entries, [0] * 3, passes[-1]))
