"""Runs the engine's steps on the generic executor. The model prepares each, as in stock's loop."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hfaccel.engine.drafts.costs import DraftCosts, cpu_costs
from hfaccel.engine.runner import Runner, Step, TreeOutput
from hfaccel.engine.sequence import Sequence
from hfaccel.engine.traced_graph import is_close
from hfaccel.errors import Unsupported
from hfaccel.executors.generic.dense_cache import DenseCache
from hfaccel.executors.generic.dense_kv import has_plain_kv
from hfaccel.executors.generic.python_state import Snapshot
from hfaccel.executors.generic.references import SWITCH_LOCK
from hfaccel.kernels.drafts.nodes import Trees
from hfaccel.kernels.runtime import upload
from hfaccel.patches.call.generic.batch import DenseBatch, left_padded
from hfaccel.patches.call.generic.examination import Facts
from hfaccel.patches.call.generic.forward import GenericForward
from hfaccel.patches.call.generic.memory import DenseMemory
from hfaccel.patches.call.serving import serving
from hfaccel.patches.compat.outer_call import autocast_on
from hfaccel.patches.compat.stock_code import steps_plainly
from hfaccel.patches.model.state import PatchState


class DenseRunner(Runner):
    """See `Runner`."""

    executor_name = "generic"
    memory: DenseMemory

    def __init__(
        self, state: PatchState, model: Any, facts: Facts, dense: DenseCache, cache_keyword: str
    ) -> None:
        self.model = model
        self.facts = facts
        self.forward = GenericForward(state, model, facts, dense)
        self.memory = DenseMemory(self.forward, facts, math.inf)
        self.device = self.forward.executor.device
        self.vocab_size = facts.traits.vocab_size
        self.max_positions = facts.traits.max_positions
        self.guards = [facts.guard]
        self.notes = []
        self.pad_token_id = 0  # What idle rows are fed.
        # Makes the batch that computes some prompts.
        self.new_batch: Callable[[list[Sequence]], DenseBatch]
        self.new_batch = lambda sequences: left_padded(model, cache_keyword, sequences)
        self.steps_plainly = steps_plainly(model)
        self.may_run_ahead = True  # Cleared if the cache is kept, and cannot take a pass back.
        self._may_draft = True
        self._trusts_drafts = False

    def share_out(self, budget: float) -> None:
        """Prepare for sequences that join and leave. The model has to be known to allow that."""
        self.memory.budget.limit = budget
        self.memory.pads_anew = self.memory.rows_can_leave = True

    @property
    def backend(self) -> str:
        return (
            "triton" if self.forward.has_replayed and self.forward.executor.uses_triton else "torch"
        )

    @property
    def graph_obstacle(self) -> str | None:
        return self.forward.obstacle

    @property
    def is_replaying(self) -> bool:
        return self.forward.has_replayed

    @property
    def runs_ahead(self) -> bool:
        """A pass that nobody wants must not meet a position that the model lacks."""
        graph = self.forward.graph
        batch = self.memory.batch
        if graph is None or batch is None or not self.may_run_ahead:
            return False
        return graph.step.changes_only_the_cache and batch.num_columns < self.facts.max_columns

    def run_prefill(self, step: Step, tokens: Tensor | None) -> Tensor:
        """Its outputs are logits."""
        assert step.prompts is not None
        batch = self.new_batch(step.prompts.sequences)
        self.forward.steps_left = 0
        logits = batch.prefill(self._forward_of(batch))
        self.memory.place(step.prompts.sequences, batch)
        self.memory.count()
        return logits

    def run_step(self, step: Step, tokens: Tensor) -> Tensor:
        memory = self.memory
        batch = memory.batch
        assert batch is not None and step.decodes is not None
        tokens = tokens.to(batch.input_ids.device)
        if step.number == 0:
            self.forward.steps_left = max(x.tokens_left for x in step.decodes.sequences) + 1
        self.forward.steps_left -= 1
        if (rows := memory.rows) is not None:
            tokens = tokens.new_full((len(batch), 1), self.pad_token_id).index_copy_(
                0, rows, tokens
            )
        may_step_on = self.steps_plainly and not batch.layer_outputs
        if may_step_on and (logits := self.forward.step_on(batch.dense, tokens)) is not None:
            logits = batch.note_step(tokens, logits)
        else:
            logits = batch.run(tokens, self._forward_of(batch))
        if step.number == 0 or (memory.budget.limit < math.inf and not memory.pads_anew):
            memory.count()
        return logits if rows is None else logits.index_select(0, rows.to(logits.device))

    def take_over(self, earlier: Runner) -> None:
        is_alike = isinstance(earlier, DenseRunner) and earlier.facts.probed == self.facts.probed
        if not (isinstance(earlier, DenseRunner) and is_alike and earlier.device == self.device):
            raise Unsupported("the dtype, device or layers have changed; restart the manager")
        earlier.forward.drop_graph()
        self.memory.places = earlier.memory.places
        self.memory.budget = earlier.memory.budget

    def check_ids(self, ids: np.ndarray) -> None:
        """In a batch of the caller's own, the model raises its own error."""
        if self.memory.pads_anew:
            super().check_ids(ids)

    def _forward_of(self, batch: DenseBatch) -> Callable[[dict[str, Any]], Any]:
        def forward(inputs: dict[str, Any]) -> Any:
            self.forward.use(batch.dense)
            with serving(batch.dense.cache, self.forward):
                return self.model(**inputs)

        return forward

    # Drafts. They are verified in a plain pass of the model's own, outside graphs.

    def draft_costs(self) -> DraftCosts | None:
        if self.facts.traits.has_recurrent_layers:
            return None
        return estimate_costs(self)._replace(max_rows=1, may_branch=False)

    def max_draft(self, sequence: Sequence) -> float:
        batch = self.memory.places[sequence][0] if sequence in self.memory.places else None
        if not self._may_draft or batch is None or len(batch) > 1 or not _has_only_kv(batch.cache):
            return 0
        layers = batch.dense.filled_layers()
        if not all(kv.is_in_place for kv in layers):
            return 0
        # Whether the mask or only the cache makes a window is unknown, so no draft may cross one.
        room = min((kv.room() for kv in layers), default=0)
        max_columns = min(self.facts.max_columns, batch.dense.max_columns)
        return min(room, max_columns - batch.num_columns) - 1

    def run_trees(self, step: Step, trees: Trees) -> TreeOutput | None:
        """Only the pass itself shows whether an unknown model can take a chain."""
        assert step.decodes is not None
        (sequence,) = step.decodes.sequences
        size = step.decodes.query_lens.item()
        ids = trees.tokens[:size].tolist()
        # Some models number their positions by the tokens that are not padding.
        pad_token_id = self.facts.pad_token_id
        ids = ids[: ids.index(pad_token_id)] if pad_token_id in ids else ids
        if len(ids) < 2:
            return None
        batch = self.memory.places[sequence][0]
        tokens = upload(np.array([ids]), batch.input_ids.device)
        try:
            singly = None if self._trusts_drafts else self._try(batch, tokens[:, :2].split(1, 1))
            logits = self._try(batch, (tokens,))
            if logits.isnan().any():  # A mask keeps it neither from earlier tokens nor from later.
                for kv in batch.dense.filled_layers():
                    kv.clear_spare_room()
                return None
            dtype = autocast_on(self.device) or self.model.dtype
            if singly is not None and not is_close(logits[:, :2], singly, {dtype}):
                raise Unsupported("a pass of several tokens gave other logits than single steps")
        except Exception as error:  # noqa: BLE001 - if no draft is to blame, a plain step raises too
            raised = f"a pass of several tokens raised {type(error).__name__}"
            cause = error if isinstance(error, Unsupported) else raised
            self.notes.append(f"speculation stopped: {cause}; set speculate=False")
            self._may_draft = False
            return None
        self._trusts_drafts = True
        self.memory.draft = tokens
        trees.records[len(ids) :] = 0
        return TreeOutput(F.pad(logits[0], (0, 0, 0, size - len(ids))), [])

    def _try(self, batch: DenseBatch, parts: tuple[Tensor, ...]) -> Tensor:
        """Run passes, and hide their KV again. Returns their logits."""
        self.forward.use(batch.dense)
        layers = batch.dense.filled_layers()
        ends = [kv.end for kv in layers]
        batch.settle()
        trial = copy.copy(batch)
        snapshot = Snapshot()
        with SWITCH_LOCK:
            snapshot.add_objects((*self.model.modules(), batch.cache))
            try:
                logits = torch.cat([trial.run(x, self.forward.executor.run) for x in parts], 1)
                added = {kv.end - end for kv, end in zip(layers, ends, strict=True)}
                count = trial.num_columns - batch.num_columns
                if {logits.shape[1], *added} != {count} or snapshot.has_changed():
                    raise Unsupported("the model does not take several new tokens as it takes one")
            finally:
                snapshot.restore()
                for kv, end in zip(layers, ends, strict=True):
                    kv.rewind(end)
        return logits


def estimate_costs(runner: DenseRunner) -> DraftCosts:
    if runner.device.type == "cpu":
        return cpu_costs(runner.facts.has_experts)
    if not runner.forward.wants_graphs:
        return DraftCosts(0.1, 0.03)
    # Microseconds on an H100. The host takes about 1000 to launch a layer outside a graph.
    num_layers = max(len(runner.forward.executor.cache.own.layers), 1)
    step_time = runner.facts.read_microseconds + 45 * num_layers
    return DraftCosts(1000 * num_layers / step_time, 500 / step_time)


def _has_only_kv(cache: Any) -> bool:
    kinds = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(
        type(x) in kinds and has_plain_kv(x) for x in cache.layers
    )
