"""What the demo's writer and readers do with the lane."""

import contextlib
import itertools
import os
import statistics
import time
import zlib
from typing import Any, Literal

import framelane as fl
from framelane.cli.demo.records import Job, ReaderReport, WriterReport
from framelane.sources.julia import render_julia
from framelane.sources.video import read_video

_JULIA_SHAPE = (720, 1280, 3)
_JULIA_RATE = 30
_START_TIMEOUT_S = 60
_CHECKERS = {"FIFO reader", "latest reader"}


class _Checksums:
    """Takes CRC-32s on the host, and counts what it had to download from a GPU for that."""

    def __init__(self) -> None:
        self.bytes_downloaded = 0

    def of(self, array: Any) -> int:
        if isinstance(array, fl.View):
            array = array.copy()
            self.bytes_downloaded += array.nbytes
        return zlib.crc32(array)


class _Pace:
    """Plays a source in real time for `seconds`, however slow the source is."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._started: float | None = None

    def elapsed(self) -> float:
        """Counted from the first call, so that compiling a kernel is no part of the run."""
        if self._started is None:
            self._started = time.monotonic()
        return time.monotonic() - self._started

    def wait_for(self, moment: float) -> bool:
        """Sleep until `moment`, and return whether the run goes on. The first frame always does."""
        if moment == 0:
            return True
        time.sleep(max(min(moment, self._seconds) - self.elapsed(), 0))
        return self.elapsed() < self._seconds


def write_frames(job: Job) -> WriterReport:
    checksums, pace = _Checksums(), _Pace(job.seconds)
    with fl.Writer(job.address, device=job.device) as writer:
        _await_checkers(writer)
        if job.video is None:
            shape = _play_julia(writer, pace, checksums)
        else:
            shape = _play_video(writer, pace, checksums, os.fsdecode(job.video))
        stats = writer.stats()
        return WriterReport(
            device=stats.device,
            frames=stats.frames,
            seconds=pace.elapsed(),
            shape=shape,
            bytes_published=stats.bytes_published,
            bytes_copied=stats.bytes_copied,
            bytes_downloaded=checksums.bytes_downloaded,
        )


def _await_checkers(writer: fl.Writer) -> None:
    """By name, since wait_for_readers() would count a viewer too."""
    deadline = time.monotonic() + _START_TIMEOUT_S
    while missing := _CHECKERS - {reader.name for reader in writer.stats().readers}:
        if time.monotonic() > deadline:
            raise fl.Timeout(f"the {min(missing)} did not start within {_START_TIMEOUT_S} s")
        time.sleep(0.01)


def _play_julia(writer: fl.Writer, pace: _Pace, checksums: _Checksums) -> tuple[int, ...]:
    moments = (index / _JULIA_RATE for index in itertools.count())
    for moment in itertools.takewhile(pace.wait_for, moments):
        with writer.loan(_JULIA_SHAPE, "uint8") as draft:
            render_julia(draft.array, moment)
            draft.meta = {"crc32": checksums.of(draft.array)}
    return _JULIA_SHAPE


def _play_video(
    writer: fl.Writer, pace: _Pace, checksums: _Checksums, path: str
) -> tuple[int, ...]:
    shape: tuple[int, ...] = ()
    for pixels, moment in read_video(path, loop=True):
        if not pace.wait_for(moment):
            break
        writer.write(pixels, meta={"crc32": checksums.of(pixels)})
        shape = pixels.shape
    return shape


def check_frames(job: Job, mode: Literal["fifo", "latest"], hold_s: float = 0) -> ReaderReport:
    """Each frame is checked after `hold_s`, so that one overwritten while held would show."""
    checksums, latencies_ns, corrupt = _Checksums(), [], 0
    with fl.Reader(
        job.address, mode=mode, name=job.role, connect_timeout=_START_TIMEOUT_S
    ) as reader:
        # Why the writer died is for the writer, or its exit status, to tell.
        with contextlib.suppress(fl.PeerDied):
            for frame in reader:
                with frame:
                    latencies_ns.append(time.monotonic_ns() - frame.timestamp_ns)
                    time.sleep(hold_s)
                    corrupt += checksums.of(frame.array) != frame.meta["crc32"]
        return ReaderReport(
            frames=len(latencies_ns),
            dropped=reader.stats().dropped,
            corrupt=corrupt,
            median_latency_ns=statistics.median(latencies_ns) if latencies_ns else None,
            bytes_downloaded=checksums.bytes_downloaded,
        )
