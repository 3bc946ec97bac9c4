"""Each kernel beside a peer, on `8b`'s shapes: python benchmarks/per_kernel.py OUT.json

Times are from CUDA graphs that cycle through several layers' data, so that L2 does not help.
FlashInfer is the peer for decode attention, where it is installed.
"""

import importlib.util
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from hfaccel.bench.measure import environment
from hfaccel.cache.batch_info import pack_metadata, view_metadata
from hfaccel.cache.block_pool import BlockPool
from hfaccel.cache.block_table import BlockTable, allocate_slots
from hfaccel.cache.spec import CacheGroup, CacheSpec
from hfaccel.kernels.attention.paged_kv import AttentionMetadata, VarlenMetadata
from hfaccel.kernels.backend import TORCH, TRITON
from hfaccel.kernels.operands import AttentionParams, Linear, RMSNorm
from hfaccel.kernels.residual import Residual
from hfaccel.kernels.runtime import upload
from hfaccel.kernels.sampling.sampler import SamplerState, SamplingParams

DEVICE = torch.device("cuda", 0)
DTYPE = torch.bfloat16
LAYERS = 4
Row = dict[str, Any]


def random(*shape: int, scale: float = 1) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE) * scale


def microseconds(launch: Callable[[int], Any]) -> float:
    torch.cuda.synchronize()  # The timer runs on a stream of its own, without waiting for ours.
    cycle = do_bench_cudagraph(lambda: [launch(i) for i in range(LAYERS)], return_mode="median")
    return 1000 * cycle / LAYERS


def filled_cache(rows: int, length: int, new: int) -> tuple[BlockPool, AttentionMetadata]:
    """Return a pool of random KV, and the metadata of each row's last `new` tokens."""
    pool = BlockPool(CacheGroup(CacheSpec(8, 128, DTYPE, DEVICE), tuple(range(LAYERS))))
    tables = [BlockTable(pool) for _ in range(rows)]
    allocate_slots(tables, [0] * rows, [length] * rows)
    pool.slabs[0].normal_()
    seq_lens = np.tile(np.arange(length - new, length) + 1, rows)[None]
    buffer = upload(
        pack_metadata(tables, np.full(rows, new), seq_lens, None, rows * new)[0], DEVICE
    )
    varlen = VarlenMetadata(length, None) if new == length else None
    return pool, view_metadata(buffer, pool.group, rows * new, rows, varlen=varlen)


def projections(rows: int) -> Iterator[Row]:
    def linears(*shapes: tuple[int, int]) -> list[list[Linear]]:
        return [
            [Linear(random(*s, scale=0.02), None, DTYPE) for s in shapes] for _ in range(LAYERS)
        ]

    qkv = linears((4096, 4096), (1024, 4096), (1024, 4096))
    mlp = linears((14336, 4096), (14336, 4096), (4096, 14336))
    x = random(rows, 4096)
    norm = RMSNorm(random(4096), 1e-5)

    def norm_qkv(ops: Any, layer: int) -> None:
        ops.norm_linears(Residual(x), norm, qkv[layer])

    def feed_forward(ops: Any, layer: int) -> None:
        residual = Residual(x)
        gate, up, down = mlp[layer]
        ops.add_linear(residual, ops.norm_glu(residual, norm, (gate, up), "silu"), down)

    for name, launch, weights in (("norm + q/k/v", norm_qkv, qkv), ("MLP", feed_forward, mlp)):
        size = sum(linear.weight.nbytes for linear in weights[0])  # Also the FLOPs of a row.
        yield {
            "kernel": name,
            "case": f"{rows} rows",
            **({"flops": rows * size} if rows > 256 else {"bytes": size}),
            "microseconds": microseconds(partial(launch, TRITON.decode_ops)),
            "peer": "PyTorch",
            "peer_microseconds": microseconds(partial(launch, TORCH.decode_ops)),
        }


