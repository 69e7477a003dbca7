"""What only FFmpeg's log tells.

It calls a refused certificate an I/O error, skips such a segment in silence, and takes a playlist
that is gone for one that has ended.
"""

import atexit
import contextlib
import functools
import logging
import re
import threading
from collections.abc import Iterator

from framelane.sources.decoding import Refused

_UNTRUSTED = (
    "a server's TLS certificate is out of date, or is not signed by a trusted authority. Give the "
    "authority's certificate, or the server's own if it is self-signed, with --ca-file."
)
_WRONG_HOST = (
    "a server's TLS certificate is for another host. Use a name that the certificate lists, or "
    "give the server a certificate for this one."
)
_lock = threading.Lock()
_watchers = 0


class Log:
    """That of one source, which is read on one thread."""

    def __init__(self, name: str, entries: list[tuple[int, str, str]]) -> None:
        self._name, self._entries = name, entries
        self.lost_playlist = self.lost_segment = False

    def check(self) -> None:
        """Raises Refused if a certificate or an option's value was. Call it often."""
        entries = self._entries.copy()
        self._entries.clear()
        for _, part, text in entries:
            if part == "tls" and "certificate" in text:
                cause = _WRONG_HOST if "hostname" in text else _UNTRUSTED
                raise Refused(f'"{self._name}" cannot be read: {cause}') from None
            if option := re.match(r"Error setting option (\S+) to value", text):
                raise Refused(f'FFmpeg does not take the value of "-o {option[1]}"') from None
            self.lost_playlist |= text.startswith("Failed to reload playlist")
            self.lost_segment |= text.startswith("Failed to open segment")


@contextlib.contextmanager
def watching_log(name: str) -> Iterator[Log]:
    """The log of this thread. It is checked once more when the block ends."""
    import av.logging

    _count_watcher(1)
    try:
        with av.logging.Capture() as entries:
            log = Log(name, entries)
            try:
                yield log
            except Exception:
                log.check()
                raise
            log.check()
    finally:
        _count_watcher(-1)


def _count_watcher(change: int) -> None:
    global _watchers
    import av.logging

    with _lock:
        _set_up()
        _watchers += change
        av.logging.set_level(av.logging.WARNING if _watchers else None)


@functools.cache
def _set_up() -> None:
    import av.logging

    av.logging.set_skip_repeated(False)
    logging.getLogger("libav").addHandler(logging.NullHandler())  # Or decoders' threads print.
    # A thread may still be inside FFmpeg at the exit, and PyAV's logging would call a dead Python.
    atexit.register(av.logging.set_level, None)
