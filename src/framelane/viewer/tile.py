"""One lane on one page: its reader, its state, and the pictures of its newest frame."""

import collections
import time

import framelane as fl
from framelane.viewer.contents import Sketch, sketch
from framelane.viewer.polling import Report
from framelane.viewer.records import LaneStatus, Size, State

_NAME = "framelane view"
_RATE_WINDOW_S = 3.0
_STILL_S = 0.5  # A lane without a frame for this long may never send another.


def open_reader(address: str, *, timeout: float | None = None) -> fl.Reader:
    """Without a timeout, it attaches in the background."""
    wait = timeout is not None
    return fl.Reader(
        address, mode="latest", spin_us=0, name=_NAME, wait=wait, connect_timeout=timeout
    )


class Tile:
    """Nothing here waits for a writer."""

    def __init__(self, address: str, *, was_named: bool) -> None:
        self.address = address
        self._was_named = was_named
        self._reader: fl.Reader | None = None
        self._report: Report | None = None
        self._ending: tuple[State, str] | None = None
        self._epoch: int | None = None  # Of the writer that was last joined.
        self._seq = 0
        self._read_at = 0.0
        self._drawn_width = 0
        self._counts: collections.deque[tuple[float, int]] = collections.deque()

    def hear(self, report: Report | None) -> None:
        """Take in what a poll found of this lane, and join its writer if it is time."""
        self._report = report
        stats = report.stats if report else None
        if report is None:  # Across a VM boundary, only frames tell.
            self._count(self._seq, time.monotonic())
        else:
            self._count(stats.frames if stats else 0, report.at)
        if stats and stats.is_collector:  # It would refuse, and log, each attempt to join.
            self._end("failed", "This address is a collector's, and only it can read the frames.")
        elif self._reader is not None:
            # A failure stands until a frame is read, since it may come after joining.
            if self._is_attached() and self._ending and self._ending[0] != "failed":
                self._ending = None
        # Joining before the first frame would end a wait_for_readers() that is meant for another.
        elif self._was_named or (stats and stats.frames and stats.epoch != self._epoch):
            self._epoch = stats.epoch if stats else None
            self._join()

    def look(self, size: Size | None) -> Sketch | None:
        """The newest frame, if it is news. Without a size, only ends are noticed."""
        if self._reader is None:
            return None
        try:
            with self._reader.read(0) as frame:
                self._seq, self._read_at, self._ending = frame.seq, time.monotonic(), None
                self._drawn_width = size[0] if size else 0
                return sketch(self.address, frame, size) if size else None
        except fl.Timeout:
            if size and size[0] > self._drawn_width and self._can_read_again():
                self._drawn_width = size[0]
                self._join()
        except fl.EndOfStream:
            self._end("closed")
        except fl.PeerDied:
            self._end("died")
        except Exception as error:  # Whatever one lane holds, the others stay on the page.
            self._end("failed", str(error) or type(error).__name__)
        return None

    def status(self) -> LaneStatus:
        stats = self._report.stats if self._report else None
        rate = self._rate()
        state: State
        if self._report and not stats:
            state, problem = "paused", ""
        elif self._ending:
            state, problem = self._ending
        elif not (stats.frames if stats else self._seq and self._is_attached()):
            state, problem = "waiting", ""
        else:
            state, problem = "idle" if rate == 0 else "live", ""
        return LaneStatus(
            name=self.address,
            state=state,
            problem=problem,
            rate=rate if state in ("live", "idle") else None,
            device=stats.device if stats else None,
            readers=stats.readers if stats else None,
        )

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None

    def _join(self) -> None:
        """A new latest reader begins with the frame that is already published."""
        self.close()
        try:
            self._reader = open_reader(self.address)
        except (fl.Error, ValueError) as error:
            self._end("failed", str(error))

    def _is_attached(self) -> bool:
        return self._reader is not None and self._reader.stats().attached

    def _can_read_again(self) -> bool:
        is_still = self._seq > 0 and time.monotonic() - self._read_at > _STILL_S
        return is_still and self._is_attached() and self.status().state != "paused"

    def _end(self, state: State, problem: str = "") -> None:
        self.close()
        self._ending, self._seq = (state, problem), 0

    def _count(self, frames: int, when: float) -> None:
        counts = self._counts
        if frames == 0 or (counts and frames < counts[-1][1]):
            counts.clear()
            return
        counts.append((when, frames))
        while len(counts) > 2 and when - counts[0][0] > _RATE_WINDOW_S:
            counts.popleft()

    def _rate(self) -> float | None:
        if len(self._counts) < 2:
            return None
        (began, first), (ended, last) = self._counts[0], self._counts[-1]
        return (last - first) / (ended - began)
