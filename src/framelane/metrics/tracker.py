"""Remembers each address from look to look, so that its series stay the same, and then go."""

import collections
import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from framelane.lane.address import Address
from framelane.lane.discovery import socket_files
from framelane.metrics.endings import Ending, Endings
from framelane.monitor.records import Lane, Reader, Sender, Server, Unreachable
from framelane.monitor.watcher import Watcher

MAX_ENDED = 1000

State = Literal["up", "not_answering", "unreadable", "absent", "closed", "died"]


@dataclass(frozen=True)
class Entry:
    name: str
    state: State = "absent"
    deaths: int = 0
    found: Lane | Server | None = None  # Its last answer, for as long as it lives,
    at: float = 0  # and when that came or it ended, on the monotonic clock.
    # By id, what tells each of a lane's readers and senders from its namesakes.
    reader_indexes: Mapping[int, int] = field(default_factory=dict)
    sender_indexes: Mapping[int, int] = field(default_factory=dict)


class Tracker:
    def __init__(
        self, watcher: Watcher, endings: Endings, addresses: Sequence[Address], keep_s: float
    ) -> None:
        """With no addresses it tracks the lane folder, and what has ended for `keep_s`."""
        self._watcher = watcher
        self._endings = endings
        self._addresses = addresses
        self._keep_s = keep_s
        self._entries: dict[Address, Entry] = {}

    def look(self) -> list[Entry]:
        sockets = [each for each in self._addresses or socket_files() if each.kind == "socket"]
        for address, ending in self._endings.news(sockets):  # A look removes files of the dead.
            self._entries[address] = _ended(self._entry(address), ending)
        self._watcher.look()
        observations = self._watcher.observations
        for address in self._entries | observations:
            entry = self._entry(address)
            found, at = observations.get(address, (None, 0))
            if isinstance(found, Lane | Server):
                entry = _answered(entry, found, at)
            elif isinstance(found, Unreachable) and found.state == "not answering":
                entry = replace(entry, state="not_answering")
            elif isinstance(found, Unreachable) and found.state == "unreadable":
                entry = Entry(entry.name, "unreadable", entry.deaths)
            elif not _has_ended(entry) and not self._endings.is_following(address):
                entry = _ended(entry, "absent")
            self._entries[address] = entry
        if not self._addresses:
            self._forget_the_ended()
        return list(self._entries.values())

    def _entry(self, address: Address) -> Entry:
        return self._entries.get(address) or Entry(address.name)

    def _forget_the_ended(self) -> None:
        ended = [(address, entry) for address, entry in self._entries.items() if _has_ended(entry)]
        ended.sort(key=lambda pair: (pair[1].state == "died", pair[1].at), reverse=True)
        for place, (address, entry) in enumerate(ended):
            if place >= MAX_ENDED or time.monotonic() - entry.at > self._keep_s:
                del self._entries[address]


def _has_ended(entry: Entry) -> bool:
    return entry.state in ("absent", "closed", "died")


def _ended(entry: Entry, state: Ending | Literal["absent"]) -> Entry:
    return Entry(entry.name, state, entry.deaths + (state == "died"), at=time.monotonic())


def _answered(entry: Entry, found: Lane | Server, at: float) -> Entry:
    fresh = Entry(found.name, "up", entry.deaths, found, at)
    if isinstance(found, Server):
        return fresh
    if isinstance(entry.found, Lane) and entry.found.epoch == found.epoch:
        _never_fall(found, entry.found)
    else:
        entry = fresh
    return replace(
        fresh,
        reader_indexes=_indexes(found.readers, entry.reader_indexes),
        sender_indexes=_indexes(found.senders, entry.sender_indexes),
    )


def _never_fall(now: Lane, before: Lane) -> None:
    """These two are worked out from words that change meanwhile, and a dip would be a reset."""
    if now.is_collector:
        now.frames = max(now.frames, before.frames)
    dropped = {reader.id: reader.dropped for reader in before.readers}
    for reader in now.readers:
        reader.dropped = max(reader.dropped, dropped.get(reader.id, 0))


def _indexes(ends: Sequence[Reader | Sender], before: Mapping[int, int]) -> dict[int, int]:
    """Each keeps its own. A newcomer gets the lowest free one, so restarts make no new series."""
    indexes: dict[int, int] = {}
    taken = collections.defaultdict[str, set[int]](set)
    for end in sorted(ends, key=lambda end: end.id not in before):
        free = (index for index in itertools.count() if index not in taken[end.name])
        indexes[end.id] = before[end.id] if end.id in before else next(free)
        taken[end.name].add(indexes[end.id])
    return indexes
