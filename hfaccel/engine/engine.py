"""Runs sequences on either executor. A step is launched, and then committed or just dropped."""

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.runner import Runner, Step, TreeOutput
from hfaccel.engine.scheduler import Scheduler
from hfaccel.engine.sequence import Sequence
from hfaccel.kernels.drafts.nodes import Trees
from hfaccel.kernels.runtime import upload


class Engine:
    def __init__(self, runner: Runner, *, rows_may_wait: bool = False) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.memory, rows_may_wait)

    def use_runner(self, runner: Runner) -> None:
        """Go on with another runner. Raises Unsupported if the KV so far does not suit it."""
        runner.take_over(self.runner)
        self.runner = runner
        self.scheduler.memory = runner.memory
        self.scheduler.replan()

    @torch.no_grad()  # A callback may have switched gradients on.
    def launch(self, step: Step, tokens: Tensor | None = None) -> Tensor:
        """Queue a pass. See `Runner.run_step`, or if it has prompts, `Runner.run_prefill`."""
        runner = self.runner
        if step.prompts:
            output = runner.run_prefill(step, tokens)
        else:
            assert tokens is not None
            output = runner.run_step(step, tokens)
        self._count(step)
        return output

    @torch.no_grad()
    def launch_trees(self, step: Step, trees: Trees) -> TreeOutput | None:
        """Queue a pass of drafts. Its tokens count by `Memory.accept`, and not by `commit`."""
        if output := self.runner.run_trees(step, trees):
            self._count(step)
        return output

    def _count(self, step: Step) -> None:
        runner = self.runner
        decoding = step.decodes.sequences if step.decodes else []
        num_rows = len(decoding) + (len(step.prompts.sequences) if step.prompts else 0)
        for usage in {x.request.usage for x in decoding}:
            usage.count_step(num_rows, runner.is_replaying and not step.prompts)
        if step.number == 0:
            for usage in {x.request.usage for x in self.scheduler.running}:
                usage.count_kv(runner.memory.budget.held)

    def commit(self, step: Step) -> None:
        """Let a pass count."""
        if batch := step.prompts:
            for sequence, count in zip(batch.sequences, batch.query_lens.tolist(), strict=True):
                in_prompt = max(min(sequence.prompt_len - sequence.seq_len, count), 0)
                sequence.request.usage.prefill_tokens += in_prompt
        self.scheduler.advance(step)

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
        step = self.scheduler.schedule_tokens(tokens.shape[1])
        logits = self.launch(step, tokens)
        self.commit(step)
        return logits
