"""What `transformers serve` reads from a manager's `batch_processor`."""

from hfaccel.engine.scheduler import Scheduler
from hfaccel.engine.sequence import Sequence


class Monitor:
    """Stands in for the batch processor, its cache and its scheduler."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._memory = scheduler.memory

    @property
    def cache(self) -> "Monitor":
        return self

    scheduler = cache

    @property
    def active_requests(self) -> list[Sequence]:
        return self._scheduler.running.copy()

    @property
    def waiting_requests(self) -> list[Sequence]:
        return list(self._scheduler.waiting.copy())

    @property
    def max_single_request_tokens(self) -> int:
        return int(self._memory.budget.limit // self._memory.token_bytes)

    def can_hold_request(self, num_tokens: int) -> bool:
        return num_tokens <= self.max_single_request_tokens

    def compute_free_capacity(self) -> float:
        return 1 - self._memory.used_bytes / self._memory.budget.limit
