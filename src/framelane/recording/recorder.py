"""Takes a lane's frames to a sink, until the lane ends or a limit is reached."""

import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

from framelane._output import OutputFile
from framelane.errors import EndOfStream, Timeout
from framelane.lane.frame import Frame
from framelane.lane.internal import (
    published_ns_of,
)
from framelane.lane.reader import Reader

_TICK_S = 0.1
_SYNC_GAP_S = 1.0
_FLUSH_GAP_NS = 400_000_000


class Sink(Protocol):
    def add(self, frame: Frame, time_ns: int) -> None:
        """`time_ns` is when it was published, in Unix time. It never goes back."""

    def flush(self) -> None:
        """Write the frames that wait in memory."""

    def finish(self) -> None:
        """End a file that has at least one frame."""


class Recorder:
    def __init__(
        self, file: OutputFile, sink: Sink, *, max_frames: int | None, seconds: float | None
    ) -> None:
        self.frames = self.dropped = 0
        self.is_finished = False
        self._file = file
        self._sink = sink
        self._max_frames = max_frames
        self._seconds = seconds or math.inf
        self._end_ns = math.inf

    def run(self, reader: Reader, on_tick: Callable[[], None]) -> None:
        """Closes `reader`, and finishes the file whatever ends the recording.

        The work has a thread of its own, where no KeyboardInterrupt can tear a record in two.
        """
        self._end_ns = time.monotonic_ns() + self._seconds * 1e9
        with ThreadPoolExecutor(2, "recorder") as pool:
            work = None
            try:
                work = pool.submit(self._record, reader)
                pool.submit(self._sync_during, work)
                while not wait([work], _TICK_S).done:
                    on_tick()
            finally:
                self._end_ns = min(self._end_ns, time.monotonic_ns())
                if work is not None:
                    work.result()

    def _sync_during(self, work: Future[None]) -> None:
        """On another thread, because the lane's writer waits for `work`.

        The file reports a failure, at its next write or its end.
        """
        while not wait([work], _SYNC_GAP_S).done:
            self._file.sync()

    def _record(self, reader: Reader) -> None:
        try:
            with reader, contextlib.suppress(EndOfStream):
                self._take_frames(reader)
        finally:
            if self.frames:
                self._sink.finish()
                self._file.sync()
                self.is_finished = True

    def _take_frames(self, reader: Reader) -> None:
        flushed_ns = time.monotonic_ns()
        to_unix_ns = time.time_ns() - flushed_ns  # Taken once, since the wall clock may be set.
        published_ns = 0
        while self.frames != self._max_frames:
            if (now_ns := time.monotonic_ns()) - flushed_ns > _FLUSH_GAP_NS:
                self._sink.flush()
                flushed_ns = now_ns
            try:
                frame = reader.read(_TICK_S)
            except Timeout:
                if now_ns > self._end_ns:
                    return
                continue
            with frame:
                # The lane's own stamp: timestamp_ns may be on any clock, and the time of reading
                # would show the disk's pauses. From a VM it is an estimate, which may jump.
                published_ns = max(published_ns, min(published_ns_of(frame), time.monotonic_ns()))
                if published_ns > self._end_ns:
                    return
                self._sink.add(frame, published_ns + to_unix_ns)
                self.dropped += frame.dropped
            if self.frames == 0:
                self._sink.flush()
                self._file.keep()
            self.frames += 1
