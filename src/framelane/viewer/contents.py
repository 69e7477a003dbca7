"""What a frame holds, in forms that a page or an image file can take."""

import itertools
import math
import reprlib
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from framelane.lane.frame import Frame
from framelane.lane.internal import arrays_by_name, scalars_by_name
from framelane.picture import is_picture, render
from framelane.viewer.records import ArrayNote, FrameNote, Size

_JPEG_QUANTIZER = 3
_OVERSAMPLING = 1.3  # Steps are whole numbers, so a picture comes out smaller than asked for.
_ARRAYS = 64  # A model's weights are thousands of pictures, which no tile could show.
_META_ROWS = 24
_META_CHARACTERS = 200

_brief = reprlib.Repr()
_brief.maxlevel = 3
_brief.maxlist = _brief.maxdict = 8
_brief.maxstring = _brief.maxother = 60


class Sketch(NamedTuple):
    note: FrameNote
    pictures: list[NDArray[np.uint8]]


def sketch(lane: str, frame: Frame, tile: Size) -> Sketch:
    """Reads only as many pixels as `tile` can show, and keeps nothing of the frame."""
    arrays = dict(itertools.islice(arrays_by_name(frame).items(), _ARRAYS))
    cell = _cell_size(tile, sum(map(is_picture, arrays.values())))
    notes, pictures = [], []
    for name, array in arrays.items():
        pixels, reading = None, ""
        if is_picture(array):
            try:
                pixels, reading = render(array, frame.meta, cell)
                pictures.append(pixels)
            except TypeError as error:  # Of a type that NumPy lacks.
                reading = str(error)
        notes.append(ArrayNote(name, array.shape, str(array.dtype), reading, pixels is not None))
    rows = _meta_rows(scalars_by_name(frame)) + _meta_rows(frame.meta)
    return Sketch(FrameNote(lane, frame.seq, notes, rows), pictures)


def encode(pixels: NDArray[np.uint8], codec: Literal["png", "mjpeg"]) -> bytes:
    """A whole image file. It takes one thread, to leave the other cores to the pipeline."""
    encoder = av.CodecContext.create(codec, "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.height, encoder.width, _ = pixels.shape
    encoder.pix_fmt = "rgb24" if codec == "png" else "yuvj420p"
    encoder.time_base = Fraction(1)
    encoder.thread_count = 1
    encoder.qmin = encoder.qmax = _JPEG_QUANTIZER
    if codec == "mjpeg":
        encoder.options = {"huffman": "default"}  # Fitting the tables takes a second pass.
    frame = av.VideoFrame.from_numpy_buffer(pixels, "rgb24")
    packets = encoder.encode(frame.reformat(format=encoder.pix_fmt, threads=1)) + encoder.encode()
    return b"".join(map(bytes, packets))


def _cell_size(tile: Size, count: int) -> Size:
    """The page lays `count` pictures out in a grid that is as square as can be."""
    columns = math.ceil(math.sqrt(count)) or 1
    rows = math.ceil(count / columns) or 1
    return math.ceil(tile[0] * _OVERSAMPLING / columns), math.ceil(tile[1] * _OVERSAMPLING / rows)


def _meta_rows(meta: Any) -> list[tuple[str, str]]:
    """Names and values as text, cut to what a person would read."""
    if not isinstance(meta, dict):
        return [] if meta is None else [("meta", _as_text(meta))]
    shown = itertools.islice(meta.items(), _META_ROWS)
    rows = [(_as_text(name), _as_text(value)) for name, value in shown]
    if len(meta) > _META_ROWS:
        rows.append(("…", f"{len(meta) - _META_ROWS} more"))
    return rows


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else _brief.repr(value)
    return text if len(text) <= _META_CHARACTERS else f"{text[:_META_CHARACTERS]}…"
