"""Runs sequences on either executor. A step is launched, and then committed or just dropped."""

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine import drafts
from hfaccel.engine.drafts import Acceptance, Drafter
from hfaccel.engine.runner import Runner, Step
from hfaccel.engine.scheduler import Scheduler
from hfaccel.engine.sequence import Sequence
from hfaccel.kernels.runtime import upload


class Engine:
    def __init__(
        self, runner: Runner, *, rows_may_wait: bool = False, speculate: bool = False
    ) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.memory, rows_may_wait)
        self._costs = runner.draft_costs() if speculate else None
        self._acceptance = Acceptance()
        self._most_rows = 0  # That have run at once since the engine was last idle.

    def use_runner(self, runner: Runner) -> None:
        """Go on with another runner. Raises Unsupported if the KV so far does not suit it."""
        runner.take_over(self.runner)
        self.runner = runner
        self.scheduler.memory = runner.memory
        self.scheduler.replan()

    def launch(self, step: Step, tokens: Tensor | None = None) -> Tensor:
        """Queue a pass. See `Runner.run_step`, or if it has prompts, `Runner.run_prefill`."""
        runner = self.runner
        if step.prompts:
            output = runner.run_prefill(step, tokens)
        else:
            assert tokens is not None
            output = runner.run_step(step, tokens)
        decoding = step.decodes.sequences if step.decodes else []
        num_rows = len(decoding) + (len(step.prompts.sequences) if step.prompts else 0)
        for usage in {x.request.usage for x in decoding}:
            usage.count_step(num_rows, runner.is_replaying and not step.prompts)
        if step.number == 0:
            for usage in {x.request.usage for x in self.scheduler.running}:
                usage.count_kv(runner.memory.budget.held)
        return output

    def commit(self, step: Step) -> None:
        """Let a pass count. For one with drafts, see `accept`."""
        if batch := step.prompts:
            for sequence, count in zip(batch.sequences, batch.query_lens.tolist(), strict=True):
                in_prompt = max(min(sequence.prompt_len - sequence.seq_len, count), 0)
                sequence.request.usage.prefill_tokens += in_prompt
        self.scheduler.advance(step)

    def accept(self, sequence: Sequence) -> None:
        """Let one more of the sequence's tokens count, of those that the latest pass verified."""
        self.runner.memory.accept(sequence)
        self.scheduler.replan()

    # Tokens that the caller gives

    def compute(self, sequences: list[Sequence]) -> Tensor | None:
        """Compute the tokens that were given. Returns the wanted outputs, in order, if any ran."""
        numbers = {sequence: number for number, sequence in enumerate(sequences)}
        parts = []
        owners = []
        self.scheduler.add(sequences)
        while step := self.scheduler.schedule():
            assert step.prompts is not None
            parts.append(self.launch(step))
            own = [numbers[sequence] for sequence in step.prompts.sequences]
            owners.append(np.repeat(own, step.prompts.num_outputs()))
            self.commit(step)
        if len(parts) < 2 and all((np.diff(x) >= 0).all() for x in owners):
            return parts[0] if parts else None
        order = np.concatenate(owners).argsort(kind="stable")
        return torch.cat(parts)[upload(order, parts[0].device)]

    def extend(self, sequences: list[Sequence], tokens: Tensor) -> Tensor:
        """Compute the few tokens that each sequence was last given. See `Runner.run_step`."""
        self.scheduler.running = sequences
        step = self.scheduler.schedule_tokens([tokens.shape[1]] * len(sequences))
        assert step is not None
        logits = self.launch(step, tokens)
        self.commit(step)
        return logits

    # Drafts

    def draft_lengths(self) -> list[int] | None:
        """Choose how far to draft for each running sequence. None if a plain step is better."""
        sequences = self.scheduler.running
        self._most_rows = max(self._most_rows, len(sequences)) if sequences else 0
        if not (self._costs and sequences) or self._most_rows > self._costs.max_rows:
            return None
        drafters = self._drafters(sequences)
        if self.scheduler.waiting or not any(drafter.match for drafter in drafters):
            return None
        limits = [min(self.runner.max_draft(x), x.tokens_left - 1) for x in sequences]
        return drafts.draft_lengths(drafters, limits, self._costs)

    def launch_drafts(self, tokens: list[int]) -> tuple[list[list[int]], Tensor] | None:
        """Verify drafts after the running sequences' newest tokens, if that is likely to pay.

        Returns the drafts, and the logits after each of all their tokens.
        """
        if not (lengths := self.draft_lengths()):
            return None
        runner = self.runner
        guesses = []
        for sequence, token, length in zip(self.scheduler.running, tokens, lengths, strict=True):
            assert sequence.drafter is not None
            guess = sequence.drafter.draft(length, runner.vocab_size)
            guesses.append(runner.vet_draft(sequence, token, guess))
        step = (
            self.scheduler.schedule_tokens([1 + len(x) for x in guesses]) if any(guesses) else None
        )
        if step is None:
            return None
        pairs = zip(tokens, guesses, strict=True)
        ids = np.array([[x for token, guess in pairs for x in (token, *guess)]])
        runner.check_ids(ids)
        return guesses, self.launch(step, upload(ids, runner.device))[0]

    def _drafters(self, sequences: list[Sequence]) -> list[Drafter]:
        if new := [x for x in sequences if x.drafter is None]:
            for sequence in new:
                sequence.drafter = Drafter(sequence.shown_ids(), self._acceptance)
            for sequence in new:
                alike = (x for x in sequences if x.shown_prompt is sequence.shown_prompt)
                siblings = [x.drafter for x in alike if x.drafter and x is not sequence]
                assert sequence.drafter is not None
                sequence.drafter.siblings = siblings[: drafts.MAX_SIBLINGS]
        return [x.drafter for x in sequences if x.drafter]
