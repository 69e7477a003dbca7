"""Reads an array as a picture: colour, grey, YUV, depth, a mask, or a tensor of one of those."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane.errors import Error

# The matrices that meta can name, with their codes in ITU-T H.273, which are FFmpeg's too.
COLOR_SPACES = {"bt601": 5, "bt709": 1, "bt2020": 9}
_MAX_PIXEL_ASPECT = 16
_YUV_FORMATS = ("nv12", "nv21", "yuv420p", "yuvj420p")
# Where red, green and blue are in a pixel, by the start of FFmpeg's name for the format.
_CHANNEL_ORDERS = {"bgr": (2, 1, 0), "argb": (1, 2, 3), "abgr": (3, 2, 1)}
_CHANNEL_COUNTS = (1, 3, 4)
_MIN_SIDE = 8  # Anything thinner is taken for scores, boxes or points, unless it is plain pixels.
_RANGE_SAMPLES = 1 << 13
_OUTLIERS_PERCENT = 1
_NEAR_TO_FAR = ((255, 243, 176), (252, 166, 64), (226, 78, 96), (128, 46, 150), (36, 40, 110))
_DEPTH_PALETTE = np.zeros((256, 3), np.uint8)  # The first entry is for holes.
_DEPTH_PALETTE[1:] = np.transpose(
    [np.interp(np.linspace(0, 4, 255), range(5), ramp) for ramp in np.transpose(_NEAR_TO_FAR)]
)


class NotAPicture(Error):
    """An array has a shape or a type that no picture has."""


class Rendering(NamedTuple):
    pixels: NDArray[np.uint8]
    """A private, contiguous RGB array of shape (height, width, 3)."""
    reading: str
    """How the array was understood, such as "BGR" or "depth 0.5 to 4"."""


def to_rgb(
    array: Any, meta: Any = None, max_size: tuple[int, int] | None = None
) -> NDArray[np.uint8]:
    """`array` as a private, contiguous uint8 RGB array of shape (height, width, 3).

    `array` is NumPy or a View on any device. The keys of docs/pictures.md in `meta` are heeded
    where they fit the array, and the result has square pixels. Of a batch, the first picture is
    taken. With `max_size`, a width and a height, only every n-th row and column is read, so that
    the result fits.

    Raises:
        NotAPicture: the array's shape or type is no picture's.
    """
    return render(array, meta, max_size).pixels


def render(array: Any, meta: Any = None, max_size: tuple[int, int] | None = None) -> Rendering:
    """Like `to_rgb`, and also says how it read the array."""
    declared = meta.get("pix_fmt") if isinstance(meta, dict) else None
    pix_fmt = declared if isinstance(declared, str) else ""
    shape, dtype = tuple(array.shape), str(array.dtype)
    if (axes := _find_axes(shape, dtype)) is None:
        raise NotAPicture(
            f"{dtype} of shape {shape} is not a picture, which has real numbers in the shape "
            "(height, width), (height, width, channels) or (channels, height, width)"
        )
    batch_axes, channel_axis = axes
    pixels = (array if isinstance(array, np.ndarray) else array.copy())[(0,) * batch_axes]
    pixels = pixels[..., None] if channel_axis is None else np.moveaxis(pixels, channel_axis, -1)
    rows, width, channels = pixels.shape
    aspect = pixel_aspect_of(meta)
    across, down = (aspect, Fraction(1)) if aspect > 1 else (Fraction(1), 1 / aspect)
    if max_size is not None:
        max_size = max(max_size[0] // across, 1), max(max_size[1] // down, 1)

    is_yuv_shape = (channels, dtype, rows % 3, width % 2) == (1, "uint8", 0, 0)
    if pix_fmt in _YUV_FORMATS and is_yuv_shape:
        rgb, reading = _from_yuv(pixels[..., 0], pix_fmt, meta, max_size)
    else:
        step = _step(width, rows, max_size)
        pixels = pixels[::step, ::step]
        rgb, reading = (_from_plane if channels == 1 else _from_colour)(pixels, pix_fmt)
    if aspect != 1:
        rgb = resized(rgb, round(rgb.shape[1] * across), round(len(rgb) * down))
    if channel_axis == 0 and channels > 1:
        reading += ", channels first"
    if (count := math.prod(shape[:batch_axes])) > 1:
        reading += f", first of {count}"
    return Rendering(rgb, reading)


def is_picture(array: Any) -> bool:
    """Whether `to_rgb` takes `array`. It looks at the shape and the type only."""
    return _find_axes(tuple(array.shape), str(array.dtype)) is not None


def colors_of(meta: Any) -> tuple[str, str]:
    """The matrix and the range of a YUV frame. A value that is not known counts as missing."""
    tags = meta if isinstance(meta, dict) else {}
    space = str(tags.get("color_space"))
    is_full = tags.get("color_range") == "full" or tags.get("pix_fmt") == "yuvj420p"
    return space if space in COLOR_SPACES else "bt601", "full" if is_full else "limited"


def pixel_aspect_of(meta: Any) -> Fraction:
    """A pixel's width over its height. It is 1 unless `meta` gives one that can be believed."""
    match meta:
        case {"pixel_aspect": [int(width), int(height)]} if (
            0 < max(width, height) <= _MAX_PIXEL_ASPECT * min(width, height)
        ):
            return Fraction(width, height)
    return Fraction(1)


