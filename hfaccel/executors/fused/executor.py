"""The fused decoder, behind the `Executor` interface."""

import hashlib
import math
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hfaccel.cache.batch_info import BatchInfo
from hfaccel.errors import Unsupported
from hfaccel.executors.base import Executor, Work
from hfaccel.executors.fused import bits, decoder
from hfaccel.executors.fused.embedding import Embedding
from hfaccel.executors.fused.rotary import Rotary
from hfaccel.executors.fused.spec import ModelSpec
from hfaccel.kernels import addresses, runtime
from hfaccel.kernels.attention.flash import bundled_varlen
from hfaccel.kernels.backend import TRITON, backend_for
from hfaccel.kernels.gemm.weights import OpaqueModule
from hfaccel.kernels.moe.experts import MIN_TOKENS_TO_UNPACK
from hfaccel.kernels.moe.operands import Experts
from hfaccel.kernels.runtime import launching_on


class FusedExecutor(Executor):
    def __init__(
        self, spec: ModelSpec, stops_before_head: bool = False, shows_layers: bool = False
    ) -> None:
        """With either option, the caller runs the head, and gets hidden states as logits."""
        if shows_layers and (len(spec.stages) > 1 or spec.ranks.are_several):
            raise Unsupported("hidden states are asked for, and the layers are on several devices")
        self.shows_layers = shows_layers
        self.spec = spec
        self._stops_before_head = stops_before_head
        self.notes = (*spec.notes, *_card_notes(spec))
        cause = bits.why_bits_vary(spec, calls_head=stops_before_head or spec.head is None)
        is_promised = any(x.backend is TRITON or x.device.type != "cpu" for x in spec.stages)
        if cause and is_promised:
            self.notes += (bits.bits_note(cause),)
        self.keeps_bits = cause is None
        self.keeps_forms = self.keeps_bits and bits.has_two_forms(spec)
        self.rounds_kv = spec.rounds_kv
        backends = [stage.backend for stage in spec.stages]
        self.backend = (TRITON if TRITON in backends else backends[0]).name
        self.device = spec.stages[0].device
        self.stage_devices = tuple(stage.device for stage in spec.stages)
        first_size = spec.embedding_size if spec.has_first_layer else spec.handover_size
        self.stage_input_sizes = (first_size, *(spec.handover_size for _ in spec.stages[1:]))
        self.dtype = spec.dtype
        self.compute_dtype = spec.compute_dtype
        self.vocab_size = spec.vocab_size
        self.hidden_size = spec.hidden_size
        self.embedding_size = spec.embedding_size
        self.ranks = spec.ranks
        self.cache_groups = spec.cache_groups
        self.state_groups = spec.state_groups
        self._rotary = Rotary(spec.rotary, spec.dtype, self.device)

        self.pads_keys = not all(backend.follows_addresses for backend in backends)
        self.graph_obstacle = _graph_obstacle(spec)
        stages = tuple((len(stage.layers), stage.device) for stage in spec.stages)
        key = (spec.graph_key, spec.cache_groups, spec.state_groups, stages, shows_layers)
        # Without the weights, the key does not show all that a module's result depends on.
        self.identity = key if spec.kv_weights is not None else object()
        self.graph_key = None if self.graph_obstacle else key
        self.graph_inputs = spec.own_tensors
        self.num_layers = len(spec.layers)
        self.has_experts = any(x.moe for x in spec.layers)
        self._embeddings = [
            spec.embedding,
            *([spec.layer_inputs.embedding] if spec.layer_inputs else []),
        ]
        self.embedding_is_lookup = all(isinstance(x, Embedding) for x in self._embeddings)
        head = spec.head
        self.head_is_capturable = (
            head is not None
            and not shows_layers
            and not isinstance(head.weight, OpaqueModule)
            and spec.head_device == spec.stages[-1].device
        )
        # A graph keeps its output, and every layer's would be large.
        is_eager = self.pads_keys or shows_layers
        self.capturable_prefill_tokens = 0 if is_eager else _capturable_prefill_tokens(spec)

        rotary = spec.modules.rotary
        is_dynamic = self._rotary.depends_on_length
        self.guards = [spec.guard]
        self.stateful_modules = [rotary] if is_dynamic else []
        self.read_ahead = [] if is_dynamic else list(rotary.buffers())
        self.tensors = [*spec.tensors, *self.read_ahead]

        self.embedding_is_observed = spec.embedding is None
        self.head_is_observed = head is None
        self.tokens_are_independent = spec.tokens_are_independent
        self.rope_depends_on_length = self._rotary.depends_on_length
        self.supports_prefix_caching = (
            spec.kv_weights is not None
            and spec.tokens_are_independent
            and not self.rope_depends_on_length
        )

    @property
    def work(self) -> Work:
        layers = self.spec.layers
        linears = [x for layer in layers for x in layer.large_linears]
        dense = sum(math.prod(x.weight.shape) for x in linears) + self.vocab_size * self.hidden_size
        in_experts = 0
        routed = 0.0
        for experts in (layer.moe.experts for layer in layers if layer.moe):
            if isinstance(experts, Experts):
                count = experts.router.out_features
                in_experts += 3 * count * math.prod(experts.matrices[0][0].shape)
                routed = experts.rule.top_k / count
        is_packed = not all(isinstance(x.weight, Tensor) for x in linears)
        return Work(dense, in_experts, routed, is_packed)

    def clone(self) -> "FusedExecutor":
        return FusedExecutor(self.spec, self._stops_before_head, self.shows_layers)

    def embed(self, input_ids: Tensor) -> Tensor:
        if self.embedding_is_observed:
            embeds = self._call_as_stock(self.spec.modules.embedding, self._text_ids(input_ids))
            return embeds.to(self.device, self.dtype)
        return self.look_up(input_ids.flatten()).unflatten(0, input_ids.shape)

    def look_up(self, input_ids: Tensor, out: Tensor | None = None) -> Tensor:
        ids = self._text_ids(input_ids)
        parts = []
        for embedding in self._embeddings:
            if isinstance(embedding, Embedding):
                parts.append(embedding.look_up(ids, out if len(self._embeddings) == 1 else None))
            elif embedding is not None:
                parts.append(embedding.function(ids))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1, out=out)

    def cos_sin(self, positions: np.ndarray, max_position: int) -> Tensor:
        return self._rotary.cos_sin(positions, max_position)

    def decode_cos_sin(self, positions: np.ndarray, num_steps: int) -> Tensor:
        return self._rotary.decode_cos_sin(positions, num_steps)

    def verify_cos_sin(self, positions: np.ndarray) -> Tensor:
        return self._rotary.look_up(positions)

    def enter(self, embeds: Tensor) -> Tensor:
        pipeline = self.spec.pipeline
        if pipeline is None or pipeline.is_first:
            return embeds
        return pipeline.receive(self.spec.handover_size, embeds)

    def run_stage(
        self,
        stage: int,
        x: Tensor,
        batch_info: BatchInfo,
        output_tokens: Tensor | None,
        is_warm_up: bool = False,
    ) -> Tensor:
        self.spec.batch_shape.num_rows = batch_info.attention[0].cu_seqlens_q.shape[0] - 1
        with self._without_autocast(), launching_on(x.device):
            options = (is_warm_up, self.shows_layers)
            return decoder.run_stage(self.spec, stage, x, batch_info, output_tokens, *options)

    def leave(self, x: Tensor, output_tokens: Tensor | None) -> Tensor:
        pipeline = self.spec.pipeline
        if pipeline is None or pipeline.is_last:
            return x
        pipeline.send(x)
        # Only the shape matters: the logits come from the last rank.
        count = len(x if output_tokens is None else output_tokens)
        return x.new_zeros(count, self.hidden_size, dtype=self.compute_dtype)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        if self._stops_before_head or self.shows_layers:
            return hidden_states.to(self.dtype)
        return self.run_head(hidden_states)

    def run_head(self, hidden_states: Tensor) -> Tensor:
        spec = self.spec
        if spec.head is None:
            logits = self._call_as_stock(spec.modules.head, hidden_states)
        else:
            spec.batch_shape.num_rows = hidden_states.shape[0]
            ops = backend_for(spec.head_device).decode_ops
            with self._without_autocast(), launching_on(spec.head_device):
                logits = ops.linear(hidden_states.flatten(0, 1).to(spec.head_device), spec.head)
            logits = logits.unflatten(0, hidden_states.shape[:2])
        if spec.logit_softcap is not None:
            logits = (logits / spec.logit_softcap).tanh_().mul_(spec.logit_softcap)
        return logits if spec.logit_scale == 1 else logits * spec.logit_scale

    def kv_checksum(self) -> bytes:
        spec = self.spec
        rotary = self.spec.modules.rotary
        by_device = defaultdict(list)
        for tensor in (*(spec.kv_weights or self._visible_weights()), *rotary.buffers()):
            by_device[tensor.device].append(tensor)
        checksums = []
        for device, tensors in by_device.items():
            with launching_on(device):
                checksums.append(backend_for(device).checksums(tensors))
        scalings = [x for name, x in vars(rotary).items() if name.endswith("attention_scaling")]
        constants = (spec.graph_key, spec.cache_groups, scalings)
        digest = hashlib.sha256(repr(constants).encode())
        for chunks in checksums:
            digest.update(chunks.cpu().numpy().tobytes())
        return digest.digest()

    def _visible_weights(self) -> list[Tensor]:
        """List what can be read of the weights, where modules that are called may hide some."""
        modules = self.spec.modules
        tensors = {id(tensor): tensor for tensor in self.spec.tensors}
        for module in (modules.embedding, *modules.layers):
            for tensor in (*module.parameters(), *module.buffers()):
                is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
                if is_plain and tensor.numel() and not tensor.is_meta:
                    tensors[id(tensor)] = tensor
        return list(tensors.values())

    def _text_ids(self, ids: Tensor) -> Tensor:
        for placeholder, other in self.spec.placeholders:
            ids = ids.masked_fill(ids == placeholder, other)
        return ids

    def _call_as_stock(self, module: Any, x: Tensor) -> Tensor:
        """Call one of the user's modules, under the autocast that stock would have."""
        if self.compute_dtype == self.dtype:
            return module(x)
        with torch.autocast(self.device.type, self.compute_dtype):
            return module(x.to(self.dtype) if x.is_floating_point() else x)

    def _without_autocast(self) -> AbstractContextManager[Any]:
        """Switch autocast off: the operations cast for themselves, and its cache would go stale."""
        if torch.is_autocast_enabled(self.device.type):
            return torch.autocast(self.device.type, enabled=False)
        return nullcontext()


