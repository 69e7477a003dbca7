"""The files of a recording: one, or a segment for each stretch of time, of which old ones go."""

import contextlib
import datetime
import fcntl
import hashlib
import math
import os
import stat
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol, Self

import msgspec

from framelane._output import OutputFile
from framelane.lane.frame import Frame
from framelane.recording import RecordingError

_MAX_PIECES = os.sysconf("SC_IOV_MAX")
_PROOF_BYTES = 1 << 16


class Track(Protocol):
    def add(self, frame: Frame, time_ns: int) -> None:
        """`time_ns` is when it was published, in Unix time. It never goes back."""

    def flush(self, *, wait: bool = False) -> None:
        """Write the frames that wait in memory. Without `wait`, another lane's thread may do it."""


class Sink(Protocol):
    def track(self, lane: str) -> Track: ...

    def finish(self) -> None:
        """End a file that has at least one frame."""


class _GatheringFile(OutputFile):
    """Hands all the pieces of a write to the kernel at once, from where they lie."""

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def sync(self) -> None:
        """A lane waits while a file gets its name. That needs a sync only to protect an old one."""
        if self._is_kept or self._overwrite:
            super().sync()

    def write(self, *pieces: bytes | bytearray | memoryview) -> None:
        if self._failure is not None:
            raise self._failure
        rest = [memoryview(piece) for piece in reversed(pieces) if piece]
        with self.naming_failures():
            self._file = self._file or self._open()
            while rest:
                written = os.writev(self._file.fileno(), rest[: -_MAX_PIECES - 1 : -1])
                self.size += written
                while rest and written >= len(rest[-1]):
                    written -= len(rest.pop())
                if written:
                    rest[-1] = rest[-1][written:]


class Segment:
    def __init__(self, file: _GatheringFile, sink: Sink) -> None:
        self.file, self.sink = file, sink
        self.is_kept = False
        self.first_frame = threading.Lock()  # Taken for good by the lane that has it.


