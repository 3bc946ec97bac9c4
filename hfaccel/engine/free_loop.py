"""The loop for rows that go their own ways: launch, sample, and only then read the pass before.

So the next pass is queued before the tokens of the last have reached the host. A sequence that
turns out to have ended is computed once too often, and that token is dropped. Passes with
drafts run ahead likewise, though only the device knows yet how many tokens each has given.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.drafts.speculation import Speculation
from hfaccel.engine.engine import Engine
from hfaccel.engine.runner import Step
from hfaccel.engine.sampler import INVALID_SCORES, Sampler
from hfaccel.engine.sequence import NO_SLOT, Sequence, StopRule
from hfaccel.engine.slots import Sampled, Slots, sample_slots
from hfaccel.kernels.drafts.accept import Accepted
from hfaccel.kernels.runtime import start_reading, upload


class _Paths(NamedTuple):
    """The accepted tokens of a pass with drafts, on their way to the host."""

    sizes: dict[Sequence, int]  # Of the trees, in the pass's order.
    read: Callable[[], np.ndarray]  # See `Accepted`.


class FreeLoop:
    def __init__(self, engine: Engine, speculation: Speculation | None = None) -> None:
        self.engine = engine
        self.speculation = speculation
        self.scheduler = engine.scheduler
        self._in_flight: Sampled | None = None
        self._paths: _Paths | None = None  # Never while `_in_flight` is set.

    def start(self, sequences: list[Sequence], logits: Tensor) -> None:
        """Add sequences whose prompts have been computed, with their logits [rows, vocab_size]."""
        self.scheduler.add(sequences)
        self._sample(logits, Slots.one_each(sequences))

    def step(self) -> bool:
        """Run one pass. False if there was nothing to do."""
        if self._verify_drafts():
            return True
        if self._paths:
            return self.drain()
        step = self.scheduler.schedule()
        refused = self.scheduler.too_large
        self.scheduler.too_large = []
        for sequence, error in refused:
            self.end([sequence], error)
        if step is None:
            return self.drain() or bool(refused)
        logits, slots = self._launch(step)
        self.engine.commit(step)
        if self.speculation:
            self.speculation.count_plain_step()
        self._sample(logits, slots)
        return True

    def drain(self) -> bool:
        """Wait for any tokens that are on their way. Returns whether there were some."""
        sampled = self._in_flight
        paths = self._paths
        self.abandon_tokens()
        if sampled:
            for sequence in sampled.slots.sequences:
                sequence.slot = NO_SLOT
            self._read_sampled(sampled)
        if paths:
            self._read_paths(paths)
        return bool(sampled or paths)

    def abandon_tokens(self) -> None:
        """Forget any tokens that are on their way, after an error."""
        self._in_flight = None
        self._paths = None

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
            sequence.repeats_itself = None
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
        """Run a pass with a tree for each sequence, if that is likely to save time."""
        speculation = self.speculation
        if not speculation or (size := speculation.tree_size(not speculation.runs_ahead)) == 1:
            return False
        sequences = self.scheduler.running
        if not (sampler := _common_sampler(sequences)):
            return False
        is_planted = speculation.goes_on()
        may_have_ended = all(x.tokens_left <= 2 for x in sequences)
        if (may_have_ended or not is_planted) and self.drain():
            return True
        if not is_planted:
            speculation.plant([x.shown_ids() for x in sequences])
        verified = speculation.verify(size, sampler, self._paths.sizes if self._paths else None)
        if verified is None:
            return False
        accepted = speculation.accept(verified, sampler)
        sizes = dict(zip(verified.sequences, verified.draft.sizes.tolist(), strict=True))
        paths = _Paths(sizes, start_reading(accepted))
        speculation.keep(verified, accepted)
        self.drain()
        self._paths = paths
        if not (speculation.runs_ahead and sampler.device.type == accepted.device.type):
            self.drain()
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
        for sequence, logit_row in zip(*handed_over, strict=True):
            sequence.logits = logits[logit_row]
            if not sequence.is_done:
                _notify(sequence)

    def _read_sampled(self, sampled: Sampled) -> None:
        sequences = sampled.slots.sequences
        tokens, _, is_invalid = sampled.read_status().tolist()
        logprobs = sampled.read_logprobs().tolist() if sampled.read_logprobs else None
        rows = [row for row, sequence in enumerate(sequences) if not sequence.is_done]
        ended = _append(sequences, rows, tokens, is_invalid, logprobs)
        self._tell_owners(sequences, ended)

    def _read_paths(self, paths: _Paths) -> None:
        """Take one token for each sequence in turn, until its path or its answer ends."""
        assert self.speculation is not None
        sequences = list(paths.sizes)
        accepted = Accepted(*paths.read())
        lengths = (accepted.tokens >= 0).sum(1).tolist()
        rows = [row for row, sequence in enumerate(sequences) if not sequence.is_done]
        earlier = {row: len(sequences[row].ids) for row in rows}
        ended: dict[Sequence, BaseException | None] = {}
        for depth in range(max(lengths)):
            rows = [row for row in rows if depth < lengths[row] and sequences[row] not in ended]
            tokens = accepted.tokens[:, depth].tolist()
            ended |= _append(sequences, rows, tokens, accepted.is_invalid[:, depth].tolist(), None)
        for row, length in earlier.items():
            if count := len(sequences[row].ids) - length:
                if sequences[row].seq_len:  # Or it was preempted, and has lost this KV too.
                    self.scheduler.memory.accept(sequences[row], count)
                self.speculation.record(paths.sizes[sequences[row]], count)
        self._tell_owners(sequences, ended)

    def _tell_owners(
        self, sequences: list[Sequence], ended: dict[Sequence, BaseException | None]
    ) -> None:
        for error in dict.fromkeys(ended.values()):
            self.end([x for x, own in ended.items() if own is error], error)
        for sequence in sequences:
            if sequence.request.streams and not sequence.is_done:
                _notify(sequence)


def _common_sampler(sequences: list[Sequence]) -> Sampler | None:
    """Return a sampler that serves all their trees' nodes, if they are all ready to decode."""
    samplers = {x.request.sampler for x in sequences}
    kinds = {x.kind for x in samplers if x and not (x.processors or x.with_logprobs)}
    is_alike = len(kinds) == 1 and all(x and x.kind in kinds for x in samplers)
    are_ready = all(x.num_missing == 1 and x.num_answered for x in sequences)
    return sequences[0].request.sampler if is_alike and are_ready else None


def _append(
    sequences: list[Sequence],
    rows: list[int],
    tokens: list[int],
    is_invalid: list[int],
    logprobs: list[float] | None,
) -> dict[Sequence, BaseException | None]:
    """Give these rows a token each. Returns the sequences that end here, with any error."""
    ended: dict[Sequence, BaseException | None] = {}
    with_rules = []
    for row in rows:
        sequence = sequences[row]
        request = sequence.request
        if is_invalid[row]:
            ended[sequence] = RuntimeError(INVALID_SCORES)
            continue
        sequence.ids.append(token := tokens[row])
        if logprobs:
            sequence.logprobs.append(logprobs[row])
        if sequence.repeats_itself:
            sequence.repeats_itself.add(token)
        if token in request.eos_token_ids or sequence.answer_len >= request.max_new_tokens:
            ended[sequence] = None
        elif request.stop_rules:
            with_rules.append(sequence)
    return ended | dict.fromkeys(_stopped(with_rules)) if with_rules else ended


def _notify(sequence: Sequence) -> None:
    if notify := sequence.request.notify:
        notify(sequence)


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
