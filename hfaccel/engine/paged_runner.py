"""Turns scheduled batches into `BatchInfo`, and runs them on the executor or from a graph."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from hfaccel.cache.batch_info import (
    BatchInfo,
    Phase,
    pack_metadata,
    pack_states,
    view_metadata,
    view_states,
)
from hfaccel.cache.shared_prefix import mark_shared_prefixes
from hfaccel.engine import graph_capture
from hfaccel.engine import step_graph as cuda_graphs
from hfaccel.engine.paged_blocks import ScheduledBatch, Step
from hfaccel.engine.step_graph import GraphCache, GraphShape, StepInputs, padded_size
from hfaccel.executors.base import Executor
from hfaccel.kernels.attention.paged_kv import VarlenMetadata
from hfaccel.kernels.delta_rule.state import StateMetadata
from hfaccel.kernels.runtime import ceil_div, joined_ranges, upload


class _PreparedSteps(NamedTuple):
    """A scheduled batch's steps, described on the device ahead of time."""

    shape: GraphShape
    metadata: list[Tensor]  # Per cache group, then per state group: [steps, size].
    cos_sin: Tensor  # [steps, tokens, 2, pairs]


class ModelRunner:
    def __init__(self, executor: Executor, graph_cache: GraphCache) -> None:
        self.executor, self._graph_cache = executor, graph_cache
        self.uses_graphs = executor.graph_key is not None and graph_capture.works_on(
            executor.device
        )
        self._graphs = graph_cache.graphs_for(executor) if self.uses_graphs else {}
        self._prepared: _PreparedSteps | None = None

    @property
    def is_replaying(self) -> bool:
        """Whether steps come from graphs. After a failed capture they may not."""
        return self.uses_graphs and not self.executor.graph_obstacle

    def run_prefill(
        self,
        batch: ScheduledBatch,
        inputs: Tensor,
        positions: np.ndarray,
        max_position: int,
        output_tokens: np.ndarray,
        decodes: ScheduledBatch | None = None,
    ) -> Tensor:
        """Run packed ids or embeddings, which it may overwrite. Returns final hidden states.

        The first tokens are those of `decodes`, one for each sequence.
        """
        executor, count = self.executor, len(decodes.rows) if decodes else 0
        cos_sin = executor.cos_sin(positions, max_position)
        if not decodes and self._has_prefill_graph(batch, output_tokens):
            return self._replay_prefill(batch, inputs, cos_sin)[: len(output_tokens)]
        batch_info = self._describe(Phase.PREFILL, batch, cos_sin[count:])
        if decodes:
            decode_info = self._describe(Phase.DECODE, decodes, cos_sin[:count])
            batch_info = batch_info._replace(decodes=decode_info)
        embeds = executor.embed(inputs[None])[0] if inputs.ndim == 1 else inputs
        # The executor needs some output, even from a chunk that ends no sequence.
        wanted = output_tokens if len(output_tokens) else np.zeros(1, np.int64)
        hidden_states = executor.forward(embeds, batch_info, upload(wanted, executor.device))
        return hidden_states[: len(output_tokens)]

    def run_step(self, step: Step, inputs: Tensor, positions: np.ndarray | None = None) -> Tensor:
        """Run a decode or verify step. Returns logits [sequences, query_len, vocab_size].

        `inputs` are ids [sequences, query_len], or their embeddings. If the sequences' query
        lengths differ, they are packed into one row. `positions` are needed only for verifying.
        """
        executor, shape = self.executor, inputs.shape[:2]
        if step.number == 0:
            self._prepared = self._prepare(step.batch, positions)
        assert self._prepared is not None
        graph_shape, metadata, cos_sin = self._prepared
        buffers = [steps[step.number] for steps in metadata]

        inputs = inputs.to(executor.device)
        inputs = self._packed(inputs)
        if self.uses_graphs:
            step_inputs = StepInputs(graph_shape, inputs, cos_sin[step.number], buffers)
            output, is_logits = self._graph_cache.replay(self._graphs, executor, step_inputs)
        else:
            tables, num_seqs = step.batch.sequences[0].block_tables, len(step.batch.rows)
            phase, num_tokens, shares = graph_shape
            attention = [
                view_metadata(
                    buffer,
                    table.pool.group,
                    num_tokens,
                    num_seqs,
                    table.pool.storage,
                    shares_prefixes=shares,
                )
                for buffer, table in zip(buffers, tables, strict=False)
            ]
            states = _view_states(step.batch, buffers[len(tables) :])
            batch_info = BatchInfo(phase, cos_sin[step.number], attention, states)
            output, is_logits = executor.forward(inputs.clone(), batch_info), False
        output = output.view(*shape, -1)
        return output if is_logits else executor.compute_logits(output)

    def _packed(self, inputs: Tensor) -> Tensor:
        """Pack ids [rows, tokens] or their embeddings. Ids stay ids if a graph can look them up."""
        if inputs.ndim == 2 and not (self.uses_graphs and self.executor.embedding_is_lookup):
            inputs = self.executor.embed(inputs)
        return inputs.flatten(0, 1)

    def _has_prefill_graph(self, batch: ScheduledBatch, output_tokens: np.ndarray) -> bool:
        if not (self.uses_graphs and self.executor.prefill_is_capturable and len(batch.rows) == 1):
            return False
        count = batch.query_lens.item()
        wants_only_the_last = (output_tokens == count - 1).all()
        return count <= cuda_graphs.MAX_CAPTURED_PREFILL_TOKENS and bool(wants_only_the_last)

    def _replay_prefill(self, batch: ScheduledBatch, inputs: Tensor, cos_sin: Tensor) -> Tensor:
        """Return the last token's hidden state."""
        multiple = cuda_graphs.PREFILL_MULTIPLE
        size = ceil_div(len(inputs), multiple) * multiple
        metadata = self._upload_metadata(self._pack_metadata(batch, _seq_lens(batch), size))
        buffers = [steps[0] for steps in (*metadata, *_upload_states(batch, 1))]
        shape = GraphShape(Phase.PREFILL, size)
        step_inputs = StepInputs(shape, self._packed(inputs[None]), cos_sin, buffers)
        return self._graph_cache.replay(self._graphs, self.executor, step_inputs)[0]

    def _describe(self, phase: Phase, batch: ScheduledBatch, cos_sin: Tensor) -> BatchInfo:
        """Describe one pass that runs without a graph."""
        attention, sizes = [], (len(cos_sin), len(batch.rows))
        metadata = self._upload_metadata(self._pack_metadata(batch, _seq_lens(batch), sizes[0]))
        num_kv_tokens = sum(sequence.seq_len for sequence in batch.sequences) + len(cos_sin)
        for index, group in enumerate(self.executor.cache_groups):
            buffer = metadata[index][0]
            storage = batch.sequences[0].block_tables[index].pool.storage
            varlen = _varlen_metadata(batch, group.spec.sliding_window)
            attention.append(view_metadata(buffer, group, *sizes, storage, varlen, num_kv_tokens))
        buffers = [steps[0] for steps in _upload_states(batch, len(batch.rows))]
        return BatchInfo(phase, cos_sin, attention, _view_states(batch, buffers))

    def _prepare(self, batch: ScheduledBatch, positions: np.ndarray | None) -> _PreparedSteps:
        executor, seq_lens = self.executor, _seq_lens(batch)
        num_tokens = seq_lens.shape[1]
        if num_tokens == len(batch.rows):
            next_positions = np.array([sequence.next_position for sequence in batch.sequences])
            phase, cos_sin = Phase.DECODE, executor.decode_cos_sin(next_positions, batch.num_steps)
        else:
            assert positions is not None
            phase = Phase.VERIFY
            cos_sin = executor.verify_cos_sin(positions.ravel())[None]
        num_padded = padded_size(num_tokens) if self.uses_graphs else num_tokens
        packed, shares = self._pack_metadata(batch, seq_lens, num_padded), False
        for buffers, group in zip(packed, executor.cache_groups, strict=True):
            shares |= mark_shared_prefixes(buffers, group, num_tokens, num_padded)
        metadata = [*self._upload_metadata(packed), *_upload_states(batch, num_padded)]
        return _PreparedSteps(GraphShape(phase, num_padded, shares), metadata, cos_sin)

    def _pack_metadata(
        self, batch: ScheduledBatch, seq_lens: np.ndarray, num_padded: int
    ) -> list[np.ndarray]:
        packed = []
        for index, group in enumerate(self.executor.cache_groups):
            tables = [sequence.block_tables[index] for sequence in batch.sequences]
            starts = _window_starts(batch, seq_lens, group.spec.sliding_window)
            packed.append(pack_metadata(tables, batch.query_lens, seq_lens, starts, num_padded))
        return packed

    def _upload_metadata(self, packed: list[np.ndarray]) -> list[Tensor]:
        pairs = zip(packed, self.executor.cache_groups, strict=True)
        return [upload(buffers, group.spec.device) for buffers, group in pairs]


