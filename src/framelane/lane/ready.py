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

    The list is empty when `timeout` seconds pass first.
    """
    if isinstance(readers, _native.ReaderBase):  # Iterating over it would read its frames.
        raise TypeError("wait() takes a list of Readers, such as [reader]")
    readers = list(readers)
    if not all(isinstance(reader, _native.ReaderBase) for reader in readers):
        raise TypeError("wait() takes a list of Readers")
    seconds = check_timeout(timeout)
    if not readers and timeout is None:
        raise ValueError("wait() with no readers and no timeout would never return")
    if polled := {
        i: fmvk for i, one in enumerate(readers) if (fmvk := getattr(one, "_fmvk", None))
    }:
        return [readers[index] for index in _wait_polling(readers, polled, seconds)]
    return [readers[index] for index in _native.wait_for_any(readers, seconds)]


def _wait_polling(
    readers: list[_Reader], polled: dict[int, FmvkInput], seconds: float
) -> list[int]:
    deadline = time.monotonic() + seconds
    while True:
        ready = {index for index, source in polled.items() if source.is_ready()}
        left = 0 if ready else max(deadline - time.monotonic(), 0)
        pause = min(left, *(source.pause_s() for source in polled.values()))
        ready.update(_native.wait_for_any(readers, pause))
        if ready or left == 0:
            return sorted(ready)
