"""Still images as upright pictures, in the order that a person would count them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from framelane.sources.conversion import Converted, convert
from framelane.sources.decoding import VideoError, find_video, truncated
from framelane.sources.pixel_formats import Form
from framelane.sources.video import open_file

_SUFFIXES = ("bmp", "exr", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp")


def is_image(path: Path) -> bool:
    return path.suffix[1:].lower() in _SUFFIXES


def list_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images in `folder`, in order, and whatever else is there. Hidden files are in neither.

    Raises:
        VideoError: the folder cannot be read, or has no image.
    """
    try:
        entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise VideoError(f'"{folder}" cannot be read: {error.strerror}') from None
    images: list[Path] = []
    others: list[Path] = []
    for path in sorted(entries, key=_natural_order):
        (images if is_image(path) and not path.is_dir() else others).append(path)
    if not images:
        raise VideoError(f'the folder "{folder}" has no images ({", ".join(_SUFFIXES)})')
    return images, others


def read_image(path: Path, form: Form) -> NDArray[Any]:
    return next(read_images(path, form, print)).pixels


def read_images(path: Path, form: Form, say: Callable[[str], None]) -> Iterator[Converted]:
    """Every page of the file. Raises VideoError if it is no whole image."""
    with open_file(path) as container:
        if (stream := find_video(path, container)) is not None:
            if stream.codec_context.name == "mjpeg":  # It would fill in a missing end silently.
                stream.codec_context.options = {"err_detect": "explode"}
            for frame in container.decode(stream):
                yield convert(frame, form)
                return
    raise truncated(path, "no picture in it can be decoded")


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    """`img2` comes before `img10`, whatever their case."""
    parts = re.split(r"(\d+)", path.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