class Archive:
    """Segment `index` has the frames published from `index` times `segment_s` after the start.

    Without `segment_s`, there is only the one at `path`.
    """

    def __init__(
        self,
        path: Path,
        sink_for: Callable[[OutputFile], Sink],
        *,
        overwrite: bool = False,
        segment_s: float | None = None,
        keep_s: float | None = None,
    ) -> None:
        self.finished = 0  # Files.
        self._has_failed = False
        self._path, self._sink_for, self._overwrite = path, sink_for, overwrite
        self._segment_ns = None if segment_s is None else round(segment_s * 1e9)
        self._start_ns = time.monotonic_ns()
        self.to_unix_ns = time.time_ns() - self._start_ns  # Taken once, since the clock may be set.
        self._open: dict[int, Segment] = {}
        self._lock = threading.Lock()
        self._closed_bytes = 0
        self.segment(0)  # A writer that waits for a reader must not start in vain.
        self._expiry = None if keep_s is None else _Expiry(path, keep_s)
        self._reached = 0.0  # The index that the lanes have all come to.
        self._remove_old()  # The last run may have ended on a full disk.

    @property
    def size(self) -> int:
        return self._closed_bytes + sum(each.file.size for each in self._segments())

    @property
    def has_failed(self) -> bool:
        return self._has_failed or any(each.file.has_failed for each in self._segments())

    def index_at(self, monotonic_ns: int) -> int:
        return (monotonic_ns - self._start_ns) // self._segment_ns if self._segment_ns else 0

    def end_of(self, index: int) -> float:
        return self._start_ns + (index + 1) * self._segment_ns if self._segment_ns else math.inf

    def segment(self, index: int) -> Segment:
        with self._lock, self._noting_failure():
            if index not in self._open:
                file = _GatheringFile(self._path_of(index), overwrite=self._overwrite)
                self._open[index] = Segment(file, self._sink_for(file))
            return self._open[index]

    def keep(self, segment: Segment) -> None:
        """Give it its name, now that it has a frame."""
        with self._noting_failure():
            segment.file.keep()
            segment.is_kept = True
            if self._expiry:
                self._expiry.claim(segment.file.path, size=None)

    def sync(self) -> None:
        for segment in self._segments():
            segment.file.sync()

    def finish_before(self, index: float) -> None:
        """No lane writes to those any more. All are tried, and a failure is raised after that."""
        with self._lock:
            due = sorted((each for each in self._open if each < index), reverse=True)
        with self._noting_failure(), contextlib.ExitStack() as stack:
            for each in due:
                stack.callback(self._finish, each)
            if not due and self._reached < index < math.inf:
                self._remove_old()  # Segments also age while no frame comes.
            self._reached = index

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.finish_before(math.inf)
        finally:
            if self._expiry:
                self._expiry.close()

    def _finish(self, index: int) -> None:
        with self._lock:
            segment = self._open.pop(index)
        with segment.file as file:
            if not segment.is_kept:
                return
            try:
                segment.sink.finish()
                file.sync()
            finally:
                self._closed_bytes += file.size
        self.finished += 1
        if self._expiry:
            self._expiry.claim(file.path, file.size)
        self._remove_old(file.path.name)

    def _remove_old(self, *spared: str) -> None:
        if self._expiry:
            self._expiry.remove_old({*spared, *(each.file.path.name for each in self._segments())})

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._has_failed = True
            raise

    def _segments(self) -> list[Segment]:
        with self._lock:
            return list(self._open.values())

    def _path_of(self, index: int) -> Path:
        if self._segment_ns is None:
            return self._path
        unix_ns = self._start_ns + index * self._segment_ns + self.to_unix_ns
        begin = datetime.datetime.fromtimestamp(unix_ns // 10**9, datetime.UTC)
        stamp = f"{begin:%Y%m%dT%H%M%S}.{unix_ns // 10**6 % 1000:03}Z"
        return self._path.with_stem(f"{self._path.stem}-{stamp}")


class LaneOutput:
    """One lane's way through the segments, from `index` on. Times are on the monotonic clock."""

    def __init__(self, archive: Archive, lane: str, index: int) -> None:
        self.index = index  # It writes no more to earlier segments.
        self._archive, self._lane = archive, lane
        self._track: Track | None = None
        self._end_ns = archive.end_of(index)

    def add(self, frame: Frame, published_ns: int) -> None:
        if published_ns >= self._end_ns:
            self.move_to(published_ns)
        if self._track is not None:
            self._track.add(frame, published_ns + self._archive.to_unix_ns)
            return
        segment = self._archive.segment(self.index)
        self._track = segment.sink.track(self._lane)
        self._track.add(frame, published_ns + self._archive.to_unix_ns)
        if segment.first_frame.acquire(blocking=False):
            self._track.flush(wait=True)
            self._archive.keep(segment)

    def move_to(self, time_ns: int) -> None:
        if (due := self._archive.index_at(time_ns)) > self.index:
            self.close()
            self.index, self._end_ns = due, self._archive.end_of(due)

    def flush(self) -> None:
        if self._track is not None:
            self._track.flush()

    def close(self) -> None:
        track, self._track = self._track, None
        if track is not None:
            track.flush(wait=True)


class _Claim(msgspec.Struct):
    length: int
    sha256: str  # Of the file's first `length` bytes.
    size: int | None  # None until it is finished.


class _Expiry:
    """Removes old segments. A hidden folder beside them has a claim on each, under its name.

    A file goes only if it still matches its claim, so never one that somebody else put there.
    """

    def __init__(self, path: Path, keep_s: float) -> None:
        self._path, self._keep_s = path, keep_s
        self._claims = path.with_name(f".{path.name}.segments")
        self._names = f"{path.stem}-", f"Z{path.suffix}"
        self._renewing = threading.Lock()
        self._folder = self._take_folder()

    def close(self) -> None:
        os.close(self._folder)

    def claim(self, path: Path, size: int | None) -> None:
        with self._renewing:
            if not self._claims.exists():  # A clean-up job took it, and so the older segments stay.
                old, self._folder = self._folder, self._take_folder()
                os.close(old)
        try:
            start = _start_of(path, _PROOF_BYTES)
            claim = _Claim(len(start), hashlib.sha256(start).hexdigest(), size)
            spare = self._claims / f".{path.name}"
            spare.write_bytes(msgspec.json.encode(claim))
            spare.replace(self._claims / path.name)
        except FileNotFoundError:
            pass  # Somebody has moved it away, to keep it.
        except OSError as error:
            raise RecordingError(f'cannot write to "{self._claims}": {error.strerror}') from None

    def remove_old(self, in_use: set[str]) -> None:
        """It looks at all, since one may have been touched, or the clock may have been set."""
        prefix, suffix = self._names
        try:
            for name in os.listdir(self._claims):
                if name in in_use or not (name.startswith(prefix) and name.endswith(suffix)):
                    continue
                with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
                    status = (path := self._claims.parent / name).lstat()
                    if time.time() - status.st_mtime < self._keep_s:
                        continue
                    if stat.S_ISREG(status.st_mode) and self._is_ours(path, status.st_size):
                        path.unlink()
                (self._claims / name).unlink()
        except FileNotFoundError:
            pass  # The next claim makes the folder again.
        except OSError as error:
            raise RecordingError(f'cannot remove "{error.filename}": {error.strerror}') from None

    def _take_folder(self) -> int:
        try:
            self._claims.mkdir(mode=0o700, exist_ok=True)
            folder = os.open(self._claims, os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            raise RecordingError(f'cannot write "{self._claims}": {error.strerror}') from None
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(folder)
            message = f'another framelane record keeps the archive "{self._path}"'
            raise RecordingError(message) from None
        return folder

    def _is_ours(self, path: Path, size: int) -> bool:
        claim = msgspec.json.decode((self._claims / path.name).read_bytes(), type=_Claim)
        if claim.size not in (None, size) or not 0 < claim.length <= _PROOF_BYTES:
            return False
        return hashlib.sha256(_start_of(path, claim.length)).hexdigest() == claim.sha256


def _start_of(path: Path, length: int) -> bytes:
    with path.open("rb") as file:
        return file.read(length)
