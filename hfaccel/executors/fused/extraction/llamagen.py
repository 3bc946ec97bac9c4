"""Reads LlamaGen, whose modules have other names and whose q, k and v are one matrix."""

import itertools
from typing import Any

from torch import Tensor

from hfaccel.errors import Unsupported
from hfaccel.executors.fused.extraction.model import ModelExtractor
from hfaccel.executors.fused.spec import Attention, Layer, TopModules
from hfaccel.kernels.gemm.weights import ChannelScaledWeight
from hfaccel.kernels.operands import AttentionParams


class LlamaGenExtractor(ModelExtractor):
    def trunk(self) -> TopModules:
        model = self.model
        return TopModules(
            model.tok_embeddings, model.layers, model.norm, model.output, model.rotary_emb
        )

    def layer(self, module: Any, first_layer: int, place: int) -> Layer:
        parts = self.part(module, "DecoderLayer")
        attention = parts["attention"]
        self.part(attention, "Attention")
        joined, size = self.linear(attention.wqkv), attention.head_dim
        weight, ends = joined.weight, [0, *itertools.accumulate(attention.widths)]
        if (
            joined.adapters
            or joined.bias is not None
            or not isinstance(weight, Tensor | ChannelScaledWeight)
        ):
            raise Unsupported("wqkv has an adapter or a bias, or no kernel reads its weight")
        qkv = tuple(joined._replace(weight=weight[a:b]) for a, b in itertools.pairwise(ends))
        self.head_shapes.add((attention.widths[1] // size, size))
        heads = AttentionParams(place, size**-0.5, interleaved_rope=True)
        return Layer(
            None,
            Attention(self.norm(parts["attention_norm"]), qkv, heads, self.linear(attention.wo)),
            self.feed_forward(parts["ffn_norm"], parts["feed_forward"]),
            None,
        )
