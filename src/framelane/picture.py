"""Reads an array as a picture: colour, grey, YUV, depth, a mask, or a tensor of one of those."""

import collections
import colorsys
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane.errors import Error

# The matrices that meta can name, with their codes in ITU-T H.273, which are FFmpeg's too.
COLOR_SPACES = {"bt601": 5, "bt709": 1, "bt2020": 9}
MAX_PIXELS = 16384 * 16384  # Of a compressed image, which may expand without bound.
_MAX_PIXEL_ASPECT = 16
_YUV_FORMATS = ("nv12", "nv21", "yuv420p", "yuvj420p")
# Where red, green and blue are in a pixel, by the start of FFmpeg's name for the format.
_CHANNEL_ORDERS = {"bgr": (2, 1, 0), "argb": (1, 2, 3), "abgr": (3, 2, 1)}
_CHANNEL_COUNTS = (1, 3, 4)
_MIN_SIDE = 8  # Anything thinner is taken for scores, boxes or points, unless it is plain pixels.
_RANGE_SAMPLES = 1 << 13
_OUTLIERS_PERCENT = 1
_WHITES = (1, 255, 1023, 4095, 65535)
_REMEMBERED_FRAMES = 300
_EASING = 0.05  # How much of the way to a new range one frame goes.
_MOST_VOTES = 15
_MASK_SAMPLE_ROWS = 128
_MOST_CLASSES = 64
_HIGHEST_GREY_CLASS = 91  # COCO's last. Brighter grey can be told apart as it is.
_UNLABELLED = 255
_LOWEST_UNLABELLED = -100  # torch's ignore_index.
_CLASS_PALETTE = np.array(
    # Steps of the golden angle keep the hues of any few classes apart.
    [
        colorsys.hsv_to_rgb(n * 0.382 % 1, 0.8 - n // 3 % 2 * 0.3, 255 - n % 3 * 35)
        for n in range(256)
    ]
).astype(np.uint8)
_CLASS_PALETTE[0], _CLASS_PALETTE[_UNLABELLED] = 0, 128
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
    size: tuple[int, int]
    """The width and height of the picture in the array, in its own pixels."""


_Reading = tuple[NDArray[np.uint8], str]


class History:
    """What a stream's earlier pictures were like, so that its colours do not jump."""

    def __init__(self, *, keeps_grey: bool = False) -> None:
        self.keeps_grey = keeps_grey  # A mask is then only what cannot be a grey picture.
        self._ranges: collections.deque[tuple[float, float]]
        self._ranges = collections.deque(maxlen=_REMEMBERED_FRAMES)
        self._low, self._high = math.inf, -math.inf
        self._mask_votes = 0

    def steady_range(self, low: float, high: float) -> tuple[float, float]:
        """It glides to the range that holds those of all recent pictures."""
        if low > self._high or high < self._low or self._low == self._high:  # Nothing would show.
            self._ranges.clear()
            self._low, self._high = low, high
        self._ranges.append((low, high))
        lows, highs = zip(*self._ranges, strict=True)
        self._low += (min(lows) - self._low) * _EASING
        self._high += (max(highs) - self._high) * _EASING
        return self._low, self._high

    def is_mask(self, looks_so: bool | None) -> bool:
        """By the majority of recent pictures. None is for one that does not tell."""
        if looks_so is not None:
            votes = self._mask_votes + (1 if looks_so else -1)
            self._mask_votes = max(-_MOST_VOTES, min(votes, _MOST_VOTES))
        return self._mask_votes > 0


def render(
    array: Any,
    meta: Any = None,
    max_size: tuple[int, int] | None = None,
    history: History | None = None,
    beside: Iterable[Any] = (),
) -> Rendering:
    """`array` as private, contiguous uint8 RGB of shape (height, width, 3), and its reading.

    `array` is NumPy or a View on any device. The keys of docs/sources.md in `meta` are heeded
    where they fit the array, and the result has square pixels. Of a batch, the first picture is
    taken. With `max_size`, a width and a height, only every n-th row and column is read, so that
    the result fits. Give all pictures of a stream the same `history`. `beside` is all the
    arrays of its frame.

    Raises:
        NotAPicture: the array's shape or type is no picture's.
    """
    declared = meta.get("pix_fmt") if isinstance(meta, dict) else None
    shape, dtype = tuple(array.shape), str(array.dtype)
    pix_fmt = declared if isinstance(declared, str) else ""
    if shape in partial_yuv_shapes(pix_fmt, beside):
        pix_fmt = ""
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
        rows = rows * 2 // 3
    else:
        step = _step(width, rows, max_size)
        pixels = pixels[::step, ::step]
        if channels == 1:
            rgb, reading = _from_plane(pixels[..., 0], pix_fmt, history or History())
        else:
            rgb, reading = _from_colour(pixels, pix_fmt)
    if aspect != 1:
        rgb = resized(rgb, round(rgb.shape[1] * across), round(len(rgb) * down))
    if channel_axis == 0 and channels > 1:
        reading += ", channels first"
    if (count := math.prod(shape[:batch_axes])) > 1:
        reading += f", first of {count}"
    return Rendering(rgb, reading, (width, rows))


def is_picture(array: Any) -> bool:
    """Whether `render` takes `array`. It looks at the shape and the type only."""
    return _find_axes(tuple(array.shape), str(array.dtype)) is not None


def partial_yuv_shapes(pix_fmt: str, arrays: Iterable[Any]) -> set[tuple[int, ...]]:
    """Those of a YUV frame's arrays that are no whole picture: single planes, or a mask of one."""
    found: set[tuple[int, ...]] = set()
    if pix_fmt not in _YUV_FORMATS:
        return found
    counts = collections.Counter(tuple(array.shape) for array in arrays)
    for rows, width in (shape for shape in counts if len(shape) == 2):
        half = rows // 2, width // 2
        if counts[*half, 2] or counts[half[0], width] or counts[half] == 2 * counts[rows, width]:
            found |= {(rows, width), (half[0], width), half}
        elif counts[rows * 3 // 2, width]:
            found.add((rows, width))
    return found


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
) -> _Reading:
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
    return np.ascontiguousarray(rgb, np.uint8), pix_fmt.upper()


def _from_colour(pixels: NDArray[Any], pix_fmt: str) -> _Reading:
    """Alpha is left out, since many writers never fill it."""
    channels = pixels.shape[2]
    fitting = (s for s in _CHANNEL_ORDERS if pix_fmt.startswith(s) and len(s) <= channels)
    name = next(fitting, "rgb")
    # A channel at a time, which NumPy does several times faster than a pixel at a time.
    rgb = np.stack([pixels[..., index] for index in _CHANNEL_ORDERS.get(name, range(3))], -1)
    return _to_bytes(rgb), name.upper().ljust(channels, "A")


def _from_plane(plane: NDArray[Any], pix_fmt: str, history: History) -> _Reading:
    plane = np.ascontiguousarray(plane)
    is_grey = plane.dtype == np.uint8 or pix_fmt.startswith("gray")
    may_be_mask = plane.dtype.kind in "iu" and not (is_grey and history.keeps_grey)
    if may_be_mask and history.is_mask(_looks_like_classes(plane, is_grey)):
        classes = np.where(plane < 0, np.uint8(_UNLABELLED), plane.astype(np.uint8))
        return _CLASS_PALETTE.take(classes, 0), "classes"
    if plane.dtype in (np.uint8, np.bool_):
        return np.stack([_to_bytes(plane)] * 3, -1), "mask" if plane.dtype == np.bool_ else "grey"
    values = _to_floats(plane)
    known = values != 0
    if not known.any():
        return np.zeros((*plane.shape, 3), np.uint8), "grey" if is_grey else "depth, all holes"
    low, high = _usual_range(values[known])
    if is_grey:
        low, high = history.steady_range(*_grey_range(low, high))
        grey = _stretch(values, low, high, 255) * known
        return np.stack([grey] * 3, -1), f"grey {low:.5g} to {high:.5g}"
    low, high = history.steady_range(low, high)
    shades = (_stretch(values, low, high, 254) + 1) * known
    return _DEPTH_PALETTE.take(shades, 0), f"depth {low:.5g} to {high:.5g}"


def _looks_like_classes(plane: NDArray[Any], may_be_grey: bool) -> bool | None:
    """Whether it holds a few small integers, and None if it holds only one."""
    sample = plane[:: len(plane) // _MASK_SAMPLE_ROWS + 1]
    if int(sample.min()) < _LOWEST_UNLABELLED or int(sample.max()) > _UNLABELLED:
        return False
    sample = sample.astype(np.int16)
    labelled = sample[(sample >= 0) & (sample != _UNLABELLED)]
    classes = np.flatnonzero(np.bincount(labelled))
    if len(classes) < 2:
        return None
    if not may_be_grey or len(classes) > _MOST_CLASSES:
        return len(classes) <= _MOST_CLASSES
    if classes[0] > 1 or classes[-1] > _HIGHEST_GREY_CLASS:
        return False
    # A mask has flat areas with sharp borders. A dark photo has noise, or shades step by step.
    steps = np.abs(np.diff(sample))
    if not steps.any():
        steps = np.abs(np.diff(sample.T))
    borders = steps > 0
    count = np.count_nonzero(borders)
    is_noisy = np.count_nonzero(borders[:, 1:] & borders[:, :-1]) > 0.3 * count
    is_shaded = len(classes) > 5 and np.count_nonzero(steps == 1) > 0.7 * count
    return not (is_noisy or is_shaded)


def _usual_range(values: NDArray[np.float32]) -> tuple[float, float]:
    sample = values[:: values.size // _RANGE_SAMPLES + 1].astype(np.float64)
    sample = sample[sample != _WHITES[-1]]  # Some sensors mark what is out of reach with it.
    if sample.size:
        low, high = np.percentile(sample, [_OUTLIERS_PERCENT, 100 - _OUTLIERS_PERCENT])
        if low < high:
            return float(low), float(high)
    return float(values.min()), float(values.max())


def _grey_range(low: float, high: float) -> tuple[float, float]:
    """A photo fills its scale, and keeps it. Depth uses a small part, which is spread out."""
    white, span = _white_of(low, high), high - low
    low -= span / 8  # The nearest is not as black as a hole.
    if white is None:
        return low, high
    # By degrees, from 40% of the scale to 80%, so that like pictures get like ranges.
    kept = min(max(span / white / 0.4 - 1, 0), 1) if span else 1
    return low * (1 - kept), high + (white - high) * kept


def _white_of(low: float, high: float) -> int | None:
    """The scale that such values use: 0 to 1, or 8 to 16 bits."""
    # Resampling overshoots a little, which must not change the scale.
    fitting = (w for w in _WHITES if -0.1 * w <= low and high <= 1.1 * w and -low <= 0.2 * high)
    return next(fitting, None)


def _to_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """From the scale that `values` use, or else from their own range."""
    if values.dtype == np.uint8:
        return values
    values = _to_floats(values)
    low, high = float(values.min()), float(values.max())
    if (white := _white_of(low, high)) is not None:
        low, high = 0, white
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
