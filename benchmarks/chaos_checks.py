"""How the chaos run knows a torn or a missed frame, and where its processes keep score."""

import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Counters = np.memmap[Any, np.dtype[np.int64]]


def shared_counters(count: int, folder: Path) -> Counters:
    """Zeros in a new file. A store is one instruction, so a kill never leaves half of one."""
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        return np.memmap(file.name, np.int64, "w+", shape=count)


FRAMES, TORN, MISSED = range(3)  # The columns of a score.


class Label(NamedTuple):
    """A frame's meta. It travels outside the slot, so it also exposes a whole but stale frame."""

    life: int  # Which of the lane's successive writers made the frame.
    seq: int
    checksum: int
    padding: bytes = b""


def checksum(array: Any) -> int:
    """Of shape and content. An array on a GPU is copied to the host first."""
    on_host = array if isinstance(array, np.ndarray) else array.copy()
    return zlib.crc32(on_host.data, zlib.crc32(repr(on_host.shape).encode()))


def check_content(frame: Any, score: NDArray[np.int64]) -> Label:
    label = Label(*frame.meta)
    score[FRAMES] += 1
    if label.seq != frame.seq or checksum(frame.array) != label.checksum:
        score[TORN] += 1
    return label


@dataclass
class Checker:
    """Judges the frames of one reader.

    `published` holds, for each life of the lane's writer, a seq that is known to be complete.
    Writers wait for a lane's `witness`, which must therefore get every frame of every life.
    """

    score: NDArray[np.int64]
    published: NDArray[np.int64]
    fifo: bool
    witness: bool = False
    _last: Label | None = None
    _epoch: int | None = None

    def check(self, frame: Any) -> Label:
        label = check_content(frame, self.score)
        if self._last is not None and frame.epoch == self._epoch:
            skipped = frame.seq - self._last.seq - 1
            if skipped < 0 or skipped != frame.dropped:
                raise AssertionError(f"{frame!r} after {self._last.seq}, dropped={frame.dropped}")
            self.score[MISSED] += skipped if self.fifo else 0
        else:
            first_unseen_life = 0 if self._last is None else self._last.life + 1
            self.check_end()
            if self.witness:
                unseen_lives = self.published[first_unseen_life : label.life]
                self.score[MISSED] += unseen_lives.sum() + frame.seq - 1
        self._last, self._epoch = label._replace(seq=frame.seq), frame.epoch
        return label

    def check_again(self, array: Any, label: Label) -> None:
        """For a view that has been held for a while."""
        if checksum(array) != label.checksum:
            self.score[TORN] += 1

    def check_end(self) -> None:
        """The writer has died. A FIFO reader must have had all that it finished."""
        if self.fifo and self._last is not None:
            self.score[MISSED] += max(self.published[self._last.life] - self._last.seq, 0)
        self._last = None
