"""align(): the frames of several lanes, matched by their timestamps.

A thread for each reader takes frames as they come, so no writer waits for the caller's loop body.
Whichever thread brings the last frame that a tuple needs makes that tuple.
"""

import bisect
import contextlib
import copy
import math
import operator
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from framelane import _switch_interval
from framelane._signals import Wakeup, call_locked
from framelane.errors import Closed, EndOfStream, Timeout
from framelane.lane.frame import Frame
from framelane.lane.reader import Reader
from framelane.lane.ready import wait

# What may be buffered for each reader, and as finished tuples.
MAX_FRAMES = 16_384
MAX_BYTES = 512 << 20
# How long, beyond the tolerance, a lane may take to reach the time of a leader frame.
PATIENCE_S = 1.0

_LONGEST_TOLERANCE_WAIT_S = 10.0
_RESTART_NS = 1_000_000_000  # One writer's smaller steps back in time are jitter.
_TICK_S = 0.05
# Beside a loop body in pure Python, the usual 5 ms would fill the queue of a 1 kHz lane.
_SWITCH_INTERVAL_S = 500e-6

_timestamp = operator.attrgetter("timestamp_ns")


def align(
    leader: Reader, *others: Reader, tolerance: float, between: Iterable[Reader] = ()
) -> "Alignment":
    """Iterate, with `for` or `async for`, over a tuple for each frame of `leader`.

    A tuple has that frame, the frame of each of `others` that is nearest by `timestamp_ns`, and for
    each reader in `between` a list of its frames since the last tuple, up to the leader's time.
    A leader frame is skipped if one of `others` has no frame within `tolerance` seconds of it.

    Reading begins at once, in the background. Nothing else may read the readers until the result
    is closed or dropped. It ends with the leader's lane, and raises the errors of any reader.
    """
    if isinstance(between, Reader):  # Iterating over it would read its frames.
        raise TypeError("between takes a list of Readers, such as [reader]")
    between = tuple(between)
    readers = (leader, *others, *between)
    if not all(isinstance(reader, Reader) for reader in readers):
        raise TypeError("align() takes Readers: align(leader, other, between=[third], ...)")
    if len(set(readers)) < len(readers):
        raise ValueError("align() takes each reader once. Open another for the same lane.")
    if any(reader._is_member for reader in readers):
        raise ValueError("align() needs whole lanes, and a member of a share gets only a part")
    if any(reader._is_collector for reader in readers):
        raise ValueError("align() needs one writer's times, and a collector mixes several")
    if isinstance(tolerance, str | bytes) or not hasattr(tolerance, "__float__"):
        raise TypeError("tolerance must be a number of seconds")
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be 0 or more seconds, not {tolerance}")
    return Alignment(_Matcher(leader, others, between, float(tolerance)))


class Alignment:
    """The iterator that `align` returns. It is a context manager."""

    def __init__(self, matcher: "_Matcher") -> None:
        self._matcher = matcher
        weakref.finalize(self, matcher.stop)
        matcher.start()

    @property
    def skipped(self) -> int:
        """How many leader frames had no match."""
        return self._matcher.skipped

    @property
    def overflowed(self) -> int:
        """How many frames of the other readers were dropped from a full buffer."""
        return sum(follower.overflowed for follower in self._matcher.followers)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, ...]:
        woken = Wakeup()
        wake = woken.set
        try:
            while (result := self._matcher.take_or_ask(wake)) is None:
                woken.wait()
            return result
        except EndOfStream:
            raise StopIteration from None
        finally:
            self._matcher.askers.discard(wake)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Any, ...]:
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop was closed under its task.
                loop.call_soon_threadsafe(woken.set)

        await asyncio.sleep(0)  # A backlog must not starve the other tasks.
        try:
            while (result := self._matcher.take_or_ask(wake)) is None:
                await woken.wait()
                woken.clear()
            return result
        except EndOfStream:
            raise StopAsyncIteration from None
        finally:
            self._matcher.askers.discard(wake)  # No lock: a garbage collection may run this.

    def close(self) -> None:
        """Stop reading, and drop what is buffered. The readers stay open."""
        self._matcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class _Lane:
    """One reader, and how its frames are taken."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.ending: Exception | None = None
        stats = reader.stats()
        self.is_latest = stats.mode == "latest"
        self._most_held = stats.max_held - 2  # One for the next read, and one for a busy GPU.
        self._last: tuple[int, int] | None = None

    def read(self) -> Frame:
        """A frame that can be kept for as long as need be."""
        frame = self.reader.read(0)
        core = self.reader._core
        if core.held <= self._most_held and not core.is_capped:  # Or its writer would wait.
            return frame
        with frame:
            return frame._moved_to(frame._held().gpu)

    def restarts_with(self, frame: Frame) -> bool:
        """Whether time begins anew with this frame. It must see every frame."""
        last, self._last = self._last, (frame.epoch, frame.timestamp_ns)
        if last is None:
            return False
        epoch, time_ns = last
        return frame.timestamp_ns <= time_ns - (_RESTART_NS if frame.epoch == epoch else 0)


class _Run(deque[Frame]):
    """Frames in the order of time. Each restart of a lane's timestamps begins another."""

    end_ns: float = -math.inf  # The latest that it has had.


