"""Runs steps on the fused executor: each becomes a `BatchInfo`, and most are graphs."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hfaccel.cache.batch_info import (
    BatchInfo,
    Phase,
    pack_metadata,
    pack_node_states,
    set_seq_lens,
    view_metadata,
)
from hfaccel.cache.prefix_tree import PrefixTree
from hfaccel.cache.shared_prefix import mark_shared_prefixes
from hfaccel.engine import batch_arrays, graph_capture, step_graph
from hfaccel.engine.blocks import Blocks
from hfaccel.engine.drafts import costs
from hfaccel.engine.graphs import Graphs, remember
from hfaccel.engine.prompt_inputs import PromptInputs, prompt_inputs
from hfaccel.engine.rehearsal import rehearse_call
from hfaccel.engine.runner import Batch, Runner, Step, TreeOutput
from hfaccel.engine.sequence import Sequence
from hfaccel.engine.step_graph import GraphInputs, GraphShape, StepGraph, padded_size
from hfaccel.errors import Uncapturable, Unsupported
from hfaccel.executors.base import Executor
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE
from hfaccel.kernels.drafts.nodes import MAX_REACH, Trees
from hfaccel.kernels.drafts.table import CandidateTable
from hfaccel.kernels.runtime import joined_ranges, upload


class _PreparedSteps(NamedTuple):
    """A batch's steps, described on the device ahead of time."""

    shape: GraphShape
    metadata: list[Tensor]  # Per cache group, then per state group: [steps, size].
    cos_sin: Tensor  # [steps, tokens, 2, pairs]


