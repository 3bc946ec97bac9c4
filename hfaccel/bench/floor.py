"""The least time that decoding one token per step can take on a device."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hfaccel.bench.workloads import Workload


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def timed(function: Callable[[], Any], device: torch.device) -> float:
    """Time a call in seconds, with the device idle at both ends."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    function()
    synchronize(device)
    return time.perf_counter() - start


def measure_ceilings(device: torch.device) -> Ceilings:
    """Measure memory bandwidth (the better of a copy and a sum) and the rate of a square GEMM.

    A CPU gets smaller sizes, in fp32.
    """
    on_gpu = device.type == "cuda"
    size, side, dtype = (4 << 30, 8192, torch.bfloat16) if on_gpu else (256 << 20, 1024, None)
    if on_gpu:
        size = min(size, torch.cuda.mem_get_info(device)[0] // 3)

    def seconds(function: Callable[[], Any]) -> float:
        function()
        return min(timed(lambda: [function() for _ in range(10)], device) for _ in range(3)) / 10

    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    bandwidth = size / min(seconds(lambda: target.copy_(source)) / 2, seconds(source.sum))
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return Ceilings(bandwidth, 2 * side**3 / seconds(lambda: matrix @ matrix))


def floor_seconds(model: Any, workload: Workload, ceilings: Ceilings) -> float:
    """Add up prefill at the GEMM ceiling, and each step's weights and KV at the memory ceiling."""
    config = model.config.get_text_config()
    itemsize = model.dtype.itemsize
    with torch.device("meta"):  # Packed weights do not show how many they are.
        dense, experts, head = _add_up(type(model)(copy.deepcopy(model.config)), Tensor.numel)
    dense_bytes, expert_bytes, head_bytes = _add_up(model, _stored_bytes)
    chosen = _share_of_experts(config) if experts else 0

    def weight_bytes(tokens: Any) -> Any:
        """Count a pass's weight bytes, with the experts that uniform routing would touch."""
        return dense_bytes + expert_bytes * (1 - (1 - chosen) ** tokens) + head_bytes

    lengths = np.array(workload.prompt_lengths)
    steps = np.arange(1, max(workload.row_tokens))
    live = steps[:, None] < np.array(workload.row_tokens)  # [steps, prompts]
    flops = 2 * (dense + experts * chosen) * lengths.sum()
    kv_values = 0
    for window, products_per_pair, values_per_token in _attention_layers(config):
        pairs = sum(np.minimum(np.arange(1, length + 1), window).sum() for length in lengths)
        flops += 2 * products_per_pair * pairs
        own = np.minimum(steps[:, None], window)
        # Copies of a prompt share its KV.
        kv_tokens = (live * (np.minimum(lengths, window - own) + workload.copies * own)).sum()
        kv_values += kv_tokens * values_per_token

    prefill = max(
        flops / ceilings.flops_per_second, weight_bytes(lengths.sum()) / ceilings.bytes_per_second
    )
    rows = live.sum(1) * workload.copies
    # With many rows, the products take longer than reading their weights.
    products = 2 * (dense + experts * chosen + head) * rows / ceilings.flops_per_second
    weights = np.maximum(weight_bytes(rows) / ceilings.bytes_per_second, products).sum()
    state_bytes = rows.sum() * 2 * _state_bytes(config)  # Read and written.
    cache_bytes = kv_values * itemsize + state_bytes
    return float(prefill + weights + cache_bytes / ceilings.bytes_per_second)


def _add_up(model: Any, size_of: Callable[[Tensor], int]) -> tuple[int, int, int]:
    """Return the sizes of the layers without their experts, of the experts, and of the head."""
    head = model.get_output_embeddings().weight
    outside = {id(head), id(model.get_input_embeddings().weight)}
    weights = model.state_dict(keep_vars=True).items()
    sizes = {name: size_of(x) for name, x in weights if id(x) not in outside}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    return sum(sizes.values()) - experts, experts, size_of(head)


def _stored_bytes(tensor: Any) -> int:
    if is_traceable_wrapper_subclass(tensor):  # torchao's.
        return sum(getattr(tensor, name).nbytes for name in tensor.__tensor_flatten__()[0])
    return tensor.nbytes


def _share_of_experts(config: Any) -> float:
    """Return the share that one token takes."""

    def first_of(*names: str) -> int:
        return next(getattr(config, name) for name in names if hasattr(config, name))

    total = first_of("num_local_experts", "n_routed_experts", "num_experts")
    return first_of("num_experts_per_tok", "top_k_experts") / total


def _attention_layers(config: Any) -> Iterator[tuple[float, int, int]]:
    """Yield each one's window, its products for a query and a key, and a token's cached values."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for index, kind in enumerate(kinds):
        if "attention" not in kind or kind == "linear_attention":
            continue
        layer = config.per_layer_config[index] if config.is_heterogeneous else config
        window = getattr(layer, "sliding_window", None) if kind == "sliding_attention" else None
        heads = layer.num_attention_heads
        if latent := getattr(layer, "kv_lora_rank", None):
            products = heads * (layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim)
            values = latent + layer.qk_rope_head_dim
        else:
            head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // heads
            products = 2 * heads * head_dim
            values = 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_dim
        yield window or np.inf, products, values


def _state_bytes(config: Any) -> int:
    """Count one row's state for the gated delta rule, in fp32."""
    if not hasattr(config, "linear_num_value_heads"):
        return 0
    size = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    return 4 * size * config.layer_types.count("linear_attention")
