"""Takes the frames of many lanes to an archive, until the lanes end or a limit is reached.

Each lane has a thread, so that none waits while another's frame is encoded, and so that no
KeyboardInterrupt can tear a record in two.
"""

import contextlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from framelane.errors import EndOfStream, Error, Timeout
from framelane.lane.address import Address, parse_address
from framelane.lane.discovery import Inquirer
from framelane.lane.internal import published_ns_of
from framelane.lane.patterns import matching
from framelane.lane.reader import Reader
from framelane.lane.stats import WriterStats
from framelane.recording.archive import Archive, LaneOutput

_TICK_S = 0.1
_SEARCH_GAP_S = 0.01
_SYNC_GAP_S = 1.0
_SYNC_BYTES = 16 << 20  # So that the disk does not idle while much waits for it.
_FLUSH_GAP_NS = 400_000_000
_DROP_DEPTH = 32
_MAX_AWAITED = 64  # Of the lanes that patterns found. Each takes a thread and descriptors.


@dataclass
class Tally:
    frames: int = 0
    dropped: int = 0


class Recorder:
    """`say` hears of each lane that fails while the recording goes on."""

    def __init__(
        self,
        archive: Archive,
        *,
        max_frames: int | None = None,
        seconds: float | None = None,
        reconnect: bool = False,
        drop: bool = False,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.tallies: dict[str, Tally] = {}
        self._archive, self._say = archive, say
        self._max_frames, self._seconds = max_frames or math.inf, seconds or math.inf
        self._reconnect, self._drop = reconnect, drop
        self._numbers = itertools.count(1)  # Of the frames of all lanes.
        self._end_ns = math.inf
        self._has_patterns = False
        self._failure: BaseException | None = None
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        # The lanes being read, by their sockets, with the oldest segment that each may write to.
        self._positions: dict[str, int] = {}
        self._named: list[Reader] = []
        self._awaited: dict[str, None] = {}  # Those of patterns with no writer, the oldest first.

    def join(self, lane: str) -> None:
        """As a waiting reader, which gets the first frame of a writer that opens later."""
        address = parse_address(lane)
        if all(parse_address(reader.address).path != address.path for reader in self._named):
            self._named.append(self._reader_of(address))

    def run(self, patterns: Sequence[str] = (), on_tick: Callable[[], None] = lambda: None) -> None:
        """Finishes the files whatever ends the recording, and then raises the first failure."""
        self._has_patterns = bool(patterns)
        with ThreadPoolExecutor(2, "recorder") as pool:
            work = None
            try:
                work = pool.submit(self._record_all, patterns, pool)
                while not wait([work], _TICK_S).done:
                    on_tick()
            finally:
                self._stop_at(time.monotonic_ns())
                if work is not None:
                    work.result()

    def _record_all(self, patterns: Sequence[str], pool: ThreadPoolExecutor) -> None:
        lanes_over = threading.Event()
        housekeeping = pool.submit(self._keep_house, lanes_over)
        with self._ending_all_on_failure():
            for reader in self._named:
                self._start(reader)
            if patterns:
                self._search(patterns)
        for thread in self._threads:
            thread.join()
        lanes_over.set()
        housekeeping.result()
        self._archive.finish_before(math.inf)
        if self._failure is not None:
            raise self._failure

    def _reader_of(self, address: Address) -> Reader:
        return Reader(
            address,
            mode="recent" if self._drop else "fifo",
            depth=_DROP_DEPTH if self._drop else 5,
            device="cpu",
            wait=False,
            reconnect=self._reconnect,
            name="framelane record",
        )

    def _start(self, reader: Reader) -> None:
        path = os.fspath(parse_address(reader.address))
        with self._lock:
            self._positions[path] = self._archive.index_at(time.monotonic_ns())
        thread = threading.Thread(target=self._record, args=[reader, path], name="recorder")
        self._threads = [*(each for each in self._threads if each.is_alive()), thread]
        thread.start()

    def _stop_at(self, end_ns: float) -> None:
        with self._lock:
            self._end_ns = min(self._end_ns, end_ns)

    @contextlib.contextmanager
    def _ending_all_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._failure = error
            self._stop_at(0)

    def _search(self, patterns: Sequence[str]) -> None:
        """Joins the lanes that match. It asks first, since a server would log a stray reader."""
        settled: dict[Address, tuple[int, int] | None] = {}  # Sockets that need no second look.
        with Inquirer() as inquirer:
            while time.monotonic_ns() < self._end_ns:
                sockets = {address: _identity(address) for address in _addresses(patterns)}
                settled = {a: socket for a, socket in settled.items() if sockets.get(a) == socket}
                new = (
                    a for a in sockets if a not in settled and os.fspath(a) not in self._positions
                )
                for answer in inquirer.ask(new):
                    if answer.is_silent:
                        continue
                    address, stats = answer.address, answer.decode(WriterStats)
                    settled[address] = sockets[address]
                    if answer.fault is not None:
                        self._say(f"Warning: {address} is not recorded: {answer.fault}")
                    elif stats is not None and not stats.is_collector:
                        try:
                            self._start(self._reader_of(address))
                        except Error as error:
                            self._note_failure(error)
                time.sleep(_SEARCH_GAP_S)

    def _keep_house(self, lanes_over: threading.Event) -> None:
        """What waits for the disk, and so must not be on a thread that a writer waits for."""
        synced, synced_bytes = time.monotonic(), 0
        with self._ending_all_on_failure():
            while not lanes_over.wait(_TICK_S):
                with self._lock:
                    now = self._archive.index_at(time.monotonic_ns())
                    oldest = min(self._positions.values(), default=now)
                self._archive.finish_before(oldest)
                size = self._archive.size
                if time.monotonic() - synced >= _SYNC_GAP_S or size - synced_bytes >= _SYNC_BYTES:
                    synced, synced_bytes = time.monotonic(), size
                    self._archive.sync()

    def _record(self, reader: Reader, path: str) -> None:
        with self._ending_all_on_failure():
            try:
                output = LaneOutput(self._archive, reader.address, self._positions[path])
                with contextlib.closing(output), reader, contextlib.suppress(EndOfStream):
                    self._take_frames(reader, output, path)
            except Error as error:
                if self._archive.has_failed:
                    raise
                self._note_failure(error)
        with self._lock:
            del self._positions[path]
            self._awaited.pop(path, None)

    def _gives_up(self, reader: Reader, path: str) -> bool:
        """Names such as "job.<pid>" never return. If one does, the search finds it again."""
        if reader in self._named:
            return False
        is_attached = reader.stats().attached
        with self._lock:
            if is_attached:
                self._awaited.pop(path, None)
                return False
            self._awaited.setdefault(path)
            return path in list(self._awaited)[:-_MAX_AWAITED]

    def _note_failure(self, error: Error) -> None:
        if self._has_patterns or len(self._named) > 1:
            self._say(f"Warning: {error}")
        self._failure = self._failure or error

    def _take_frames(self, reader: Reader, output: LaneOutput, path: str) -> None:
        tally = self.tallies.setdefault(reader.address, Tally())
        flushed_ns, published_ns, has_joined = 0, 0, False
        while True:
            self._positions[path] = output.index
            if (now_ns := time.monotonic_ns()) - flushed_ns > _FLUSH_GAP_NS:
                output.flush()
                flushed_ns = now_ns
            try:
                frame = reader.read(_TICK_S)
            except Timeout:
                frame = None
            if not has_joined and (frame is not None or reader.stats().attached):
                has_joined = True
                self._stop_at(time.monotonic_ns() + self._seconds * 1e9)
            if frame is None:
                if now_ns > self._end_ns or self._gives_up(reader, path):
                    return
                output.move_to(now_ns)
                continue
            if path in self._awaited:
                with self._lock:
                    del self._awaited[path]
            with frame:
                tally.dropped += frame.dropped
                # The lane's own stamp: timestamp_ns may be on any clock, and the time of reading
                # would show the disk's pauses. From a VM it is an estimate, which may jump.
                if (stamp_ns := published_ns_of(frame)) > now_ns:
                    stamp_ns = min(stamp_ns, time.monotonic_ns())
                if stamp_ns > published_ns:
                    published_ns = stamp_ns
                if published_ns > self._end_ns:
                    return
                if (number := next(self._numbers)) <= self._max_frames:
                    output.add(frame, published_ns)
                    tally.frames += 1
            if number >= self._max_frames:
                self._stop_at(time.monotonic_ns())
                return


def _addresses(patterns: Sequence[str]) -> Iterator[Address]:
    for name in matching(patterns):
        with contextlib.suppress(ValueError):  # Another program's file.
            yield parse_address(name)


def _identity(address: Address) -> tuple[int, int] | None:
    try:
        status = os.stat(address)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns
