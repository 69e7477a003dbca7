"""Sleeping on the ends of lanes from asyncio, with no thread and no polling."""

import contextlib
import errno
import math
import time
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from framelane import _native
from framelane.errors import Error, Timeout

T = TypeVar("T")


class Sleeper(Protocol):
    def arm(self) -> _native.Sleep: ...
    def timed_out(self, timeout: float | None, /) -> Error: ...


@contextlib.contextmanager
def armed(end: Sleeper) -> Iterator[int]:
    """A descriptor that any news from now on makes readable. Look for work before watching it."""
    sleep = end.arm()
    try:
        yield sleep.fd
    finally:
        sleep.end()


def check_timeout(timeout: float | None, name: str = "timeout") -> float:
    """The seconds to wait, which are infinite for None."""
    if timeout is None:
        return math.inf
    if isinstance(timeout, str | bytes) or not hasattr(timeout, "__float__"):
        raise TypeError(f"{name} must be a number of seconds, or None")
    if not timeout >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, or None")
    return float(timeout) if timeout < 1e9 else math.inf


async def keep_trying(
    end: Sleeper,
    attempt: Callable[[], T],
    timeout: float | None,
    longest_sleep_s: Callable[[], float] = lambda: math.inf,
) -> T:
    """Repeat `attempt`, which raises Timeout and never blocks, whenever there is news.

    Nothing is awaited after it succeeds, so a cancellation loses nothing.
    """
    import asyncio

    deadline = time.monotonic() + check_timeout(timeout)
    await asyncio.sleep(0)  # A lane that is always ready must not starve the other tasks.
    with contextlib.suppress(Timeout):
        return attempt()
    while True:
        with armed(end) as fd:
            with contextlib.suppress(Timeout):
                return attempt()
            if time.monotonic() >= deadline:
                raise end.timed_out(timeout)
            if fd < 0:  # An end that is still open has none to offer only when none is left.
                raise _native.system_error(errno.EMFILE)
            await _readable(fd, min(deadline - time.monotonic(), longest_sleep_s()))


async def _readable(fd: int, seconds: float) -> None:
    import asyncio

    loop = asyncio.get_running_loop()
    woken = asyncio.Event()
    loop.add_reader(fd, woken.set)
    timer = loop.call_later(seconds, woken.set) if seconds < math.inf else None
    try:
        await woken.wait()
    finally:
        if timer is not None:
            timer.cancel()
        loop.remove_reader(fd)
