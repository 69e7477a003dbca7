"""What a frame holds, in forms that a page or an image file can take."""

import contextlib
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
from framelane.picture import History, is_picture, render
from framelane.viewer.boxes import BOX_KEYS, read_boxes
from framelane.viewer.records import ArrayNote, FrameNote, Plot, Size

_JPEG_QUANTIZER = 3
_OVERSAMPLING = 1.3  # Steps are whole numbers, so a picture comes out smaller than asked for.
_ARRAYS = 64  # A model's weights are thousands of pictures, which no tile could show.
_SMALL_ARRAY = 64  # The most values that are listed.
_BOX_VALUES = 1 << 17
_PLOTS = 9
_LINES = 12  # Of one plot.
_META_ROWS = 24
_META_CHARACTERS = 200

_brief = reprlib.Repr()
_brief.maxlevel = 3
_brief.maxlist = _brief.maxdict = 8
_brief.maxstring = _brief.maxother = 60


class Sketch(NamedTuple):
    note: FrameNote
    pictures: list[NDArray[np.uint8]]


def sketch(lane: str, frame: Frame, tile: Size, histories: dict[str, History]) -> Sketch:
    """Reads only as many pixels as `tile` can show, and keeps nothing of the frame.

    `histories` is brought up to date, with one for each picture.
    """
    all_arrays, scalars = arrays_by_name(frame), scalars_by_name(frame)
    arrays = dict(itertools.islice(all_arrays.items(), _ARRAYS))
    for gone in histories.keys() - arrays.keys():
        del histories[gone]
    cell = _cell_size(tile, sum(map(is_picture, arrays.values())))
    notes, plots = [], []
    pictures: list[NDArray[np.uint8]] = []
    for name, array in arrays.items():
        note = ArrayNote(name, array.shape, str(array.dtype))
        notes.append(note)
        try:
            if is_picture(array):
                history = histories.setdefault(name, History())
                rendering = render(array, frame.meta, cell, history, arrays.values())
                pixels, note.reading, note.size = rendering
                if not pictures:
                    note.boxes, note.bad_boxes = read_boxes(_tags_of(frame, arrays), note.size)
                pictures.append(pixels)
            if math.prod(array.shape) <= _SMALL_ARRAY:
                values = array.copy().ravel().tolist()
                note.values = list(map(_as_figure, values))
                if values and note.size is None and name not in BOX_KEYS:
                    plots += _plots_of(name, values)
        except TypeError as error:  # Of a type that NumPy lacks.
            note.reading = str(error)
    meta = frame.meta if isinstance(frame.meta, dict) else {"meta": frame.meta}
    # Beside arrays, the numbers in meta are mostly counters and times.
    for name, value in (scalars if arrays or scalars else meta).items():
        if len(plots) < _PLOTS:
            plots += _plots_of(_as_text(name), [value])
    entries = [*scalars.items(), *(meta.items() if frame.meta is not None else ())]
    summary = FrameNote(
        lane=lane,
        seq=frame.seq,
        arrays=notes,
        array_count=len(all_arrays),
        meta=[(_as_text(name), _as_text(value)) for name, value in entries[:_META_ROWS]],
        meta_count=len(entries),
        plots=plots[:_PLOTS],
    )
    return Sketch(summary, pictures)


def encode(
    pixels: NDArray[np.uint8], codec: Literal["png", "mjpeg"], *, is_sharp: bool = False
) -> bytes:
    """A whole image file. It takes one thread, to leave the other cores to the pipeline.

    A sharp JPEG has a colour for each pixel, and not one for every four.
    """
    encoder = av.CodecContext.create(codec, "w")
    assert isinstance(encoder, av.VideoCodecContext)
    encoder.height, encoder.width, _ = pixels.shape
    encoder.pix_fmt = "rgb24" if codec == "png" else "yuvj444p" if is_sharp else "yuvj420p"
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


def _tags_of(frame: Frame, arrays: dict[str, Any]) -> dict[Any, Any]:
    """Where the boxes are: in `meta`, or else in arrays, which `meta` cannot hold."""
    meta = frame.meta if isinstance(frame.meta, dict) else {}
    if "boxes" in meta:
        return meta
    tags = {}
    for name in arrays.keys() & BOX_KEYS:
        if math.prod(arrays[name].shape) <= _BOX_VALUES:
            with contextlib.suppress(TypeError):
                tags[name] = arrays[name].copy().tolist()
    return meta | tags


def _plots_of(name: str, values: list[Any]) -> list[Plot]:
    """One, unless the values are not real numbers."""
    if not isinstance(values[0], int | float):
        return []
    shown = values[:_LINES]
    return [Plot(name, list(map(float, shown)), list(map(_as_figure, shown)), len(values))]


def _as_figure(value: Any) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else _brief.repr(value)
    return text if len(text) <= _META_CHARACTERS else f"{text[:_META_CHARACTERS]}…"
