"""Chooses each step's tokens, with the same random numbers as stock."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.noise import fill_noise, undo_draw
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.runtime import launching_on
from hfaccel.kernels.sampling.sampler import SamplerState, SamplingParams

INVALID_SCORES = "probability tensor contains either `inf`, `nan` or element < 0"  # As torch says.


class Scores(NamedTuple):
    """What a step's tokens are chosen from."""

    values: Tensor  # [any number of rows, vocab_size]
    rows: Tensor  # [batch] Each row's place in `values`.
    noise_dtype: torch.dtype = torch.float32


class Sampler:
    """Samples on the device of `prompt_ids`, as stock does, and so from that device's generator."""

    def __init__(
        self, do_sample: bool, prompt_ids: Tensor, pad_token_id: int | None = None
    ) -> None:
        """`prompt_ids`, [batch, any], are what a repetition penalty starts from."""
        self.do_sample, self.pad_token_id, self.device = do_sample, pad_token_id, prompt_ids.device
        self.tracks_seen_tokens = False  # Set it before the first step, if a penalty may apply.
        # These two may change between steps.
        self.params = SamplingParams()
        self.eos_token_ids: Tensor | None = None
        # Set for a part of stock's batch: given the vocabulary's size, it returns the step's noise.
        self.draw_noise: Callable[[int], Tensor] | None = None
        self.all_rows = torch.arange(len(prompt_ids), device=self.device)
        self._prompt_ids = prompt_ids
        self._unfinished = torch.ones_like(self.all_rows)
        self._needs_noise = np.ones(len(prompt_ids), bool)
        self._seen_tokens: Tensor | None = None
        self._last_draw: tuple[Tensor, Tensor] | None = None  # A CPU's state before it, and noise.
        self._next_tokens = backend_for(self.device).next_tokens

    def sample(self, scores: Scores) -> Tensor:
        """Choose a token for every row. Returns [3, batch]; see the kernel `next_tokens`.

        The caller may clear rows' flags in the result, to finish those too.
        """
        values = scores.values.to(self.device)
        shape = (len(self._prompt_ids), values.shape[1])
        if self.tracks_seen_tokens and self._seen_tokens is None:
            self._seen_tokens = values.new_zeros(shape, dtype=torch.bool)
            row, index = (self._prompt_ids < shape[1]).nonzero(as_tuple=True)
            self._seen_tokens[row, self._prompt_ids[row, index]] = True
        noise = None
        if self.do_sample and self.draw_noise:
            noise = self.draw_noise(shape[1])
        elif self.do_sample:
            empty = values.new_empty(shape, dtype=scores.noise_dtype)
            if empty.is_cpu:
                self._last_draw = (torch.get_rng_state(), empty)
            noise = fill_noise(empty, self._needs_noise).float()
        state = SamplerState(
            scores.rows, self._unfinished, self._seen_tokens, self.eos_token_ids, self.pad_token_id
        )
        with launching_on(self.device):
            status = self._next_tokens(values.contiguous(), noise, self.params, state)
        self._unfinished = status[1]
        return status

    def invalid_scores(self) -> RuntimeError:
        """Return stock's error. On a CPU stock raises it before it draws, so the draw is undone."""
        if self._last_draw:
            undo_draw(*self._last_draw)
        return RuntimeError(INVALID_SCORES)

    def note_unfinished(self, unfinished: np.ndarray) -> None:
        """Take the rows' flags once the host has them. Rows that are padded need no noise."""
        if self.pad_token_id is not None:
            self._needs_noise = unfinished != 0
