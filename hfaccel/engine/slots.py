"""Samples for rows that are at different steps, and that may each have their own settings."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.in_step import start_reading
from hfaccel.engine.request import Row, Sampling
from hfaccel.kernels.backend import backend_for
from hfaccel.kernels.runtime import launching_on, upload
from hfaccel.kernels.sampling.sampler import SamplerState, filtered_scores

_NO_TOKEN = np.iinfo(np.int32).max


class Slots(NamedTuple):
    """The tokens to choose. A row with a draft has a slot after each of the draft's tokens too.

    An object for each slot would make Python collect garbage every few hundred passes.
    """

    rows: list[Row]
    logit_rows: list[int]
    drafts: list[Sequence[int]]  # The draft's tokens before each slot.

    @classmethod
    def one_each(cls, rows: list[Row]) -> "Slots":
        return cls(list(rows), list(range(len(rows))), [()] * len(rows))

    def add(self, row: Row, logit_row: int, draft: Sequence[int] = ()) -> None:
        self.rows.append(row)
        self.logit_rows.append(logit_row)
        self.drafts.append(draft)

    def take(self, places: list[int]) -> "Slots":
        return Slots._make([column[place] for place in places] for column in self)


class Sampled(NamedTuple):
    tokens: Tensor  # [slots]
    read_status: Callable[[], np.ndarray]  # See `next_tokens`.
    read_logprobs: Callable[[], np.ndarray] | None


class RowSampler:
    def __init__(self, device: torch.device) -> None:
        self.device, self._next_tokens = device, backend_for(device).next_tokens
        self._counting = self._ones = torch.zeros(0, dtype=torch.int64, device=device)

    def sample(self, logits: Tensor, slots: Slots, earlier: Sampled | None) -> Sampled:
        """`earlier` has the rows' newest tokens, where the host does not have them yet."""
        logits, groups = logits.to(self.device).contiguous(), defaultdict(list)
        for place, row in enumerate(slots.rows):
            groups[row.sampling].append(place)
        if len(self._ones) < (most := max(len(slots.rows), len(logits))):
            self._counting = torch.arange(2 * most, device=self.device)
            self._ones = torch.ones_like(self._counting)

        results = []
        for sampling, places in groups.items():
            assert sampling is not None
            own = slots if len(groups) == 1 else slots.take(places)
            results.append(self._sample_alike(logits, own, sampling, earlier))
        (status, logprobs), *others = results
        if others:
            order = upload(np.concatenate([*groups.values()]).argsort(), self.device)
            status = torch.cat([part for part, _ in results], 1)[:, order]
            if any(part is not None for _, part in results):
                parts = [x[0].float() if part is None else part for x, part in results]
                logprobs = torch.cat(parts)[order]
        read_logprobs = None if logprobs is None else start_reading(logprobs)
        return Sampled(status[0], start_reading(status), read_logprobs)

    def _sample_alike(
        self, logits: Tensor, slots: Slots, sampling: Sampling, earlier: Sampled | None
    ) -> tuple[Tensor, Tensor | None]:
        count, vocab_size, logit_rows = len(slots.rows), logits.shape[1], slots.logit_rows
        is_identity = logit_rows == list(range(count))
        rows = self._counting[:count] if is_identity else upload(np.array(logit_rows), self.device)
        noise = seen_tokens = None
        if sampling.noise or sampling.processors:
            pairs = zip(slots.rows, slots.drafts, strict=True)
            steps = np.array([row.num_answered + len(draft) for row, draft in pairs])
            indices = np.array([row.index for row in slots.rows])
        if sampling.processors:
            logits, rows = logits[rows].float(), self._counting[:count]
            for step in np.unique(steps).tolist():  # Stock's processors take ids of one length.
                (places,) = (steps == step).nonzero()
                ids = self._histories(slots.take(places.tolist()), earlier)
                index = upload(places, self.device)
                logits[index] = sampling.processors(indices[places])(ids, logits[index])
        if sampling.params.penalty != 1:
            ids = self._histories(slots, earlier, for_penalty=True)
            is_seen = torch.zeros(count, vocab_size + 1, dtype=torch.bool, device=self.device)
            seen_tokens = is_seen.scatter_(1, ids.clamp(max=vocab_size), True)[:, :-1].contiguous()
        if sampling.noise:
            noise = sampling.noise.draw(steps, indices, vocab_size)
        state = SamplerState(rows, self._ones[:count], seen_tokens, None, None)
        with launching_on(self.device):
            status = self._next_tokens(logits, noise, sampling.params, state)
        if not sampling.with_logprobs:
            return status, None
        scores = filtered_scores(
            logits[rows].float() / sampling.params.temperature, sampling.params
        )
        return status, scores.log_softmax(1).gather(1, status[0, :, None])[:, 0]

    def _histories(
        self, slots: Slots, earlier: Sampled | None, for_penalty: bool = False
    ) -> Tensor:
        """Return the ids before each slot, [slots, columns]. `_NO_TOKEN` fills any space."""
        rows, _, drafts = slots
        pairs = zip(rows, drafts, strict=True)
        lengths = [len(row.prompt.history) + row.num_answered + len(draft) for row, draft in pairs]
        ids = np.empty((len(rows), max(lengths)), np.int32)
        for own, row, draft in zip(ids, rows, drafts, strict=True):
            begin, end = len(row.prompt.history), len(row.prompt.history) + len(row.answer)
            own[:begin], own[begin:end] = row.prompt.history, row.answer
            own[end : end + len(draft)] = draft
            own[end + len(draft) :] = _NO_TOKEN
            if for_penalty:
                own[: min(row.penalty_start, begin)] = _NO_TOKEN
        histories = upload(ids, self.device).long()
        late = [(i, lengths[i] - 1, row.slot) for i, row in enumerate(rows) if row.slot >= 0]
        if late and earlier:
            places, columns, sources = upload(np.array(late).T, self.device)
            histories[places, columns] = earlier.tokens[sources]
        return histories
