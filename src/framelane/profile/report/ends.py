"""The events of all chunks, gathered by the writer, reader or server that they belong to."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, TypeVar, cast

from framelane.profile.packing import Rows
from framelane.profile.records import Batch, Chunk, Published, Taken
from framelane.profile.report.columns import SortedTable
from framelane.profile.report.words import process_name

Event = TypeVar("Event", Published, Taken, Batch)
Period = tuple[int, int]


@dataclass(frozen=True, eq=False)
class End(Generic[Event]):
    """Its events, and all the chunks of its process, in order of time. Neither is empty."""

    events: Rows[Event]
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
    runs: defaultdict[tuple[int, Hashable], list[Rows[Event]]] = defaultdict(list)
    names: dict[tuple[int, Hashable], str] = {}
    for chunk in chunks:
        processes[chunk.pid].append(chunk)
        named: defaultdict[Hashable, list[Event]] = defaultdict(list)
        for event in (all_events := events(chunk)):
            named[name(event)].append(event)
        for key, own in named.items():
            run = sorted(own, key=time)
            is_same = isinstance(all_events, Rows) and len(named) == 1 and run == own
            runs[chunk.pid, key].append(cast(Rows[Event], all_events) if is_same else Rows(run))
            names.setdefault((chunk.pid, key), process_name(chunk))
    for of_process in processes.values():
        of_process.sort(key=attrgetter("end_ns"))
    return [
        End(_merged(runs.pop(key), time), processes[key[0]], key[0], process)
        for key, process in names.items()
    ]


def _merged(runs: list[Rows[Event]], time: Callable[[Event], int]) -> Rows[Event]:
    """Each run is in order. Only those that overlap are decoded, and only while they do."""
    runs.sort(key=lambda run: time(run[0]))

    def pieces() -> Iterator[Rows[Event]]:
        pending: list[Event] = []
        for place, run in enumerate(runs, 1):
            limit = time(runs[place][0]) if place < len(runs) else math.inf
            if not pending and time(run[-1]) <= limit:
                yield run
                continue
            pending.extend(run)
            pending.sort(key=time)
            ready = bisect.bisect_right(pending, limit, key=time)
            yield Rows(pending[:ready])
            del pending[:ready]

    return Rows.joined(pieces())


def _told_apart(reader: End[Taken]) -> list[End[Taken]]:
    """Threads that share a reader never take the same attempt, but two of one name do."""
    threads = dict.fromkeys(taken.thread for taken in reader.events)
    if len(threads) == 1:
        return [reader]
    attempts = SortedTable(3)
    epochs: dict[int, int] = {}
    for taken in reader.events:
        attempts.add((epochs.setdefault(taken.epoch, len(epochs)), taken.seq, taken.attempt))
    if all(one != other for one, other in itertools.pairwise(attempts)):
        return [reader]
    names = {thread: name for chunk in reader.chunks for thread, name in chunk.threads.items()}
    return [
        dataclasses.replace(
            reader,
            events=Rows(taken for taken in reader.events if taken.thread == thread),
            suffix=f" on {names.get(thread, thread)}",
        )
        for thread in threads
    ]
