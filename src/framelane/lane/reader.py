"""Reader: the receiving end of a lane. read() is in native/python/reader.cpp."""

import dataclasses
import math
import operator
import os
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal, Self

from framelane import _native
from framelane.errors import EndOfStream
from framelane.lane.address import Address, encode_text, parse_address, program_name
from framelane.lane.fmvk import FmvkInput
from framelane.lane.frame import Frame
from framelane.lane.ready import wait
from framelane.lane.stats import ReaderStats
from framelane.lane.waiting import check_timeout, keep_trying
from framelane.memory import transfer
from framelane.memory.cuda.driver import Gpu
from framelane.memory.device import ordinal_of, resolve_device
from framelane.memory.layout import decode_layout

_MODES = ("fifo", "latest", "recent")


@_native.specialize
class Reader(_native.ReaderBase):
    """Reads the lane at `address`. Iterating over it yields frames until the writer closes.

    Args:
        mode: "fifo" gets every frame from now on, and the writer waits while `depth` are unread.
            "latest" gets the newest unseen frame, beginning with the one already published, and
            never delays the writer. "recent" does not either, and gets the newest `depth` unread
            frames in order.
        share: readers that give the same name split the frames. Each is done on `frame.done()`, on
            leaving `with frame`, or when a `for` loop goes on. Otherwise another member gets it.
        collect: whether to own the address, and read all the writers that `connect` to it. A
            number ends the stream once so many have ended.
        writable: whether frames may be edited. They are then copies, except for a collector.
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

    _address: Address
    _target: Gpu | None = None
    _fmvk: FmvkInput | None = None
    _is_member = _is_collector = False
    _is_writable = False

    def __init__(
        self,
        address: str | os.PathLike[str],
        *,
        mode: Literal["fifo", "latest", "recent"] = "fifo",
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
        share: str | None = None,
        collect: bool | int = False,
        writable: bool = False,
    ) -> None:
        place = parse_address(address)
        name = program_name() if name is None else name
        seconds = check_timeout(connect_timeout, "connect_timeout")
        target = None if device is None else resolve_device(device)
        options = reader_options(
            name,
            mode=mode,
            depth=depth,
            max_held=max_held,
            latency_us=latency_us,
            spin_us=spin_us,
            reconnect=reconnect,
            copy=copy and target is None,  # The move to a GPU is the copy then.
            share=share,
            collect=collect,
            writable=writable and (device is None or bool(collect)),
            feeds_gpu=target is not None,
        )
        always_moves = (target is not None and transfer.staging_is_forced()) or (
            bool(writable) and device is not None and not collect
        )
        core = _native.ReaderCore.open(place, options)
        label = place.name, name, share or "", bool(collect)
        self._bind(core, Frame, label, None if device is None else ordinal_of(target))
        self._address, self._target, self._always_moves = place, target, always_moves
        self._lane, self._is_writable = place.name, bool(writable)
        self._is_member, self._is_collector = share is not None, bool(collect)
        try:
            if place.kind == "fmvk":
                self._fmvk, self._is_polled = FmvkInput(place, core), True
            if wait and self._fmvk:
                self._fmvk.wait_for_header(seconds)
            elif wait:
                core.wait_for_writer(seconds)
                _ = core.gpu  # It raises if Python's CUDA packages are missing.
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str:
        return self._address.name

    def __iter__(self) -> Iterator[Frame]:  # type: ignore[override]
        return self._finishing_each() if self._is_member else self

    async def aread(self, timeout: float | None = None, *, stream: Any = None) -> Frame:
        """Like `read`, but it awaits the frame. When cancelled, it has consumed none."""
        if self._is_member:
            import asyncio

            self._core.set_task(id(asyncio.current_task()))
        return await keep_trying(
            self._core, lambda: self.read(0, stream=stream), timeout, self._longest_sleep_s
        )

    def __aiter__(self) -> AsyncIterator[Frame]:
        return self._afinishing_each() if self._is_member else self

    async def __anext__(self) -> Frame:
        try:
            return await self.aread()
        except EndOfStream:
            raise StopAsyncIteration from None

    def stats(self) -> ReaderStats:
        """What this reader has received, skipped and still holds, over all its writers."""
        stats = ReaderStats(**self._core.status())
        return dataclasses.replace(stats, **self._fmvk.stats()) if self._fmvk else stats

    def close(self) -> None:
        """Leave the lane. Frames that were read, and their views, stay valid."""
        self._core.close()
        if self._fmvk:
            self._fmvk.close()
        _native.explain_fault()
        _native.flush_log()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        own, state = self._core.status(), ", ended" if self._core.ending() else ""
        return f'<Reader "{own["name"]}" of lane {self._address}, {own["mode"]}{state}>'

    def __reduce__(self) -> str:
        raise TypeError("a Reader cannot be pickled. Pass its address, and open it over there.")

    # A loop that is left, by `break` or an error, does not finish its frame.

    def _finishing_each(self) -> Iterator[Frame]:
        for frame in iter(self.__next__, None):
            yield frame
            frame.done()
            del frame

    async def _afinishing_each(self) -> AsyncIterator[Frame]:
        while (frame := await anext(self, None)) is not None:
            yield frame
            frame.done()
            del frame

    def _longest_sleep_s(self) -> float:
        return self._fmvk.pause_s() if self._fmvk else math.inf

    # The native read() calls these off its fast path.

    _decode_layout = staticmethod(decode_layout)

    def _move(self, frame: Frame, stream: Any) -> Frame:
        # A copy out of a VM's region is checked after it ends, so it cannot be queued.
        moved = frame._moved_to(self._target, stream if self._address.kind == "socket" else None)
        moved._writable = self._is_writable
        return moved

    def _poll(self, timeout: float | None, stream: Any) -> Frame:
        assert self._fmvk is not None
        frame = None
        deadline = time.monotonic() + check_timeout(timeout)
        while frame is None:  # Another thread may be quicker.
            if not wait([self], max(deadline - time.monotonic(), 0)):
                raise self._fmvk.timed_out(timeout)
            frame = self._fmvk.take()
        frame._lane, frame._writable = self._lane, self._is_writable
        if self._target is not None:
            frame = frame._moved_to(self._target)
        if stream is not None:
            frame._use_on(stream)
        return frame


def reader_options(
    name: str,
    *,
    mode: str = "fifo",
    depth: int,
    max_held: int,
    latency_us: float = 0,
    spin_us: float | None = None,
    reconnect: bool = False,
    copy: bool = True,
    share: str | None = None,
    collect: bool | int = False,
    writable: bool = False,
    feeds_gpu: bool = False,
) -> _native.ReaderOptions:
    """The core checks the ranges."""
    if mode not in _MODES:
        raise ValueError(f'mode is "fifo", "latest" or "recent", not {mode!r}')
    writers = None if collect is False else 0 if collect is True else operator.index(collect)
    if not isinstance(collect, bool) and not 1 <= collect < 1 << 31:
        raise ValueError(f"collect is True, or a number of writers from 1, not {collect}")
    if spin_us is not None and not spin_us >= 0:
        raise ValueError(f"spin_us must be 0 or more, not {spin_us}")
    spin_ns = -1 if spin_us is None else spin_us * 1000
    numbers = operator.index(depth), operator.index(max_held), latency_us, spin_ns
    limited = (int(max(-(1 << 62), min(number, 1 << 62))) for number in numbers)
    encoded = encode_text(name, "a reader's name")
    flags = bool(reconnect), bool(copy), bool(writable), feeds_gpu
    encoded_share = None if share is None else encode_text(share, "a share's name")
    return _native.ReaderOptions(
        encoded, _MODES.index(mode), *limited, *flags, encoded_share, writers
    )
