"""What `transformers serve` reads from a manager's `batch_processor`."""

from hfaccel.engine.request import Row
from hfaccel.engine.scheduler import ContinuousScheduler


class Monitor:
    """Stands in for the batch processor, its cache and its scheduler."""

    def __init__(self, scheduler: ContinuousScheduler) -> None:
        self._scheduler, self._kv_cache = scheduler, scheduler.kv_cache

    @property
    def cache(self) -> "Monitor":
        return self

    scheduler = cache

    @property
    def active_requests(self) -> list[Row]:
        return self._scheduler.running.copy()

    @property
    def waiting_requests(self) -> list[Row]:
        return list(self._scheduler.waiting.copy())

    @property
    def max_single_request_tokens(self) -> int:
        groups = self._kv_cache.groups
        unlimited = [x for x in groups if x.spec.sliding_window is None] or groups
        return int(self._kv_cache.budget.limit // sum(x.token_bytes for x in unlimited))

    def can_hold_request(self, num_tokens: int) -> bool:
        return num_tokens <= self.max_single_request_tokens

    def compute_free_capacity(self) -> float:
        used = sum(pool.num_used * pool.block_bytes for pool in self._kv_cache.all_pools)
        return 1 - used / self._kv_cache.budget.limit