def _graph_obstacle(spec: ModelSpec) -> str | None:
    """Say why a decode step cannot be replayed from graphs, with the remedy."""
    if len({stage.device.type for stage in spec.stages}) > 1:
        return "the layers are on several devices, and not all are GPUs; quantise them if need be"
    for stage in (stage for stage in spec.stages if not stage.backend.follows_addresses):
        if not addresses.can_write_on(stage.device):
            return (
                "torch's deterministic algorithms are on, and a graph needs others; turn them off"
            )
        if not all(_are_plain(layer.moe.experts) for layer in stage.layers if layer.moe):
            cause = runtime.why_no_triton(stage.device)
            return f"the host picks separate or quantised experts, as {cause}"
    return spec.graph_obstacle


def _capturable_prefill_tokens(spec: ModelSpec) -> float:
    if (
        spec.num_opaque_modules
        or spec.ranks.are_several
        or any(x not in (None, bundled_varlen) for x in spec.varlen_functions)
    ):
        return 0
    # Beyond this length experts may wait for the device, and Turing gains by torch's attention.
    is_limited = any(layer.moe for layer in spec.layers) or bundled_varlen in spec.varlen_functions
    return MIN_TOKENS_TO_UNPACK - 1 if is_limited else math.inf


def _are_plain(experts: Experts | OpaqueModule) -> bool:
    """Whether `UnsortedPairs` can multiply by them. A module that is called has its own say."""
    return isinstance(experts, OpaqueModule) or experts.are_plain


def _card_notes(spec: ModelSpec) -> list[str]:
    """Say what the cards cost in speed, with the remedy."""
    notes = []
    for device in (stage.device for stage in spec.stages if stage.device.type != "cpu"):
        if reason := runtime.why_no_triton(device):
            notes.append(reason)
        elif (
            spec.compute_dtype != torch.float16 and not runtime.gpu_properties(device).has_fast_dot
        ):
            notes.append('this card multiplies fast only in fp16; load with dtype="float16"')
    return [*dict.fromkeys(notes)]
