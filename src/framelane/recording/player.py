"""Publishes the frames of many lanes in their order, with the gaps that they had.

One thread publishes. Others read the file and fill large drafts ahead of it, so that a camera's
frame does not make the frames of other lanes late.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from framelane import _switch_interval
from framelane.lane.frame import Draft
from framelane.lane.internal import loan_like
from framelane.lane.writer import Writer
from framelane.recording.format import RecordedFrame
from framelane.recording.recording import Recording, fill

_LONE_FRAME_GAP_NS = 40_000_000
_AHEAD_FRAMES, _AHEAD_BYTES = 256, 32 << 20
_LARGE_BYTES = 256 << 10
_SWITCH_INTERVAL_S = 0.0002  # For which reading ahead may keep a frame waiting for the GIL.
_MAX_FILLERS = _AHEAD_FRAMES  # Each may wait for a reader. Threads start only as they are needed.

Timeline = Iterator[tuple[float, RecordedFrame]]


def timeline(recording: Recording, *, loop: bool) -> Timeline:
    """Each frame, and when it is due in seconds. A loop starts again after the mean gap."""
    start_ns = 0
    while True:
        elapsed_ns, gaps, first_ns = 0, -1, None
        for frame in recording.recorded_frames():
            first_ns = frame.time_ns if first_ns is None else first_ns
            elapsed_ns, gaps = max(frame.time_ns - first_ns, elapsed_ns), gaps + 1
            yield (start_ns + elapsed_ns) / 1e9, frame
        if not loop or first_ns is None:
            return
        start_ns += elapsed_ns + (elapsed_ns // gaps if gaps else _LONE_FRAME_GAP_NS)


@dataclass(slots=True)
class _Entry:
    seconds: float
    frame: RecordedFrame
    draft: Future[Draft] | None = None


class Player:
    """Close the writers before leaving its block, since a loan may be waiting for their readers."""

    def __init__(self, frames: Timeline, writers: Mapping[str, Writer]) -> None:
        self._frames, self._writers = frames, writers
        self._pool = ThreadPoolExecutor(_MAX_FILLERS, "player")
        self._reading = ThreadPoolExecutor(1, "player")
        self._changed = threading.Condition()  # For all that follows.
        self._ahead: collections.deque[_Entry] = collections.deque()
        self._by_lane: dict[str, collections.deque[_Entry]] = collections.defaultdict(
            collections.deque
        )
        self._ahead_bytes = 0
        self._is_over = False

    def __enter__(self) -> "Player":
        _switch_interval.limit(self, _SWITCH_INTERVAL_S)
        return self

    def __exit__(self, *_: object) -> None:
        _switch_interval.lift_limit(self)
        self._end()
        self._reading.shutdown()
        self._pool.shutdown(cancel_futures=True)

    def run(self, before_publishing: Callable[[float, RecordedFrame, Draft], None]) -> None:
        """`before_publishing` gets each filled draft in turn, and returns once it is due."""
        reading = self._reading.submit(self._read_ahead)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ahead or self._is_over)
                if not self._ahead:
                    return reading.result()
                entry = self._ahead[0]
            with entry.draft.result() if entry.draft else self._draft_of(entry.frame) as draft:
                before_publishing(entry.seconds, entry.frame, draft)
            with self._changed:
                self._ahead.popleft()
                self._ahead_bytes -= entry.frame.contents.layout.nbytes
                (same_lane := self._by_lane[entry.frame.lane]).popleft()
                if same_lane:
                    self._prepare(same_lane[0])
                self._changed.notify()
            del entry, draft  # Or its slot would stay taken.

    def _read_ahead(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._end)
            for seconds, frame in self._frames:
                with self._changed:
                    if self._is_over:
                        return
                    self._ahead.append(entry := _Entry(seconds, frame))
                    self._ahead_bytes += frame.contents.layout.nbytes
                    self._by_lane[frame.lane].append(entry)
                    if len(self._by_lane[frame.lane]) == 1:
                        self._prepare(entry)
                    del entry
                    self._changed.notify()
                    self._changed.wait_for(self._has_room)

    def _has_room(self) -> bool:
        is_full = len(self._ahead) >= _AHEAD_FRAMES or self._ahead_bytes >= _AHEAD_BYTES
        return self._is_over or not is_full

    def _end(self) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify_all()

    def _prepare(self, entry: _Entry) -> None:
        """It is the next of its lane."""
        if entry.frame.contents.layout.nbytes >= _LARGE_BYTES and len(self._writers) > 1:
            entry.draft = self._pool.submit(self._draft_of, entry.frame)

    def _draft_of(self, frame: RecordedFrame) -> Draft:
        draft = loan_like(frame.contents.layout, self._writers[frame.lane])
        fill(draft, frame.contents)
        return draft
