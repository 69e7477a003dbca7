"""Chunks as events of Chrome's Trace Event Format.

Times count from the profile's first moment and epochs are text, since JavaScript would round them.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from framelane.profile.records import Batch, Chunk, Published, Taken
from framelane.profile.report import ends
from framelane.profile.report.columns import SortedTable

_FIRST_TID = 1 << 23  # Above every id that Linux gives a thread.
# Viewers round microseconds to nanoseconds, which must not make neighbours overlap.
_MARGIN_NS = 2
_SHORTEST_NS = 3 * _MARGIN_NS


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    ph: str
    name: str
    pid: int
    tid: int
    ts: float
    dur: float | None = None
    args: object = None
    cat: str | None = None
    id: int | None = None
    bp: str | None = None


class _Track(msgspec.Struct, gc=False):
    pid: int
    tid: int
    free_ns: int = 0


def trace_events(chunks: Sequence[Chunk]) -> Iterator[Event]:
    timeline = _Timeline(chunks)
    for pid, name in {chunk.pid: chunk.process for chunk in chunks}.items():
        yield Event("M", "process_name", pid, pid, 0, args={"name": name})
    events = itertools.chain(
        *map(timeline.write, ends.writers(chunks)),
        *map(timeline.read, ends.readers(chunks)),
        *map(timeline.serve, ends.servers(chunks)),
    )
    yield from filter(None, events)
    yield from timeline.track_names


class _Timeline:
    """Slices of one thread may overlap, as under asyncio, which the format forbids on a track.

    So a thread has a track for each of its jobs, and a further one whenever that is occupied.
    A slice that is too short to draw is None.
    """

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.track_names: list[Event] = []
        self._origin_ns = min(map(_first_moment, chunks), default=0)
        self._threads = {(c.pid, tid): name for c in chunks for tid, name in c.threads.items()}
        # By reader and epoch, rows of a seq and a time.
        self._releases = defaultdict[tuple[int, str, str, int], SortedTable](lambda: SortedTable(2))
        for chunk in chunks:
            for r in chunk.released:
                releases = self._releases[chunk.pid, r.lane, r.reader, r.epoch]
                releases.add((r.seq, r.released_ns - self._origin_ns))
        self._tracks: dict[tuple[int, int, str], list[_Track]] = {}
        # By epoch, rows of a seq and its slice's pid, tid and ts.
        self._writes = defaultdict[int, SortedTable](lambda: SortedTable(4))
        self._arrow_ids = itertools.count(1)

    def write(self, writer: ends.End[Published]) -> Iterator[Event | None]:
        pid, first = writer.pid, writer.events[0]
        job = f"{first.writer} writes {first.lane}".lstrip()
        for frame in writer.events:
            track = self._track(pid, frame.thread, job, frame.asked_ns, frame.published_ns)
            args = {"seq": frame.seq, "epoch": hex(frame.epoch)}
            write = self._slice(track, "write", frame.drafted_ns, frame.published_ns, args)
            if write:
                self._writes[frame.epoch].add((frame.seq, write.pid, write.tid, write.ts))
            yield self._slice(track, "wait for a slot", frame.asked_ns, frame.drafted_ns)
            yield write

    def read(self, reader: ends.End[Taken]) -> Iterator[Event | None]:
        pid, lane, name = reader.pid, reader.events[0].lane, reader.events[0].reader
        job = f"{name} reads {lane}"
        for frame, done_ns in ends.turns(reader):
            args: dict[str, object] = {"seq": frame.seq, "epoch": hex(frame.epoch)}
            if frame.share:
                args |= {"share": frame.share, "attempt": frame.attempt}
            # A frame that is tried again may be released more than once.
            releases = self._releases[pid, lane, name, frame.epoch]
            for _, released_ns in releases.between(frame.seq, frame.seq + 1):
                if (after_ns := released_ns - (frame.taken_ns - self._origin_ns)) >= 0:
                    args["released_after_us"] = after_ns / 1000
                    break
            # With no known end there is still a sliver, for the arrow to point at.
            end_ns = max(done_ns or 0, frame.taken_ns + _SHORTEST_NS)
            track = self._track(pid, frame.thread, job, frame.asked_ns, end_ns)
            work = self._slice(track, "work" if done_ns else "taken", frame.taken_ns, end_ns, args)
            yield self._slice(track, "wait for a frame", frame.asked_ns, frame.taken_ns)
            yield work
            for _, writer, tid, ts in self._writes[frame.epoch].between(frame.seq, frame.seq + 1):
                yield from self._arrow(lane, Event("X", "write", int(writer), int(tid), ts), work)

    def serve(self, server: ends.End[Batch]) -> Iterator[Event | None]:
        pid, name = server.pid, server.events[0].server
        for batch in server.events:
            args = {"calls": len(batch.sent_ns)}
            sent_ns, start_ns = min(batch.sent_ns, default=batch.start_ns), batch.start_ns
            track = self._track(pid, batch.thread, f"queue of {name}", sent_ns, start_ns)
            queue = self._slice(track, "queue", sent_ns, start_ns, args)
            track = self._track(pid, batch.thread, f"serves {name}", start_ns, batch.replied_ns)
            compute = self._slice(track, "compute", batch.called_ns, batch.computed_ns, args)
            yield queue
            yield self._slice(track, "copy in", start_ns, batch.called_ns)
            yield compute
            yield self._slice(track, "copy out", batch.computed_ns, batch.replied_ns)
            yield from self._arrow(name, queue, compute)

    def _track(self, pid: int, thread: int, job: str, start_ns: int, end_ns: int) -> _Track:
        tracks = self._tracks.setdefault((pid, thread, job), [])
        for track in tracks:
            if track.free_ns <= start_ns:
                break
        else:
            track = _Track(pid, _FIRST_TID + len(self.track_names))
            tracks.append(track)
            args = {"name": f"{job} ({self._threads.get((pid, thread), thread)})"}
            self.track_names.append(Event("M", "thread_name", pid, track.tid, 0, args=args))
        track.free_ns = end_ns
        return track

    def _slice(
        self, track: _Track, name: str, start_ns: int, end_ns: int, args: object = None
    ) -> Event | None:
        if end_ns - start_ns < _SHORTEST_NS:
            return None
        ts, dur = (start_ns - self._origin_ns) / 1000, (end_ns - start_ns - _MARGIN_NS) / 1000
        return Event("X", name, track.pid, track.tid, ts, dur, args)

    def _arrow(self, name: str, tail: Event | None, head: Event | None) -> Iterator[Event]:
        """Each of its ends names a slice by a moment inside it."""
        if tail and head:
            number = next(self._arrow_ids)
            for phase, end in ("s", tail), ("f", head):
                ts = round(end.ts * 1000 + _MARGIN_NS) / 1000
                yield Event(phase, name, end.pid, end.tid, ts, cat="flow", id=number, bp="e")


def _first_moment(chunk: Chunk) -> int:
    """A wait may have begun before the chunk did."""
    return min(
        itertools.chain(
            [chunk.start_ns],
            (frame.asked_ns for frame in chunk.published),
            (frame.asked_ns for frame in chunk.taken),
            (sent_ns for batch in chunk.batches for sent_ns in batch.sent_ns),
        )
    )
