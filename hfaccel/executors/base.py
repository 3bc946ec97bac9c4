"""The interface between the engine and whatever computes a forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hfaccel.cache.batch_info import BatchInfo
from hfaccel.cache.kv_cache import KVCache
from hfaccel.cache.spec import CacheGroup, StateGroup
from hfaccel.distributed.ranks import Ranks
from hfaccel.guards import Guard


class Work(NamedTuple):
    """How many weights the layers and the head have."""

    dense: int
    in_experts: int
    routed: float  # The share of the experts that a token takes.
    is_packed: bool  # The kernels have to convert the dense ones.


class Executor(ABC):
    """Runs a model as it was when the executor was made. It lasts for one `generate()` call.

    A module is *observed* if the user can see its calls, through a hook for instance. It then has
    to be called just as stock would call it. A *stage* is a run of layers on one device.
    """

    backend: str  # For the report.
    device: torch.device  # Where inputs go.
    stage_devices: tuple[torch.device, ...]
    stage_input_sizes: tuple[int, ...]
    dtype: torch.dtype  # Of the embeddings.
    compute_dtype: torch.dtype  # Under autocast, it differs.
    vocab_size: int
    hidden_size: int
    # A token's output has the first layer's input and every layer's output before its final state.
    shows_layers: bool
    embedding_size: int  # Above `hidden_size` if a token also has an input for each layer.
    cache_groups: tuple[CacheGroup, ...]
    state_groups: tuple[StateGroup, ...]  # Recurrent layers.
    ranks: Ranks

    # Every address and constant that the stages' CUDA graphs would build in. None if they cannot
    # be captured.
    graph_key: Hashable | None
    graph_obstacle: str | None  # Why it cannot, with the remedy.
    # Executors with equal identities compute the same, so their calls can share passes.
    identity: Hashable
    graph_inputs: list[Tensor]  # Tensors that the executor made, and a graph has to keep alive.
    embedding_is_lookup: bool  # Embedding calls no module.
    pads_keys: bool  # Its attention is torch's, so a graph has a number of keys built in.
    head_is_capturable: bool
    capturable_prefill_tokens: float  # The most in one pass, with the padding rows.

    # For noticing changes during a call.
    guards: list[Guard]  # Of the code that the executor stands in for.
    tensors: list[Tensor]  # All that it reads in place.
    read_ahead: list[Tensor]  # Those of them that it reads ahead of time.
    stateful_modules: list[nn.Module]  # Called at every step, and they change their own attributes.

    embedding_is_observed: bool
    head_is_observed: bool
    # Every module is known to treat each token alone. Otherwise the modules have to get stock's
    # batch: all its rows, equally long, in one pass.
    tokens_are_independent: bool
    rope_depends_on_length: bool  # On the highest position in the batch.
    supports_prefix_caching: bool
    rounds_kv: bool  # The model's own code does, and the blocks can hold only rounded values.
    keeps_bits: bool  # A row's logits depend only on its tokens and the weights.
    # For that, a prompt's tokens have to be prefilled and an answer's decoded, also a second time.
    keeps_forms: bool
    notes: tuple[str, ...]  # What costs speed or those bits, for the report.
    num_layers: int
    has_experts: bool

    @property
    def can_skip_work(self) -> bool:
        """Whether a forward pass, or a row of one, can be added or left out unnoticed."""
        return not (self.runs_user_code or self.rope_depends_on_length)

    @property
    def runs_user_code(self) -> bool:
        """Whether a forward pass calls hooks or modules of the user's, which could do anything."""
        observed = self.embedding_is_observed or self.head_is_observed
        return observed or not self.tokens_are_independent

    @property
    def output_size(self) -> int:
        return self.hidden_size * (self.num_layers + 2 if self.shows_layers else 1)

    @property
    def has_sliding_window(self) -> bool:
        return any(group.spec.sliding_window is not None for group in self.cache_groups)

    @property
    @abstractmethod
    def work(self) -> Work: ...

    def suits(self, kv_cache: KVCache) -> bool:
        """Whether the cache's blocks are laid out as its own."""
        return (kv_cache.groups, kv_cache.state_groups) == (self.cache_groups, self.state_groups)

    @abstractmethod
    def clone(self) -> "Executor":
        """Return an executor of the same model, for another batch of the same call."""

    @abstractmethod
    def embed(self, input_ids: Tensor) -> Tensor:
        """Turn ids [rows, tokens] into embeddings [rows, tokens, embedding_size]."""

    @abstractmethod
    def look_up(self, input_ids: Tensor, out: Tensor | None = None) -> Tensor:
        """Embed packed ids. `out` may be given only if `embedding_is_lookup`."""

    @abstractmethod
    def cos_sin(self, positions: np.ndarray, max_position: int) -> Tensor:
        """Compute `BatchInfo.cos_sin`. `max_position` is the highest in the caller's batch."""

    @abstractmethod
    def decode_cos_sin(self, positions: np.ndarray, num_steps: int) -> Tensor:
        """Compute `BatchInfo.cos_sin` for consecutive decode steps, the first at `positions`."""

    @abstractmethod
    def verify_cos_sin(self, positions: np.ndarray) -> Tensor:
        """Compute `BatchInfo.cos_sin` for a few tokens, in as few launches as may be."""

    def forward(
        self, embeds: Tensor, batch_info: BatchInfo, output_tokens: Tensor | None = None
    ) -> Tensor:
        """Write the tokens' KV, and return the final hidden states of `output_tokens` or of all.

        It may overwrite `embeds`.
        """
        x = self.enter(embeds)
        for stage, device in enumerate(self.stage_devices):
            wanted = None if output_tokens is None else output_tokens.to(device)
            x = self.run_stage(stage, x.to(device), batch_info.to(device), wanted)
        return self.leave(x, output_tokens)

    @abstractmethod
    def enter(self, embeds: Tensor) -> Tensor:
        """Return the first stage's input. In a pipeline, it may come from the rank before."""

    @abstractmethod
    def run_stage(
        self,
        stage: int,
        x: Tensor,
        batch_info: BatchInfo,
        output_tokens: Tensor | None,
        is_warm_up: bool = False,
    ) -> Tensor:
        """Turn a stage's input, which it may overwrite, into the next one's.

        It touches no other device. A graph's warm-up must not communicate with other ranks.
        """

    @abstractmethod
    def leave(self, x: Tensor, output_tokens: Tensor | None) -> Tensor:
        """Turn the last stage's output into the result. In a pipeline, the next rank gets it."""

    @abstractmethod
    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Turn [rows, tokens, hidden_size] into logits [rows, tokens, vocab_size]."""

    @abstractmethod
    def kv_checksum(self) -> bytes:
        """Hash everything but ids and positions that keys and values depend on, as it is now."""
