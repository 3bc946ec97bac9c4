"""Stands in for the model's forward during one generate() call."""

import contextlib
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hfaccel.cache.batch_info import Phase, Steps, place, upload
from hfaccel.engine.cuda_graphs import bucket_of
from hfaccel.engine.prefill import first_equal_rows, prefill
from hfaccel.engine.prefix_cache import Prefixes, labels_of, tokens_decide_kv
from hfaccel.executors.fused import decoder
from hfaccel.executors.fused.rotary import Rotary
from hfaccel.executors.fused.spec import ModelSpec
from hfaccel.kernels.backend import TORCH, TRITON
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.runtime import launching_on
from hfaccel.patches.compat.outer_call import OuterCall
from hfaccel.patches.padded_batch import Sequences
from hfaccel.patches.paged_cache import PagedCache
from hfaccel.patches.report import Report
from hfaccel.patches.state import PatchState

MAX_VERIFY_TOKENS = 64


class ModelRunner:
    def __init__(
        self,
        model: Any,
        weights: ModelSpec,
        state: PatchState,
        prompt_columns: int,
        outer: OuterCall,
    ) -> None:
        self.model, self.state, self.prompt_columns = model, state, prompt_columns
        # Unless it is skipped, it calls the head, and "logits" here are hidden states.
        self.outer = outer
        self.device = weights.blocks[0].device  # Where inputs go.
        self.rotary = Rotary(weights.trunk.rotary, weights.dtype, self.device)
        self.use(weights)
        self.positions = np.zeros(0, np.int64)  # Of each row's latest token.
        self.prefill_tokens = 0
        self.replayed = False
        self.gave_way: str | None = None  # Why a wrapper's forward had to be left to stock.

    def use(self, weights: ModelSpec) -> None:
        self.weights = weights
        self.prefixes: Prefixes | None = None  # Set while the cache's tokens are all known.
        self.on_triton = any(stage.backend is TRITON for stage in weights.stages)
        self.uses_graphs = self.on_triton and weights.capturable and self.device.type == "cuda"
        self._captured = self.state.graphs.matching(weights) if self.uses_graphs else {}

    def report(self) -> Report:
        backend = TRITON if self.on_triton else TORCH
        return Report(True, None, backend.name, self.replayed, self.prefill_tokens)

    @property
    def can_skip_work(self) -> bool:
        """Whether a forward, or a row of one, can be added or left out unnoticed."""
        plain = self.weights.embedding is not None and self.weights.head is not None
        return plain and self.weights.tokens_are_independent and not self.rotary.depends_on_length

    def forward(
        self,
        cache: PagedCache,
        input_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        logits_to_keep: int = 1,
        **ignored: Any,
    ) -> Tensor:
        """Logits of the last columns, [rows, kept, vocab], from a padded batch."""
        inputs = input_ids if inputs_embeds is None else inputs_embeds
        assert inputs is not None
        (rows, width), past = inputs.shape[:2], cache.get_seq_length()
        kept = min(max(logits_to_keep, 1), width)
        mask = np.ones((rows, past + width), bool)
        if attention_mask is not None:
            mask &= attention_mask.cpu().bool().numpy()
        positions = past + np.arange(width) if position_ids is None else position_ids.cpu().numpy()
        positions = positions + np.zeros((rows, width), np.int64)
        if inputs_embeds is None and past < self.prompt_columns:
            self.check_ids(inputs.cpu().numpy())

        sequences = cache.open(self.weights.blocks, mask[:, :past], self.weights.dtype)
        self._label(sequences, inputs, positions)
        mask = mask[:, past:]
        # Two columns: an assistant model catching up with an accepted draft.
        short = width == 1 or (width <= max(kept, 2) and rows * width <= MAX_VERIFY_TOKENS)
        if past and short and mask.all():
            steps = self.plan(cache, np.arange(rows), positions)
            inputs = inputs.to(self.device).flatten(0, 1)
            logits = self.step(sequences, steps, 0, inputs).unflatten(0, (rows, width))[:, -kept:]
        else:
            logits, mask = self._prefill(cache, sequences, inputs, mask, positions, kept)
        self.prefill_tokens += int(mask[:, : max(self.prompt_columns - past, 0)].sum())
        self.positions = positions[:, -1]
        return logits

    def extend(self, cache: PagedCache, tokens: np.ndarray) -> Tensor:
        """Logits [rows, vocab] after one more token in every row."""
        assert cache.sequences is not None
        self.check_ids(tokens)
        self.positions = self.positions + 1
        positions = self.positions[:, None]
        self._label(cache.sequences, torch.from_numpy(tokens[:, None]), positions)
        steps = self.plan(cache, np.arange(len(tokens)), positions)
        return self.step(cache.sequences, steps, 0, upload(tokens, self.device))

    def plan(
        self, cache: PagedCache, rows: np.ndarray, positions: np.ndarray, count: int = 1
    ) -> Steps:
        """Prepare `count` steps of `rows`, the first at `positions` [rows, width].

        Doing this for many decode steps at once keeps the host ahead of the card.
        """
        sequences, width = cache.sequences, positions.shape[1]
        assert sequences is not None
        cache.slide(sequences.columns)
        sequences.stage(np.ones((len(sequences), width * count), bool))
        row, column = np.divmod(np.arange(positions.size * count), width * count)
        window = self.weights.window
        placement = place(sequences, rows[row], sequences.columns + column, window)
        if width == 1:
            phase, cos_sin = Phase.DECODE, self.rotary.decode_cos_sin(positions[:, 0], count)
        else:
            phase = Phase.VERIFY
            cos_sin = self.rotary.cos_sin(positions.ravel(), int(positions.max()))[None]
        bucket = bucket_of(positions.size) if self.uses_graphs else positions.size
        buffers = [
            upload(placement.packed(x, bucket, count), x.shape.device) for x in sequences.pool.parts
        ]
        return Steps(phase, len(rows), width, bucket, buffers, cos_sin)

    def step(self, sequences: Sequences, steps: Steps, index: int, inputs: Tensor) -> Tensor:
        """Run a planned step on packed ids or embeddings. Returns [tokens, vocab]."""
        weights, grid = self.weights, (steps.rows, steps.width)
        if not (self.uses_graphs and isinstance(weights.embedding, Tensor)):
            inputs = self._embed(inputs.unflatten(0, grid)).flatten(0, 1).clone()
        with self._own_work():
            if self.uses_graphs:
                result = self.state.graphs.replay(self._captured, weights, steps, index, inputs)
                self.replayed = True
            else:
                result = decoder.forward(weights, inputs, steps.batches(index, sequences.pool))
                result = decoder.logits(weights, result) if weights.head else result
        sequences.advance(steps.width)
        if weights.head:
            return result
        return self._call_head(result.unflatten(0, grid)).flatten(0, 1)

    def check_ids(self, ids: np.ndarray) -> None:
        vocab = self.weights.vocab
        outside = ids[(ids < 0) | (ids >= vocab)]
        if len(outside):
            raise IndexError(
                f"token id {outside[0]} is out of range: the vocabulary has {vocab} tokens"
            )

    def _label(self, sequences: Sequences, inputs: Tensor, positions: np.ndarray) -> None:
        """A prefix tree takes only KV that this call has made from ids."""
        tree = self.state.prefix_tree
        if tree is None or inputs.ndim == 3 or abs(positions).max() >= 1 << 30:
            self.prefixes = None
        elif not sequences.columns and tokens_decide_kv(self.weights):
            self.prefixes = Prefixes(tree, self.weights)
        if self.prefixes:
            labels = labels_of(inputs.cpu().numpy(), positions)
            sequences.label(slice(None), sequences.columns, labels)

    def _prefill(
        self,
        cache: PagedCache,
        sequences: Sequences,
        inputs: Tensor,
        mask: np.ndarray,
        positions: np.ndarray,
        kept: int,
    ) -> tuple[Tensor, np.ndarray]:
        """Returns the logits, and the mask of the tokens that were computed."""
        weights = self.weights
        if inputs.ndim == 2 and weights.embedding is not None:
            contents = inputs.cpu().numpy()
        else:  # Embeddings are compared with the row above, which is where copies are.
            inputs = self._embed(inputs)
            differs = (inputs != inputs.roll(1, 0)).flatten(1).any(1)
            contents = differs.cumsum(0).cpu().numpy()
        inputs = inputs.to(self.device)
        originals = first_equal_rows(contents, mask, positions, sequences.tables, sequences.mask)
        distinct, copies = np.unique(originals, return_inverse=True)
        computed = mask & (originals == np.arange(len(mask)))[:, None]

        def embed(rows: np.ndarray, columns: np.ndarray) -> Tensor:
            row, column = upload(np.stack([rows, columns]), self.device)
            return self._embed(inputs[row, column][None])[0]

        device, is_first = weights.blocks[-1].device, not sequences.columns
        hidden = torch.zeros(
            len(mask), kept, weights.width, dtype=weights.compute_dtype, device=device
        )
        # An earlier past has to survive in case a chunk fails, and a prefix tree wants it all.
        slide = cache.slide if is_first and not self.prefixes else None

        def compute(tokens: np.ndarray) -> None:
            prefill(weights, self.rotary, sequences, embed, tokens, positions, hidden, slide)

        with self._own_work():
            sequences.stage(mask)
            if self.prefixes and is_first:
                computed = self.prefixes.prefill(sequences, computed, kept, compute)
            else:
                compute(computed)
            sequences.select(originals)
            sequences.advance(mask.shape[1])
            if weights.head:
                logits = decoder.logits(weights, hidden[upload(distinct, device)].flatten(0, 1))
                return logits.unflatten(0, (-1, kept))[upload(copies, device)], computed
        return self._call_head(hidden[upload(originals, device)]), computed

    def _embed(self, inputs: Tensor) -> Tensor:
        """Token ids [rows, columns] to embeddings, which pass through."""
        inputs, table = inputs.to(self.device), self.weights.embedding
        if inputs.ndim == 3:
            return inputs
        if table is None:
            embedded = self._call(self.weights.trunk.embedding, inputs)
            return embedded.to(self.device, self.weights.dtype)
        if isinstance(table, OpaqueModule):
            return table.function(inputs.flatten()).unflatten(0, inputs.shape)
        return F.embedding(inputs, table)

    def _call_head(self, hidden: Tensor) -> Tensor:
        if self.outer.skipped:
            return decoder.scaled(self.weights, self._call(self.weights.trunk.head, hidden))
        return hidden.to(self.weights.dtype)

    def _call(self, module: Any, x: Tensor) -> Tensor:
        """Call one of the user's modules as stock would."""
        dtype = self.weights.compute_dtype
        if dtype == self.weights.dtype:
            return module(x)
        with torch.autocast(self.device.type, dtype):
            return module(x.to(self.weights.dtype) if x.is_floating_point() else x)

    def _own_work(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(launching_on(self.device))
        if torch.is_autocast_enabled(self.device.type):
            # The operations cast for themselves; autocast's cached casts would go stale.
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
        return stack
