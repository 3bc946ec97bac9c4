"""Drafts with a second model, on an engine of its own. It only proposes."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hfaccel.engine.engine import Engine
from hfaccel.engine.runner import Batch, Runner, Step
from hfaccel.engine.sequence import Request, Sequence
from hfaccel.engine.usage import Usage
from hfaccel.kernels.drafts.nodes import MAX_NODES
from hfaccel.kernels.runtime import start_reading, upload

MIN_CHANCE = 0.4  # That the last draft is accepted.
_PRIOR_RATE = 0.85
_PRIOR_WEIGHT = 4.0
_MEMORY = 0.95


class Assistant:
    """It follows one row, whose tokens the host has all read."""

    def __init__(self, runner: Runner, max_drafts: int) -> None:
        self.usage = Usage()
        self._engine = Engine(runner)
        self._max_drafts = min(max_drafts, MAX_NODES - 1)
        self._own = Sequence(request=Request(self.usage))
        self._read_drafts: Callable[[], np.ndarray] = lambda: np.zeros(0, np.int64)
        self._right = _PRIOR_RATE * _PRIOR_WEIGHT
        self._tried = _PRIOR_WEIGHT

    @property
    def num_drafts(self) -> int:
        rate = min(max(self._right / self._tried, 0.01), 0.99)
        return min(max(int(math.log(MIN_CHANCE, rate)), 1), self._max_drafts)

    def record(self, num_drafts: int, num_accepted: int) -> None:
        self._right = self._right * _MEMORY + num_accepted
        self._tried = self._tried * _MEMORY + min(num_accepted + 1, num_drafts)

    def propose(self, target: Sequence, count: int) -> Tensor | None:
        """Queue so many greedy steps after the target's tokens. Returns them, [1, MAX_NODES]."""
        if not count:
            return None
        engine = self._engine
        own = self._own
        drafts = torch.zeros(1, MAX_NODES, dtype=torch.int64, device=engine.runner.device)
        torch.argmax(self._catch_up(target), -1, out=drafts[:, 0])
        if count > 1:
            step = Step(Batch([own], np.ones(1, np.int64), int(count) - 1))
            engine.runner.memory.reserve(step)
            for number in range(count - 1):
                logits = engine.launch(step._replace(number=number), drafts[:, number, None])
                torch.argmax(logits[:, 0], -1, out=drafts[:, number + 1])
                own.seq_len += 1
        self._read_drafts = start_reading(drafts[0, : count - 1])
        return drafts

    def _catch_up(self, target: Sequence) -> Tensor:
        """Keep the KV of drafts that were right, and compute the rest. Returns the next logits."""
        engine = self._engine
        own = self._own
        begin = len(own.ids)
        new = np.array(target.ids[begin:])
        drafted = self._read_drafts()[: len(new) - 1]
        num_right = int(np.append(drafted != new[: len(drafted)], True).argmax())
        own.drop_kv(begin + num_right)
        own.give(new, target.positions_of(begin, len(target.ids)))
        if own.seq_len and own.num_missing <= 2:
            return engine.extend([own], upload(new[None, num_right:], engine.runner.device))[:, -1]
        engine.scheduler.running = []
        hidden_states = engine.compute([own])
        assert hidden_states is not None
        return engine.runner.logits(hidden_states)
