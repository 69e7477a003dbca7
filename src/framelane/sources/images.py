"""Still images as upright pictures, in the order that a person would count them."""

import os
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane.sources.conversion import Converted, convert
from framelane.sources.decoding import VideoError
from framelane.sources.image_files import Page, Say, begins_as_a_still, is_animation, read_pages
from framelane.sources.pixel_formats import PIXEL_FORMATS, Form, form_of
from framelane.sources.video import is_joined_images

_SUFFIXES = (
    *("bmp", "exr", "gif", "jpeg", "jpg", "pbm", "pfm", "pgm"),
    *("png", "pnm", "ppm", "tif", "tiff", "webp"),
)
_NUMBER = re.compile(r"(\d+(?:\.\d+)*)")
_LUMA = (0.299, 0.587, 0.114)


def is_image(path: Path) -> bool:
    """An animated GIF or an .apng file by itself is a video, which has its own pace."""
    suffix = path.suffix.lower()
    if _has_image_suffix(path):
        return not (suffix == ".gif" and os.path.isfile(path) and is_animation(path))
    if suffix == ".apng" or not os.path.isfile(path):
        return False
    return begins_as_a_still(path) and not is_joined_images(path)


def list_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images in `folder`, in order, and whatever else is there. Hidden files are in neither.

    Raises:
        VideoError: the folder cannot be read, or has no image.
    """
    try:
        entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise VideoError(f'"{folder}" cannot be read: {error.strerror}') from None
    images = [path for path in entries if _has_image_suffix(path) and not path.is_dir()]
    if not images:
        raise VideoError(f'the folder "{folder}" has no images ({", ".join(_SUFFIXES)})')
    return _in_order(images), _in_order(list(set(entries).difference(images)))


def read_images(path: Path, form: Form, say: Say) -> Iterator[Converted]:
    """Every page of the file. The notices name no file, so that `say` can drop repeats.

    Raises:
        VideoError: the file is unreadable, too large, unsupported or damaged. The pages before
            the damage come first.
    """
    for page in read_pages(path, say):
        if form.pix_fmt is not None and page.pixels.shape[2] not in (1, 3, 4):
            count = page.pixels.shape[2]
            raise VideoError(f'"{path}" has {count} channels, which cannot become {form.pix_fmt}')
        yield _converted(page, form, say)


def _has_image_suffix(path: Path) -> bool:
    return path.suffix[1:].lower() in _SUFFIXES


def _in_order(paths: list[Path]) -> list[Path]:
    """`img2` comes before `img10`, whatever their case, and `7.15` before `7.2`."""
    numbers = (number for path in paths for number in _NUMBER.findall(path.stem))
    tails = {number.partition(".")[2] for number in numbers if number.count(".") == 1} - {"0"}
    # A float is not printed as 1.10, nor a counter as 1.05. Padded, both orders are the same.
    are_counters = any(t.endswith("0") for t in tails) and not any(t[0] == "0" for t in tails)

    def value(number: str) -> list[Decimal]:
        if number.count(".") == 1 and not are_counters:
            return [Decimal(number)]
        return [Decimal(part) for part in number.split(".")]

    def key(path: Path) -> tuple[list[Any], str]:
        parts = _NUMBER.split(path.stem.casefold())
        return [value(part) if index % 2 else part for index, part in enumerate(parts)], path.name

    return sorted(paths, key=key)


def _converted(page: Page, form: Form, say: Say) -> Converted:
    pixels = _upright(page.pixels, page.orientation)
    # Few programs take half floats, and single ones hold them exactly.
    pixels = pixels.astype("f4" if pixels.dtype == "f2" else pixels.dtype.name, copy=False)
    pix_fmt = form.pix_fmt or _own_format(pixels)
    if pix_fmt is not None:
        wanted = PIXEL_FORMATS[pix_fmt]
        pixels = _as_type(pixels, np.dtype(wanted.dtype), page.white, say)
        if pixels.dtype == np.uint8:
            return _from_bytes(pixels, Form(pix_fmt, form.size))
        pixels = _with_channels(pixels, *wanted.channels)
    if form.size is not None and form.size != pixels.shape[1::-1]:
        pixels = _resized(pixels, form.size)
    pixels = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return Converted(pixels, {"pix_fmt": pix_fmt} if pix_fmt else {})


def _own_format(pixels: NDArray[Any]) -> str | None:
    """8-bit grey is RGB, as in video, so that a few grey photos do not stand out of a folder."""
    own = form_of(pixels.shape, pixels.dtype.name, None)
    if own is None:
        return None
    return "rgb24" if own.pix_fmt == "gray" else own.pix_fmt


def _upright(pixels: NDArray[Any], orientation: object) -> NDArray[Any]:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def _white_of(dtype: np.dtype[Any]) -> int:
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


def _as_type(
    pixels: NDArray[Any], dtype: np.dtype[Any], white: int | None, say: Say
) -> NDArray[Any]:
    """White stays white. Signed and wide integers have no white, and keep their values."""
    if pixels.dtype == dtype:
        return pixels
    values = pixels.astype(np.float64)
    if pixels.dtype.kind == "f" or pixels.dtype in (np.uint8, np.uint16):
        values *= _white_of(dtype) / (white or _white_of(pixels.dtype))
    if dtype.kind != "f":
        values = values.round()
        if not 0 <= values.min() <= values.max() <= _white_of(dtype):
            say(f"Values of {pixels.dtype} are clipped to fit {dtype}. Leave out --pix-fmt.")
            values = np.nan_to_num(values).clip(0, _white_of(dtype))
    return values.astype(dtype)


def _with_channels(pixels: NDArray[Any], count: int = 1) -> NDArray[Any]:
    present = pixels.shape[2]
    if present == count:
        return pixels
    if count == 1:
        # Depth is often saved in three equal channels, and must not be rounded.
        if all(np.array_equal(pixels[..., 0], pixels[..., i], equal_nan=True) for i in (1, 2)):
            return pixels[..., :1]
        luma = pixels[..., :3] @ _LUMA
        grey: NDArray[Any] = luma if pixels.dtype.kind == "f" else luma.round()
        return grey.astype(pixels.dtype)[..., None]
    result = np.full((*pixels.shape[:2], count), _white_of(pixels.dtype), pixels.dtype)
    result[..., :3] = pixels[..., :3]
    return result


def _from_bytes(pixels: NDArray[Any], form: Form) -> Converted:
    """FFmpeg converts 8-bit pictures, as it does those of a video."""
    from av import VideoFrame

    own = {1: "gray", 3: "rgb24", 4: "rgba"}[pixels.shape[2]]
    pixels = np.ascontiguousarray(pixels[..., 0] if own == "gray" else pixels)
    if form.pix_fmt == own and form.size in (None, pixels.shape[1::-1]):
        return Converted(pixels, {"pix_fmt": own})
    frame = VideoFrame.from_ndarray(pixels, own)
    frame.color_range = 2  # Full.
    return convert(frame, form)


def _resized(pixels: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """FFmpeg would clip floats to 1."""
    from PIL import Image

    planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(pixels, 2, 0))
    resized = np.dstack([np.asarray(p.resize(size, Image.Resampling.BILINEAR)) for p in planes])
    return (resized if pixels.dtype.kind == "f" else resized.round()).astype(pixels.dtype)
