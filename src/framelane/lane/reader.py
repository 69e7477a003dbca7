"""Reader: the receiving end of a lane. read() is in native/python/reader.cpp."""

import contextlib
import functools
import math
import operator
import os
import select
import sys
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

from framelane import _native
from framelane.errors import DeviceError, EndOfStream, Error, LimitExceeded, ProtocolError, Timeout
from framelane.lane.frame import Frame
from framelane.lane.garbage import collect_until
from framelane.lane.kinds import subscribe
from framelane.lane.stats import ReaderStats
from framelane.lane.tie import Tie
from framelane.lane.waiting import armed, check_timeout, keep_trying, watchable
from framelane.link.address import MAX_NAME_LENGTH, check_label, is_printable
from framelane.link.messages import Join
from framelane.link.vm.address import parse_lane_address
from framelane.memory.cuda.driver import explain_fault
from framelane.memory.cuda.errors import IN_PLACE_WRITE, RESTART_ADVICE
from framelane.memory.device import resolve_device
from framelane.memory.layout import Layout, decode_layout


class Reader(_native.ReaderBase):
    """Reads the lane at `address`. Iterating over it yields frames until the writer closes.

    Args:
        mode: "fifo" gets every frame from now on, and the writer waits while `depth` are unread.
            "latest" gets the newest unseen frame, beginning with the one already published, and
            never delays the writer.
        max_held: how many frames may be held at once. A loop variable keeps the previous frame
            during the next read, so it is at least 2.
        device: where frames are wanted. Those from elsewhere are copied there.
        wait: whether to return only once attached, within `connect_timeout` seconds. Otherwise the
            reader attaches in the background, whenever a writer appears.
        reconnect: whether to wait for the next writer when one closes or dies.
        spin_us: how long to poll before sleeping. None adapts, and 0 never polls.
        latency_us: this reader's display delay, which `writer.stats()` reports.
        name: what statistics and errors call this reader. By default, the program's name.
        copy: whether an "ivshmem:" lane gives verified copies. Otherwise it gives views, to be
            checked with `frame.valid()` after use. Socket lanes never need to copy.

    Raises:
        Timeout: no writer appeared in time.
        AccessDenied: the writer or the lane folder belongs to another user.
        DeviceError: the lane or `device` is on a GPU that this process cannot use.
    """

    def __init__(
        self,
        address: str | os.PathLike[str],
        *,
        mode: Literal["fifo", "latest"] = "fifo",
        depth: int = 5,
        max_held: int = 8,
        device: str | None = None,
        wait: bool = True,
        connect_timeout: float | None = 60,
        reconnect: bool = False,
        spin_us: float | None = None,
        latency_us: int = 0,
        name: str | None = None,
        copy: bool = True,
    ) -> None:
        self._address = parse_lane_address(address)
        if mode not in ("fifo", "latest"):
            raise ValueError(f'mode is "fifo" or "latest", not {mode!r}')
        join = Join(
            name=_program_name() if name is None else check_label(name, "a reader's name"),
            pid=os.getpid(),
            mode=mode,
            depth=_within("depth", operator.index(depth), 1, _native.MAX_DEPTH),
            max_held=_within("max_held", operator.index(max_held), 2, _native.MAX_HELD),
            latency_us=_within("latency_us", latency_us, 0, 10**12),
        )
        spin_ns = -1 if spin_us is None else _within("spin_us", spin_us, 0, math.inf, scale=1000)
        seconds = check_timeout(connect_timeout, "connect_timeout")
        self._moves = device is not None
        self._target = None if device is None else resolve_device(device)

        lane = self._lane = subscribe(self._address, join, spin_ns, reconnect=reconnect, copy=copy)
        weakref.finalize(self, lane.close_unattended).atexit = False
        try:
            self._bind(lane.inbox, Frame)
            lane.open()
            if wait:
                lane.await_peer(seconds, "join lane", "writer")
                for connection in list(lane.connections):
                    connection.prepare(self._moves, self._target)
        except BaseException:
            self.close()
            raise

    async def aread(self, timeout: float | None = None, *, stream: Any = None) -> Frame:
        """Like `read`, but it awaits the frame. When cancelled, it has consumed none."""
        return await keep_trying(
            self._lane.inbox, lambda: self.read(0, stream=stream), timeout, self._timed_out
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Frame:
        try:
            return await self.aread()
        except EndOfStream:
            raise StopAsyncIteration from None

    def stats(self) -> ReaderStats:
        """What this reader has received, skipped and still holds, over all its writers."""
        return self._lane.stats()

    def close(self) -> None:
        """Leave the lane. Frames that were read, and their views, stay true."""
        self._lane.close()
        explain_fault()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        join, state = self._lane.join, ", ended" if self._lane.ending else ""
        return f'<Reader "{join.name}" of lane {self._address}, {join.mode}{state}>'

    def __reduce__(self) -> str:
        raise TypeError("a Reader cannot be pickled. Pass its address, and open it over there.")

    # The native read() calls these off its fast path.

    def _map_block(self, connection: Tie, block_id: int) -> None:
        if self._lane.has_block(connection, block_id):
            connection.prepare(self._moves, self._target)
            try:
                connection.map_block(block_id)
            except ProtocolError as error:
                raise self._reject(str(error)) from None
        elif connection.hung_up:  # It will never come.
            self._drained(connection)

    def _decode_layout(self, encoded: bytes) -> Layout:
        try:
            return decode_layout(encoded)
        except ValueError as error:
            raise self._reject(f"a frame has a malformed layout: {str(error)[:200]!r}") from None

    def _move(self, frame: Frame, connection: Tie) -> Frame:
        return connection.deliver(frame, self._target)

    def _fetch(self, stream: Any) -> Frame | None:
        frame = self._lane.fetch()
        self._lane.raise_if_ended()
        if frame is not None and self._target is not None:
            frame = frame._moved_to(self._target)
        if frame is not None and stream is not None:
            frame._use_on(stream)
        return frame

    def _drained(self, connection: Tie | None) -> None:
        if connection is not None and self._lane.ending is None:
            self._lane.reactor.call(lambda: self._lane.finish(connection))
        self._lane.raise_if_ended()

    def _reject(self, reason: str) -> Error:
        error = ProtocolError(f"lane {self._address}: {reason}")
        # After the loss of its seat a reader may see anything, and read() tries again.
        if not any(connection.is_revoked for connection in list(self._lane.connections)):
            self._lane.reactor.call(functools.partial(self._lane.end, error))
        return error

    def _make_room(self) -> None:
        join = self._lane.join
        if not collect_until(lambda: self._lane.inbox.held < join.max_held):
            raise LimitExceeded(
                f'reader "{join.name}" already holds {join.max_held} frames of lane '
                f"{self._address}. Keep frame.copy() instead of the frame, or raise max_held."
            )

    def _gpu_faulted(self) -> Error:
        return DeviceError(f"a kernel has faulted. {IN_PLACE_WRITE} {RESTART_ADVICE}")

    def _timed_out(self, timeout: float | None) -> Error:
        cause = "" if self._lane.connections or self._lane.inbox.fetches else ": it has no writer"
        return Timeout(f"no frame came on lane {self._address} within {timeout} s{cause}")


def wait(readers: Iterable[Reader], timeout: float | None = None) -> list[Reader]:
    """Return those of `readers` that have a frame or have ended, as soon as there is one.

    The list is empty when `timeout` seconds pass first.
    """
    if isinstance(readers, Reader):  # Iterating over it would read its frames.
        raise TypeError("wait() takes a list of Readers, such as [reader]")
    readers = list(readers)
    if not all(isinstance(reader, Reader) for reader in readers):
        raise TypeError("wait() takes a list of Readers")
    deadline = time.monotonic() + check_timeout(timeout)
    if not readers and timeout is None:
        raise ValueError("wait() with no readers and no timeout would never return")
    while not (ready := [reader for reader in readers if reader._lane.is_ready()]):
        if (left := deadline - time.monotonic()) <= 0:
            break
        _sleep_on(readers, min(left, 3600))
    return ready


def _sleep_on(readers: list[Reader], seconds: float) -> None:
    poll = select.poll()
    with contextlib.ExitStack() as stack:
        for reader in readers:
            fd = stack.enter_context(armed(reader._lane.inbox))
            if reader._lane.is_ready():
                return
            poll.register(watchable(fd), select.POLLIN)
        poll.poll(seconds * 1000)


def _within(name: str, value: float, lowest: int, highest: float, scale: int = 1) -> int:
    if not lowest <= value <= highest:
        bounds = f"{lowest} or more" if highest == math.inf else f"{lowest} to {highest}"
        raise ValueError(f"{name} must be {bounds}, not {value}")
    return int(min(value * scale, 1 << 62))


def _program_name() -> str:
    name = Path(sys.argv[0]).stem[:MAX_NAME_LENGTH] if sys.argv else ""
    return name if name not in ("", "-", "-c") and is_printable(name) else "python"
