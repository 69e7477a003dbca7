"""Makes FFmpeg check the certificate of every TLS connection.

Options reach only the connection that a URL names. FFmpeg opens others with its defaults, as for
the segments and keys of a playlist. Those check nothing in PyAV 18, and look only for Red Hat's
store in PyAV 19. No call sets them, so this edits them in the table of FFmpeg's TLS options.
"""

import ctypes
import functools
import mmap
import os
import ssl
from pathlib import Path

from framelane.sources.decoding import VideoError
from framelane.sources.ffmpeg_options import library

# They would loosen the checks, or for some connections only change whom they trust.
TLS_OPTIONS = {"tls_verify", "verify", "verifyhost", "ca_file", "cafile"}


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
    _set_defaults(_c_string(trusted) if trusted else 0)
    return {"tls_verify": "1"} | ({"ca_file": trusted} if trusted else {})


@functools.cache
def _c_string(text: str) -> int:
    """Never freed, since FFmpeg may read it at any time."""
    libc = ctypes.CDLL(None)
    libc.strdup.restype = ctypes.c_void_p
    return int(libc.strdup(os.fsencode(text)))


@functools.lru_cache(1)  # Each try at a camera that is down comes here.
def _set_defaults(trusted: int) -> None:
    # Each option has two names, and the default of either may be applied last.
    defaults = {b"tls_verify": 1, b"verify": 1, b"ca_file": trusted, b"cafile": trusted}
    ffmpeg = library()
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
