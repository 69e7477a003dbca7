"""How long each reader made its writer wait."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from framelane.profile.records import Chunk, Published, Taken
from framelane.profile.report.ends import End, Period
from framelane.profile.report.words import ratio


@dataclass(frozen=True, kw_only=True)
class StallTimes:
    lane: str
    name: str
    pid: int
    member_of: str
    """Its share's name, if it has one."""
    reader: End[Taken] | None
    """None if the profile has none of its reads."""
    stalled_ns: int
    share: float
    last: Period
    """The stall in the last chunk that has one, as if it began with that chunk."""


def stall_times(
    chunks: Sequence[Chunk], writers: list[End[Published]], readers: list[End[Taken]]
) -> list[StallTimes]:
    parts: defaultdict[tuple[str, str, int, str], list[tuple[Chunk, int]]] = defaultdict(list)
    for chunk in chunks:
        for stall in chunk.stalls:
            who = stall.lane, stall.reader, stall.reader_pid, stall.share
            parts[who].append((chunk, stall.stalled_ns))
    stalls = []
    for (lane, name, pid, member_of), by_chunk in parts.items():
        stalled_ns = sum(ns for _, ns in by_chunk)
        written = [writer.events for writer in writers if writer.events[0].lane == lane]
        spans = [(frames[0].asked_ns, frames[-1].published_ns) for frames in written]
        # A write that never got its slot is in no span.
        outside_ns = sum(
            ns
            for chunk, ns in by_chunk
            if all(chunk.end_ns < start or end < chunk.start_ns for start, end in spans)
        )
        whole_ns = sum(end - start for start, end in spans) + outside_ns
        stalls.append(
            StallTimes(
                lane=lane,
                name=name,
                pid=pid,
                member_of=member_of,
                reader=_reader(
                    [r for r in readers if r.events[0].share == member_of], lane, name, pid
                ),
                stalled_ns=stalled_ns,
                share=ratio(stalled_ns, max(whole_ns, stalled_ns)),
                last=max((chunk.start_ns, chunk.start_ns + ns) for chunk, ns in by_chunk),
            )
        )
    return stalls


def _reader(readers: list[End[Taken]], lane: str, name: str, pid: int) -> End[Taken] | None:
    """Of namesakes in one process, the one that waits least."""
    named = [r for r in readers if (r.events[0].lane, r.events[0].reader) == (lane, name)]
    # Across PID namespaces, the writer knows a reader by another id than its own, or by none.
    if len({reader.pid for reader in named}) > 1:
        named = [reader for reader in named if reader.pid == pid]
    return min(named, key=_idle_ns, default=None)


def _idle_ns(reader: End[Taken]) -> int:
    return sum(f.taken_ns - f.asked_ns for f in itertools.islice(reader.events, 1, None))
