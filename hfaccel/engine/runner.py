"""What the engine needs of either executor: memory for sequences, and passes on them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.budget import Budget
from hfaccel.engine.drafts.costs import DraftCosts
from hfaccel.engine.sampler import Sampler
from hfaccel.engine.sequence import Sequence
from hfaccel.guards import Guard
from hfaccel.kernels.drafts.nodes import Trees
from hfaccel.kernels.drafts.table import CandidateTable


class Batch(NamedTuple):
    """Sequences that run together, in one pass or in several alike."""

    sequences: list[Sequence]
    query_lens: np.ndarray  # Each one's new tokens per pass.
    num_steps: int = 1
    # For trees: how many more tokens of each may get KV, with those of a pass that is unread.
    reach: np.ndarray | None = None

    def num_outputs(self) -> np.ndarray:
        """Count, for each sequence, the chunk's last tokens whose hidden states are wanted."""
        unwanted = [x.num_missing - x.num_outputs for x in self.sequences]
        return (self.query_lens - unwanted).clip(0, self.query_lens)


class Step(NamedTuple):
    """One forward pass. Its memory is reserved."""

    decodes: Batch | None  # Their newest tokens, with any drafts.
    prompts: Batch | None = None  # A chunk of each.
    # For a prompt that this pass completes, the sequences that repeat it.
    copies: dict[Sequence, list[Sequence]] = {}  # noqa: RUF012 - never written to
    number: int = 0  # Among the steps of `decodes`.


class TreeOutput(NamedTuple):
    logits: Tensor  # [nodes, vocab_size]
    states: list[Tensor]  # Per group of recurrent layers, a block for each node.


class Outlook(NamedTuple):
    """How a call will go on after its prompts. A runner may compile for that beside them."""

    sampler: Sampler
    may_draft: bool
    is_in_step: bool  # See `run_in_step`.


class Memory(ABC):
    """Where sequences keep their KV. This is all that the scheduler sees of an executor."""

    budget: Budget
    # Prompts cannot share a pass with decoding, and letting sequences join costs a copy of all KV.
    joining_is_costly = False
    # After a preemption only the prompt is prefilled. The answer so far is fed to decode steps.
    replays_answers = False

    @abstractmethod
    def num_admissible(self, running: list[Sequence], waiting: list[Sequence]) -> int:
        """Count the first of `waiting` that fit whole, and leave the others room to grow."""

    def start(self, sequences: list[Sequence], has_room: bool) -> None:
        """Take sequences that have no KV. It may give them some, or a `beginning` to wait for."""

    @abstractmethod
    def cut(self, prompts: Iterable[Sequence], max_tokens: int) -> list[int]:
        """Fill one pass. Returns how many tokens it takes from each of the first prompts.

        It reads `prompts` up to the first that it leaves out.
        """

    @abstractmethod
    def max_steps(self, sequences: list[Sequence]) -> float:
        """Return how many decode steps may be reserved at once."""

    @abstractmethod
    def make_room(self, step: Step) -> bool:
        """Prepare for `reserve`. False if the budget does not allow it."""

    def reserve(self, step: Step) -> None:
        """Make the step's tokens writable."""

    def evict(self, sequences: list[Sequence]) -> None:
        """Free whatever no later token will read."""

    def open_prefix_cache(self) -> None:
        """Use any prefix cache from here on. Only KV that is made afterwards may be offered."""

    def close_prefix_cache(self) -> None:
        """Stop using it, since the weights may change or tokens' ids be unknown."""

    def offer(self, sequence: Sequence) -> None:
        """Let the prefix cache, if there is one, take the sequence's KV."""

    def move_kv(self, sequences: list[Sequence], accepted: Tensor) -> None:
        """Queue the move of accepted nodes' KV to its place. Only trees that branch need it."""

    def keep_states(
        self, sequences: list[Sequence], accepted: Tensor, states: list[Tensor], sizes: np.ndarray
    ) -> None:
        """Queue a copy of the recurrent state after each row's last accepted node."""

    def accept(self, sequence: Sequence, count: int) -> None:
        """Count so many nodes as computed, of the oldest pass whose paths were kept."""
        sequence.seq_len += count

    @abstractmethod
    def share(self, sequence: Sequence, source: Sequence) -> None:
        """Give an empty sequence the KV of `source`."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None:
        """Let go of the sequence's KV."""

    @abstractmethod
    def shrink(self, is_idle: bool = False) -> None:
        """Give unused memory back to torch. If it `is_idle`, no sequence is running."""

    @abstractmethod
    def close(self) -> None:
        """Give all memory back now, though a traceback may still refer to it."""

    @property
    @abstractmethod
    def token_bytes(self) -> int:
        """What each further token of a long sequence takes."""

    @property
    def used_bytes(self) -> int:
        return self.budget.held


class Runner(ABC):
    """Runs the engine's steps on a model as it was when the runner was made."""

    memory: Memory
    device: torch.device  # Where inputs go.
    vocab_size: int
    max_positions: float = math.inf  # A pass that goes beyond them may fail, for all its rows.
    guards: list[Guard]  # Of the code that it stands in for.
    executor_name: str
    notes: list[str]  # What costs speed, for the report.
    outlook: Outlook | None = None
    queues_trees = False  # `run_trees` does not read them on the host.

    @property
    @abstractmethod
    def backend(self) -> str: ...

    @property
    @abstractmethod
    def graph_obstacle(self) -> str | None:
        """Why steps on a GPU run without a graph, with the remedy."""

    @property
    @abstractmethod
    def is_replaying(self) -> bool:
        """Whether the latest step came from a graph."""

    @property
    @abstractmethod
    def runs_ahead(self) -> bool:
        """Whether it pays, and is harmless, to queue a step that may never be committed."""

    @abstractmethod
    def run_step(self, step: Step, tokens: Tensor) -> Tensor:
        """Run a step without prompts. Returns logits [sequences, query_len, vocab_size].

        `tokens` are ids [sequences, query_len], or their embeddings.
        """

    @abstractmethod
    def run_prefill(self, step: Step, tokens: Tensor | None) -> Tensor:
        """Run a step with prompts. Returns the outputs of `decodes`, then those that are wanted."""

    def logits(self, outputs: Tensor) -> Tensor:
        """Turn the result of `run_prefill` into logits [outputs, vocab_size]."""
        return outputs

    @abstractmethod
    def draft_costs(self) -> DraftCosts | None:
        """Estimate what verifying costs. None if it cannot verify."""

    @abstractmethod
    def max_draft(self, sequence: Sequence) -> float:
        """Return the most drafts that may follow the sequence's newest token."""

    @abstractmethod
    def run_trees(self, step: Step, trees: Trees) -> TreeOutput | None:
        """Run a step's drafts, of which it may clear the last. None if it cannot take any."""

    def candidate_table(self, device: torch.device) -> CandidateTable:
        return CandidateTable.empty(self.vocab_size, device)

    @abstractmethod
    def take_over(self, earlier: "Runner") -> None:
        """Go on with another runner's sequences. Raises Unsupported if their KV does not suit."""

    def check_ids(self, ids: np.ndarray) -> None:
        outside = ids[(ids < 0) | (ids >= self.vocab_size)]
        if len(outside):
            size = f"the vocabulary has {self.vocab_size} tokens"
            raise IndexError(f"token id {outside[0]} is out of range: {size}")
