"""Recomputes any rows of what torch's `exponential_()` draws on a CUDA device.

torch's thread t takes four Philox numbers a round, for the elements t, t + threads, and so on.
That is private to torch, so `engine.noise` checks it before relying on it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.kernels.runtime import ceil_div, jit, tl, triton, upload

if triton is not None:
    from triton.language.extra import libdevice

TILE = 1024
_MAX_PIECE = 2**29  # torch halves a tensor until every byte offset fits in 32 bits.


class DrawLayout(NamedTuple):
    """How torch fills one fp32 tensor, [rows, vocab_size]: in pieces, a launch for each."""

    vocab_size: int
    num_threads: int
    bounds: np.ndarray  # The pieces' first elements, and the total.
    offsets: np.ndarray  # How far the generator has moved before each piece, and after all.
    resolves_small: bool  # The draw is -log(1 - u), as in newer releases, rather than -log(u).

    @property
    def stride(self) -> int:
        """How far one draw moves the generator's offset."""
        return int(self.offsets[-1])


def draw_layout(
    num_rows: int, vocab_size: int, max_threads: int, resolves_small: bool = False
) -> DrawLayout:
    """`max_threads` is how many the card can keep resident."""
    total = num_rows * vocab_size
    num_threads = min(ceil_div(total, 256) * 256, max_threads)
    sizes = [total]
    while max(sizes) > _MAX_PIECE:
        sizes = [x for n in sizes for x in ((n // 2, n - n // 2) if n > _MAX_PIECE else (n,))]
    # A tensor that is split has first moved the generator as if it were not.
    moves = [4 * ceil_div(size, 4 * num_threads) for size in (total * (len(sizes) > 1), *sizes)]
    bounds = np.cumsum([0, *sizes])
    return DrawLayout(vocab_size, num_threads, bounds, np.cumsum(moves), resolves_small)


def philox_noise(
    layout: DrawLayout,
    seed: int,
    offsets: np.ndarray,
    rows: np.ndarray,
    device: torch.device,
    whole: Tensor | None = None,
) -> Tensor:
    """Return these rows, each of the draw that began at its generator offset.

    Given `whole`, [all rows, vocab_size], it writes them to their own places in that.
    """
    firsts = rows * layout.vocab_size
    piece = layout.bounds.searchsorted(firsts, "right") - 1
    table = np.empty((len(rows), 8), np.int64)  # An even width keeps it aligned.
    table[:, 0] = np.uint64(seed).view(np.int64)
    table[:, 1] = firsts - layout.bounds[piece]
    table[:, 2] = layout.bounds[piece + 1] - firsts
    table[:, 3] = offsets + layout.offsets[piece]
    table[:, 4] = offsets + layout.offsets[piece + 1]
    table[:, 5] = layout.num_threads
    if whole is None:
        noise = torch.empty(len(rows), layout.vocab_size, dtype=torch.float32, device=device)
        table[:, 6] = np.arange(len(rows))
    else:
        noise = whole
        table[:, 6] = rows
    _philox_noise[(len(rows), ceil_div(layout.vocab_size, TILE))](
        upload(table, device),
        noise,
        VOCAB_SIZE=layout.vocab_size,
        RESOLVES_SMALL=layout.resolves_small,
        TILE=TILE,
        enable_fp_fusion=True,
    )
    return noise


@jit()
def _philox_noise(
    table: tl.tensor,
    noise: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    RESOLVES_SMALL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)
    table += tl.program_id(0) * 8
    first, num_in_piece = tl.load(table + 1).to(tl.int32), tl.load(table + 2).to(tl.int32)
    in_piece = token < num_in_piece  # The rest of the row begins the next piece.
    element = tl.where(in_piece, first + token, token - num_in_piece).to(tl.uint32)
    offset = tl.where(in_piece, tl.load(table + 3), tl.load(table + 4))
    num_threads = tl.load(table + 5).to(tl.uint32)
    turn = element // num_threads
    counter = (offset >> 2) + (turn >> 2)
    a, b, c, d = tl.philox(
        tl.load(table),
        counter.to(tl.uint32),
        (counter >> 32).to(tl.uint32),
        element - turn * num_threads,
        tl.zeros_like(element),
    )
    lane = turn & 3
    bits = tl.where(lane < 2, tl.where(lane == 0, a, b), tl.where(lane == 2, c, d))
    if RESOLVES_SMALL:
        # Below 2^-8, three terms of the series in u. Above, 1 - u is made from the inverted bits.
        is_small = bits < 2**24 - 1
        x = tl.where(is_small, bits, ~bits).to(tl.float32) * 2.0**-32 + 2.0**-33
        series = x * tl.fma(x, tl.fma(x, 1 / 3, 0.5), 1.0)
        drawn = tl.where(is_small, series, -libdevice.fast_logf(x))
    else:
        uniform = bits.to(tl.float32) * 2.0**-32 + 2.0**-33
        drawn = tl.where(uniform >= 1 - 2.0**-24, 2.0**-24, -libdevice.fast_logf(uniform))
    tl.store(noise + tl.load(table + 6) * VOCAB_SIZE + token, drawn, token < VOCAB_SIZE)
