"""The frozen records that `stats()` and `lanes()` return."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True, kw_only=True)
class ReaderStats:
    name: str
    pid: int
    mode: Literal["fifo", "latest"]
    depth: int
    max_held: int
    latency_us: int
    """The display delay that the reader declared."""
    attached: bool
    received: int
    dropped: int
    """Frames that a latest reader skipped, or that a reader missed between two writers."""
    unread: int
    """Frames published since the one last read."""
    held: int
    behind_s: float
    """The age of the oldest unread frame."""
    latency_s: float
    """How long recent frames took from publishing until they were read. 0 before the first."""
    stalled_s: float
    """How long the writer has waited for this reader. Only the writer's statistics know it."""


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


def writer_stats(fields: dict[str, Any]) -> WriterStats:
    fields["readers"] = tuple(ReaderStats(**reader) for reader in fields["readers"])
    return WriterStats(**fields)


@dataclass(frozen=True, slots=True, kw_only=True)
class LaneInfo:
    name: str
    pid: int
    """The writer's process, or 0 if it is in a PID namespace that this one cannot see."""
    stats: WriterStats | None
    """None when the writer does not answer, as when it is paused."""