class _Follower(_Lane):
    """A reader other than the leader, with those of its frames that a tuple may still need."""

    def __init__(self, reader: Reader, tolerance_s: float, *, is_between: bool) -> None:
        super().__init__(reader)
        self.is_between = is_between
        self.overflowed = 0
        self._tolerance_ns = round(min(tolerance_s * 1e9, 1 << 64))
        self._tolerance_wait_s = min(tolerance_s, _LONGEST_TOLERANCE_WAIT_S)
        self._runs = deque([_Run()])  # The first goes with the leader's present timestamps.
        self._leftovers: deque[Frame] = deque()  # Of earlier runs, for the next `between` list.
        self._count = self._nbytes = 0
        self._owes_restart = False  # The leader has restarted, and this lane has yet to.
        self._awaited_ns: int | None = None
        self._waited_s = 0.0

    def add(self, frame: Frame) -> None:
        is_new_writer = self._last is None or self._last[0] != frame.epoch
        if self.restarts_with(frame) or (self._owes_restart and is_new_writer):
            self._runs.append(_Run())
            if self._owes_restart:
                self._end_run()
                self._owes_restart = False
        run = self._runs[-1]
        if frame.timestamp_ns < run.end_ns:
            bisect.insort(run, frame, key=_timestamp)
        else:
            run.append(frame)
            run.end_ns = frame.timestamp_ns
        self._count += 1
        self._nbytes += frame.nbytes
        while self._count > MAX_FRAMES or (self._nbytes > MAX_BYTES and self._count > 2):
            self._pop(self._leftovers or next(run for run in self._runs if run))
            self.overflowed += 1
        if self._awaited_ns is not None and self._has_reached(self._awaited_ns):
            self._awaited_ns = None

    def note_waiting(self, seconds: float) -> None:
        # A pause of this process, or a long hold of the GIL, is not the lane's lateness.
        self._waited_s += min(seconds, 2 * _TICK_S)

    def follow_restart(self) -> None:
        """The leader's timestamps have begun anew."""
        if len(self._runs) > 1:
            self._end_run()
        else:
            self._owes_restart = True
        self._awaited_ns = None

    def is_settled(self, time_ns: int, age_s: float) -> bool:
        """Whether to wait no longer for a leader frame that was read `age_s` ago."""
        # A lane that restarted alone is of use again once it has passed where it was.
        while self._runs[0].end_ns < min(time_ns - self._tolerance_ns, self._runs[-1].end_ns):
            self._end_run()
        if self._has_reached(time_ns) or isinstance(self.ending, EndOfStream):
            return True
        if self.ending:
            raise self.ending
        if self._awaited_ns is None:
            self._awaited_ns, self._waited_s = time_ns, 0
        # Patience runs out once. Until the lane catches up, a frame waits only the tolerance.
        is_late = self._waited_s > PATIENCE_S + self._tolerance_wait_s
        return is_late and age_s >= self._tolerance_wait_s

    def nearest(self, time_ns: int) -> Frame | None:
        run = self._runs[0]
        while len(run) > 1 and run[1].timestamp_ns <= time_ns:
            self._pop(run)
        if not run:
            return None
        frame = min(run[0], run[min(1, len(run) - 1)], key=lambda f: abs(f.timestamp_ns - time_ns))
        if abs(frame.timestamp_ns - time_ns) > self._tolerance_ns:
            return None
        # It may be in the next tuple too, even if the caller releases it from this one.
        twin = frame._relocated(frame._held())
        if frame._connection is not None:
            twin._connection = frame._connection
        return twin

    def take_until(self, time_ns: int) -> list[Frame]:
        frames = [self._pop(self._leftovers) for _ in range(len(self._leftovers))]
        run = self._runs[0]
        while run and run[0].timestamp_ns <= time_ns:
            frames.append(self._pop(run))
        return frames

    def clear(self) -> None:
        self._runs, self._leftovers = deque([_Run()]), deque()

    def _has_reached(self, time_ns: int) -> bool:
        return not self._owes_restart and (len(self._runs) > 1 or self._runs[0].end_ns >= time_ns)

    def _end_run(self) -> None:
        run = self._runs.popleft()
        if self.is_between:
            self._leftovers += run
        else:
            while run:
                self._pop(run)

    def _pop(self, frames: deque[Frame]) -> Frame:
        self._count -= 1
        self._nbytes -= frames[0].nbytes
        return frames.popleft()


