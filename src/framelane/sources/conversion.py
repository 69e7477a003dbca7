"""Turning a decoded frame into an upright array of the wanted form, and its meta."""

import struct
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from framelane.picture import COLOR_SPACES
from framelane.sources.decoding import VideoError
from framelane.sources.pixel_formats import PIXEL_FORMATS, Form, shape_of

if TYPE_CHECKING:
    from av import VideoFrame

# By whether a picture is mirrored across, and down, once it is transposed. One pass does it all,
# several times as fast as a flip of its own.
_TRANSPOSITIONS = {
    (False, False): "cclock_flip",
    (True, False): "clock",
    (False, True): "cclock",
    (True, True): "clock_flip",
}
# By the codes of ITU-T H.273, which FFmpeg uses. 2 is untagged.
_SOURCE_SPACES = {2: "bt601", 6: "bt601"} | {code: name for name, code in COLOR_SPACES.items()}
_FULL_RANGE = 2
# FFmpeg makes float colour only in planes, which PyAV then interleaves. Its float grey would
# keep the limited range, so that is made from 16 bits.
_MADE_AS = {"grayf32le": "gray16le", "rgbf32le": "gbrpf32le", "rgbaf32le": "gbrapf32le"}


class Converted(NamedTuple):
    pixels: NDArray[Any]
    """Upright and contiguous."""
    meta: dict[str, Any]
    """The keys of docs/sources.md. Each picture has a dict of its own."""


class Turn(NamedTuple):
    """What sets a picture upright, in this order."""

    transpose: bool = False
    mirror_x: bool = False
    """Left and right change places."""
    mirror_y: bool = False


class Plan(NamedTuple):
    """What becomes of a frame, wherever its pixels are converted."""

    pix_fmt: str
    size: tuple[int, int]
    """The width and height of the result, once it is upright."""
    turn: Turn
    source_space: str | None
    """The matrix of a YUV frame: a key of COLOR_SPACES, or None for a rare one."""
    source_range: str
    """That of a YUV frame: "limited" or "full"."""
    meta: dict[str, Any]
    """The result's. For YUV it names the matrix and the range to convert to."""


def plan_conversion(frame: "VideoFrame", form: Form, pixel_aspect: Fraction | None = None) -> Plan:
    """Reads only the frame's size and tags, so its pixels may lie on a GPU.

    Raises:
        VideoError: the pixel format cannot have this size.
    """
    pix_fmt, turn = form.pix_fmt or "rgb24", _turn_of(frame)
    size = form.size or (frame.width, frame.height)[:: -1 if turn.transpose else 1]
    try:
        shape_of(pix_fmt, *size)
    except ValueError as error:
        raise VideoError(f"{error}. Choose a size or another pixel format.") from None
    space = _SOURCE_SPACES.get(frame.colorspace)
    is_full = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
    meta: dict[str, Any] = {"pix_fmt": pix_fmt}
    if PIXEL_FORMATS[pix_fmt].is_planar:
        # JPEG has the full range, which most readers of nv12 and yuv420p do not expect.
        meta |= {"color_space": space or "bt601", "color_range": "limited"}
    if pixel_aspect and pixel_aspect != 1 and form.size is None:
        sides = [pixel_aspect.numerator, pixel_aspect.denominator]
        meta["pixel_aspect"] = sides[::-1] if turn.transpose else sides
    return Plan(pix_fmt, (size[0], size[1]), turn, space, "full" if is_full else "limited", meta)


def convert(frame: "VideoFrame", form: Form, pixel_aspect: Fraction | None = None) -> Converted:
    """Carries out `plan_conversion` on the CPU. `pixel_aspect` is the stream's sample aspect ratio.

    Raises:
        VideoError: the frame cannot have this form.
    """
    from av import FFmpegError

    plan = plan_conversion(frame, form, pixel_aspect)
    try:
        frame = _reformatted(frame, plan)
        pixels = (_turned(frame, plan.turn) if any(plan.turn) else frame).to_ndarray()
    except FFmpegError as error:
        wanted = "{}x{} {}".format(*plan.size, plan.pix_fmt)
        raise VideoError(f"FFmpeg cannot convert a picture to {wanted}: {error.strerror}") from None
    if plan.pix_fmt == "grayf32le":
        pixels = np.divide(pixels, 65535, dtype=np.float32)
    return Converted(np.ascontiguousarray(pixels), plan.meta)


def _turn_of(frame: "VideoFrame") -> Turn:
    """`frame.rotation` would miss that a selfie is mirrored."""
    from av.sidedata.sidedata import SideDataContainer

    # `frame.side_data` makes a cycle, which keeps the pixels until the garbage collector runs.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return Turn()
    x_by_x, y_by_x, _, x_by_y, y_by_y = struct.unpack_from("=5i", matrix)
    if abs(y_by_x) > abs(x_by_x):
        return Turn(True, x_by_y < 0, y_by_x < 0)
    return Turn(False, x_by_x < 0, y_by_y < 0)


def _reformatted(frame: "VideoFrame", plan: Plan) -> "VideoFrame":
    width, height = plan.size[::-1] if plan.turn.transpose else plan.size
    space = plan.meta.get("color_space")
    return frame.reformat(
        width,
        height,
        _MADE_AS.get(plan.pix_fmt, plan.pix_fmt),
        dst_colorspace=None if space in (None, plan.source_space) else COLOR_SPACES[space],
        dst_color_range="MPEG" if space else "JPEG",
    )


def _turned(frame: "VideoFrame", turn: Turn) -> "VideoFrame":
    from av.filter import Graph

    graph = Graph()
    graph.threads = 1  # Starting more for each frame costs more than they save.
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    if turn.transpose:
        steps = [graph.add("transpose", _TRANSPOSITIONS[turn.mirror_x, turn.mirror_y])]
    else:
        flips = ("hflip", turn.mirror_x), ("vflip", turn.mirror_y)
        steps = [graph.add(name) for name, is_needed in flips if is_needed]
    graph.link_nodes(source, *steps, graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()
