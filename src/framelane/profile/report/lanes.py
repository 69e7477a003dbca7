"""Where the time of each writer and reader went."""

import bisect
import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from framelane.profile.records import Chunk, Published, Taken
from framelane.profile.report import ends
from framelane.profile.report.stalls import StallTimes, stall_times
from framelane.profile.report.words import ratio

# The waits of each process's threads in any lane, in order.
_Waits = dict[tuple[int, int], list[ends.Period]]
_UNUSUAL_HOLD = 4  # Times the median.
_UNSENT_NS = 1_000_000_000


@dataclass(frozen=True, kw_only=True)
class WriterTimes:
    """Times are means per frame, but for `span_ns`."""

    end: ends.End[Published]
    lane: str
    name: str
    """Empty unless it sends to a collector."""
    span_ns: int
    wait_ns: float
    write_ns: float


@dataclass(frozen=True, kw_only=True)
class ReaderTimes:
    """Times are means per frame, but for `span_ns`."""

    end: ends.End[Taken]
    lane: str
    name: str
    share: str
    span_ns: int
    dropped_share: float | None
    """None for a member of a share, whose gaps are the others' frames."""
    idle_share: float
    queued_ns: float
    queued_p99_ns: int
    work_ns: float | None
    own_share: float
    """Of its work, what was not spent waiting in some other lane."""
    long_holds: list[ends.Period]


@dataclass(frozen=True)
class LaneTimes:
    writers: list[WriterTimes]
    readers: list[ReaderTimes]
    stalls: list[StallTimes]


def lane_times(chunks: Sequence[Chunk]) -> LaneTimes:
    waits, writers, readers = _waits(chunks), ends.writers(chunks), ends.readers(chunks)
    stalls = stall_times(chunks, writers, readers)
    last_stalls = {stall.reader: stall.last for stall in stalls}
    of_readers = (_reader_times(reader, waits, last_stalls.get(reader)) for reader in readers)
    return LaneTimes(
        sorted(map(_writer_times, writers), key=attrgetter("lane", "name")),
        sorted(of_readers, key=attrgetter("lane", "name")),
        stalls,
    )


def _writer_times(writer: ends.End[Published]) -> WriterTimes:
    frames = writer.events
    return WriterTimes(
        end=writer,
        lane=frames[0].lane,
        name=frames[0].writer,
        span_ns=frames[-1].published_ns - frames[0].asked_ns,
        wait_ns=sum(frame.drafted_ns - frame.asked_ns for frame in frames) / len(frames),
        write_ns=sum(frame.published_ns - frame.drafted_ns for frame in frames) / len(frames),
    )


def _reader_times(
    reader: ends.End[Taken], waits: _Waits, last_stall: ends.Period | None
) -> ReaderTimes:
    frames = reader.events
    turns = [(frame, done_ns) for frame, done_ns in ends.turns(reader) if done_ns is not None]
    end_ns = frames[-1].taken_ns
    if last_stall and (stuck_until_ns := _stuck_until(reader, last_stall)):
        end_ns = stuck_until_ns
        turns.append((frames[-1], end_ns))
    holds = [(frame.taken_ns, done_ns) for frame, done_ns in turns]
    work_ns = sum(end - start for start, end in holds)
    usual_ns = statistics.median_low([end - start for start, end in holds] or [0])
    elsewhere_ns = sum(
        _waited_within(waits[reader.pid, frame.thread], frame.taken_ns, done_ns)
        for frame, done_ns in turns
    )
    # A retried frame has spent most of its time with other members.
    fresh = [frame for frame in frames if frame.attempt == 1] or frames
    # A frame from before the reader's first request says nothing about the reader.
    queued = sorted(max(f.taken_ns - max(f.published_ns, frames[0].asked_ns), 0) for f in fresh)
    idle_ns = sum(frame.taken_ns - frame.asked_ns for frame in frames[1:])
    return ReaderTimes(
        end=reader,
        lane=frames[0].lane,
        name=frames[0].reader + reader.suffix,
        share=frames[0].share,
        span_ns=end_ns - frames[0].taken_ns,
        dropped_share=None if frames[0].share else _dropped_share(reader),
        idle_share=ratio(idle_ns, idle_ns + work_ns),
        queued_ns=sum(queued) / len(queued),
        queued_p99_ns=queued[len(queued) * 99 // 100],
        work_ns=work_ns / len(turns) if turns else None,
        own_share=1 - ratio(elsewhere_ns, work_ns),
        long_holds=[(start, end) for start, end in holds if end - start > _UNUSUAL_HOLD * usual_ns],
    )


def _stuck_until(reader: ends.End[Taken], last_stall: ends.Period) -> int | None:
    """None unless it stalled its writer after its last read."""
    (start_ns, end_ns), taken_ns = last_stall, reader.events[-1].taken_ns
    if start_ns <= taken_ns or not reader.is_whole(taken_ns, end_ns):
        return None
    # A killed process may have gone on reading in the second that it never sent.
    seen_ns = reader.chunks[-1].end_ns
    return end_ns if end_ns > seen_ns + _UNSENT_NS else min(end_ns, seen_ns)


def _dropped_share(reader: ends.End[Taken]) -> float:
    """From the gaps in seq, where events lost from the profile cannot explain them."""
    steps = [
        after.seq - before.seq
        for before, after in itertools.pairwise(
            sorted(reader.events, key=attrgetter("epoch", "seq"))
        )
        if before.epoch == after.epoch and reader.is_whole(before.taken_ns, after.taken_ns)
    ]
    return ratio(sum(steps) - len(steps), sum(steps))


def _waits(chunks: Sequence[Chunk]) -> _Waits:
    waits: _Waits = defaultdict(list)
    for chunk in chunks:
        for written in chunk.published:
            waits[chunk.pid, written.thread].append((written.asked_ns, written.drafted_ns))
        for taken in chunk.taken:
            waits[chunk.pid, taken.thread].append((taken.asked_ns, taken.taken_ns))
    for of_thread in waits.values():
        of_thread.sort()
    return waits


def _waited_within(waits: list[ends.Period], start_ns: int, end_ns: int) -> int:
    """A wait that sticks out is another asyncio task's, and held up nothing."""
    first, last = bisect.bisect_left(waits, (start_ns,)), bisect.bisect_left(waits, (end_ns,))
    return sum(until - since for since, until in waits[first:last] if until <= end_ns)
