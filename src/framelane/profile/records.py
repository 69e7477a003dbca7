"""What a profile holds. Saved profiles store these, so a change needs a new format version,
unless it adds a field with a default at the end.

Times are `time.monotonic_ns()`, and a thread is the kernel's id of it. A lane's frame is known in
every process by its epoch and seq.
"""

from typing import Literal

import msgspec

Method = Literal["lanes", "python", "gpu"]


class _Row(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class Published(_Row, frozen=True):
    lane: str
    epoch: int
    seq: int
    thread: int
    asked_ns: int  # write() or loan() was called,
    drafted_ns: int  # and had its slot, after any wait for readers.
    published_ns: int
    writer: str = ""  # Its name, if it sends to a collector.


class Taken(_Row, frozen=True):
    lane: str
    reader: str
    epoch: int
    seq: int
    thread: int
    asked_ns: int  # The reader began to wait for this frame, and so was done with the one before.
    published_ns: int
    taken_ns: int
    share: str = ""
    attempt: int = 1
    is_collector: bool = False


class Released(_Row, frozen=True):
    """A loop variable keeps its frame through the next read, so this may come after idle time."""

    lane: str
    reader: str
    epoch: int
    seq: int
    released_ns: int


class Stall(_Row, frozen=True):
    """How long a writer of this process waited for one reader during the chunk."""

    lane: str
    reader: str
    reader_pid: int
    stalled_ns: int
    share: str = ""


class ShareCount(_Row, frozen=True):
    """What became of a share's frames during the chunk, as its writer counted."""

    lane: str
    share: str
    members: int  # The most at any look.
    done: int
    retried: int
    given_up: int
    dropped: int


class Batch(_Row, frozen=True):
    """One run of a server's function. Inputs are copied before it, and results after it."""

    server: str
    thread: int
    sent_ns: tuple[int, ...]  # For each call. It was queued from then until `start_ns`.
    start_ns: int
    called_ns: int
    computed_ns: int
    replied_ns: int


class Function(_Row, frozen=True):
    name: str
    file: str
    line: int  # Of its definition.


class StackCount(_Row, frozen=True):
    thread: int
    functions: tuple[int, ...]  # Places in the chunk's `functions`, outermost first.
    running: int  # Samples in which the thread was using a CPU,
    waiting: int  # and those in which it was blocked.


class PcCount(_Row, frozen=True):
    """Samples of one GPU instruction with one stall reason. What is unknown is "" or None."""

    kernel: str
    offset: int | None
    instruction: str
    file: str
    line: int | None
    stall: str
    samples: int


class Chunk(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What one process saw in at most a second. It needs no other chunk to be understood."""

    pid: int
    process: str
    start_ns: int
    end_ns: int
    interval_us: float  # As asked for.
    ticks: int = 0  # How often Python stacks were really sampled.
    threads: dict[int, str] = {}
    published: list[Published] = []
    taken: list[Taken] = []
    released: list[Released] = []
    stalls: list[Stall] = []
    shares: list[ShareCount] = []
    batches: list[Batch] = []
    functions: list[Function] = []
    stacks: list[StackCount] = []
    pcs: list[PcCount] = []
    lost: dict[Method, int] = {}  # Events and samples that found a buffer full.
    unavailable: dict[Method, str] = {}  # Why a method did not run, and how to fix that.
