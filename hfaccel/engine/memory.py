"""How much KV a call may hold, and how much it could come to need."""

import numpy as np
import psutil
import torch

from hfaccel.cache.block_table import missing_blocks
from hfaccel.cache.kv_cache import KVCache
from hfaccel.engine import scheduler
from hfaccel.engine.scheduler import MAX_RUNNING_ROWS, too_large
from hfaccel.engine.sequence import Sequence
from hfaccel.executors.base import Executor
from hfaccel.kernels.attention.paged_kv import BLOCK_SIZE

SURELY_FREE_BYTES = 256 << 20  # Asking the driver takes longer than it is worth for less.


def free_bytes(device: torch.device) -> int:
    """Count what torch could still allocate. Of a computer's own memory, take only half."""
    if device.type != "cuda":
        return psutil.virtual_memory().available // 2
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - allocated


def room_for_kv(
    device: torch.device, hidden_size: int, vocab_size: int, num_rows: int = MAX_RUNNING_ROWS
) -> float:
    """Return what is free, less the room for a pass's activations, logits and noise."""
    headroom = 64 * scheduler.MAX_PREFILL_TOKENS * hidden_size + (512 << 20)
    headroom += 16 * min(num_rows, MAX_RUNNING_ROWS) * vocab_size
    free = free_bytes(device)
    return max(free - headroom, free / 2)


def default_budget(executor: Executor, num_rows: int = MAX_RUNNING_ROWS) -> int:
    groups = executor.cache_groups
    budgets = []
    # Each device has a fixed share of every token, so the fullest one sets the limit.
    for device in {group.spec.device for group in groups}:
        own = sum(group.token_bytes for group in groups if group.spec.device == device)
        room = room_for_kv(device, executor.hidden_size, executor.vocab_size, num_rows)
        share = own / sum(group.token_bytes for group in groups)
        budgets.append(int(room / share))
    return min(budgets)


def most_bytes(executor: Executor, final_lens: np.ndarray, evicts: bool) -> int:
    """Bound what rows hold at once that reach these lengths. `evicts` is behind windows."""
    total = sum(3 * len(final_lens) * group.state_bytes for group in executor.state_groups)
    block_size = _block_size_for(int(final_lens.max()))
    for group in executor.cache_groups:
        counts = -(-final_lens // BLOCK_SIZE)
        num_blocks = int(counts.sum())
        if evicts and (window := group.spec.sliding_window):
            in_prefill = scheduler.MAX_PREFILL_TOKENS // BLOCK_SIZE
            num_blocks = min(
                num_blocks, int(counts.clip(max=window // BLOCK_SIZE + 3).sum()) + in_prefill
            )
        total += num_blocks * block_size * group.token_bytes
    return total + total // 16  # Pools grow by a little more than is asked for.


def final_bytes(kv_cache: KVCache, sequences: list[Sequence]) -> int:
    """Count the bytes that the cache's sequences will hold once all their tokens have KV."""
    final_lens = [len(sequence.ids) for sequence in sequences]
    total = sum(len(sequences) * pool.block_bytes for pool in kv_cache.state_pools)
    seq_lens = [sequence.seq_len for sequence in sequences]
    longest = max(final_lens)
    for index, pool in enumerate(kv_cache.pools):
        tables = [sequence.block_tables[index] for sequence in sequences]
        count = pool.num_used + len(missing_blocks(tables, seq_lens, final_lens))
        if window := kv_cache.eviction_windows.get(index):
            ends = np.array(final_lens)
            in_windows = -(-ends // BLOCK_SIZE) - (ends - window).clip(min=0) // BLOCK_SIZE
            count = min(count, int(in_windows.sum()))
        block_size = pool.block_size if longest <= pool.block_size else _block_size_for(longest)
        total += count * block_size * pool.group.token_bytes
    return total


def check_one_row(executor: Executor, seq_len: int, budget: int) -> None:
    """Refuse now a prompt that cannot fit, and not after all those before it have run."""
    groups = (group for group in executor.cache_groups if group.spec.sliding_window is None)
    if seq_len * sum(group.token_bytes for group in groups) > budget:
        raise too_large(seq_len, budget)


def _block_size_for(seq_len: int) -> int:
    return min(seq_len * 3 // 2 + 4, BLOCK_SIZE)  # See `BlockPool.fit`.
