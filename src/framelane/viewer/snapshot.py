"""Saves a lane's newest frame as an image file."""

import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import framelane as fl
from framelane._output import OutputFile
from framelane.lane.internal import arrays_by_name
from framelane.picture import NotAPicture, is_picture, render
from framelane.viewer.contents import encode
from framelane.viewer.tile import open_reader

_LONGEST_JPEG_SIDE = 65500


def save_snapshot(address: str, path: Path, *, timeout: float, overwrite: bool) -> tuple[int, int]:
    """Returns the width and height. A file at `path` is replaced only by a whole image."""
    with OutputFile(path, overwrite=overwrite) as file:
        pixels = _next_picture(address, timeout)
        is_png = path.suffix.lower() == ".png"
        if not is_png and max(pixels.shape) > _LONGEST_JPEG_SIDE:
            raise fl.Error(f"a JPEG has at most {_LONGEST_JPEG_SIDE} pixels a side. Use .png.")
        file.write(encode(pixels, "png" if is_png else "mjpeg"))
        file.keep()
    return pixels.shape[1], pixels.shape[0]


def _next_picture(address: str, timeout: float) -> NDArray[np.uint8]:
    deadline = time.monotonic() + timeout
    with open_reader(address, timeout=timeout) as reader:
        try:
            frame = reader.read(max(deadline - time.monotonic(), 0))
        except fl.Timeout:
            raise fl.Timeout(f'no frame came on lane "{address}" within {timeout:g} s') from None
        except fl.PeerDied:
            raise fl.PeerDied(f'the writer of lane "{address}" died before any frame') from None
        with frame:
            return _side_by_side(frame)


def _side_by_side(frame: fl.Frame) -> NDArray[np.uint8]:
    arrays = arrays_by_name(frame).values()
    pictures = [
        render(array, frame.meta, beside=arrays).pixels for array in arrays if is_picture(array)
    ]
    if not pictures:
        held = ", ".join(f"{array.dtype} of shape {array.shape}" for array in arrays)
        raise NotAPicture(f"the frame holds no picture, only {held or 'its meta'}")
    height = max(map(len, pictures))
    return np.hstack([np.pad(p, [(0, height - len(p)), (0, 0), (0, 0)]) for p in pictures])