def decode_attention(rows: int, length: int) -> Iterator[Row]:
    _pool, metadata = filled_cache(rows, length, 1)
    query, *rest = (
        random(rows, 32, 128),
        random(rows, 8, 128),
        random(rows, 8, 128),
        random(rows, 2, 64),
    )

    def timed(name: str, *operands: Any) -> Row:
        time = microseconds(
            lambda layer: TRITON.decode_attention(
                query, *operands, AttentionParams(layer, 128**-0.5), metadata
            )
        )
        return {
            "kernel": name,
            "case": f"{rows} × {length}",
            "bytes": rows * length * 4096,
            "microseconds": time,
        }

    alone = timed("decode attention", None, None, None)
    if importlib.util.find_spec("flashinfer"):
        alone |= {"peer": "FlashInfer", "peer_microseconds": flashinfer_decode(rows, length)}
    yield alone
    yield timed("the same with RoPE + write", *rest)


def flashinfer_decode(rows: int, length: int) -> float:
    import flashinfer

    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=DEVICE)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace, "HND", use_tensor_cores=True, backend="fa2"
    )
    index = partial(torch.arange, dtype=torch.int32, device=DEVICE)
    count = rows * length // 16
    last = index(rows) * 0 + 16
    wrapper.plan(
        index(rows + 1) * (length // 16), index(count), last, 32, 8, 128, 16, q_data_type=DTYPE
    )
    query = random(rows, 32, 128)
    cache = random(LAYERS, count, 2, 8, 16, 128)
    return microseconds(lambda layer: wrapper.run(query, cache[layer]))


def prefill_attention(rows: int, length: int) -> Row:
    _pool, metadata = filled_cache(rows, length, length)
    query, key, value = (random(rows * length, heads, 128) for heads in (32, 8, 8))
    heads = AttentionParams(0, 128**-0.5)
    bounds = metadata.cu_seqlens_int32
    flash = partial(
        torch.ops.aten._flash_attention_forward, query, key, value, bounds, bounds, length, length
    )
    return {
        "kernel": "prefill attention",
        "case": f"{rows} × {length}",
        "flops": rows * length**2 * 2 * 4096,
        "microseconds": microseconds(lambda _: TRITON.prefill_attention(query, heads, metadata)),
        "peer": "torch's FlashAttention-2",
        "peer_microseconds": microseconds(
            lambda _: flash(dropout_p=0.0, is_causal=True, return_debug_mask=False)
        ),
    }


def sampler(rows: int, case: str, filters: SamplingParams) -> Row:
    logits = random(rows, 128_256)
    every = torch.arange(rows, device=DEVICE)
    noise = torch.empty(LAYERS, *logits.shape, device=DEVICE).exponential_()
    state = SamplerState(every, torch.ones_like(every), None, None, None)

    def launch(backend: Any, draw: int) -> None:
        backend.next_tokens(logits, None if case == "greedy" else noise[draw], filters, state)

    return {
        "kernel": "sampler",
        "case": f"{rows} rows, {case}",
        "microseconds": microseconds(partial(launch, TRITON)),
        "peer": "PyTorch",
        "peer_microseconds": microseconds(partial(launch, TORCH)),
    }


def main(target: str) -> None:
    draws = {
        "greedy": SamplingParams(),
        "top-k 50": SamplingParams(top_k=50),
        "top-p 0.9": SamplingParams(top_p=0.9),
    }
    contexts = ((1, 16_384), (32, 1024), (64, 4096))
    results = [
        *(row for case in contexts for row in decode_attention(*case)),
        *(row for rows in (1, 8, 32, 64, 4096) for row in projections(rows)),
        *(prefill_attention(*case) for case in ((8, 1024), (1, 16_384))),
        *(sampler(rows, *draw) for rows in (1, 64) for draw in draws.items()),
    ]
    Path(target).write_text(json.dumps(environment(DEVICE) | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