class _LeaderFrame(NamedTuple):
    frame: Frame
    read_at: float


class _Tuple(NamedTuple):
    items: tuple[Any, ...]
    frames: int
    nbytes: int


class _Matcher:
    """What the threads share. They hold no Alignment, so dropping that stops them."""

    def __init__(
        self, leader: Reader, others: Iterable[Reader], between: Iterable[Reader], tolerance: float
    ) -> None:
        self.followers = [_Follower(reader, tolerance, is_between=False) for reader in others]
        self.followers += [_Follower(reader, tolerance, is_between=True) for reader in between]
        self.skipped = 0
        self.askers: set[Callable[[], None]] = set()
        self._leader = _Lane(leader)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._leader_is_wanted = threading.Condition(self._lock)
        self._unmatched: deque[_LeaderFrame] = deque()
        self._current: Frame | None = None  # The first of them, once the followers know of it.
        self._tuples: deque[_Tuple] = deque()
        self._count = self._nbytes = 0  # Of the frames in both.
        self._leader_read_at = time.monotonic()
        self._ending: Exception | None = None
        self._is_stopped = self._owes_close = False
        self._threads = [
            threading.Thread(target=self._drain, args=(lane,), name="framelane-align", daemon=True)
            for lane in (self._leader, *self.followers)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Takes no lock, since a garbage collection in any thread may call it."""
        self._is_stopped = True

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        # A signal's handler may run within `take_or_ask`, and the threads need the lock to end.
        self._owes_close = self._lock._is_owned()  # type: ignore[attr-defined]
        if self._owes_close:
            return
        call_locked(self._lock, self._discard_all)
        for thread in self._threads:
            thread.join()

    def take_or_ask(self, wake: Callable[[], None]) -> tuple[Any, ...] | None:
        """Returns the next tuple or raises the ending. With None, `wake` has joined `askers`."""
        if os.getpid() != self._pid:
            raise Closed("this alignment belongs to the process that this one forked from")
        try:
            return call_locked(self._lock, self._take_or_ask, wake)
        finally:
            if self._owes_close:
                self.close()

    def _take_or_ask(self, wake: Callable[[], None]) -> tuple[Any, ...] | None:
        self.askers.discard(wake)
        self._leader_is_wanted.notify()
        if self._tuples:
            items, frames, nbytes = self._tuples[0]
            del self._tuples[0]  # Ctrl-C could strike after popleft(), and leave the counts wrong.
            self._count -= frames
            self._nbytes -= nbytes
            return items
        if self._ending:
            # A stored error that is raised would hold the caller's frames in a cycle.
            raise copy.copy(self._ending)
        self.askers.add(wake)
        return None

    def _discard_all(self) -> None:
        self._tuples.clear()
        self._end(Closed("this alignment is closed"))

    def _drain(self, lane: _Lane) -> None:
        _switch_interval.limit(lane, _SWITCH_INTERVAL_S)
        try:
            while not self._is_stopped and not lane.ending:
                self._take_frame(lane)
        except Exception as error:
            with self._lock:
                self._end(error.with_traceback(None))
        finally:
            _switch_interval.lift_limit(lane)

    def _take_frame(self, lane: _Lane) -> None:
        if lane is self._leader and not self._wait_until_leader_is_wanted():
            return
        began, frame, ending = time.monotonic(), None, None
        try:
            # Once stopped it must take nothing, as a read that was already waiting would.
            if wait([lane.reader], _TICK_S) and not self._is_stopped:
                frame = lane.read()
        except Timeout:
            pass
        except Exception as error:
            ending = error.with_traceback(None)
        with self._lock:
            if self._is_stopped:
                return
            now, lane.ending = time.monotonic(), ending
            if isinstance(lane, _Follower):
                lane.note_waiting(now - began)
                if frame is not None:
                    lane.add(frame)
            elif frame is not None:
                self._unmatched.append(_LeaderFrame(frame, now))
                self._leader_read_at = now
                self._count += 1
                self._nbytes += frame.nbytes
            elif not self._unmatched and began - self._leader_read_at > PATIENCE_S:
                self._raise_any_failure()  # No leader frame will come upon it.
            self._match(now)

    def _wait_until_leader_is_wanted(self) -> bool:
        def is_wanted() -> bool:
            if self._leader.is_latest:  # Reading ahead would make its frames stale.
                return bool(self.askers) and self._count == 0
            return self._count < MAX_FRAMES and self._nbytes < MAX_BYTES

        with self._lock:
            return self._leader_is_wanted.wait_for(is_wanted, _TICK_S)

    def _raise_any_failure(self) -> None:
        for follower in self.followers:
            if follower.ending and not isinstance(follower.ending, EndOfStream):
                raise follower.ending

    def _match(self, now: float) -> None:
        while self._unmatched:
            frame, read_at = self._unmatched[0]
            if frame is not self._current:
                self._current = frame
                if self._leader.restarts_with(frame):
                    for follower in self.followers:
                        follower.follow_restart()
            # Each is asked, so that the patience for them runs at the same time.
            answers = [one.is_settled(frame.timestamp_ns, now - read_at) for one in self.followers]
            if not all(answers):
                return
            self._unmatched.popleft()
            self._current = None
            self._count -= 1
            self._nbytes -= frame.nbytes
            self._make_tuple(frame)
        if self._leader.ending:
            self._end(self._leader.ending)

    def _make_tuple(self, leading: Frame) -> None:
        time_ns = leading.timestamp_ns
        nearest = [one.nearest(time_ns) for one in self.followers if not one.is_between]
        frames = [leading, *(frame for frame in nearest if frame is not None)]
        if len(frames) <= len(nearest):
            self.skipped += 1
            self._leader_is_wanted.notify()
            return
        lists = [one.take_until(time_ns) for one in self.followers if one.is_between]
        items = (*frames, *lists)
        frames += (frame for listed in lists for frame in listed)
        made = _Tuple(items, len(frames), sum(frame.nbytes for frame in frames))
        self._tuples.append(made)
        self._count += made.frames
        self._nbytes += made.nbytes
        self._wake_askers()

    def _end(self, ending: Exception) -> None:
        self._ending = self._ending or ending
        self._is_stopped = True
        self._unmatched.clear()
        self._current = None
        for follower in self.followers:
            follower.clear()
        self._wake_askers()

    def _wake_askers(self) -> None:
        for wake in self.askers.copy():
            wake()
