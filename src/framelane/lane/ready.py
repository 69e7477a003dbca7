"""wait(): which of many readers are ready."""

import time
from collections.abc import Iterable
from typing import TypeVar

from framelane import _native
from framelane.lane.fmvk import FmvkInput
from framelane.lane.waiting import check_timeout

_Reader = TypeVar("_Reader", bound=_native.ReaderBase)


def wait(readers: Iterable[_Reader], timeout: float | None = None) -> list[_Reader]:
    """Return those of `readers` that have a frame or have ended, as soon as there is one.

    They take turns at being first in the list, which is empty when `timeout` seconds pass first.
    """
    if isinstance(readers, _native.ReaderBase):  # Iterating over it would read its frames.
        raise TypeError("wait() takes a list of Readers, such as [reader]")
    readers = tuple(readers)
    if not readers and timeout is None:
        raise ValueError("wait() with no readers and no timeout would never return")
    seconds = check_timeout(timeout)
    try:
        ready = _native.wait_for_any(readers, seconds, None)
    except TypeError:
        if all(isinstance(reader, _native.ReaderBase) for reader in readers):
            raise  # From a signal handler.
        raise TypeError("wait() takes a list of Readers") from None
    return _wait_polling(readers, seconds) if ready is None else ready


def _wait_polling(readers: tuple[_Reader, ...], seconds: float) -> list[_Reader]:
    polled: dict[int, FmvkInput] = {
        i: source for i, reader in enumerate(readers) if (source := getattr(reader, "_fmvk", None))
    }
    deadline = time.monotonic() + seconds
    while True:
        indices = [index for index, source in polled.items() if source.is_ready()]
        left = 0 if indices else max(deadline - time.monotonic(), 0)
        pause = min(left, *(source.pause_s() for source in polled.values()))
        ready = _native.wait_for_any(readers, pause, indices)
        if ready or left == 0:
            return ready or []
