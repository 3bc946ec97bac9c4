"""The part of a beam search's step that stays on the device: the choice of the running beams."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.decode_loop import start_reading
from hfaccel.engine.graph_capture import CAPTURE_LOCK
from hfaccel.patches.stopping import FUSABLE_CRITERIA

RULED_OUT = np.float32(-1e9)  # Added to a score. Stock may still return such a sequence.


class Candidates(NamedTuple):
    """One step's continuations, each [prompts, candidates]."""

    scores: np.ndarray
    tokens: np.ndarray
    rows: np.ndarray  # The row that each extends.
    stops: np.ndarray
    running: np.ndarray  # [prompts, beams] The candidates that go on.


class Choice(NamedTuple):
    tokens: Tensor  # [rows]
    parents: Tensor  # [rows] The beam, of its own prompt, that each row continues.
    read_candidates: Callable[[], Candidates]  # It waits for the device.


class RunningBeams:
    """It launches as little as it can, since for a small model the host sets the pace."""

    def __init__(
        self, model: Any, input_ids: Tensor, criteria: Any, config: Any, keeps_ids: bool
    ) -> None:
        """With `keeps_ids`, `input_ids` follows the beams. Otherwise it remains the prompts."""
        self.model, self.criteria, self.config = model, criteria, config
        self.input_ids, self.num_columns = input_ids, input_ids.shape[1]
        self._keeps_ids = keeps_ids or any(type(x) not in FUSABLE_CRITERIA for x in criteria)
        shape, device = (len(input_ids) // config.num_beams, config.num_beams), input_ids.device
        self._scores = torch.full(shape, float(RULED_OUT), dtype=torch.float32, device=device)
        self._scores[:, 0] = 0  # All beams begin alike, so only one may be extended.
        self._first_rows = np.arange(0, len(input_ids), config.num_beams)[:, None]
        # Enough that all beams can go on, even if each one's best tokens end it.
        eos_count = 0 if config._eos_token_tensor is None else len(config._eos_token_tensor)
        self._count = config.num_beams * (1 + max(1, eos_count))

    def extend(self, scores: Tensor, all_scores: tuple[Tensor, ...] | None) -> Choice:
        """Choose from the tokens' scores, [rows, vocab_size]."""
        (num_prompts, num_beams), vocab_size = self._scores.shape, scores.shape[1]
        totals = (scores + self._scores.view(-1, 1)).reshape(num_prompts, -1)
        best, places = self._sample(totals) if self.config.do_sample else totals.topk(self._count)
        tokens, self.num_columns = places % vocab_size, self.num_columns + 1
        if self._keeps_ids:
            by_prompt = self.input_ids.reshape(num_prompts, num_beams, -1)
            pasts = by_prompt.take_along_dim(places[..., None] // vocab_size, 1)
            ids = torch.cat([pasts, tokens[..., None]], 2)
        else:  # The criteria read only the length and the last column.
            ids = tokens[..., None].expand(-1, -1, self.num_columns)
        stops = self.criteria(ids.flatten(0, 1), all_scores).view(best.shape)
        self._scores, kept = torch.add(best, stops, alpha=float(RULED_OUT)).topk(num_beams)
        if self._keeps_ids:
            self.input_ids = ids.take_along_dim(kept[..., None], 1).flatten(0, 1)
        read = start_reading(torch.cat([best.float().view(torch.int32), places, stops, kept], 1))

        def candidates() -> Candidates:
            values, count = read(), self._count
            bits, places, stops = values[:, : 3 * count].reshape(-1, 3, count).swapaxes(0, 1)
            beams, tokens = np.divmod(places, vocab_size)
            best, rows = bits.astype(np.int32).view(np.float32), beams + self._first_rows
            return Candidates(best, tokens, rows, stops == 1, values[:, 3 * count :])

        chosen = places.gather(1, kept).view(-1)
        return Choice(chosen % vocab_size, chosen // vocab_size, candidates)

    def _sample(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `topk` would, from stock's own step: releases differ in their order."""
        (num_prompts, num_beams), vocab_size = (
            self._scores.shape,
            totals.shape[1] // self.config.num_beams,
        )
        blank = totals.new_zeros((num_prompts, num_beams, 1), dtype=torch.int64)
        with CAPTURE_LOCK:
            best, tokens, rows = self.model._get_top_k_continuations(
                accumulated_log_probs=totals,
                running_sequences=blank,
                running_beam_indices=blank,
                cur_len=0,
                decoder_prompt_len=0,
                do_sample=True,
                beams_to_keep=self._count,
                num_beams=num_beams,
                vocab_size=vocab_size,
                batch_size=num_prompts,
            )
        return best, (rows % num_beams * vocab_size + tokens)[..., 0]
