"""The events of all chunks, gathered by the writer, reader or server that they belong to."""

import bisect
import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, TypeVar

from framelane.profile.records import Batch, Chunk, Published, Taken
from framelane.profile.report.words import process_name

Event = TypeVar("Event", Published, Taken, Batch)
Period = tuple[int, int]


@dataclass(frozen=True, eq=False)
class End(Generic[Event]):
    """Its events, and all the chunks of its process, in order of time. Neither is empty."""

    events: list[Event]
    chunks: list[Chunk]
    pid: int
    process: str
    suffix: str = ""
    """What tells it from a namesake in its process."""

    def during(self, start_ns: int, end_ns: int) -> list[Chunk]:
        return [self.chunks[place] for place in self._places(start_ns, end_ns)]

    def mostly_within(self, periods: Iterable[Period]) -> list[Chunk]:
        covered_ns: Counter[int] = Counter()
        for start_ns, end_ns in periods:
            for place in self._places(start_ns, end_ns):
                chunk = self.chunks[place]
                covered_ns[place] += min(end_ns, chunk.end_ns) - max(start_ns, chunk.start_ns)
        touched = ((self.chunks[place], ns) for place, ns in covered_ns.items())
        return [chunk for chunk, ns in touched if 2 * ns > chunk.end_ns - chunk.start_ns]

    def is_whole(self, start_ns: int, end_ns: int) -> bool:
        """Whether no chunk of this period lost events."""
        lossy = self._lossy
        first = bisect.bisect_left(lossy, start_ns, key=attrgetter("end_ns"))
        return first == len(lossy) or lossy[first].start_ns > end_ns

    @functools.cached_property
    def _lossy(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.lost.get("lanes")]

    def _places(self, start_ns: int, end_ns: int) -> range:
        first = bisect.bisect_left(self.chunks, start_ns, key=attrgetter("end_ns"))
        return range(first, bisect.bisect_right(self.chunks, end_ns, key=attrgetter("start_ns")))


def writers(chunks: Sequence[Chunk]) -> list[End[Published]]:
    name = attrgetter("lane", "writer")
    return _gather(chunks, attrgetter("published"), name, attrgetter("asked_ns"))


def readers(chunks: Sequence[Chunk]) -> list[End[Taken]]:
    name = attrgetter("lane", "reader", "share")
    named: list[End[Taken]] = _gather(chunks, attrgetter("taken"), name, attrgetter("taken_ns"))
    return [reader for namesakes in named for reader in _told_apart(namesakes)]


def servers(chunks: Sequence[Chunk]) -> list[End[Batch]]:
    return _gather(chunks, attrgetter("batches"), attrgetter("server"), attrgetter("start_ns"))


def turns(reader: End[Taken]) -> Iterable[tuple[Taken, int | None]]:
    """Each frame, with when its thread asked for the next one, or None if that is unknown."""
    last: dict[int, Taken] = {}
    for taken in reader.events:
        if before := last.get(taken.thread):
            # Where events were lost, a gap in seq may hide reads.
            is_next = (taken.epoch, taken.seq) == (before.epoch, before.seq + 1)
            known = is_next or reader.is_whole(before.taken_ns, taken.taken_ns)
            yield before, max(taken.asked_ns, before.taken_ns) if known else None
        last[taken.thread] = taken
    for taken in last.values():
        yield taken, None


def _gather(
    chunks: Sequence[Chunk],
    events: Callable[[Chunk], list[Event]],
    name: Callable[[Event], Hashable],
    time: Callable[[Event], int],
) -> list[End[Event]]:
    processes: defaultdict[int, list[Chunk]] = defaultdict(list)
    ends: dict[Hashable, End[Event]] = {}
    for chunk in chunks:
        processes[chunk.pid].append(chunk)
        for event in events(chunk):
            if (key := (chunk.pid, name(event))) not in ends:
                ends[key] = End([], processes[chunk.pid], chunk.pid, process_name(chunk))
            ends[key].events.append(event)
    for own in processes.values():
        own.sort(key=attrgetter("end_ns"))
    for end in ends.values():
        end.events.sort(key=time)
    return list(ends.values())


def _told_apart(reader: End[Taken]) -> list[End[Taken]]:
    """Threads that share a reader never take the same attempt, but two of one name do."""
    by_thread: defaultdict[int, list[Taken]] = defaultdict(list)
    for taken in reader.events:
        by_thread[taken.thread].append(taken)
    attempts = {(taken.epoch, taken.seq, taken.attempt) for taken in reader.events}
    if len(by_thread) == 1 or len(attempts) == len(reader.events):
        return [reader]
    names = {thread: name for chunk in reader.chunks for thread, name in chunk.threads.items()}
    return [
        dataclasses.replace(reader, events=events, suffix=f" on {names.get(thread, thread)}")
        for thread, events in by_thread.items()
    ]
