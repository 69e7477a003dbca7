"""Which options FFmpeg has. PyAV drops the others in silence, and does not list them."""

import ctypes
import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av.container import InputContainer

_SEARCH_CHILDREN, _SEARCH_CLASS = 1, 2  # AV_OPT_SEARCH_CHILDREN and AV_OPT_SEARCH_FAKE_OBJ.


class _InputFormat(ctypes.Structure):
    """The start of AVInputFormat, in libavformat/avformat.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("long_name", ctypes.c_char_p),
        ("flags", ctypes.c_int),
        ("extensions", ctypes.c_char_p),
        ("codec_tag", ctypes.c_void_p),
        ("priv_class", ctypes.c_void_p),
    )


def is_option(key: str) -> bool:
    """Whether any format, protocol or codec has it."""
    classes = library().avformat_get_class(), library().avcodec_get_class()
    return any(_has(each, key, _SEARCH_CHILDREN) for each in classes)


def is_decoder_option(key: str) -> bool:
    return _has(library().avcodec_get_class(), key, _SEARCH_CHILDREN)


def is_input_option(key: str, container: "InputContainer", is_url: bool) -> bool:
    """Whether the container's format has it or, behind a URL, any protocol."""
    ffmpeg = library()
    demuxer = ffmpeg.av_find_input_format(container.format.name.partition(",")[0].encode())
    classes = [ffmpeg.avformat_get_class(), demuxer and demuxer.contents.priv_class]
    if is_url:
        position = ctypes.c_void_p()
        while protocol := ffmpeg.avio_enum_protocols(ctypes.byref(position), 0):
            classes.append(ffmpeg.avio_protocol_get_class(protocol))
    return (is_url and key == "rw_timeout") or any(_has(each, key) for each in classes if each)


def _has(av_class: int, key: str, flags: int = 0) -> bool:
    owner = ctypes.byref(ctypes.c_void_p(av_class))
    name = key.encode(errors="replace")
    return bool(library().av_opt_find(owner, name, None, 0, flags | _SEARCH_CLASS))


@functools.cache
def library() -> ctypes.CDLL:
    """FFmpeg's own functions."""
    import av.format

    # A lookup in one of PyAV's modules also searches the libraries that it is linked with.
    ffmpeg = ctypes.CDLL(av.format.__file__, use_errno=True)
    for name in "avformat_get_class", "avcodec_get_class", "avio_protocol_get_class", "av_opt_find":
        getattr(ffmpeg, name).restype = ctypes.c_void_p
    ffmpeg.avio_enum_protocols.restype = ctypes.c_char_p
    ffmpeg.av_find_input_format.restype = ctypes.POINTER(_InputFormat)
    return ffmpeg