class PagedRunner(Runner):
    """See `Runner`."""

    executor_name = "fused"
    queues_trees = True
    memory: Blocks
    _prepared: _PreparedSteps

    def __init__(
        self,
        executor: Executor,
        graphs: Graphs,
        prefix_tree: PrefixTree | None,
        candidates: dict[Hashable, CandidateTable],
    ) -> None:
        """The last three are the model's, and outlive the runner."""
        self._candidates = candidates
        self.executor = executor
        self.memory = Blocks(executor, prefix_tree)
        self.device = executor.device
        self.vocab_size = executor.vocab_size
        self.guards = executor.guards
        self.notes = list(executor.notes)
        self.max_position = 0  # In the caller's whole batch, for RoPE that depends on it.
        self.uses_graphs = executor.graph_key is not None and graph_capture.works_on(self.device)
        self._graphs = graphs
        self._step_graphs = graphs.of(step_graph.graph_key(executor)) if self.uses_graphs else {}

    @property
    def backend(self) -> str:
        return self.executor.backend

    @property
    def graph_obstacle(self) -> str | None:
        if not graph_capture.is_expected(self.device):
            return None
        return self.executor.graph_obstacle or graph_capture.obstacle_on(self.device)

    @property
    def is_replaying(self) -> bool:
        return self.uses_graphs and not self.executor.graph_obstacle  # A capture may have failed.

    @property
    def runs_ahead(self) -> bool:
        # A pipeline waits at each handover anyway, and not all its ranks need have graphs.
        return self.uses_graphs and self.executor.can_skip_work and not self.executor.ranks.pipeline

    def run_prefill(self, step: Step, tokens: Tensor | None) -> Tensor:
        """Its outputs are final hidden states."""
        executor = self.executor
        batch = step.prompts
        assert batch is not None
        ends = batch.query_lens.cumsum()
        num_outputs = batch.num_outputs()
        wanted = joined_ranges(ends - num_outputs, num_outputs)
        positions = batch_arrays.new_positions(batch)
        count = 0
        decoded = None
        if step.decodes and tokens is not None:
            count = len(tokens)
            decoded = tokens[:, 0]
            wanted = np.concatenate([np.arange(count), wanted + count])
            positions = np.concatenate([batch_arrays.next_positions(step.decodes), positions])
        prompt = prompt_inputs(batch, positions, decoded, executor)
        inputs, positions, deep_features, lookaheads = prompt
        cos_sin = executor.cos_sin(positions, max(int(positions.max()), self.max_position))
        has_graph = not step.decodes and lookaheads is None and self._has_prefill_graph(batch)
        if not self._step_graphs and (has_graph or self.outlook):
            self._rehearse(batch, prompt, cos_sin)
        self.outlook = None
        if has_graph:
            outputs = self._replay_prefill(batch, prompt, cos_sin)
            return (
                outputs if len(wanted) == len(outputs) else outputs[upload(wanted, outputs.device)]
            )
        batch_info = self._describe(Phase.PREFILL, batch, cos_sin[count:])
        batch_info = batch_info._replace(deep_features=deep_features)
        if lookaheads is not None:
            batch_info = batch_info.with_lookaheads(lookaheads[count:])
        if step.decodes:
            decodes = self._describe(Phase.DECODE, step.decodes, cos_sin[:count])
            batch_info = batch_info._replace(decodes=decodes)
        embeds = executor.embed(inputs[None])[0] if inputs.ndim == 1 else inputs
        # The executor needs some output, even from a chunk that ends no sequence.
        output_tokens = upload(wanted if len(wanted) else np.zeros(1, np.int64), self.device)
        return executor.forward(embeds, batch_info, output_tokens)[: len(wanted)]

    def logits(self, outputs: Tensor) -> Tensor:
        return self.executor.compute_logits(outputs[None])[0]

    def run_step(self, step: Step, tokens: Tensor) -> Tensor:
        batch = step.decodes
        assert batch is not None
        if step.number == 0:
            self._prepared = self._prepare(batch)
        shape, metadata, cos_sin = self._prepared
        buffers = [steps[step.number] for steps in metadata]
        packed = self._packed(tokens.to(self.device))
        inputs = GraphInputs(shape, packed, cos_sin[step.number], buffers)
        return self._logits_of(batch, inputs, tokens.shape[:2])

    def run_trees(self, step: Step, trees: Trees) -> TreeOutput | None:
        executor = self.executor
        batch = step.decodes
        assert batch is not None
        count = int(batch.query_lens.sum())
        num_padded = len(trees.records) if self.uses_graphs else count
        trees = Trees(trees.records[:num_padded]).to(self.device)
        least_lens = np.array([[x.seq_len + 1 for x in batch.sequences]]).repeat(
            batch.query_lens, 1
        )
        uploaded, shares = self._step_metadata(batch, least_lens, num_padded)
        metadata = [steps[0] for steps in uploaded]
        for buffer, group in zip(metadata, executor.cache_groups, strict=True):
            set_seq_lens(buffer, group, trees.seq_lens)
        states = []
        for index, pool in enumerate(self.memory.kv_cache.state_pools):
            sources = pool.addresses[[x.states[index].newest(x.seq_len) for x in batch.sequences]]
            states.append(pool.slabs[0].new_empty(count, *pool.layout.block_shape()))
            packed = pack_node_states(sources.repeat(batch.query_lens), states[-1], num_padded)
            metadata.append(upload(packed, pool.layout.device))
        nodes = Trees(trees.records[:count])
        positions = [x.positions_of(x.seq_len, x.seq_len + MAX_REACH) for x in batch.sequences]
        cos_sin = executor.verify_cos_sin(np.concatenate(positions)).index_select(0, nodes.places)
        max_keys = step_graph.padded_keys(executor, least_lens + MAX_REACH)
        shape = GraphShape(Phase.VERIFY, num_padded, shares, max_keys, has_trees=True)
        inputs = GraphInputs(shape, self._packed(nodes.tokens[None]), cos_sin, metadata, trees)
        logits = self._logits_of(batch, inputs, (1, count))[0]
        # Outside graphs the references only mask the other nodes, which does not stop a NaN.
        if executor.pads_keys and not self.uses_graphs and logits.isnan().any():
            return None
        return TreeOutput(logits, states)

    def draft_costs(self) -> costs.DraftCosts | None:
        return costs.draft_costs(self.executor, self.uses_graphs)

    def max_draft(self, sequence: Sequence) -> float:
        # The device knows nothing of gaps in a window, nor where the host will end a path.
        if sequence.gaps or (sequence.states and sequence.request.keeps_kv):
            return 0
        # With a small sliding window, a draft that ran into the next block would add much KV.
        windows = (group.spec.sliding_window or math.inf for group in self.executor.cache_groups)
        if min(windows) >= 2 * BLOCK_SIZE:
            return math.inf
        return BLOCK_SIZE - sequence.seq_len % BLOCK_SIZE - 1

    def candidate_table(self, device: torch.device) -> CandidateTable:
        """Where drafts can change the rounding, an answer must not depend on earlier calls."""
        key = (device, self.vocab_size)
        if not self.executor.keeps_bits:
            return super().candidate_table(device)
        table = self._candidates.get(key) or super().candidate_table(device)
        return remember(self._candidates, key, table, 1)

    def take_over(self, earlier: Runner) -> None:
        if not (isinstance(earlier, PagedRunner) and self.executor.suits(earlier.memory.kv_cache)):
            raise Unsupported("the dtype, device or layers have changed; restart the manager")
        self.memory.take_over(earlier.memory)

    def _logits_of(self, batch: Batch, inputs: GraphInputs, shape: tuple[int, ...]) -> Tensor:
        output, is_logits = self._replay(inputs) if self.uses_graphs else self._run(batch, inputs)
        output = output.view(*shape, -1)
        return output if is_logits else self.executor.compute_logits(output)

    def _run(self, batch: Batch, inputs: GraphInputs) -> tuple[Tensor, bool]:
        phase, num_tokens, shares, *_ = inputs.shape
        pools = self.memory.kv_cache.pools
        sizes = (num_tokens, len(batch.sequences))
        attention = [
            view_metadata(buffer, pool.group, *sizes, pool.storage, shares_prefixes=shares)
            for buffer, pool in zip(inputs.metadata, pools, strict=False)
        ]
        num_seqs = num_tokens if inputs.trees else len(batch.sequences)
        states = batch_arrays.states_of(batch, inputs.metadata[len(pools) :], num_seqs)
        batch_info = BatchInfo(phase, inputs.cos_sin, attention, states)
        if trees := inputs.trees:
            batch_info = batch_info.with_trees(
                {x: trees.to(x) for x in self.executor.stage_devices}
            )
        return self.executor.forward(inputs.tokens.clone(), batch_info), False

    def _replay(self, inputs: GraphInputs) -> tuple[Tensor, bool]:
        """Run a pass, captured first if need be. Also says whether its output is logits."""
        executor = self.executor
        with self._graphs.turn(*executor.stage_devices):
            graph = self._step_graphs.get(inputs.shape)
            if graph is None or not graph.fits(inputs):
                with torch.inference_mode(False), torch.no_grad():
                    graph = StepGraph(executor, inputs)
                    self._capture(graph, inputs.shape)
            return graph.replay(executor, inputs), graph.has_head

    def _capture(self, graph: StepGraph, shape: GraphShape) -> None:
        """After a failure, the rest of this call captures nothing. The next call tries again."""
        try:
            if self.is_replaying:
                graph.capture(self.executor, self._graphs)
                self._step_graphs[shape] = graph
        except Uncapturable as obstacle:
            self.executor.graph_obstacle = str(obstacle)

    def _packed(self, inputs: Tensor) -> Tensor:
        """Pack ids [rows, tokens] or their embeddings. Ids stay ids if a graph can look them up."""
        if inputs.ndim == 2 and not (self.uses_graphs and self.executor.embedding_is_lookup):
            inputs = self.executor.embed(inputs)
        return inputs.flatten(0, 1)

    @property
    def _max_graph_prompt(self) -> int:
        capturable = self.executor.capturable_prefill_tokens
        return int(min(step_graph.MAX_CAPTURED_PREFILL_TOKENS, capturable))

    def _has_prefill_graph(self, batch: Batch) -> bool:
        if not self.uses_graphs or len(batch.sequences) > step_graph.MAX_CAPTURED_PROMPTS:
            return False
        num_tokens = int(batch.query_lens.sum())
        size = step_graph.padded_prompt_size(num_tokens)
        if any(group.spec.latent_dim for group in self.executor.cache_groups):
            num_tokens += sum(x.seq_len for x in batch.sequences)  # It expands the context too.
        return num_tokens <= size <= self._max_graph_prompt

    def _replay_prefill(self, batch: Batch, prompt: PromptInputs, cos_sin: Tensor) -> Tensor:
        """Return every token's hidden state."""
        shape = _prefill_shape(batch, prompt)
        packed = self._pack_metadata(batch, batch_arrays.token_seq_lens(batch), shape.num_padded)
        uploaded = (
            *self._upload_metadata(packed),
            *batch_arrays.upload_states(batch, shape.num_prompts),
        )
        buffers = [steps[0] for steps in uploaded]
        tokens = self._packed(prompt.tokens[None])
        inputs = GraphInputs(shape, tokens, cos_sin, buffers, None, prompt.deep_features)
        return self._replay(inputs)[0]

    def _rehearse(self, batch: Batch, prompt: PromptInputs, cos_sin: Tensor) -> None:
        """A pass that is too large for a graph has mostly the kernels of the largest one."""
        shape = _prefill_shape(batch, prompt)
        shape = shape._replace(num_padded=min(shape.num_padded, self._max_graph_prompt))
        if shape.num_padded and self.is_replaying:
            rehearse_call(self, self.executor, batch.sequences, shape, cos_sin)

    def _describe(self, phase: Phase, batch: Batch, cos_sin: Tensor) -> BatchInfo:
        """Describe one pass that runs without a graph."""
        attention = []
        sizes = (len(cos_sin), len(batch.sequences))
        metadata = self._upload_metadata(
            self._pack_metadata(batch, batch_arrays.token_seq_lens(batch), sizes[0])
        )
        num_kv_tokens = sum(sequence.seq_len for sequence in batch.sequences) + len(cos_sin)
        for index, group in enumerate(self.executor.cache_groups):
            buffer = metadata[index][0]
            storage = batch.sequences[0].block_tables[index].pool.storage
            varlen = batch_arrays.varlen_metadata(batch, group.spec.sliding_window)
            attention.append(view_metadata(buffer, group, *sizes, storage, varlen, num_kv_tokens))
        buffers = [steps[0] for steps in batch_arrays.upload_states(batch, len(batch.sequences))]
        return BatchInfo(
            phase, cos_sin, attention, batch_arrays.states_of(batch, buffers, sizes[1])
        )

    def _prepare(self, batch: Batch) -> _PreparedSteps:
        executor = self.executor
        seq_lens = batch_arrays.token_seq_lens(batch)
        num_tokens = seq_lens.shape[1]
        if num_tokens == len(batch.sequences):
            phase = Phase.DECODE
            cos_sin = executor.decode_cos_sin(batch_arrays.next_positions(batch), batch.num_steps)
        else:
            phase = Phase.VERIFY
            cos_sin = executor.verify_cos_sin(batch_arrays.new_positions(batch))[None]
        num_padded = padded_size(num_tokens) if self.uses_graphs else num_tokens
        metadata, shares = self._step_metadata(batch, seq_lens, num_padded)
        shape = GraphShape(phase, num_padded, shares, step_graph.padded_keys(executor, seq_lens))
        return _PreparedSteps(
            shape, [*metadata, *batch_arrays.upload_states(batch, num_padded)], cos_sin
        )

    def _step_metadata(
        self, batch: Batch, seq_lens: np.ndarray, num_padded: int
    ) -> tuple[list[Tensor], bool]:
        """Upload each cache group's. Also says whether any tokens share a prefix."""
        packed = self._pack_metadata(batch, seq_lens, num_padded)
        shares = False
        for buffers, group in zip(packed, self.executor.cache_groups, strict=True):
            shares |= mark_shared_prefixes(buffers, group, seq_lens.shape[1], num_padded)
        return self._upload_metadata(packed), shares

    def _pack_metadata(
        self, batch: Batch, seq_lens: np.ndarray, num_padded: int
    ) -> list[np.ndarray]:
        packed = []
        for index, group in enumerate(self.executor.cache_groups):
            tables = [sequence.block_tables[index] for sequence in batch.sequences]
            starts = batch_arrays.window_starts(batch, seq_lens, group.spec.sliding_window)
            packed.append(pack_metadata(tables, batch.query_lens, seq_lens, starts, num_padded))
        return packed

    def _upload_metadata(self, packed: list[np.ndarray]) -> list[Tensor]:
        pairs = zip(packed, self.executor.cache_groups, strict=True)
        return [upload(buffers, group.spec.device) for buffers, group in pairs]


def _prefill_shape(batch: Batch, prompt: PromptInputs) -> GraphShape:
    features = prompt.deep_features
    return GraphShape(
        Phase.PREFILL,
        step_graph.padded_prompt_size(len(prompt.tokens)),
        deep_layers=0 if features is None else features.shape[1],
        num_prompts=1 if len(batch.sequences) == 1 else step_graph.MAX_CAPTURED_PROMPTS,
    )
