"""What became of each frame of a share in the chaos run, and whether that was right."""

import enum
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

ATTEMPTS = 3
_FORMAT = struct.Struct("4q")  # Its size divides a page, so a kill never leaves half an entry.


class Event(enum.IntEnum):
    TOOK = enum.auto()
    FINISHING = enum.auto()  # Before done(). If a kill follows, it may or may not have counted.
    FINISHED = enum.auto()
    KILLING = enum.auto()  # Before the signal, and so before any retry that it causes.
    GAVE_UP = enum.auto()


class Entry(NamedTuple):
    event: int
    member: int = 0  # Different for every process.
    seq: int = 0
    attempt: int = 0


class Ledger:
    """One file to which all processes append, which puts their entries in one order."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def add(self, event: Event, member: int = 0, seq: int = 0, attempt: int = 0) -> None:
        os.write(self._fd, _FORMAT.pack(event, member, seq, attempt))

    def close(self) -> None:
        os.close(self._fd)

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, _FORMAT.iter_unpack(self._path.read_bytes()))


@dataclass
class Verdict:
    done: int = 0
    given_up: int = 0
    lost: int = 0
    repeated: int = 0  # Taken again although it was done, or although its member was alive.
    wrong_attempts: int = 0  # Attempts beyond the last, or counted although no kill ended them.


def judge(entries: Iterable[Entry], frames: int) -> Verdict:
    """For a share that was offered seqs 1 to `frames`, and has none left to do."""
    verdict = Verdict()
    latest: dict[int, Entry] = {}
    killed: set[int] = set()
    given_up: set[int] = set()
    busy: set[int] = set()  # Members between read() and done(). Each takes one frame at a time.
    # A member that is killed within read() may have made one attempt that it could not enter.
    unseen_attempts = 0

    def has_failed(entry: Entry) -> bool:
        return entry.event != Event.FINISHED and entry.member in killed

    for entry in entries:
        before = latest.get(entry.seq)
        attempts_before = before.attempt if before else 0
        if entry.event == Event.KILLING:
            killed.add(entry.member)
        elif entry.event == Event.GAVE_UP:
            given_up.add(entry.seq)
            unseen_attempts += max(ATTEMPTS - attempts_before, 0)
            verdict.wrong_attempts += before is not None and not has_failed(before)
        else:
            latest[entry.seq] = entry
        if entry.event == Event.FINISHED:
            busy.discard(entry.member)
        elif entry.event == Event.TOOK:
            busy.add(entry.member)
            if before and (entry.attempt <= attempts_before or not has_failed(before)):
                verdict.repeated += 1
            unseen_attempts += max(entry.attempt - attempts_before - 1, 0)
            verdict.wrong_attempts += entry.attempt > ATTEMPTS
    verdict.wrong_attempts += max(unseen_attempts - len(killed - busy), 0)
    verdict.given_up = len(given_up)
    verdict.done = sum(e.event != Event.TOOK and e.seq not in given_up for e in latest.values())
    verdict.lost = frames - verdict.done - verdict.given_up
    return verdict
