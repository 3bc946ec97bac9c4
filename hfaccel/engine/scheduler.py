"""Chooses the sequences of each pass: waiting and running queues, within the memory's budget.

Sequences are admitted in order, and their prompts share passes with those that are decoding. If
the memory runs out, the youngest is *preempted*: it gives up its KV, goes back to the head of the
queue, and is computed again later. A batch that fits is the case in which nobody waits.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
import torch

from hfaccel.engine.runner import Batch, Memory, Step
from hfaccel.engine.sequence import Sequence

Answer = TypeVar("Answer")

MAX_PREFILL_TOKENS = 8192  # Per pass, which bounds the activations.
MAX_RUNNING_ROWS = 1024  # More would make products no more efficient, and logits larger.
MAX_SCHEDULED_STEPS = 32  # Describing so many decode steps at once keeps the host ahead.
FEW_TOKENS = 1024  # Describing so many, as rows times steps, takes hardly longer than one.
# A mixed pass has no graph. With many rows and few prompts, the GPU would then wait for the host.
# So prompts gather in between, for one pass per so many decoding rows.
ROWS_PER_GATHERING_PASS = 256


class Scheduler:
    def __init__(self, memory: Memory, rows_may_wait: bool = False) -> None:
        """Unless `rows_may_wait`, all sequences run at once, or the memory raises its error."""
        self.memory = memory
        self.rows_may_wait = rows_may_wait
        self.max_rows = MAX_RUNNING_ROWS
        self.max_tokens = MAX_PREFILL_TOKENS
        self.evicts = True
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.finished: list[Sequence] = []  # Those that have kept their KV for their owners.
        self.too_large: list[tuple[Sequence, torch.OutOfMemoryError]] = []  # For the loop to end.
        self._followers: list[Sequence] = []  # Running, but waiting for their `beginning`.
        self._next_step: Step | None = None  # Set while steps that are already reserved remain.
        self._num_alike = 0.0  # Passes since the sequences last changed.
        self._num_gathering = math.inf  # Passes since the last with prompts, unless that was full.
        self._cohort_threshold = math.inf  # A cohort waits until no more than so many are running.

    def add(self, sequences: list[Sequence]) -> None:
        """Queue sequences. Those that have KV already run at once."""
        for sequence in sequences:
            (self.running if sequence.seq_len else self.waiting).append(sequence)
        self.replan()
        if not self.rows_may_wait:
            self._num_alike = math.inf

    def remove(self, sequences: list[Sequence]) -> None:
        """Let go of sequences that are done."""
        for sequence in sequences:
            is_kept = sequence.request.keeps_kv and not sequence.error
            if is_kept:  # A pass that ran ahead has computed its last token, which stock does not.
                sequence.drop_kv(len(sequence.ids) - 1)
                self.finished.append(sequence)
            self.memory.offer(sequence)
            if not is_kept:
                self.memory.free(sequence)
        self.running = [x for x in self.running if not x.is_done]
        self._stop_following(sequences)
        while self.waiting and self.waiting[0].is_done:
            self.waiting.popleft()
        self.replan()

    def release(self, sequences: list[Sequence]) -> None:
        """Let these keep no KV once they have finished, as some may have already."""
        for sequence in sequences:
            sequence.request.keeps_kv = False
            if sequence.is_done:
                self.memory.free(sequence)
        self.finished = [x for x in self.finished if x.request.keeps_kv]

    def preempt(self, sequence: Sequence) -> None:
        self.memory.offer(sequence)
        self.memory.free(sequence)
        self.running.remove(sequence)
        self._stop_following([sequence])
        self.waiting.appendleft(sequence)
        self.replan()

    def replan(self) -> None:
        self._next_step = None
        self._num_alike = 0

    def sort_running(self) -> tuple[list[Sequence], list[Sequence]]:
        """List those that are ready to decode, and those that have some prompt to compute."""
        decoding = []
        prefilling = []
        replays_answers = self.memory.replays_answers
        for sequence in self.running:
            length = len(sequence.ids) + (sequence.slot >= 0)
            num_answered = length - sequence.prompt_len
            num_decoded = num_answered if replays_answers else num_answered > 0
            if length - sequence.seq_len > num_decoded:
                prefilling.append(sequence)
            elif length > sequence.seq_len and num_answered < sequence.request.max_new_tokens:
                decoding.append(sequence)
        return decoding, prefilling

    def schedule(self) -> Step | None:
        """Plan the next pass. None if no sequence can run until a token arrives."""
        if self._next_step:
            return self._next_step
        if self.evicts:
            self.memory.evict(self.running)
        decoding, prefilling = self.sort_running()
        stands_alone = self._wants_cohorts()
        may_admit = not prefilling and self._may_admit(len(decoding))
        if may_admit and self._admit(self.max_tokens - len(decoding)):
            decoding, prefilling = self.sort_running()
        max_tokens = self.max_tokens
        while step := self._step_of(decoding, prefilling, max_tokens, stands_alone):
            if self._has_room(step):
                return self._reserve(self._with_later_steps(step))
            if self.finished:
                self._stop_keeping()
            # A lone sequence whose token is on its way is not refused yet: that may be its last.
            elif len(self.running) > 1 or self.running[0].slot >= 0:
                self.preempt(self.running[-1])
            elif step.prompts and max_tokens > 1:
                max_tokens = min(max_tokens, step.prompts.query_lens.item()) // 2
            else:
                self._refuse(self.running[0])
            decoding, prefilling = self.sort_running()
        return self._schedule_if_stuck()

    def schedule_tokens(self, count: int) -> Step:
        """Plan a pass of so many tokens for each running sequence."""
        step = self._step_for_all(np.full(len(self.running), count))
        self.memory.reserve(step)
        return step

    def schedule_trees(self, sizes: np.ndarray, reach: np.ndarray) -> Step | None:
        """Plan a pass of drafts; see `Batch`. None if they do not fit."""
        step = self._step_for_all(sizes, reach)
        if not self.memory.make_room(step):
            return None
        self.memory.reserve(step)
        return step

    def advance(self, step: Step) -> None:
        """Count a pass's tokens as computed. Until then, it can be dropped or run again."""
        if batch := step.decodes:
            for sequence, count in zip(batch.sequences, batch.query_lens.tolist(), strict=True):
                if not sequence.is_done:  # It may have left while the pass ran ahead.
                    sequence.seq_len += count
            goes_on = step is self._next_step and step.number + 1 < batch.num_steps
            self._next_step = step._replace(number=step.number + 1) if goes_on else None
        self._num_alike += 1
        self._num_gathering += step.prompts is None
        if batch := step.prompts:
            for sequence, count in zip(batch.sequences, batch.query_lens.tolist(), strict=True):
                sequence.seq_len += count
                if sequence.seq_len in (sequence.prompt_len, *sequence.checkpoints):
                    self.memory.offer(sequence)
                for copy in step.copies.get(sequence, ()):
                    self.memory.share(copy, sequence)
            for sequence in self._followers:
                if (shared := sequence.beginning) and shared.source.seq_len >= shared.length:
                    sequence.share_beginning(shared)
            self._followers = [x for x in self._followers if x.beginning]
            self.replan()

    def _stop_following(self, gone: list[Sequence]) -> None:
        """Let those that waited for these compute their own beginnings."""
        for sequence in self._followers:
            if sequence.beginning and (sequence in gone or sequence.beginning.source in gone):
                sequence.beginning = None

    # Admission

    def _wants_cohorts(self) -> bool:
        """Whether sequences have to join in large groups, each in passes of its own.

        Processors are called once for each step that any row is at, and a cohort keeps in step.
        """
        sampler = self.waiting[0].request.sampler if self.waiting else None
        return self.memory.joining_is_costly or bool(sampler and sampler.processors)

    def _may_admit(self, num_decoding: int) -> bool:
        if self._wants_cohorts() and len(self.running) > self._cohort_threshold:
            return False
        is_gathering = self._num_gathering < num_decoding // ROWS_PER_GATHERING_PASS
        return bool(self.waiting) and not is_gathering

    def _admit(self, max_tokens: int) -> bool:
        """Start as many waiting sequences as one pass and the memory can take."""
        ready = (x for x in self.waiting if not x.is_done)
        ready = itertools.takewhile(lambda x: x.slot < 0, ready)  # type: ignore[assignment]
        if self.rows_may_wait:
            within_limit = itertools.islice(ready, max(self.max_rows - len(self.running), 0))
            chunks, repeats = self._fill(within_limit, max_tokens)
            if not (wanted := [x for first in chunks for x in (first, *repeats[first])]):
                return False
            count = self._after_sparing(lambda: self.memory.num_admissible(self.running, wanted))
            admitted = wanted[: max(count, not self.running)]
            is_full = count == len(wanted) and len(chunks) < len(repeats)
        else:
            admitted = list(ready)
            count = len(admitted)
            is_full = True
        if not admitted:
            return False
        while self.waiting.popleft() is not admitted[-1]:
            pass
        self.memory.start(admitted, has_room=count > 0)
        self.running += admitted
        self._followers += (x for x in admitted if x.beginning)
        self._num_gathering = math.inf if is_full else 0
        has_backlog = self.waiting and not is_full
        self._cohort_threshold = 0.75 * len(self.running) if has_backlog else math.inf
        return True

    def _fill(
        self, prompts: Iterable[Sequence], max_tokens: int
    ) -> tuple[dict[Sequence, int], dict[Sequence, list[Sequence]]]:
        """Return one pass's chunks, and who repeats each prompt that was considered for it."""
        repeats: dict[Sequence, list[Sequence]] = {}

        def distinct() -> Iterator[Sequence]:
            first = None
            for sequence in prompts:
                if first and sequence.repeats(first):
                    repeats.get(first, []).append(sequence)
                elif not (first := sequence).beginning:
                    repeats[first] = []
                    yield first

        counts = self.memory.cut(distinct(), max(max_tokens, 1))
        return dict(zip(repeats, counts, strict=False)), repeats

    # One pass

    def _step_of(
        self, decoding: list[Sequence], prefilling: list[Sequence], max_tokens: int, is_alone: bool
    ) -> Step | None:
        if prefilling and is_alone:
            decoding = []
        decodes = Batch(decoding, np.ones(len(decoding), np.int64)) if decoding else None
        if not prefilling:
            return decodes and Step(decodes)
        chunks, repeats = self._fill(prefilling, max_tokens - len(decoding))
        copies = {x: repeats[x] for x, count in chunks.items() if count == x.num_missing}
        return Step(decodes, Batch(list(chunks), np.array([*chunks.values()])), copies)

    def _step_for_all(self, query_lens: np.ndarray, reach: np.ndarray | None = None) -> Step:
        self.replan()
        self.memory.evict(self.running)
        return Step(Batch(self.running.copy(), query_lens, reach=reach))

    def _with_later_steps(self, step: Step) -> Step:
        """Reserve several decode steps at once. No waiting sequence is admitted during those.

        What is described is wasted once a sequence joins or leaves, so many begin with few steps.
        """
        if step.prompts or step.decodes is None:
            return step
        sequences = step.decodes.sequences
        most = max(self._num_alike, 0 if self.waiting else FEW_TOKENS // len(sequences))
        if most < 2 or any(x.request.is_awaited for x in sequences):
            return step
        tokens_left = min(x.tokens_left for x in sequences)
        count = int(min(most, tokens_left, MAX_SCHEDULED_STEPS, self.memory.max_steps(sequences)))
        longer = Step(step.decodes._replace(num_steps=count))
        return longer if count > 1 and self._has_room(longer) else step

    def _reserve(self, step: Step) -> Step:
        self.memory.reserve(step)
        self._next_step = None if step.prompts else step
        return step

    # Running out of memory

    def _has_room(self, step: Step) -> bool:
        return not self.rows_may_wait or self._after_sparing(lambda: self.memory.make_room(step))

    def _after_sparing(self, has_room: Callable[[], Answer]) -> Answer:
        """Ask for room. If hardly a sequence could run, first give back what can be spared."""
        if (answer := has_room()) or len(self.running) > 1:
            return answer
        self.memory.shrink()  # One pool's free blocks may be what another lacks.
        if self.finished and not has_room():
            self._stop_keeping()
            self.memory.shrink()
        return has_room()

    def _stop_keeping(self) -> None:
        """Not all sequences fit. Keeping some would only leave less room for the rest."""
        self.release([*self.finished, *self.running, *self.waiting])

    def _refuse(self, sequence: Sequence) -> None:
        num_tokens = sequence.prompt_len + sequence.num_answered
        self.too_large.append((sequence, too_large(num_tokens, self.memory.budget.limit)))
        self.memory.free(sequence)
        self.running.remove(sequence)

    def _schedule_if_stuck(self) -> Step | None:
        """An owner that samples may be waiting for a sequence that its others leave no room for."""
        owners = {x.request for x in self.waiting if x.request.is_awaited and not x.is_done}
        idle = [x for x in self.running if not x.num_missing and x.request in owners]
        if not idle:
            return None
        for sequence in idle:
            self.preempt(sequence)
            self.waiting.popleft()  # Its next token brings it back.
        return self.schedule()


def too_large(num_tokens: int, budget: float) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(
        f"one row of {num_tokens} tokens does not fit in kv_memory, {budget:.0f} bytes"
    )
