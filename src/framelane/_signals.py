"""Requests to stop, which may come more than once, and at any instruction."""

import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

_ECHO_S = 1.0
_Result = TypeVar("_Result")


class StopHandler:
    """The first signal calls `stop`. A later one goes to `insist`, in case the clean-up hangs.

    One that follows at once is ignored: `timeout`, and wrappers that forward signals, deliver the
    same stop twice. `insist` maps a signal to its handler then, which by default kills.
    """

    def __init__(self, stop: Callable[[], object]) -> None:
        self.stopped_at: float | None = None
        self.insist: dict[int, Any] = {}
        self._stop = stop

    def __call__(self, number: int, _: object) -> None:
        if self.stopped_at is None:
            self.stopped_at = time.monotonic()
            self._stop()
        elif time.monotonic() - self.stopped_at > _ECHO_S:
            signal.signal(number, self.insist.get(number) or signal.SIG_DFL)
            signal.raise_signal(number)


def ignore(*_: object) -> None:
    """A handler. Unlike SIG_IGN, it does not pass to the programs that this one starts."""


class _Fork(threading.local):
    """A fork of a served function must not inherit our SIGTERM handler, or no Pool could end.

    The signal is held back meanwhile, since Python discards one that comes as the child starts.
    """

    mask: set[Any] | None = None

    def begin(self) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        if handler is ignore or isinstance(handler, StopHandler):
            self.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def end(self) -> None:
        mask, self.mask = self.mask, None
        if mask is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def end_in_child(self) -> None:
        if self.mask is not None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.end()


_fork = _Fork()
os.register_at_fork(
    before=_fork.begin, after_in_parent=_fork.end, after_in_child=_fork.end_in_child
)


def call_locked(
    lock: "threading.RLock", function: Callable[..., _Result], *arguments: object
) -> _Result:
    """For the main thread. Since Python 3.14, Ctrl-C at the start of `with lock` leaves it held."""
    try:
        lock.acquire()
        return function(*arguments)
    finally:
        try:  # noqa: SIM105  # Ctrl-C could strike within suppress().
            lock.release()
        except RuntimeError:  # It was not acquired. A plain Lock could not tell.
            pass


class Wakeup:
    """An event for one waiter, which `wait` clears.

    Ctrl-C can break an Event. And in Python 3.11, a SimpleQueue waits for ever if its timeout runs
    out as the wait begins, or within a signal's handler.
    """

    __slots__ = ("_unset",)

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def is_set(self) -> bool:
        return not self._unset.locked()

    def set(self) -> None:
        if self._unset.locked():
            try:  # noqa: SIM105  # It is on the path of every call.
                self._unset.release()
            except RuntimeError:  # Another thread was first.
                pass

    def wait(self, seconds: float | None = None) -> bool:
        return self._unset.acquire(True, -1 if seconds is None else seconds)
