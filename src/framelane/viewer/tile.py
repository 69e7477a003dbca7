"""One lane on one page: its reader, its state, and the pictures of its newest frame."""

import collections
import time

import framelane as fl
from framelane._text import storable
from framelane.monitor.records import Lane
from framelane.picture import History
from framelane.viewer.contents import Sketch, sketch
from framelane.viewer.polling import Report
from framelane.viewer.records import LaneStatus, Size, State

_NAME = "framelane view"
_RATE_WINDOW_S = 3.0
_RATE_FRAMES = 10  # A slow lane's window is longer, to hold this many,
_LONGEST_WINDOW_S = 60.0  # up to this.
_IDLE_S = 2.0
_IDLE_GAPS = 2.5  # A slow lane is idle only after this many of its usual gaps.
_FORGET_S = 3.0  # Pictures this far apart do not flash, and are better each in its own range.
_STILL_S = 0.5  # A lane without a frame for this long may never send another.


def open_reader(address: str, *, timeout: float | None = None) -> fl.Reader:
    """Without a timeout, it attaches in the background."""
    wait = timeout is not None
    return fl.Reader(
        address, mode="latest", spin_us=0, name=_NAME, wait=wait, connect_timeout=timeout
    )


class Pace:
    """A lane's rate over several looks, since most looks at a slow lane find no new frame."""

    def __init__(self) -> None:
        self._rises: collections.deque[tuple[float, int]] = collections.deque()
        self._frames: int | None = None
        self._changed_at = self._now = 0.0

    def add(self, frames: int, at: float) -> None:
        self._now = at
        if frames == self._frames:
            return
        rises = self._rises
        if self._frames is not None and frames > self._frames:
            rises.append((at, frames))
        else:
            rises.clear()
        self._frames, self._changed_at = frames, at
        while len(rises) > 2 and (span := at - rises[0][0]) > _RATE_WINDOW_S:
            if frames - rises[1][1] < _RATE_FRAMES and span < _LONGEST_WINDOW_S:
                break
            rises.popleft()

    def rate(self) -> float | None:
        """0 once a frame is overdue, and None until frames have come twice."""
        rate, patience_s = None, _IDLE_S
        if len(self._rises) >= 2:
            (began, first), (ended, last) = self._rises[0], self._rises[-1]
            rate = (last - first) / (ended - began)
            patience_s = min(max(_IDLE_GAPS / rate, _IDLE_S), _LONGEST_WINDOW_S)
        return 0 if self._now - self._changed_at > patience_s else rate


class Tile:
    """Nothing here waits for a writer."""

    def __init__(self, address: str, *, was_named: bool) -> None:
        self.address = address
        self._was_named = was_named
        self._reader: fl.Reader | None = None
        self._stats: Lane | None = None
        self._is_silent = self._is_stalled = False
        self._ending: tuple[State, str] | None = None
        self._epoch: int | None = None  # Of the writer that was last heard.
        self._has_joined = False  # That writer.
        self._seq = 0
        self._read_at = 0.0
        self._drawn_width = 0
        self._pace = Pace()
        self._histories: dict[str, History] = {}

    def hear(self, report: Report) -> None:
        """Take in what a poll found of this lane, and join its writer if it is time."""
        stats = self._stats = report.lanes.get(self.address)
        self._is_silent = stats is None and self.address in report.lanes
        self._is_stalled = any(stall.lane == self.address for stall in report.stalls)
        if stats and stats.epoch != self._epoch:  # How the last writer ended is no news of this.
            if self._epoch is not None:
                self.close()
            self._epoch, self._has_joined, self._ending = stats.epoch, False, None
            self._pace, self._histories = Pace(), {}
        if stats:
            self._pace.add(stats.frames, report.at)
        if stats and stats.is_collector:  # It would refuse, and log, each attempt to join.
            self.close()
            self._ending = None
        elif self._reader is not None:
            # A failure stands until a frame is read, since it may come after joining.
            if self._is_attached() and self._ending and self._ending[0] != "failed":
                self._ending = None
        # Joining before the first frame would end a wait_for_readers() that is meant for another.
        elif self._was_named or (stats and stats.frames and not self._has_joined):
            self._has_joined = True
            self._join()

    def look(self, size: Size | None) -> Sketch | None:
        """The newest frame, if it is news. Without a size, only ends are noticed."""
        if self._reader is None:
            return None
        try:
            with self._reader.read(0) as frame:
                if time.monotonic() - self._read_at > _FORGET_S:
                    self._histories.clear()
                self._seq, self._read_at, self._ending = frame.seq, time.monotonic(), None
                self._drawn_width = size[0] if size else 0
                return sketch(self.address, frame, size, self._histories) if size else None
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
        stats, rate = self._stats, self._pace.rate()
        state: State
        problem = ""
        if self._ending:
            (state, problem), rate = self._ending, None
        elif self._is_silent:
            state, rate = "paused", None
        elif stats and stats.outage is not None:
            state, problem, rate = "down", f"The source is down: {stats.outage}", None
        elif not (stats and stats.frames):
            state, rate = "waiting", None
        elif rate == 0:
            state = "blocked" if self._is_stalled else "idle"
        else:
            state = "live"
        return LaneStatus(self.address, state, problem, rate, stats)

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
        return is_still and self._is_attached() and not self._is_silent

    def _end(self, state: State, problem: str = "") -> None:
        self.close()
        self._ending, self._seq = (state, storable(problem)), 0
