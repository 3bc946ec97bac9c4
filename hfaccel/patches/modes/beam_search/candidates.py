"""The part of a beam search's step that stays on the device: the choice of the running beams."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.graph_capture import Graph
from hfaccel.engine.graphs import Graphs
from hfaccel.engine.noise import DRAW_LOCK
from hfaccel.errors import Uncapturable
from hfaccel.kernels.runtime import start_reading
from hfaccel.patches.call.stopping import Stopping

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
    rows: Tensor  # [rows] That beam's row.
    read_candidates: Callable[[], Candidates]  # It waits for the device.


class _Chosen(NamedTuple):
    rows: Tensor  # [2, rows] The tokens and the parents of `Choice`.
    scores: Tensor  # Of the running beams.
    candidates: Tensor  # The parts of `Candidates` side by side, so that one copy reads them.


class RunningBeams:
    _chosen: _Chosen  # The graph's outputs.

    def __init__(
        self, model: Any, input_ids: Tensor, criteria: Any, config: Any, keeps_ids: bool
    ) -> None:
        """With `keeps_ids`, `input_ids` follows the beams. Otherwise it remains the prompts."""
        self.model = model
        self.criteria = criteria
        self.config = config
        self.input_ids = input_ids
        self.num_columns = input_ids.shape[1]
        self.stopping = Stopping(criteria, config, input_ids.device)
        self._keeps_ids = keeps_ids or bool(self.stopping.called)
        self._is_warm = False  # A step has run, outside a graph.
        self._graph: Graph | None = None
        self._is_capturable = True
        shape = (len(input_ids) // config.num_beams, config.num_beams)
        device = input_ids.device
        self._scores = torch.full(shape, float(RULED_OUT), dtype=torch.float32, device=device)
        self._scores[:, 0] = 0  # All beams begin alike, so only one may be extended.
        self._first_rows = np.arange(0, len(input_ids), config.num_beams)[:, None]
        self._own_prompts = torch.arange(len(input_ids), device=device) // shape[1] * shape[1]
        # Enough that all beams can go on, even if each one's best tokens end it.
        eos_count = 0 if config._eos_token_tensor is None else len(config._eos_token_tensor)
        self._count = config.num_beams * (1 + max(1, eos_count))

    def extend(self, scores: Tensor, all_scores: tuple[Tensor, ...] | None) -> Choice:
        """Choose from the tokens' scores, [rows, vocab_size]."""
        self.num_columns += 1
        return self._choice(self._choose(scores, all_scores), scores.shape[1])

    def replay(self, values: Tensor, are_logits: bool, graphs: Graphs) -> Choice | None:
        """Do as `extend` does with these scores or logits, from a graph. None if it cannot."""
        is_plain = self._is_capturable and not (self.stopping.called or self.config.do_sample)
        if not is_plain or not self._is_warm or self.stopping.reached(self.num_columns + 1):
            return None
        device = self._scores.device  # The head may be on another.
        if self._graph is None:
            self._values = torch.empty_like(values, dtype=torch.float32, device=device)
            self._are_logits = are_logits
        with graphs.turn(device):
            try:
                if self._graph is None:
                    self._graph, self._chosen = graphs.capture(self._choose_in_graph, device)
            except Uncapturable:
                self._is_capturable = False
                return None
            self._values.copy_(values)
            self._graph.replay()
            self.num_columns += 1
            chosen = self._chosen._replace(rows=self._chosen.rows.clone())
            return self._choice(chosen, values.shape[1])

    def _choose_in_graph(self, is_warm_up: bool) -> Any:
        if is_warm_up:
            return None
        return self._choose(
            self._values.log_softmax(-1) if self._are_logits else self._values, None
        )

    def _choose(self, scores: Tensor, all_scores: Any) -> _Chosen:
        num_prompts, num_beams = self._scores.shape
        vocab_size = scores.shape[1]
        totals = (scores + self._scores.view(-1, 1)).reshape(num_prompts, -1)
        best, places = self._sample(totals) if self.config.do_sample else totals.topk(self._count)
        tokens = places % vocab_size
        if self.stopping.called:
            by_prompt = self.input_ids.reshape(num_prompts, num_beams, -1)
            pasts = by_prompt.take_along_dim(places[..., None] // vocab_size, 1)
            ids = torch.cat([pasts, tokens[..., None]], 2)
            stops = self.criteria(ids.flatten(0, 1), all_scores).view(best.shape)
        else:
            stops = torch.full_like(
                tokens, self.stopping.reached(self.num_columns), dtype=torch.bool
            )
            if (eos_token_ids := self.stopping.eos_token_ids()) is not None:
                stops |= (tokens[..., None] == eos_token_ids).any(-1)
        running_scores, kept = torch.add(best, stops, alpha=float(RULED_OUT)).topk(num_beams)
        chosen = places.gather(1, kept).view(-1)
        bits = best.float().view(torch.int32)
        self._is_warm = True
        joined = torch.cat([bits, places, stops, kept], 1)
        rows = torch.stack([chosen % vocab_size, chosen // vocab_size])
        return _Chosen(rows, running_scores, joined)

    def _choice(self, chosen: _Chosen, vocab_size: int) -> Choice:
        self._scores.copy_(chosen.scores)
        read = start_reading(chosen.candidates)
        count = self._count
        tokens, parents = chosen.rows
        rows = parents + self._own_prompts
        if self._keeps_ids:
            self.input_ids = torch.cat([self.input_ids.index_select(0, rows), tokens[:, None]], 1)

        def candidates() -> Candidates:
            values = read()
            bits, places, stops = values[:, : 3 * count].reshape(-1, 3, count).swapaxes(0, 1)
            beams, tokens = np.divmod(places, vocab_size)
            best = bits.astype(np.int32).view(np.float32)
            rows = beams + self._first_rows
            return Candidates(best, tokens, rows, stops == 1, values[:, 3 * count :])

        return Choice(tokens, parents, rows, candidates)

    def _sample(self, totals: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `topk` would, from stock's own step: releases differ in their order."""
        num_prompts, num_beams = self._scores.shape
        vocab_size = totals.shape[1] // num_beams
        blank = totals.new_zeros((num_prompts, num_beams, 1), dtype=torch.int64)
        with DRAW_LOCK:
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
