"""Makes FFmpeg check the certificate of every TLS connection, and reports those that it refuses.

Options reach only the connection that a URL names. FFmpeg opens others with its defaults, as for
the segments and keys of a playlist. Those check nothing in PyAV 18, and look only for Red Hat's
store in PyAV 19. No call sets them, so this edits them in the table of FFmpeg's TLS options.
"""

import atexit
import contextlib
import ctypes
import functools
import mmap
import os
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path

from framelane.sources.decoding import VideoError

_UNTRUSTED = (
    "a server's TLS certificate is out of date, or is not signed by a trusted authority. Give the "
    "authority's certificate, or the server's own if it is self-signed, with --ca-file."
)
_WRONG_HOST = (
    "a server's TLS certificate is for another host. Use a name that the certificate lists, or "
    "give the server a certificate for this one."
)


class _Option(ctypes.Structure):
    """The start of AVOption, in libavutil/opt.h. The default is a number, or a string's address."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("help", ctypes.c_char_p),
        ("offset", ctypes.c_int),
        ("type", ctypes.c_int),
        ("default", ctypes.c_int64),
    )


def require_certificates(ca_file: Path | None) -> dict[str, str]:
    """From now on this process trusts only `ca_file`, or else the system's store.

    Returns the options to open a URL with, since RTSP has defaults of its own.
    """
    trusted = str(ca_file.absolute()) if ca_file else ssl.get_default_verify_paths().cafile
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p  # Never freed, since FFmpeg may read it at any time.
    address = libc.strdup(os.fsencode(trusted)) if trusted else 0
    # Each option has two names, and the default of either may be applied last.
    _set_defaults({b"tls_verify": 1, b"verify": 1, b"ca_file": address, b"cafile": address})
    return {"tls_verify": "1"} | ({"ca_file": trusted} if trusted else {})


@contextlib.contextmanager
def reporting_refusals(name: str) -> Iterator[Callable[[], None]]:
    """Raises VideoError if a certificate was refused: at the end, and from the function given.

    Only FFmpeg's log tells. It calls a refusal an I/O error, and skips such a segment in silence.
    """
    import av.logging

    def check() -> None:
        refusals = [text for _, part, text in log if part == "tls" and "certificate" in text]
        log.clear()
        if refusals:
            cause = _WRONG_HOST if "hostname" in refusals[0] else _UNTRUSTED
            raise VideoError(f'"{name}" cannot be read: {cause}') from None

    _stop_logging_at_exit()
    level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture(local=False) as log:  # Or the decoder's threads would print.
            try:
                yield check
            except Exception:
                check()
                raise
            check()
    finally:
        av.logging.set_level(level)


@functools.cache
def _stop_logging_at_exit() -> None:
    """A thread may still be inside FFmpeg then, and PyAV's logging would call a dead Python."""
    import av.logging

    atexit.register(av.logging.set_level, None)


def _set_defaults(defaults: dict[bytes, int]) -> None:
    import av.format

    # A lookup in one of PyAV's modules also searches the libraries that it is linked with.
    ffmpeg = ctypes.CDLL(av.format.__file__, use_errno=True)
    ffmpeg.avio_protocol_get_class.restype = ctypes.c_void_p
    ffmpeg.av_opt_next.restype = ctypes.POINTER(_Option)
    tls = ctypes.c_void_p(ffmpeg.avio_protocol_get_class(b"tls"))
    option = None
    while option := ffmpeg.av_opt_next(ctypes.byref(tls), option):
        if option.contents.name in defaults:
            address = ctypes.addressof(option.contents) + _Option.default.offset
            page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
            if ffmpeg.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE):
                cause = os.strerror(ctypes.get_errno())
                raise VideoError(f"FFmpeg cannot be made to check TLS certificates: {cause}")
            option.contents.default = defaults[option.contents.name]
