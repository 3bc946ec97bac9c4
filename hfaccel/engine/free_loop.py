"""The loop for rows that go their own ways: launch, sample, and only then read the pass before.

So the next pass is queued before the tokens of the last have reached the host. A sequence that
turns out to have ended is computed once too often, and that token is dropped.
"""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.engine import Engine
from hfaccel.engine.runner import Step
from hfaccel.engine.sampler import INVALID_SCORES
from hfaccel.engine.sequence import NO_SLOT, Sequence, StopRule
from hfaccel.engine.slots import Sampled, Slots, sample_slots
from hfaccel.kernels.runtime import upload


class FreeLoop:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.scheduler = engine.scheduler
        self._in_flight: Sampled | None = None

    def start(self, sequences: list[Sequence], logits: Tensor) -> None:
        """Add sequences whose prompts have been computed, with their logits [rows, vocab_size]."""
        self.scheduler.add(sequences)
        self._sample(logits, Slots.one_each(sequences))

    def step(self) -> bool:
        """Run one pass. False if there was nothing to do."""
        if self._verify_drafts():
            return True
        step = self.scheduler.schedule()
        refused = self.scheduler.too_large
        self.scheduler.too_large = []
        for sequence, error in refused:
            self.end([sequence], error)
        if step is None:
            return self.drain() or bool(refused)
        logits, slots = self._launch(step)
        self.engine.commit(step)
        self._sample(logits, slots)
        return True

    def drain(self) -> bool:
        """Wait for any tokens that are on their way. Returns whether there were some."""
        sampled = self._in_flight
        self._in_flight = None
        if sampled:
            for sequence in sampled.slots.sequences:
                sequence.slot = NO_SLOT
            self._read(sampled)
        return sampled is not None

    def abandon_tokens(self) -> None:
        """Forget any tokens that are on their way, after an error."""
        self._in_flight = None

    def feed(self, sequences: list[Sequence], tokens: list[int]) -> None:
        """Give sequences the tokens that their owner has sampled."""
        scheduler = self.scheduler
        for sequence, token in zip(sequences, tokens, strict=True):
            sequence.ids.append(token)
            sequence.logits = None
            if not (sequence.seq_len or sequence in scheduler.waiting):
                scheduler.waiting.appendleft(sequence)
        scheduler.replan()

    def end(self, sequences: list[Sequence], error: BaseException | None = None) -> None:
        """End those of the sequences that have not ended, and tell their owners."""
        sequences = [x for x in sequences if not x.is_done]
        for sequence in sequences:
            sequence.is_done = True
            sequence.error = error
            sequence.drafter = None
        self.scheduler.remove(sequences)
        for sequence in sequences:
            _notify(sequence)

    def _launch(self, step: Step) -> tuple[Tensor, Slots]:
        """Queue the pass. Returns logits, and the tokens to choose from them."""
        decoding = step.decodes.sequences if step.decodes else []
        slots = Slots.one_each(decoding)
        if self.scheduler.memory.replays_answers:  # Those that are behind have their next token.
            slots = slots.take([i for i, x in enumerate(decoding) if x.num_missing == 1])
        output = self.engine.launch(step, self._newest_tokens(decoding) if decoding else None)
        if step.prompts is None:
            return output[:, 0], slots
        # Each prompt that has ended has an entry, and one output.
        for logit_row, (sequence, copies) in enumerate(step.copies.items(), len(decoding)):
            for own in (sequence, *copies):
                slots.add(own, logit_row)
        return self.engine.runner.logits(output) if slots.sequences else output, slots

    def _newest_tokens(self, sequences: list[Sequence]) -> Tensor:
        """Return [sequences, 1], without waiting for those that only the device has."""
        device = self.engine.runner.device
        places = [sequence.slot for sequence in sequences]
        sampled = self._in_flight.tokens if self._in_flight else None
        if sampled is not None and places == list(range(len(places))):
            return sampled[: len(places), None].to(device)
        known = np.array([x.ids[-x.num_missing] for x in sequences if x.slot < 0], np.int64)
        if sampled is None:
            return upload(known[:, None], device)
        index = np.array(places)
        index[index < 0] = len(sampled) + np.arange(len(known))
        uploaded = upload(np.concatenate([index, known]), device)
        tokens = torch.cat([sampled.to(device), uploaded[len(places) :]])
        return tokens[uploaded[: len(places)], None]

    def _verify_drafts(self) -> bool:
        """Run a pass with a draft for each sequence, if that is likely to save time."""
        if not self.engine.draft_lengths():
            return False
        samplers = (sequence.request.sampler for sequence in self.scheduler.running)
        if not all(sampler and not sampler.processors for sampler in samplers):
            return False
        self.drain()
        sequences = self.scheduler.sort_running()[0]
        if sum(x.num_missing == 1 for x in sequences) < len(self.scheduler.running):
            return False
        if not (launched := self.engine.launch_drafts([x.ids[-1] for x in sequences])):
            return False
        drafts, logits = launched
        slots = Slots([], [], [])
        for sequence, draft in zip(sequences, drafts, strict=True):
            for count in range(len(draft) + 1):
                slots.add(sequence, len(slots.sequences), draft[:count])
        self._read(sample_slots(logits, slots, None), is_verified=True)
        return True

    def _sample(self, logits: Tensor, slots: Slots) -> None:
        """Queue the samplers, and meanwhile act on the tokens of the pass before."""
        places = [i for i, x in enumerate(slots.sequences) if x.request.is_awaited]
        handed_over = slots.take(places)
        if places:
            slots = slots.take([i for i, x in enumerate(slots.sequences) if x.request.sampler])
        sampled = sample_slots(logits, slots, self._in_flight) if slots.sequences else None
        self.drain()
        self._in_flight = sampled
        for place, sequence in enumerate(slots.sequences):
            sequence.slot = place
        runner = self.engine.runner
        is_async = sampled and sampled.tokens.device.type == runner.device.type
        if places or not (is_async and runner.runs_ahead):
            self.drain()
        for sequence, logit_row, _ in zip(*handed_over, strict=True):
            sequence.logits = logits[logit_row]
            if not sequence.is_done:
                _notify(sequence)

    def _read(self, sampled: Sampled, is_verified: bool = False) -> None:
        """Take tokens that reach the host: one for each sequence in turn, while drafts hold."""
        sequences, _, drafts = sampled.slots
        tokens, _, is_invalid = sampled.read_status().tolist()
        logprobs = sampled.read_logprobs().tolist() if sampled.read_logprobs else None
        places = [i for i, x in enumerate(sequences) if not (drafts[i] or x.is_done)]
        streaming = [sequences[place] for place in places if sequences[place].request.streams]
        ended = []
        while places:
            going_on = []
            for place in places:
                sequence = sequences[place]
                request = sequence.request
                if is_invalid[place]:
                    self.end([sequence], RuntimeError(INVALID_SCORES))
                    continue
                sequence.ids.append(token := tokens[place])
                if logprobs:
                    sequence.logprobs.append(logprobs[place])
                if is_verified:
                    self.engine.accept(sequence)
                if sequence.drafter:
                    sequence.drafter.add(token)
                if token in request.eos_token_ids or sequence.answer_len >= request.max_new_tokens:
                    ended.append(sequence)
                else:
                    going_on.append(place)
            stopped = _stopped([sequences[x] for x in going_on if sequences[x].request.stop_rules])
            ended += stopped
            places = [
                place + 1
                for place in (going_on if is_verified else ())
                if _was_drafted(sampled.slots, place, tokens[place])
                and sequences[place] not in stopped
            ]
        if ended:
            self.end(ended)
        for sequence in streaming:
            if not sequence.is_done:
                _notify(sequence)


def _notify(sequence: Sequence) -> None:
    if notify := sequence.request.notify:
        notify(sequence)


def _was_drafted(slots: Slots, place: int, token: int) -> bool:
    """Whether the next slot is the same sequence's, and was computed from this very token."""
    draft = slots.drafts[place + 1] if place + 1 < len(slots.drafts) else ()
    return bool(draft) and draft[-1] == token


def _stopped(sequences: list[Sequence]) -> list[Sequence]:
    """Apply the sequences' stop rules, on the host."""
    groups: dict[tuple[StopRule, int], dict[Sequence, np.ndarray]] = defaultdict(dict)
    for sequence in sequences:
        for rule in sequence.request.stop_rules:
            ids = sequence.shown_ids(rule.num_tokens)
            groups[rule, len(ids)][sequence] = ids
    stopped: dict[Sequence, None] = {}
    for (rule, _), members in groups.items():
        are_met = rule.criterion(torch.from_numpy(np.stack([*members.values()])), None).tolist()
        stopped |= {x: None for x, is_met in zip(members, are_met, strict=True) if is_met}
    return list(stopped)
