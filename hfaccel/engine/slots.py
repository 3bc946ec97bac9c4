"""Samples for sequences that are at different steps, and that may each have their own sampler."""

from collections import abc, defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.sampler import NO_PENALTY, Sampler, Scores
from hfaccel.engine.sequence import Sequence
from hfaccel.kernels.runtime import start_reading, upload
from hfaccel.kernels.sampling.sampler import filtered_scores


class Slots(NamedTuple):
    """The tokens to choose.

    An object for each slot would make Python collect garbage every few hundred passes.
    """

    sequences: list[Sequence]
    logit_rows: list[int]

    @classmethod
    def one_each(cls, sequences: list[Sequence]) -> "Slots":
        return cls(list(sequences), list(range(len(sequences))))

    def add(self, sequence: Sequence, logit_row: int) -> None:
        self.sequences.append(sequence)
        self.logit_rows.append(logit_row)

    def take(self, places: list[int]) -> "Slots":
        return Slots._make([column[place] for place in places] for column in self)


class Sampled(NamedTuple):
    """Tokens that are on the device, and on their way to the host."""

    slots: Slots
    tokens: Tensor  # [slots]
    read_status: abc.Callable[[], np.ndarray]  # See `next_tokens`.
    read_logprobs: abc.Callable[[], np.ndarray] | None


def sample_slots(logits: Tensor, slots: Slots, earlier: Sampled | None) -> Sampled:
    """Make one launch for each kind of sampler. `earlier` has the tokens that the host lacks."""
    by_sampler = defaultdict(list)
    for place, sequence in enumerate(slots.sequences):
        by_sampler[sequence.request.sampler].append(place)
    groups: dict[abc.Hashable, tuple[Sampler, list[int]]] = {}
    for sampler, places in by_sampler.items():
        assert sampler is not None
        groups.setdefault(sampler.kind, (sampler, []))[1].extend(places)
    results = [
        _sample_alike(logits, slots.take(places) if len(groups) > 1 else slots, sampler, earlier)
        for sampler, places in groups.values()
    ]
    (status, logprobs), *others = results
    if others:
        order = upload(np.concatenate([x for _, x in groups.values()]).argsort(), status.device)
        status = torch.cat([part for part, _ in results], 1)[:, order]
        if any(part is not None for _, part in results):
            parts = [x[0].float() if part is None else part for x, part in results]
            logprobs = torch.cat(parts)[order]
    read_logprobs = None if logprobs is None else start_reading(logprobs)
    return Sampled(slots, status[0], start_reading(status), read_logprobs)


def _sample_alike(
    logits: Tensor, slots: Slots, sampler: Sampler, earlier: Sampled | None
) -> tuple[Tensor, Tensor | None]:
    device = sampler.device
    logits = logits.to(device)
    rows = [sequence.row for sequence in slots.sequences]
    if rows != sampler.rows:
        has_penalty = sampler.params.penalty != 1
        sampler.start(rows, _shown_ids(slots, earlier, device) if has_penalty else None)
    is_in_order = slots.logit_rows == list(range(len(rows)))
    logit_rows = sampler.all_rows if is_in_order else upload(np.array(slots.logit_rows), device)
    noise = None
    if sampler.noise or sampler.processors:
        steps = np.array([sequence.num_answered for sequence in slots.sequences])
    if sampler.processors:
        logits = logits[logit_rows].float()
        logit_rows = sampler.all_rows
        for step in np.unique(steps).tolist():  # Stock's processors take ids of one length.
            (places,) = (steps == step).nonzero()
            ids = _shown_ids(slots.take(places.tolist()), earlier, device)
            index = upload(places, device)
            logits[index] = sampler.processors(np.array(rows)[places])(ids, logits[index])
    if sampler.noise:
        noise = sampler.noise.draw(steps, np.array(rows), logits.shape[1])
    status = sampler.sample(Scores(logits, logit_rows), noise)
    if not sampler.with_logprobs:
        return status, None
    scores = filtered_scores(
        logits[logit_rows].float() / sampler.params.temperature, sampler.params
    )
    return status, scores.log_softmax(1).gather(1, status[0, :, None])[:, 0]


def _shown_ids(slots: Slots, earlier: Sampled | None, device: torch.device) -> Tensor:
    """Return the ids before each slot, [slots, columns]. `NO_PENALTY` fills any space."""
    known = [sequence.shown_ids() for sequence in slots.sequences]
    late = [(i, len(known[i]), x.slot) for i, x in enumerate(slots.sequences) if x.slot >= 0]
    width = max([*map(len, known), *(column + 1 for _, column, _ in late)])
    ids = np.full((len(known), width), NO_PENALTY, np.int32)
    for own, shown in zip(ids, known, strict=True):
        own[: len(shown)] = shown
    on_device = upload(ids, device).long()
    if late and earlier:
        places, columns, sources = upload(np.array(late).T, device)
        on_device[places, columns] = earlier.tokens[sources]
    return on_device
