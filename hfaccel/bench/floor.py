"""The least time that decoding one token per step can take on a device."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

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
    config, itemsize = model.config.get_text_config(), model.dtype.itemsize
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    num_kv_heads = getattr(config, "num_key_value_heads", None) or heads
    kv_bytes_per_token = 2 * layers * num_kv_heads * head_dim * itemsize
    head = model.get_output_embeddings().weight
    outside = {id(head), id(model.get_input_embeddings().weight)}
    sizes = {name: p.numel() for name, p in model.named_parameters() if id(p) not in outside}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    dense = sum(sizes.values()) - experts
    chosen = config.num_experts_per_tok / config.num_local_experts if experts else 0
    window = getattr(config, "sliding_window", None)
    if not window or "full_attention" in (getattr(config, "layer_types", None) or ()):
        window = np.inf

    def weight_bytes(tokens: Any) -> Any:
        """Count a pass's weight bytes, with the experts that uniform routing would touch."""
        return (dense + experts * (1 - (1 - chosen) ** tokens) + head.numel()) * itemsize

    lengths = np.array(workload.prompt_lengths)
    pairs = sum(np.minimum(np.arange(1, length + 1), window).sum() for length in lengths)
    flops = 2 * (dense + experts * chosen) * lengths.sum() + 4 * layers * heads * head_dim * pairs
    prefill = max(
        flops / ceilings.flops_per_second, weight_bytes(lengths.sum()) / ceilings.bytes_per_second
    )

    steps = np.arange(1, max(workload.row_tokens))[:, None]
    live = steps < np.array(workload.row_tokens)  # [steps, prompts]
    own = np.minimum(steps, window)
    # Copies of a prompt share its KV.
    kv_tokens = (live * (np.minimum(lengths, window - own) + workload.copies * own)).sum()
    step_bytes = weight_bytes(live.sum(1) * workload.copies).sum() + kv_tokens * kv_bytes_per_token
    return float(prefill + step_bytes / ceilings.bytes_per_second)
