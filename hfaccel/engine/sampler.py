"""Chooses tokens for rows that have the same settings, with the same random numbers as stock."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.noise import Noise, fill_noise, undo_draw
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.runtime import launching_on, upload
from hfaccel.kernels.sampling.sampler import SamplerState, SamplingParams

INVALID_SCORES = "probability tensor contains either `inf`, `nan` or element < 0"  # As torch says.
NO_PENALTY = np.iinfo(np.int32).max  # An id that only fills space among the penalised ones.


class Scores(NamedTuple):
    """What a step's tokens are chosen from."""

    values: Tensor  # [any number of rows, vocab_size]
    rows: Tensor  # [batch] Each row's place in `values`.
    noise_dtype: torch.dtype = torch.float32


class Sampler:
    """Keeps its rows' stop flags and penalised tokens on the device, from one step to the next."""

    all_rows: Tensor  # Counts through the rows of `start`.
    vocab_size: int  # Of the latest scores.

    def __init__(self, device: torch.device, params: SamplingParams, do_sample: bool) -> None:
        """Like stock, it samples on the device of the ids, and so from that device's generator."""
        self.device = device
        self.params = params  # This and the EOS ids may change between steps.
        self.do_sample = do_sample
        self.eos_token_ids: Tensor | None = None
        self.pad_token_id: int | None = None  # For finished rows. Without one they go on.
        self.ignored_columns: np.ndarray | None = None  # By row, those that a penalty leaves out.
        self.rows: list[int] | None = None  # Those of `start`, while its state is theirs.
        # For rows that are out of step; see `slots`.
        self.noise: Noise | None = None
        # Given rows, it returns their logits processors, which come before `params`.
        self.processors: Callable[[np.ndarray], Callable[[Tensor, Tensor], Tensor]] | None = None
        self.with_logprobs = False
        self._last_draw: tuple[Tensor, Tensor] | None = None  # A CPU's state before it, and noise.

    @property
    def kind(self) -> Hashable:
        """Rows whose samplers are of one kind can be sampled together, by any of those."""
        is_plain = self.params == SamplingParams() and not (self.processors or self.with_logprobs)
        return self if self.do_sample or not is_plain else None

    def start(self, rows: list[int], penalised: Tensor | None) -> None:
        """Begin with these rows of the caller's batch. A penalty starts from ids [rows, any]."""
        self.rows = rows
        self.all_rows = torch.arange(len(rows), device=self.device)
        self._unfinished = torch.ones_like(self.all_rows)
        self._needs_noise = np.ones(len(rows), bool)
        self._penalised = penalised
        self._seen_tokens: Tensor | None = None

    def sample(self, scores: Scores, noise: Tensor | None = None) -> Tensor:
        """Choose a token for every row. Returns [3, rows]; see the kernel `next_tokens`.

        Unless `noise` is given, it is stock's next draw. The caller may clear rows' flags in the
        result, to finish those too.
        """
        values = scores.values.to(self.device).contiguous()
        self.vocab_size = values.shape[1]
        if self._penalised is not None:
            self._seen_tokens = self._mark(self._penalised, values.shape[1])
            self._penalised = None
        if self.do_sample and noise is None:
            empty = values.new_empty(len(self.all_rows), values.shape[1], dtype=scores.noise_dtype)
            self._last_draw = (torch.get_rng_state(), empty) if empty.is_cpu else None
            noise = fill_noise(empty, self._needs_noise).float()
        state = SamplerState(
            scores.rows, self._unfinished, self._seen_tokens, self.eos_token_ids, self.pad_token_id
        )
        with launching_on(self.device):
            status = backend_for(self.device).next_tokens(values, noise, self.params, state)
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

    def _mark(self, ids: Tensor, vocab_size: int) -> Tensor:
        """Return [rows, vocab_size], which is true for the ids. Larger ones are left out."""
        ids = ids.long().clamp(max=vocab_size)
        if self.ignored_columns is not None:
            firsts = upload(self.ignored_columns[self.rows], self.device)
            columns = torch.arange(ids.shape[1], device=self.device)
            ids = ids.masked_fill(columns < firsts[:, None], vocab_size)
        is_seen = torch.zeros(len(ids), vocab_size + 1, dtype=torch.bool, device=self.device)
        return is_seen.scatter_(1, ids, True)[:, :-1].contiguous()
