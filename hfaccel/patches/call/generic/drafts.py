"""Verifies one row's drafts on the generic executor, in a plain pass of the model's own.

That a pass of several tokens gives what so many steps would is not known of an unseen model. So
each call first checks it: until a draft's second token has agreed, verified logits are only
compared with those of plain steps.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

from hfaccel.engine.drafts import DraftCosts, cpu_costs, read_microseconds
from hfaccel.engine.sampler import Scores
from hfaccel.engine.traced_graph import is_close
from hfaccel.executors.generic.dense_cache import DenseKV, has_plain_kv
from hfaccel.executors.generic.python_state import Snapshot
from hfaccel.executors.generic.references import SWITCH_LOCK
from hfaccel.inspection import package_of, rope_depends_on_length, unpatched
from hfaccel.kernels.runtime import upload
from hfaccel.patches.call.generic.forward import GenericForward
from hfaccel.patches.call.generic.steps import ModelSteps, sampled_dtype
from hfaccel.patches.compat.outer_call import autocast_on
from hfaccel.patches.compat.versions import next_kwargs


def can_verify(forward: GenericForward) -> bool:
    """Whether nothing could tell a pass of several tokens from so many steps."""
    executor, cache = forward.runner.executor, forward.cache
    if forward.has_callbacks or type(cache) is not DynamicCache:
        return False
    if getattr(forward.model, "_is_stateful", False) or not all(map(_has_only_kv, cache.layers)):
        return False
    if not 0 < getattr(_text_config(forward), "vocab_size", 0) <= sys.maxunicode:
        return False
    modules_suit = all(map(_treats_tokens_alone, forward.model.modules()))
    return modules_suit and not executor.graph_obstacle() and executor.is_stock()


def _text_config(forward: GenericForward) -> Any:
    return forward.model.config.get_text_config(decoder=True)


def _has_only_kv(layer: Any) -> bool:
    return type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and has_plain_kv(layer)


def _treats_tokens_alone(module: nn.Module) -> bool:
    return (
        package_of(unpatched(type(module))) in ("torch", "transformers")
        and all(type(x) is nn.Parameter for x in module.parameters(recurse=False))
        and not (module.training or rope_depends_on_length(module))
    )


def estimate_costs(forward: GenericForward) -> DraftCosts:
    model = forward.model
    has_experts = any(".experts." in name for name, _ in model.named_parameters())
    if model.device.type == "cpu":
        return cpu_costs(has_experts)
    if not forward.runner.wants_graphs:
        return DraftCosts(0.1, 0.03)
    # Microseconds on an H100. The host takes about 1000 to launch a layer outside a graph.
    num_layers = max(len(forward.cache.layers), 1)
    step_time = read_microseconds(model.parameters()) + 45 * num_layers
    return DraftCosts(1000 * num_layers / step_time, 500 / step_time)


class DraftedModelSteps(ModelSteps):
    """See `VerifyingSteps`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.vocab_size = _text_config(self.forward).vocab_size
        self._is_off = self._is_trusted = False
        self._num_taken = 0  # Of the latest draft's tokens.
        self._written: list[tuple[DenseKV, tuple[Tensor, ...]]] = []  # Where its KV lies.

    def max_draft(self, costs: DraftCosts, tokens_left: float) -> float:
        layers = self.forward.dense.filled_layers()
        if self._is_off or not all(kv.is_in_place for kv in layers):
            return 0
        # Whether the mask or only the cache makes a window is unknown, so no draft may cross one.
        room = min((kv.room() for kv in layers), default=0)
        positions_left = self._max_columns - max((kv.end for kv in layers), default=0)
        return min(tokens_left, room, positions_left) - 1

    def verify(self, ids: list[int]) -> list[Tensor]:
        # Some models number their positions by the tokens that are not padding.
        pad_token_id = getattr(_text_config(self.forward), "pad_token_id", None)
        ids = ids[: ids.index(pad_token_id)] if pad_token_id in ids else ids
        if len(ids) < 2:
            return []
        with SWITCH_LOCK:
            return self._verify(ids)

    def _verify(self, ids: list[int]) -> list[Tensor]:
        layers, snapshot = self.forward.dense.filled_layers(), Snapshot()
        snapshot.add_objects((*self.model.modules(), self.forward.cache))
        ends = [kv.end for kv in layers]
        try:
            logits = self._run(ids)
            added = {logits.shape[1], *(kv.end - end for kv, end in zip(layers, ends, strict=True))}
            if added != {len(ids)} or snapshot.has_changed():
                self._give_up("the model does not take several new tokens as it takes one")
        except Exception as error:  # noqa: BLE001 - if no draft is to blame, a plain step raises too
            self._give_up(f"a pass of several tokens raised {type(error).__name__}")
        finally:
            snapshot.restore()
            for kv, end in zip(layers, ends, strict=True):
                kv.rewind(end)
        self._num_taken, self._written = 0, [(kv, kv.buffers) for kv in layers]
        return [] if self._is_off else list(sampled_dtype(logits).unbind(1))

    def take(self, next_inputs: Tensor, logits: Tensor) -> Scores | None:
        # After `unpatch()`, the model's own step gives the layers new tensors.
        is_intact = all(kv.is_in_place and kv.buffers is buffers for kv, buffers in self._written)
        if self._is_off or not is_intact:
            return None
        self._num_taken += 1
        if not self._is_trusted:
            scores, dtype = self.execute(next_inputs, 1), self.model.dtype
            if not is_close(logits, scores.values, {autocast_on(logits.device) or dtype}):
                self._give_up("a pass of several tokens gave other logits than single steps")
            self._is_trusted = self._num_taken > 1
            return scores
        for kv, _ in self._written:
            kv.advance(1)
        self.forward.count_column()
        self._input_ids = torch.cat([self._input_ids, next_inputs[:, None]], dim=-1)
        self.kwargs = self._extended(self.kwargs)
        return Scores(logits, self._rows)

    def _give_up(self, cause: str) -> None:
        self._is_off = True
        self.forward.notes.append(f"speculation stopped: {cause}; set speculate=False")

    def _run(self, ids: list[int]) -> Tensor:
        kwargs, new_ids = dict(self.kwargs), upload(np.array([ids]), self._input_ids.device)
        for _ in ids[1:]:  # One at a time, or token types would be copied from the prompt.
            kwargs = self._extended(kwargs)
        inputs = self.model.prepare_inputs_for_generation(
            torch.cat([self._input_ids, new_ids], dim=-1), next_sequence_length=len(ids), **kwargs
        )
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = len(ids)
        self.forward.usage.count_step(1, is_replay=False)
        return self.forward.runner.executor.run(inputs | {"return_dict": True}).logits

    def _extended(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        return next_kwargs(self.model, CausalLMOutputWithPast(), kwargs)
