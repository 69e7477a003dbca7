"""The lane method: each frame's steps, each server's batches, stalls, and the counts of shares."""

import collections
from typing import Any

from framelane import _native
from framelane.profile.records import Batch, Chunk, Published, Released, ShareCount, Stall, Taken

_EVENTS_BETWEEN_POLLS = 8192
_PUBLISHED, _TAKEN, _RELEASED, _BATCH = range(4)

_OUTCOMES = ("done", "retried", "given_up", "dropped")

_Reader = tuple[str, int, str, int, str]  # The lane and its epoch, the reader, its pid and share.
_Outcome = tuple[str, int, str, str]  # The lane and its epoch, the share, and one of _OUTCOMES.
_Status = dict[str, Any]


class Lanes:
    def __init__(self) -> None:
        self._with_shares: list[_native.WriterCore] = []
        writers = self._ask_writers()
        self._stall_totals = _stall_totals(writers)
        self._outcome_totals = _outcome_totals(writers)
        self._stalls = collections.Counter[_Reader]()
        self._outcomes = collections.Counter[_Outcome]()
        self._members: dict[tuple[str, int, str], int] = {}

    def start(self) -> None:
        _native.drain_trace()
        _native.start_tracing(_EVENTS_BETWEEN_POLLS)

    def stop(self) -> None:
        self._with_shares.clear()
        _native.stop_tracing()
        _native.drain_trace()

    def poll(self, chunk: Chunk) -> None:
        events, lost = _native.drain_trace()
        if lost:
            chunk.lost["lanes"] = chunk.lost.get("lanes", 0) + lost
        for kind, label, thread, epoch, seq, t0, t1, t2, attempt in events:
            if kind == _PUBLISHED:
                lane, writer = label
                chunk.published.append(Published(lane, epoch, seq, thread, t0, t1, t2, writer))
            elif kind == _TAKEN:
                lane, reader, share, is_collector = label
                role = share, max(attempt, 1), is_collector
                chunk.taken.append(Taken(lane, reader, epoch, seq, thread, t0, t1, t2, *role))
            elif kind == _RELEASED:
                chunk.released.append(Released(label[0], label[1], epoch, seq, t0))
            elif kind == _BATCH:
                chunk.batches.append(Batch(label[0], thread, label[1], epoch, seq, t0, t1))
        # A reader takes its total along when it leaves, so this cannot wait for the chunk's end.
        writers = self._ask_writers()
        stalls, outcomes = _stall_totals(writers), _outcome_totals(writers)
        self._stalls += stalls - self._stall_totals
        self._outcomes += outcomes - self._outcome_totals
        self._stall_totals, self._outcome_totals = stalls, outcomes
        for writer in writers:
            for share in writer["shares"]:
                key = writer["name"], writer["epoch"], share["name"]
                self._members[key] = max(self._members.get(key, 0), share["members"])

    def drain_into(self, chunk: Chunk) -> None:
        self.poll(chunk)
        chunk.stalls = [
            Stall(lane, reader, pid, stalled_ns, share)
            for (lane, _, reader, pid, share), stalled_ns in self._stalls.items()
        ]
        for (lane, epoch, share), members in self._members.items():
            counts = (self._outcomes[lane, epoch, share, outcome] for outcome in _OUTCOMES)
            chunk.shares.append(ShareCount(lane, share, members, *counts))
        self._stalls.clear()
        self._outcomes.clear()
        self._members.clear()

    def _ask_writers(self) -> list[_Status]:
        """A share's counts go on while its writer closes, so that is asked until they are final."""
        writers = []
        cores, self._with_shares = [*_native.WriterCore.all_open(False), *self._with_shares], []
        for core in dict.fromkeys(cores):
            was_closed, status = core.is_closed, core.status()
            writers.append(status)
            if any(share["members"] or not was_closed for share in status["shares"]):
                self._with_shares.append(core)
        return writers


def _stall_totals(writers: list[_Status]) -> collections.Counter[_Reader]:
    totals = collections.Counter[_Reader]()
    for writer in writers:
        for reader in writer["readers"]:
            who = reader["name"], reader["pid"], reader["share"] or ""
            totals[writer["name"], writer["epoch"], *who] += round(reader["stalled_s"] * 1e9)
    return totals


def _outcome_totals(writers: list[_Status]) -> collections.Counter[_Outcome]:
    totals = collections.Counter[_Outcome]()
    for writer in writers:
        for share in writer["shares"]:
            for outcome in _OUTCOMES:
                totals[writer["name"], writer["epoch"], share["name"], outcome] = share[outcome]
    return totals
