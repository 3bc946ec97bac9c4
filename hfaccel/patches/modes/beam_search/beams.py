"""Beam search's bookkeeping, on the host, with stock's arithmetic and its order among ties.

Each step offers some candidates per prompt. They are numbered through all the steps, and each
names the one that it extends, so no sequence is copied until the search ends.
"""

from typing import Any

import numpy as np
import torch

from hfaccel.kernels.runtime import upload
from hfaccel.patches.modes.beam_search.candidates import RULED_OUT, Candidates

NO_CANDIDATE = -1


class Ranking:
    """The indices that `torch.topk` would give on the device, mostly without asking it."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.count = count
        self.device = device
        self._asked = b""
        self._answer = np.zeros(0, np.int64)

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """Return the indices of each prompt's `count` best scores, the best first."""
        descending = np.sort(scores)[:, ::-1]  # NaN comes first, and counts as a tie.
        best = descending[:, : self.count + 1]
        if (best[:, :-1] > best[:, 1:]).all():
            return np.argsort(-scores)[:, : self.count]
        # Only the device knows its order among ties. The same ones recur until a beam finishes.
        if (asked := scores.tobytes()) != self._asked:
            indices = upload(scores, self.device).topk(self.count).indices
            self._asked = asked
            self._answer = indices.cpu().numpy()
        return self._answer


class Beams:
    """The running and finished beams. Arrays are [prompts, beams] unless they say otherwise."""

    def __init__(self, prompts: int, max_steps: int, config: Any, device: torch.device) -> None:
        shape = (prompts, config.num_beams)
        self.config = config
        self.max_steps = max_steps
        self.goes_on = True
        self._running = np.full(shape, NO_CANDIDATE)
        self._finished = self._running.copy()
        self._finished_scores = np.full(shape, RULED_OUT)
        self._is_finished = np.zeros(shape, bool)
        self._may_improve = np.ones((prompts, 1), bool)
        self._prompt = np.arange(prompts)[:, None]
        self._rank_finished = Ranking(shape[1], device)
        # Per step, [3, prompts, candidates]: the token, and the row and candidate that it extends.
        self._steps: list[np.ndarray] = []

    @np.errstate(all="ignore")
    def advance(self, candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
        """Take a step's candidates. Returns each row's next token and its parent row."""
        scores, tokens, rows, stops, running = candidates
        numbers = np.arange(scores.size).reshape(scores.shape) + scores.size * len(self._steps)
        self._steps.append(np.stack([tokens, rows, self._running.ravel()[rows]]))

        kept = self._prompt, running
        self._running = numbers[kept]
        self._finish(scores, numbers, stops)
        best_running = (scores + stops * RULED_OUT)[kept][:, :1]
        self.goes_on = self._can_improve(best_running) and not stops.all()
        return tokens[kept].ravel(), rows[kept].ravel()

    def best(self, count: int, pad_token_id: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each prompt's best sequences: their new tokens, source rows and scores."""
        candidates = np.stack(self._steps, 1).reshape(3, -1)
        numbers = self._finished[:, :count].flatten()
        lengths = numbers // self._steps[0][0].size + 1
        tokens = np.full((len(numbers), lengths.max()), pad_token_id)
        rows = np.full(tokens.shape, -1, np.int32)
        for step in reversed(range(tokens.shape[1])):
            has = lengths > step
            tokens[has, step], rows[has, step], numbers[has] = candidates[:, numbers[has]]
        return tokens, rows, self._finished_scores[:, :count].flatten()

    def _finish(self, scores: np.ndarray, numbers: np.ndarray, stops: np.ndarray) -> None:
        """Let the candidates that stop compete with the sequences that finished before."""
        finishes = stops.copy()
        finishes[:, self.config.num_beams :] = False  # The rest are spares, to keep beams running.
        is_full = self._is_finished.all(1, keepdims=True) & (self.config.early_stopping is True)
        scores = self._for_length(scores, len(self._steps))
        for is_barred in (is_full, ~self._may_improve, ~finishes):
            scores += is_barred * RULED_OUT

        scores = np.hstack([self._finished_scores, scores])
        kept = self._prompt, self._rank_finished(scores)
        self._finished_scores = scores[kept]
        self._finished = np.hstack([self._finished, numbers])[kept]
        self._is_finished = np.hstack([self._is_finished, finishes])[kept]

    def _can_improve(self, best_running: np.ndarray) -> bool:
        early = self.config.early_stopping
        penalty = self.config.length_penalty
        length = self.max_steps if early == "never" and penalty > 0 else len(self._steps)
        best = self._for_length(best_running, length)
        worst = np.where(self._is_finished, self._finished_scores.min(1, keepdims=True), RULED_OUT)
        self._may_improve &= (best > worst).any(1, keepdims=True)
        return bool(self._may_improve.any()) and not (early is True and self._is_finished.all())

    def _for_length(self, scores: np.ndarray, length: int) -> np.ndarray:
        return scores / np.float32(length**self.config.length_penalty)
