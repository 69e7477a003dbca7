"""The processes around the chaos run's share and collector. They run until they are killed."""

import logging
import os
import re
import signal
import time
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

import framelane as fl
from benchmarks.chaos_actors import Part, write_frames
from benchmarks.chaos_checks import MISSED, TORN, Counters, check_content, checksum
from benchmarks.chaos_ledger import Event, Ledger

PEERS = 4  # Members of the share, and also senders to the collector.
HALTED_AT = 3  # A further column of a writer's score: its last seq while it is halted, or else 0.
HALT, WANTS_POISON, POISON_SEQ, UNFINISHED, DONE, RETRIED, GIVEN_UP, DROPPED = SIGNALS = range(8)
_FRAMES_WITH_NO_MEMBER = 32  # Fewer than a share keeps, so that none may be dropped.
_LONGEST_WORK_S = 0.01


@dataclass(frozen=True)
class Stage:
    """What all the processes share."""

    signals: Counters
    ledger: Ledger
    collected: NDArray[np.int64]  # The last seq that arrived, for each sender and life.


def member_number(index: int, life: int) -> int:
    return life * PEERS + index


class _GivenUpFrames(logging.Handler):
    """Only the writer's log says which they are."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def emit(self, record: logging.LogRecord) -> None:
        if match := re.search(r"gave up frame (\d+)", record.getMessage()):
            self._ledger.add(Event.GAVE_UP, seq=int(match[1]))
        elif logging.lastResort:
            logging.lastResort.handle(record)


def write_to_share(stage: Stage, part: Part) -> NoReturn:
    logging.getLogger("framelane").addHandler(_GivenUpFrames(stage.ledger))
    writer, signals = fl.Writer(part.role.lane, device=part.device), stage.signals

    def before_each(seq: int) -> None:
        while signals[HALT]:
            [share] = writer.stats().shares
            signals[DONE:] = share.done, share.retried, share.given_up, share.dropped
            signals[UNFINISHED] = seq - 1 - share.done - share.given_up - share.dropped
            part.score[HALTED_AT] = seq - 1
            time.sleep(0.01)
        part.score[HALTED_AT] = 0
        if seq % _FRAMES_WITH_NO_MEMBER == 1:
            writer.wait_for_readers()
        if signals[WANTS_POISON] and not signals[POISON_SEQ]:
            signals[POISON_SEQ] = seq

    write_frames(writer, part, before_each)


def work(stage: Stage, index: int, part: Part) -> NoReturn:
    rng, ledger, member = part.rng, stage.ledger, member_number(index, part.life)
    reader = fl.Reader(
        part.role.lane,
        share="chaos",
        depth=rng.randint(1, 8),
        connect_timeout=None,
        spin_us=rng.choice([0, None]),
    )

    def finish(frame: fl.Frame) -> None:
        entry = member, frame.seq, frame.attempt
        ledger.add(Event.TOOK, *entry)
        if frame.seq == stage.signals[POISON_SEQ]:
            ledger.add(Event.KILLING, member)
            os.kill(os.getpid(), signal.SIGKILL)
        label = check_content(frame, part.score)
        if rng.random() < 0.5:  # So that many kills find a frame half done, and more queued.
            time.sleep(rng.uniform(0, _LONGEST_WORK_S))
        view = frame.array
        ledger.add(Event.FINISHING, *entry)
        frame.done()
        ledger.add(Event.FINISHED, *entry)
        if rng.random() < 0.05:  # A view outlasts done().
            time.sleep(rng.uniform(0, _LONGEST_WORK_S))
            part.score[TORN] += checksum(view) != label.checksum

    while True:
        finish(reader.read())


def send(stage: Stage, index: int, part: Part) -> NoReturn:
    writer = fl.Writer(part.role.lane, device=part.device, connect=True, name=str(index))

    def before_each(seq: int) -> None:
        while stage.signals[HALT]:
            part.score[HALTED_AT] = seq - 1
            time.sleep(0.01)
        part.score[HALTED_AT] = 0

    write_frames(writer, part, before_each)


def collect(stage: Stage, part: Part) -> NoReturn:
    reader = fl.Reader(part.role.lane, collect=True)
    while True:
        check_collected(reader.read(), part.score, stage.collected)


def check_collected(frame: Any, score: NDArray[np.int64], collected: NDArray[np.int64]) -> None:
    """Each sender's frames must come in order, from its first."""
    sender = int(frame.writer), check_content(frame, score).life
    score[MISSED] += frame.seq != collected[sender] + 1
    collected[sender] = frame.seq
