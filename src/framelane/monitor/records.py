"""What one look finds. `framelane ls --json` prints these, so their fields are public.

They have fields in common with the records of `stats()`, but add rates, and describe regions too.
None stands for what cannot be known: a rate before the second look, or what a region does not hold.
"""

from typing import Literal

import msgspec

from framelane._native import LATENCY_BOUNDS_US

LATENCY_BOUNDS_S = [us / 1e6 for us in LATENCY_BOUNDS_US]


class Reader(msgspec.Struct, kw_only=True):
    name: str
    pid: int
    mode: Literal["fifo", "latest", "recent"]
    depth: int
    max_held: int
    received: int
    dropped: int
    unread: int
    held: int
    behind_s: float | None = None
    latency_s: float | None = None
    stalled_s: float | None = None
    frames_per_s: float | None = None
    drops_per_s: float | None = None
    stall_share: float | None = None  # Of the time between the looks.
    share: str | None = None
    owed: int = 0
    writers: int = 0  # These three are a collector's.
    writers_ended: int = 0
    writers_failed: int = 0
    id: int = 0  # No other reader of its writer has had it.
    latency_counts: list[int] = []  # Frames up to each of LATENCY_BOUNDS_S, and then beyond.
    latency_total_s: float = 0


class Share(msgspec.Struct, kw_only=True):
    name: str
    members: int
    waiting: int
    owed: int
    done: int
    retried: int
    given_up: int
    dropped: int
    done_per_s: float | None = None
    drops_per_s: float | None = None
    stall_share: float | None = None  # Of all its members.


class Sender(msgspec.Struct, kw_only=True):
    """A writer that is connected to a collector."""

    name: str
    pid: int
    frames: int
    unread: int
    frames_per_s: float | None = None
    id: int = 0


class Lane(msgspec.Struct, kw_only=True):
    name: str
    pid: int = 0
    device: str
    epoch: int = 0
    frames: int
    bytes_published: int | None = None
    frame_bytes: int | None = None  # Of the newest frame, in a region, which keeps no total.
    pool_bytes: int
    waited_s: float | None = None
    idle_s: float | None = None  # Since its newest frame, or with none since it opened.
    frames_per_s: float | None = None
    bytes_per_s: float | None = None
    wait_share: float | None = None
    readers: list[Reader] = []
    shares: list[Share] = []
    is_collector: bool = False  # Then it sums up `senders`, and `pid` is its only reader's.
    senders: list[Sender] = []
    outage: str | None = None  # Why its source is down,
    outage_s: float = 0  # and for how long it has been.

    def members_of(self, share: Share) -> list[Reader]:
        return [reader for reader in self.readers if reader.share == share.name]


class Server(msgspec.Struct, kw_only=True):
    name: str
    pid: int
    devices: list[str]
    workers: int
    clients: int
    queued: int
    calls: int
    failures: int
    bytes_received: int
    pool_bytes: int
    batch_sizes: dict[int, int]
    queue_s: float
    copy_s: float
    compute_s: float
    expired: int = 0
    cancelled: int = 0
    refused: int = 0
    processes: list[int] = []  # The pids of the worker processes that are ready.
    restarts: int = 0
    calls_per_s: float | None = None
    bytes_per_s: float | None = None
    mean_batch: float | None = None
    mean_queue_s: float | None = None  # For a call,
    mean_compute_s: float | None = None  # and for a batch.


class Unreachable(msgspec.Struct, kw_only=True):
    name: str
    pid: int = 0
    state: Literal["not answering", "absent", "unreadable"]
    reason: str


class Overview(msgspec.Struct):
    lanes: list[Lane] = []
    servers: list[Server] = []
    unreachable: list[Unreachable] = []
