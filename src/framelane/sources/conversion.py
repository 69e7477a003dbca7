"""Turning a decoded frame into an upright array of the wanted form."""

import struct
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from framelane.sources.decoding import VideoError
from framelane.sources.pixel_formats import PIXEL_FORMATS, Form, shape_of

if TYPE_CHECKING:
    from av import VideoFrame

# By whether a picture is mirrored across, and down, once it is transposed. One pass does it all,
# several times as fast as a flip of its own.
_TRANSPOSITIONS = {
    (False, False): ("transpose", "cclock_flip"),
    (True, False): ("transpose", "clock"),
    (False, True): ("transpose", "cclock"),
    (True, True): ("transpose", "clock_flip"),
}
_Filter = tuple[str, str | None]  # FFmpeg's name for it, and its argument.


def to_pixels(frame: "VideoFrame", form: Form) -> NDArray[Any]:
    """The frame, with its rotation tag applied. The array is contiguous."""
    from av import FFmpegError

    turns = _turns(frame)
    width, height = frame.width, frame.height
    if form.size is not None:
        is_on_its_side = any(name == "transpose" for name, _ in turns)
        width, height = form.size[::-1] if is_on_its_side else form.size
    # JPEG has the full range, which readers of nv12 and yuv420p do not expect.
    color_range = "MPEG" if PIXEL_FORMATS[form.pix_fmt].is_planar else None
    try:
        shape_of(form.pix_fmt, width, height)
        frame = frame.reformat(width, height, form.pix_fmt, dst_color_range=color_range)
        return np.ascontiguousarray((_filtered(frame, turns) if turns else frame).to_ndarray())
    except FFmpegError as error:
        wanted = f"{width}x{height} {form.pix_fmt}"
        raise VideoError(f"FFmpeg cannot convert a picture to {wanted}: {error.strerror}") from None
    except ValueError as error:
        raise VideoError(f"{error}. Choose a size or another pixel format.") from None


def _turns(frame: "VideoFrame") -> list[_Filter]:
    """The filters that set it upright. `frame.rotation` would miss that a selfie is mirrored."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    x_by_x, y_by_x, _, x_by_y, y_by_y = struct.unpack_from("=5i", matrix)
    if abs(y_by_x) > abs(x_by_x):
        return [_TRANSPOSITIONS[x_by_y < 0, y_by_x < 0]]
    return [(name, None) for name, scale in (("hflip", x_by_x), ("vflip", y_by_y)) if scale < 0]


def _filtered(frame: "VideoFrame", filters: list[_Filter]) -> "VideoFrame":
    from av.filter import Graph

    graph = Graph()
    graph.threads = 1  # Starting more for each frame costs more than they save.
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    steps = [graph.add(name, argument) for name, argument in filters]
    graph.link_nodes(source, *steps, graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()
