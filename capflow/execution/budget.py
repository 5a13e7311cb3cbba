"""How a run divides its cores and its memory."""

from typing import NamedTuple

from capflow.execution.threads import thread_count

_GB = 10**9
_LEAST_DEFAULT = 4 * _GB
_BYTES_PER_SHARD_WORKER = _GB * 6 // 10


class Budget(NamedTuple):
    """Of `memory`, a quarter is the database's and half is the workers'. The rest is for the process that leads."""

    workers: int
    memory: int

    @classmethod
    def of(cls, workers: int | None = None, memory: int | None = None) -> "Budget":
        cores = thread_count(workers)
        return cls(cores, memory or max(_LEAST_DEFAULT, cores * 2 * _BYTES_PER_SHARD_WORKER))

    @property
    def shard_workers(self) -> int:
        """How many workers may each hold a shard of records."""
        return max(1, min(self.workers, self.memory // 2 // _BYTES_PER_SHARD_WORKER))

    @property
    def database_memory(self) -> int:
        return self.memory // 4
