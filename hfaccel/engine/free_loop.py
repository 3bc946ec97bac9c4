"""The loop of a continuous batch: schedule, execute, sample, update.

With graphs, a pass is queued before the tokens of the one before have reached the host. A row that
turns out to have ended is then computed once too often, and that token is dropped.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.kv_cache import KVCache
from hfaccel.engine import drafts as drafting
from hfaccel.engine.drafts import Acceptance, Drafter, draft_costs, draft_lengths
from hfaccel.engine.engine import Engine
from hfaccel.engine.request import Row, StopRule
from hfaccel.engine.sampler import INVALID_SCORES
from hfaccel.engine.scheduler import ContinuousScheduler, Plan
from hfaccel.engine.slots import RowSampler, Sampled, Slots
from hfaccel.kernels.runtime import upload

Drafts = dict[Row, list[int]]


class _InFlight(NamedTuple):
    """Tokens that have been sampled, and not yet read."""

    slots: Slots
    sampled: Sampled
    drafts: Drafts | None


class ContinuousLoop:
    def __init__(
        self,
        engine: Engine,
        kv_cache: KVCache,
        device: torch.device,
        *,
        speculate: bool,
        keeps_blocks: bool = False,
    ) -> None:
        """It samples on `device`. See `ContinuousScheduler` for `keeps_blocks`."""
        self.engine, self.sampler = engine, RowSampler(device)
        self.scheduler = ContinuousScheduler(engine, kv_cache, keeps_blocks)
        self.runs_ahead = engine.runner.uses_graphs and device.type == engine.executor.device.type
        self._costs, self._acceptance = (
            draft_costs(engine.executor) if speculate else None,
            Acceptance(),
        )
        self._in_flight: _InFlight | None = None
        self._most_rows = 0  # That have run at once since the loop was last idle.

    def start(self, rows: list[Row], logits: Tensor) -> None:
        """Add rows whose prompts have been computed, with their logits [rows, vocab_size]."""
        self.scheduler.add(rows)
        self._sample(logits, Slots.one_each(rows), None)

    def step(self) -> bool:
        """Run one pass. False if there was nothing to do."""
        drafts = self._draft()
        plan = self.scheduler.schedule(drafts)
        refused, self.scheduler.too_large = self.scheduler.too_large, []
        for row, error in refused:
            self.end([row], error)
        if plan is None:
            return self.drain() or bool(refused)
        drafts = drafts if plan.step and plan.step.batch.query_lens.max() > 1 else None
        logits, slots = self._execute(plan, drafts)
        self._count(plan)
        if not drafts:
            self.scheduler.advance(plan)
        self._sample(logits, slots, drafts)
        return True

    def drain(self) -> bool:
        """Wait for any tokens that are on their way. Returns whether there were some."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight:
            for row in in_flight.slots.rows:
                row.slot = -1
            self._update(in_flight)
        return in_flight is not None

    def use_engine(self, engine: Engine) -> None:
        """Go on with another engine, whose executor has the same cache groups."""
        self.drain()
        self.engine.close()
        self.engine = self.scheduler.engine = engine
        self.scheduler.replan()

    def abandon_tokens(self) -> None:
        """Forget any tokens that are on their way, after an error."""
        self._in_flight = None

    def feed(self, rows: list[Row], tokens: list[int]) -> None:
        """Give rows the tokens that their owner has sampled."""
        for row, token in zip(rows, tokens, strict=True):
            row.answer.append(token)
            row.logits = None
            if not (row.sequence.seq_len or row in self.scheduler.waiting):
                self.scheduler.waiting.appendleft(row)
        self.scheduler.replan()

    def end(self, rows: list[Row], error: BaseException | None = None) -> None:
        """End those of the rows that have not ended, and tell their owners."""
        rows = [row for row in rows if not row.is_done]
        for row in rows:
            row.is_done, row.error, row.drafter = True, error, None
        self.scheduler.remove(rows)
        for row in rows:
            if row.notify:
                row.notify(row)

    # Executing

    def _execute(self, plan: Plan, drafts: Drafts | None) -> tuple[Tensor, Slots]:
        """Queue the pass. Returns logits, and the tokens to choose from them."""
        runner, device = self.engine.runner, self.engine.executor.device
        if drafts and plan.step:
            ids, positions, slots = list[int](), list[int](), Slots([], [], [])
            for row, draft in drafts.items():
                for count in range(len(draft) + 1):
                    slots.add(row, len(ids) + count, draft[:count])
                ids += (row.answer[-1], *draft)
                positions += range(first := row.sequence.next_position, first + len(draft) + 1)
            inputs = upload(np.array([ids]), device)
            return runner.run_step(plan.step, inputs, np.array(positions))[0], slots
        slots = Slots.one_each(plan.decoding)
        if plan.chunks is None:
            assert plan.step is not None
            inputs = self._newest_tokens(plan.decoding)[:, None]
            return runner.run_step(plan.step, inputs)[:, 0], slots

        outputs, num_tokens, chunk_ids = list(slots.logit_rows), len(plan.decoding), []
        chunk_positions = [np.array([x.sequence.next_position for x in plan.decoding], np.int64)]
        for row, count in zip(plan.prefilling, plan.chunks.query_lens.tolist(), strict=True):
            chunk = slice(row.sequence.seq_len, row.sequence.seq_len + count)
            chunk_ids.append(row.tokens()[chunk])
            chunk_positions.append(row.positions()[chunk])
            num_tokens += count
            if count == row.num_missing:
                for copy in (row, *plan.copies.get(row, ())):
                    slots.add(copy, len(outputs))
                outputs.append(num_tokens - 1)
        inputs = upload(np.concatenate(chunk_ids), device)
        if plan.decoding:
            inputs = torch.cat([self._newest_tokens(plan.decoding), inputs])
        packed, decodes = np.concatenate(chunk_positions), plan.step.batch if plan.step else None
        hidden_states = runner.run_prefill(
            plan.chunks, inputs, packed, int(packed.max()), np.array(outputs, np.int64), decodes
        )
        if not outputs:
            return hidden_states, slots
        return self.engine.executor.compute_logits(hidden_states[None])[0], slots

    def _newest_tokens(self, rows: list[Row]) -> Tensor:
        device, places = self.engine.executor.device, [row.slot for row in rows]
        sampled = self._in_flight.sampled.tokens if self._in_flight else None
        if sampled is not None and places == list(range(len(places))):
            return sampled[: len(places)].to(device)
        known = [row.answer[-1] for row in rows if row.slot < 0]
        if sampled is None:
            return upload(np.array(known), device)
        index = np.array(places)
        index[index < 0] = len(sampled) + np.arange(len(known))
        uploaded = upload(np.concatenate([index, np.array(known, np.int64)]), device)
        return torch.cat([sampled.to(device), uploaded[len(rows) :]])[uploaded[: len(rows)]]

    def _count(self, plan: Plan) -> None:
        num_rows = len(plan.decoding) + len(plan.prefilling)
        is_replay = self.engine.runner.is_replaying and plan.chunks is None
        for usage in {row.usage for row in plan.decoding}:
            usage.count_step(num_rows, is_replay)
        if plan.step is None or plan.step.number == 0:
            for usage in {row.usage for row in self.scheduler.running}:
                usage.count_kv(self.scheduler.kv_cache.budget.held)

    # Sampling and updating

    def _sample(self, logits: Tensor, slots: Slots, drafts: Drafts | None) -> None:
        """Queue the sampler, and meanwhile act on the tokens of the pass before."""
        handed_over = slots.take([i for i, row in enumerate(slots.rows) if row.sampling is None])
        if handed_over.rows:
            slots = slots.take([i for i, row in enumerate(slots.rows) if row.sampling])
        earlier = self._in_flight.sampled if self._in_flight else None
        sampled = self.sampler.sample(logits, slots, earlier) if slots.rows else None
        self.drain()
        if sampled:
            self._in_flight = _InFlight(slots, sampled, drafts)
            for place, row in enumerate(slots.rows):
                row.slot = place
        if drafts or handed_over.rows or not self.runs_ahead:
            self.drain()
        for row, logit_row in zip(handed_over.rows, handed_over.logit_rows, strict=True):
            row.logits = logits[logit_row]
            if row.notify and not row.is_done:
                row.notify(row)

    def _update(self, in_flight: _InFlight) -> None:
        slots, sampled, drafts = in_flight
        tokens, _, is_invalid = sampled.read_status().tolist()
        logprobs = sampled.read_logprobs().tolist() if sampled.read_logprobs else None
        rows, ended = slots.rows, list[Row]()
        places = [i for i, row in enumerate(rows) if not (slots.drafts[i] or row.is_done)]
        streaming = [rows[place] for place in places if rows[place].streams]
        while places:  # One token for each row in turn, as long as its draft has been right.
            going_on = []
            for place in places:
                row, token = rows[place], tokens[place]
                if is_invalid[place]:
                    self.end([row], RuntimeError(INVALID_SCORES))
                    continue
                row.answer.append(token)
                if logprobs:
                    row.logprobs.append(logprobs[place])
                if drafts:
                    self.scheduler.accept(row, 1)
                if row.drafter:
                    row.drafter.add(token)
                if token in row.eos_token_ids or len(row.answer) >= row.max_new_tokens:
                    ended.append(row)
                else:
                    going_on.append(place)
            stopped = _stopped([rows[place] for place in going_on if rows[place].stop_rules])
            ended += stopped
            places = [
                place + 1
                for place in (going_on if drafts else ())
                if _continues(slots, place, tokens[place]) and rows[place] not in stopped
            ]
        if ended:
            self.end(ended)
        for row in streaming:
            if row.notify and not row.is_done:
                row.notify(row)

    # Drafting

    def _draft(self) -> Drafts | None:
        """Return a draft for each decoding row, if verifying them is likely to save time."""
        scheduler = self.scheduler
        num_rows = len(scheduler.running)
        self._most_rows = max(self._most_rows, num_rows) if num_rows else 0
        if not self._costs or scheduler.waiting or self._most_rows > self._costs.max_rows:
            return None
        if self._in_flight and self._draft_lengths(scheduler.running):
            self.drain()
        if self._in_flight or len(rows := scheduler.decoding()) < len(scheduler.running):
            return None
        if not (lengths := self._draft_lengths(rows)):
            return None
        pairs, vocab_size = zip(rows, lengths, strict=True), self.engine.executor.vocab_size
        return {row: row.drafter.draft(length, vocab_size) for row, length in pairs if row.drafter}

    def _draft_lengths(self, rows: list[Row]) -> list[int] | None:
        assert self._costs is not None
        if not rows or any(row.sampling is None or row.sampling.processors for row in rows):
            return None
        if new := [row for row in rows if row.drafter is None]:
            for row in new:
                row.drafter = Drafter(row.tokens(), self._acceptance)
            for row in new:
                alike = (x.drafter for x in rows if x.prompt is row.prompt and x is not row)
                assert row.drafter is not None
                row.drafter.siblings = [x for x in alike if x][: drafting.MAX_SIBLINGS]
        costs = self._costs
        limits = [costs.limit(x.sequence.seq_len, x.max_new_tokens - x.num_answered) for x in rows]
        return draft_lengths([row.drafter for row in rows if row.drafter], limits, costs)


def _continues(slots: Slots, place: int, token: int) -> bool:
    """Whether the next slot is the same row's, and was computed from this very token."""
    draft = slots.drafts[place + 1] if place + 1 < len(slots.rows) else ()
    return bool(draft) and draft[-1] == token


def _stopped(rows: list[Row]) -> list[Row]:
    """Apply the rows' stop rules, on the host."""
    groups: dict[tuple[StopRule, int], list[tuple[Row, np.ndarray]]] = defaultdict(list)
    for row in rows:
        for rule in row.stop_rules:
            ids = row.history(rule.num_tokens)
            groups[rule, len(ids)].append((row, ids))
    stopped: dict[Row, None] = {}
    for (rule, _), members in groups.items():
        is_met = rule.criterion(torch.from_numpy(np.stack([ids for _, ids in members])), None)
        stopped |= {row: None for (row, _), x in zip(members, is_met.tolist(), strict=True) if x}
    return list(stopped)
