"""Where the time of each writer and reader went."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from framelane.profile.records import Chunk, Published, Taken
from framelane.profile.report import ends
from framelane.profile.report.columns import SortedTable, ranked
from framelane.profile.report.stalls import StallTimes, stall_times
from framelane.profile.report.words import ratio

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
    queued_p99_ns: float
    work_ns: float | None
    own_share: float
    """Of its work, what was not spent waiting in some other lane."""
    long_holds: list[ends.Period]


@dataclass(frozen=True)
class LaneTimes:
    writers: list[WriterTimes]
    readers: list[ReaderTimes]
    stalls: list[StallTimes]


class _Waits:
    """Those of each process's threads, in any lane."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._origin_ns = origin = min((chunk.start_ns for chunk in chunks), default=0)
        self._of = defaultdict[tuple[int, int], SortedTable](lambda: SortedTable(2))
        for chunk in chunks:
            for p in chunk.published:
                self._of[chunk.pid, p.thread].add((p.asked_ns - origin, p.drafted_ns - origin))
            for t in chunk.taken:
                self._of[chunk.pid, t.thread].add((t.asked_ns - origin, t.taken_ns - origin))

    def within(self, pid: int, thread: int, start_ns: int, end_ns: int) -> float:
        """A wait that sticks out is another asyncio task's, and held up nothing."""
        start, end = start_ns - self._origin_ns, end_ns - self._origin_ns
        waits = self._of[pid, thread].between(start, end)
        return sum(until - since for since, until in waits if until <= end)


def lane_times(chunks: Sequence[Chunk]) -> LaneTimes:
    waits, writers, readers = _Waits(chunks), ends.writers(chunks), ends.readers(chunks)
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
    stuck_until_ns = _stuck_until(reader, last_stall) if last_stall else None
    end_ns = stuck_until_ns or frames[-1].taken_ns

    def holds() -> Iterator[tuple[int, int, int]]:
        """Each is its thread, its start and its end."""
        for frame, done_ns in ends.turns(reader):
            if done_ns is not None:
                yield frame.thread, frame.taken_ns, done_ns
        if stuck_until_ns:
            yield frames[-1].thread, frames[-1].taken_ns, stuck_until_ns

    lengths = ranked(end - start for _, start, end in holds())
    work_ns, usual_ns = sum(lengths), lengths[(len(lengths) - 1) // 2] if lengths else 0
    elsewhere_ns, long_holds = 0.0, []
    for thread, start, end in holds():
        elsewhere_ns += waits.within(reader.pid, thread, start, end)
        if end - start > _UNUSUAL_HOLD * usual_ns:
            long_holds.append((start, end))
    # A retried frame has spent most of its time with other members.
    has_fresh = any(frame.attempt == 1 for frame in frames)
    fresh = (frame for frame in frames if frame.attempt == 1 or not has_fresh)
    # A frame from before the reader's first request says nothing about the reader.
    first_ns = frames[0].asked_ns
    queued = ranked(max(f.taken_ns - max(f.published_ns, first_ns), 0) for f in fresh)
    idle_ns = sum(frame.taken_ns - frame.asked_ns for frame in itertools.islice(frames, 1, None))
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
        work_ns=work_ns / len(lengths) if lengths else None,
        own_share=1 - ratio(elsewhere_ns, work_ns),
        long_holds=long_holds,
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
    origin_ns = reader.events[0].taken_ns
    epochs = defaultdict[int, SortedTable](lambda: SortedTable(2))
    for frame in reader.events:
        epochs[frame.epoch].add((frame.seq, frame.taken_ns - origin_ns))
    passed, read = 0.0, 0
    for frames in epochs.values():
        for (seq, ns), (next_seq, next_ns) in itertools.pairwise(frames):
            if reader.is_whole(origin_ns + int(ns), origin_ns + int(next_ns)):
                passed += next_seq - seq
                read += 1
    return ratio(passed - read, passed)
