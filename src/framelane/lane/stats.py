"""The frozen records that `stats()` and `lanes()` return."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class ReaderStats:
    name: str
    pid: int
    mode: Literal["fifo", "latest", "recent"]
    depth: int
    max_held: int
    latency_us: int
    """The display delay that the reader declared."""
    attached: bool
    received: int
    dropped: int
    """Frames that a latest or recent reader skipped, or that any missed between two writers."""
    unread: int
    """Frames published since the one last read."""
    held: int
    behind_s: float
    """The age of the oldest unread frame."""
    latency_s: float
    """How long recent frames took from publishing until they were read. 0 before the first."""
    stalled_s: float
    """How long the writer has waited for this reader. Only the writer's statistics know it."""
    share: str | None = None
    owed: int = 0
    """Frames of its share that it was dealt, read or not, and has yet to finish."""
    writers: int = 0
    """Those that a collector is reading now."""
    writers_ended: int = 0
    writers_failed: int = 0
    """Those of `writers_ended` that died or failed."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ShareStats:
    """Each frame that a share was offered is waiting, owed, done, given up or dropped."""

    name: str
    members: int
    waiting: int
    """Frames for which no member has room."""
    owed: int
    done: int
    retried: int
    """Attempts beyond the first."""
    given_up: int
    """Frames at which three attempts failed."""
    dropped: int
    """Frames for which there was no member."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SenderStats:
    """A writer that is connected to a collector."""

    name: str
    pid: int
    frames: int
    unread: int


@dataclass(frozen=True, slots=True, kw_only=True)
class WriterStats:
    name: str
    pid: int
    device: str
    epoch: int
    frames: int
    """Frames published, which is also the last seq."""
    bytes_published: int
    bytes_copied: int
    """The share of `bytes_published` that came through write(), or from `drafts_copied`."""
    drafts_copied: int
    """Drafts that went out as a copy, because a slice or tensor of them was alive at publishing."""
    pool_bytes: int
    slots: int
    waited_s: float
    """Time spent waiting for FIFO readers or for a slot, up to this moment."""
    readers: tuple[ReaderStats, ...]
    shares: tuple[ShareStats, ...] = ()
    is_collector: bool = False
    """From `lanes()`: this sums up the `senders` of a collector, which is the only reader."""
    senders: tuple[SenderStats, ...] = ()
    outage: str | None = None
    """Why the source of `framelane pub --reconnect` is down, while it is."""
    outage_s: float = 0
    """How long it has been down."""


def writer_stats(fields: dict[str, Any]) -> WriterStats:
    fields["readers"] = tuple(ReaderStats(**reader) for reader in fields["readers"])
    fields["shares"] = tuple(ShareStats(**share) for share in fields["shares"])
    fields["senders"] = tuple(SenderStats(**sender) for sender in fields["senders"])
    return WriterStats(**fields)


@dataclass(frozen=True, slots=True, kw_only=True)
class LaneInfo:
    name: str
    pid: int
    """The writer's process, or 0 if it is in a PID namespace that this one cannot see."""
    stats: WriterStats | None
    """None when the writer does not answer, as when it is paused."""