def resized(rgb: NDArray[np.uint8], width: int, height: int) -> NDArray[np.uint8]:
    from av import VideoFrame

    frame = VideoFrame.from_ndarray(rgb, "rgb24")
    return np.ascontiguousarray(frame.to_ndarray(width=width, height=height, threads=1), np.uint8)


def _find_axes(shape: tuple[int, ...], dtype: str) -> tuple[int, int | None] | None:
    """How many leading axes are a batch, and which of the others holds the channels."""
    if len(shape) >= 2 and 0 not in shape and "complex" not in dtype:
        is_plain = dtype == "uint8" and (len(shape) == 2 or shape[-1] in _CHANNEL_COUNTS)
        if len(shape) > 2 and shape[-1] in _CHANNEL_COUNTS:
            sides, found = shape[-3:-1], (len(shape) - 3, 2)
        elif len(shape) > 2 and shape[-3] in _CHANNEL_COUNTS:
            sides, found = shape[-2:], (len(shape) - 3, 0)
        else:
            sides, found = shape[-2:], None
        if is_plain or min(sides) >= _MIN_SIDE:
            return found or (len(shape) - 2, None)
    return None


def _step(width: int, height: int, max_size: tuple[int, int] | None) -> int:
    return 1 if max_size is None else math.ceil(max(width / max_size[0], height / max_size[1]))


def _from_yuv(
    packed: NDArray[Any], pix_fmt: str, meta: Any, max_size: tuple[int, int] | None
) -> Rendering:
    from av import VideoFrame

    height, width = len(packed) * 2 // 3, packed.shape[1]
    if pix_fmt.startswith("nv"):
        chroma = np.moveaxis(packed[height:].reshape(height // 2, width // 2, 2), -1, 0)
    else:
        chroma = packed[height:].reshape(2, height // 2, width // 2)
    step = _step(width, height, max_size)
    rows, columns = np.arange(0, height, step) // 2, np.arange(0, width, step) // 2
    u, v = chroma[:: -1 if pix_fmt == "nv21" else 1, rows].take(columns, 2)
    planes = np.stack([packed[:height:step, ::step], u, v])
    frame = VideoFrame.from_ndarray(planes, "yuv444p")
    space, color_range = colors_of(meta)
    frame.colorspace, frame.color_range = COLOR_SPACES[space], 2 if color_range == "full" else 1
    rgb = frame.to_ndarray(format="rgb24", threads=1)
    return Rendering(np.ascontiguousarray(rgb, np.uint8), pix_fmt.upper())


def _from_colour(pixels: NDArray[Any], pix_fmt: str) -> Rendering:
    """Alpha is left out, since many writers never fill it."""
    channels = pixels.shape[2]
    fitting = (s for s in _CHANNEL_ORDERS if pix_fmt.startswith(s) and len(s) <= channels)
    name = next(fitting, "rgb")
    # A channel at a time, which NumPy does several times faster than a pixel at a time.
    rgb = np.stack([pixels[..., index] for index in _CHANNEL_ORDERS.get(name, range(3))], -1)
    return Rendering(_to_bytes(rgb), name.upper().ljust(channels, "A"))


def _from_plane(pixels: NDArray[Any], pix_fmt: str) -> Rendering:
    plane = pixels[..., 0]
    if plane.dtype in (np.uint8, np.bool_) or pix_fmt.startswith("gray"):
        grey = _to_bytes(np.ascontiguousarray(plane))
        return Rendering(np.stack([grey] * 3, -1), "mask" if plane.dtype == np.bool_ else "grey")
    depth = _to_floats(plane)
    known = depth != 0
    values = depth[known]
    if values.size == 0:
        return Rendering(np.zeros((*depth.shape, 3), np.uint8), "depth, all holes")
    sample = values[:: values.size // _RANGE_SAMPLES + 1].astype(np.float64)
    near, far = np.percentile(sample, [_OUTLIERS_PERCENT, 100 - _OUTLIERS_PERCENT])
    if near == far:
        near, far = values.min(), values.max()
    shades = (_stretch(depth, float(near), float(far), 254) + 1) * known
    return Rendering(_DEPTH_PALETTE.take(shades, 0), f"depth {near:.5g} to {far:.5g}")


def _to_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Finds the scale that `values` use: 0 to 1, 8 to 16 bits, or else their own range."""
    if values.dtype == np.uint8:
        return values
    values = _to_floats(values)
    low, high = float(values.min()), float(values.max())
    # Resampling overshoots a little, which must not change the scale.
    for white in (1, 255, 1023, 4095, 65535):
        if -0.1 * white <= low and high <= 1.1 * white and -low <= 0.2 * high:
            return _stretch(values, 0, white, 255)
    return _stretch(values, low, high, 255)


def _to_floats(values: NDArray[Any]) -> NDArray[np.float32]:
    """A private copy, with 0 for whatever is not finite."""
    with np.errstate(over="ignore", invalid="ignore"):
        floats = values.astype(np.float32, order="C")
    floats[~np.isfinite(floats)] = 0
    return floats


def _stretch(values: NDArray[np.float32], low: float, high: float, top: int) -> NDArray[np.uint8]:
    scale = top / max(high - low, 1e-30)
    with np.errstate(over="ignore"):
        scaled = (values - np.float32(low)) * np.float32(scale) + np.float32(0.5)
    return scaled.clip(0, top).astype(np.uint8)
