"""The part of a beam search's step that stays on the device: the choice of the running beams."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.engine.decode_loop import start_reading
from hfaccel.engine.graph_capture import CAPTURE_LOCK

RULED_OUT = np.float32(-1e9)  # Added to a score. Stock may still return such a sequence.


class Candidates(NamedTuple):
    """One step's continuations, each [prompts, candidates]."""

    scores: np.ndarray
    tokens: np.ndarray
    rows: np.ndarray  # The row that each extends.
    stops: np.ndarray
    running: np.ndarray  # [prompts, beams] The candidates that go on.


class RunningBeams:
    def __init__(self, model: Any, input_ids: Tensor, criteria: Any, config: Any) -> None:
        self.model, self.criteria, self.config = model, criteria, config
        self.input_ids = input_ids  # [rows, columns]
        shape = (len(input_ids) // config.num_beams, config.num_beams, 1)
        self._scores = torch.zeros(shape, dtype=torch.float32, device=input_ids.device)
        self._scores[:, 1:] = float(
            RULED_OUT
        )  # All beams begin alike, so only one may be extended.
        self._no_history = torch.zeros_like(self._scores, dtype=torch.int64)
        # Enough that all beams can go on, even if each one's best tokens end it.
        eos_count = 0 if config._eos_token_tensor is None else len(config._eos_token_tensor)
        self._count = config.num_beams * (1 + max(1, eos_count))

    def extend(
        self, scores: Tensor, all_scores: tuple[Tensor, ...] | None
    ) -> tuple[Tensor, Callable[[], Candidates]]:
        """Add a column to `input_ids`, from the tokens' scores [rows, vocab_size].

        Returns the row that each row continues, and a function that waits for the candidates.
        """
        (num_prompts, num_beams, _), length = self._scores.shape, self.input_ids.shape[1]
        totals = scores.reshape(num_prompts, num_beams, -1) + self._scores
        # Stock's own step, since releases differ in how they sample.
        with CAPTURE_LOCK if self.config.do_sample else nullcontext():
            best, sequences, rows = self.model._get_top_k_continuations(
                accumulated_log_probs=totals.flatten(1),
                running_sequences=F.pad(self.input_ids, (0, 1)).unflatten(0, totals.shape[:2]),
                running_beam_indices=self._no_history,
                cur_len=length,
                decoder_prompt_len=length,
                do_sample=self.config.do_sample,
                beams_to_keep=self._count,
                num_beams=num_beams,
                vocab_size=totals.shape[2],
                batch_size=num_prompts,
            )
        stops = self.criteria(sequences.flatten(0, 1), all_scores).view(best.shape)
        running_scores, kept = torch.add(best, stops, alpha=float(RULED_OUT)).topk(num_beams)
        self._scores, rows = running_scores[..., None], rows[..., 0]
        index = kept[..., None].expand(-1, -1, length + 1)
        self.input_ids = sequences.gather(1, index).flatten(0, 1)
        bits = best.float().view(torch.int32).long()
        read = start_reading(
            torch.cat([bits, sequences[..., -1].long(), rows, stops.long(), kept], 1)
        )

        def candidates() -> Candidates:
            bits, tokens, rows, stops, kept = np.hsplit(read(), self._count * np.arange(1, 5))
            return Candidates(
                bits.astype(np.int32).view(np.float32), tokens, rows, stops == 1, kept
            )

        return rows.gather(1, kept).flatten(), candidates