def _upload_states(batch: ScheduledBatch, num_padded: int) -> list[Tensor]:
    uploaded = []
    for group in range(len(batch.sequences[0].states)):
        tables = [sequence.states[group] for sequence in batch.sequences]
        begins = [sequence.seq_len for sequence in batch.sequences]
        packed = pack_states(tables, begins, batch.query_lens, batch.num_steps, num_padded)
        uploaded.append(upload(packed, tables[0].pool.layout.device))
    return uploaded


def _view_states(batch: ScheduledBatch, buffers: list[Tensor]) -> list[StateMetadata]:
    return [
        view_states(buffer, table.pool.group, len(batch.rows), table.pool.storage)
        for buffer, table in zip(buffers, batch.sequences[0].states, strict=True)
    ]


def _seq_lens(batch: ScheduledBatch) -> np.ndarray:
    """Return each token's sequence length, itself included: [steps, tokens]."""
    seq_lens = np.array([sequence.seq_len + 1 for sequence in batch.sequences])
    if max(batch.query_lens.tolist()) > 1:
        seq_lens = joined_ranges(seq_lens, batch.query_lens)
    return seq_lens + np.arange(batch.num_steps)[:, None]


def _window_starts(
    batch: ScheduledBatch, seq_lens: np.ndarray, window: int | None
) -> np.ndarray | None:
    if window is None:
        return None
    starts, begin = np.maximum(seq_lens - window, 0), 0
    for sequence, count in zip(batch.sequences, batch.query_lens.tolist(), strict=True):
        if sequence.gaps:
            own = slice(begin, begin + count)
            starts[:, own] = sequence.window_starts(seq_lens[:, own] - 1, window)
        begin += count
    return starts


def _varlen_metadata(batch: ScheduledBatch, window: int | None) -> VarlenMetadata | None:
    """Describe the batch for FlashAttention, which can read neither context nor gaps."""
    if any(x.seq_len or (window is not None and x.gaps) for x in batch.sequences):
        return None
    return VarlenMetadata(int(batch.query_lens.max()), window)
