"""What a server has done, and where the time went."""

import collections
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerStats:
    name: str
    pid: int
    devices: tuple[str, ...]
    workers: int
    clients: int
    calls: int
    """Calls that have run or are running, including those that failed."""
    failures: int
    bytes_received: int
    """The size of those calls' arrays."""
    pool_bytes: int
    """Shared memory that the server holds for replies. Requests lie in the clients' own."""
    queued: int
    batch_sizes: dict[int, int]
    """How many batches of each size have run, not counting the trials that check a result."""
    queue_s: float
    """The time from sending until a worker took the call, summed over calls."""
    copy_s: float
    """The time that workers spent on moving inputs and results, summed over batches."""
    compute_s: float
    """The time in the function and in its work on the device, summed over batches."""
    expired: int = 0
    """Calls that never ran, since their timeout passed in the queue."""
    cancelled: int = 0
    """Those that their client cancelled, or left behind."""
    refused: int = 0
    """Those beyond `max_queue`."""
    processes: tuple[int, ...] = ()
    """The pids of the worker processes that are ready."""
    restarts: int = 0
    """How many of them have died."""


@dataclass(slots=True)
class Tally:
    """One worker's share. Only that worker changes it."""

    calls: int = 0
    failures: int = 0
    bytes_received: int = 0
    batch_sizes: collections.Counter[int] = field(default_factory=collections.Counter)
    queue_ns: int = 0
    copy_ns: int = 0
    compute_ns: int = 0
