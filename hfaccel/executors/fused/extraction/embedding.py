"""Extracts the token embedding, and the inputs that Gemma 4 has for each layer."""

from typing import Any

from torch import Tensor, nn

from hfaccel.distributed.pipeline import is_on_another_rank
from hfaccel.errors import Unsupported
from hfaccel.executors.fused.embedding import Embedding, LayerInputs
from hfaccel.executors.fused.extraction.context import Context, check_fit
from hfaccel.executors.fused.extraction.linears import extract_linear
from hfaccel.executors.fused.extraction.opaque import extract_opaque
from hfaccel.executors.fused.extraction.parts import extract_norm
from hfaccel.executors.fused.extraction.tensors import extract_matrix, extract_small_tensor
from hfaccel.executors.fused.layers import Layer
from hfaccel.inspection import call_alteration, check_keeps_weights, instance_forward
from hfaccel.kernels.gemm.weights import OpaqueModule


def count_tokens(context: Context, module: Any) -> int:
    if is_on_another_rank(module):
        return context.config.vocab_size
    if not isinstance(getattr(module, "weight", None), Tensor):
        raise Unsupported(f"the embedding is a {type(module).__name__}, with no table")
    return len(module.weight)


def extract_embedding(
    context: Context, module: Any, shape: tuple[int, int]
) -> Embedding | OpaqueModule | None:
    """Returns None if the module is observed."""
    if is_on_another_rank(module):  # A pipeline's later ranks need only the count of tokens.
        dtype = context.dtype
        return OpaqueModule(lambda ids: ids.new_zeros(len(ids), shape[1], dtype=dtype), shape)
    check_keeps_weights(module)
    is_scaled = context.family.scaled_embedding and context.is_stock(module, "ScaledWordEmbedding")
    is_known = is_scaled or type(module) is nn.Embedding
    is_observed = not is_known or call_alteration(module, True)
    table = (
        None if is_observed or instance_forward(module) else extract_matrix(context, module.weight)
    )
    if isinstance(table, Tensor):
        context.classes[type(module)] = None
        scale = extract_small_tensor(context, module.embed_scale) if is_scaled else None
        return Embedding(table, scale)
    return None if is_observed else extract_opaque(context, module, shape, is_embedding=True)


def extract_layer_inputs(
    context: Context, decoder: Any, embedding: Any, layers: list[Layer]
) -> LayerInputs | None:
    gates = [layer.input_gate for layer in layers if layer.input_gate]
    if not (context.family.layer_inputs and decoder.hidden_size_per_layer_input):
        check_fit(not gates)
        return None
    size = decoder.hidden_size_per_layer_input
    module = decoder.embed_tokens_per_layer
    shape = (count_tokens(context, module), len(layers) * size)
    with context.outside_graphs():
        second = extract_embedding(context, module, shape)
    if embedding is None or second is None:
        raise Unsupported("an embedding has been replaced, or has a hook")
    check_fit(shape[0] >= embedding.shape[0] and module.weight.shape == shape)
    check_fit(all(gate.gate.out_features == size for gate in gates))

    scales = (decoder.per_layer_model_projection_scale, decoder.per_layer_input_scale)
    context.graph_key += scales
    projection = extract_linear(context, decoder.per_layer_model_projection)
    norm = extract_norm(context, decoder.per_layer_projection_norm)
    check_fit(norm.weight is not None and len(norm.weight) == size and not projection.all_reduce)
    return LayerInputs(second, projection._replace(scale=scales[0]), norm, scales[1])
