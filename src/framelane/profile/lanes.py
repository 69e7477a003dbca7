"""The lane method: each frame's steps, each server's batches, and who makes a writer wait."""

import collections

from framelane import _native
from framelane.profile.records import Batch, Chunk, Published, Released, Stall, Taken

_EVENTS_BETWEEN_POLLS = 8192
_PUBLISHED, _TAKEN, _RELEASED, _BATCH = range(4)

_Reader = tuple[str, int, str, int]  # The lane and its epoch, the reader and its pid.


class Lanes:
    def __init__(self) -> None:
        self._totals = _stall_totals()
        self._stalls = collections.Counter[_Reader]()

    def start(self) -> None:
        _native.drain_trace()
        _native.start_tracing(_EVENTS_BETWEEN_POLLS)

    def stop(self) -> None:
        _native.stop_tracing()
        _native.drain_trace()

    def poll(self, chunk: Chunk) -> None:
        events, lost = _native.drain_trace()
        if lost:
            chunk.lost["lanes"] = chunk.lost.get("lanes", 0) + lost
        for kind, label, thread, epoch, seq, t0, t1, t2 in events:
            if kind == _PUBLISHED:
                chunk.published.append(Published(label, epoch, seq, thread, t0, t1, t2))
            elif kind == _TAKEN:
                chunk.taken.append(Taken(label[0], label[1], epoch, seq, thread, t0, t1, t2))
            elif kind == _RELEASED:
                chunk.released.append(Released(label[0], label[1], epoch, seq, t0))
            elif kind == _BATCH:
                chunk.batches.append(Batch(label[0], thread, label[1], epoch, seq, t0, t1))
        # A reader takes its total along when it leaves, so this cannot wait for the chunk's end.
        totals = _stall_totals()
        self._stalls += totals - self._totals
        self._totals = totals

    def drain_into(self, chunk: Chunk) -> None:
        self.poll(chunk)
        chunk.stalls = [
            Stall(lane, reader, pid, stalled_ns)
            for (lane, _, reader, pid), stalled_ns in self._stalls.items()
        ]
        self._stalls.clear()


def _stall_totals() -> collections.Counter[_Reader]:
    totals = collections.Counter[_Reader]()
    for writer in _native.WriterCore.all_open(False):
        stats = writer.status()
        for reader in stats["readers"]:
            who = stats["name"], stats["epoch"], reader["name"], reader["pid"]
            totals[who] += round(reader["stalled_s"] * 1e9)
    return totals
