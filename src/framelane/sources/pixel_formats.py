"""FFmpeg's pixel formats that are one array, and the shapes that they have."""

from typing import NamedTuple


class PixelFormat(NamedTuple):
    dtype: str
    channels: tuple[int, ...] = ()
    is_planar: bool = False
    """Whether half as many rows of colour follow the rows of brightness."""


# Of those with one shape and type, the first is assumed when nothing names the format.
PIXEL_FORMATS = {
    "rgb24": PixelFormat("uint8", (3,)),
    "bgr24": PixelFormat("uint8", (3,)),
    "rgba": PixelFormat("uint8", (4,)),
    "bgra": PixelFormat("uint8", (4,)),
    "rgb48le": PixelFormat("uint16", (3,)),
    "rgba64le": PixelFormat("uint16", (4,)),
    "rgbf32le": PixelFormat("float32", (3,)),
    "rgbaf32le": PixelFormat("float32", (4,)),
    "gray": PixelFormat("uint8"),
    "gray16le": PixelFormat("uint16"),
    "grayf32le": PixelFormat("float32"),
    "nv12": PixelFormat("uint8", is_planar=True),
    "yuv420p": PixelFormat("uint8", is_planar=True),
}


class Form(NamedTuple):
    """How a picture lies in an array."""

    pix_fmt: str | None
    """None if none is asked for: video is then rgb24, and a still image keeps its own."""
    size: tuple[int, int] | None = None
    """The width and height, or None for those of the source."""


RGB = Form("rgb24")


def shape_of(pix_fmt: str, width: int, height: int) -> tuple[int, ...]:
    """Raises ValueError if the format cannot have this size."""
    pixel_format = PIXEL_FORMATS[pix_fmt]
    if not pixel_format.is_planar:
        return height, width, *pixel_format.channels
    if width % 2 or height % 2:
        raise ValueError(f"{pix_fmt} needs an even width and height, not {width}x{height}")
    return height * 3 // 2, width


def form_of(shape: tuple[int, ...], dtype: str, declared: object) -> Form | None:
    """What picture an array is, if any. The `declared` format counts only where it fits."""
    if len(shape) < 2 or 0 in shape:
        return None
    rows, width = shape[:2]
    channels = () if shape[2:] == (1,) else shape[2:]
    can_be_planar = rows % 3 == 0 and width % 2 == 0
    fitting = [
        name
        for name, candidate in PIXEL_FORMATS.items()
        if (candidate.dtype, candidate.channels) == (dtype, channels)
        and (can_be_planar or not candidate.is_planar)
    ]
    if not fitting:
        return None
    name = str(declared) if declared in fitting else fitting[0]
    return Form(name, (width, rows * 2 // 3 if PIXEL_FORMATS[name].is_planar else rows))
