"""Copying frames to standard output."""

import contextlib
import os
import select
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

import framelane as fl
from framelane._text import counted
from framelane.cli.pipes import widen_pipe
from framelane.cli.running import Progress
from framelane.errors import Error
from framelane.lane.internal import arrays_by_name, layout_of_frame, published_ns_of
from framelane.picture import colors_of, pixel_aspect_of
from framelane.sources.decoding import require_pyav
from framelane.sources.pixel_formats import PIXEL_FORMATS, Form, form_of

if TYPE_CHECKING:
    from framelane.cli.cat.nut import NutMuxer

_STDOUT = 1
_IDLE_CHECK_S = 1
_FFMPEG_SPACES = {"bt601": "smpte170m", "bt709": "bt709", "bt2020": "bt2020nc"}


class _Kind(NamedTuple):
    """What must stay the same from frame to frame."""

    name: str
    form: Form | None = None
    """None unless it is a picture."""
    colors: tuple[str, str] | None = None
    """The matrix and range of YUV."""
    pixel_aspect: Fraction = Fraction(1)


def write_frames(
    lane: str, limit: int | None, mode: Literal["fifo", "latest"], name: str | None, *, as_nut: bool
) -> None:
    if os.isatty(_STDOUT):
        raise Error("raw frames would garble this terminal. Pipe them into ffmpeg, or into a file.")
    if as_nut:
        require_pyav()
    reader = fl.Reader(lane, mode=mode, device="cpu", wait=False, name="framelane cat")
    widen_pipe(_STDOUT)
    first, muxer = None, None
    with reader, Progress() as progress, contextlib.suppress(BrokenPipeError):
        for count, frame in enumerate(_frames(reader, lane, progress), 1):
            array = _chosen_array(frame, name)
            kind = _kind_of(array, frame.meta)
            if first is None:
                first, muxer = kind, _nut_muxer(kind) if as_nut else None
                progress.say(f"The frames are {kind.name}. {_advice(kind, as_nut)}")
            elif kind != first:
                raise Error(
                    f"frame {count} is {kind.name}, unlike the earlier ones of {first.name}, and "
                    "raw video cannot show a change. framelane pub --size and --pix-fmt give all "
                    "frames one form."
                )
            data = array.reshape(-1).view(np.uint8)
            if muxer is None:
                _write(data.data)  # Straight from the lane's memory, through no buffer.
            else:
                for chunk in muxer.mux(data, published_ns_of(frame), frame.meta):
                    _write(memoryview(chunk))
            if count == limit:
                return
            progress.show(f"Wrote {counted(count, 'frame')}")


def _frames(reader: fl.Reader, lane: str, progress: Progress) -> Iterator[fl.Frame]:
    """Until the writer closes, or nobody is left at the other end of the output."""
    hang_up = select.poll()
    hang_up.register(_STDOUT, 0)
    is_first_read = True
    while not hang_up.poll(0):
        try:
            yield reader.read(_IDLE_CHECK_S)
        except fl.EndOfStream:
            return
        except fl.Timeout:
            if is_first_read:
                progress.say(f'Waiting for a frame on lane "{lane}".')
        is_first_read = False


def _chosen_array(frame: fl.Frame, name: str | None) -> NDArray[Any]:
    arrays = arrays_by_name(frame)
    if not arrays:
        raise Error(f"frame {frame.seq} has no array to write")
    if name is None and len(arrays) == 1:
        (name,) = arrays
    if name is None or name not in arrays:
        choices = ", ".join(f'"{each}"' for each in arrays if layout_of_frame(frame).is_dict)
        remedy = f"the arrays {choices}. Choose one with" if choices else "one array. Leave out"
        raise Error(f"the frames have {remedy} --array.")
    return np.asarray(arrays[name])


def _kind_of(array: NDArray[Any], meta: Any) -> _Kind:
    declared = meta.get("pix_fmt") if isinstance(meta, dict) else None
    form = form_of(array.shape, array.dtype.name, declared)
    if form is None or form.size is None or form.pix_fmt is None:
        return _Kind(f"{array.dtype} of shape {array.shape}")
    name = "{}x{} {}".format(*form.size, form.pix_fmt)
    colors = colors_of(meta) if PIXEL_FORMATS[form.pix_fmt].is_planar else None
    if colors and colors != colors_of(None):
        name += " ({}, {} range)".format(*colors)
    if (aspect := pixel_aspect_of(meta)) != 1:
        name += f" with pixels of {aspect.numerator}:{aspect.denominator}"
    return _Kind(name, form, colors, aspect)


def _advice(kind: _Kind, as_nut: bool) -> str:
    if kind.form is None or kind.form.size is None:
        return "That is no pixel format of ffmpeg's."
    size = "{}x{}".format(*kind.form.size)
    flags = (
        "-f nut" if as_nut else f"-f rawvideo -pixel_format {kind.form.pix_fmt} -video_size {size}"
    )
    filters = []
    if kind.colors and kind.colors != colors_of(None):
        space, color_range = kind.colors
        filters.append(f"setparams=colorspace={_FFMPEG_SPACES[space]}:range={color_range}")
    if kind.pixel_aspect != 1 and not as_nut:
        filters.append(f"setsar={kind.pixel_aspect}")
    after = f", and after the input: -vf {','.join(filters)}" if filters else ""
    return f"For ffmpeg or ffplay: {flags}{after}"


def _nut_muxer(kind: _Kind) -> "NutMuxer":
    from framelane.cli.cat.nut import NutMuxer

    pix_fmt, size = kind.form or (None, None)
    if pix_fmt is None or size is None or PIXEL_FORMATS[pix_fmt].dtype == "float32":
        raise Error(f"NUT holds pictures of 8 or 16 bits, not {kind.name}. Leave out --format.")
    # NUT's own field for these is not used by FFmpeg.
    tags = dict(zip(("color_space", "color_range"), kind.colors or (), strict=False))
    return NutMuxer(pix_fmt, size, kind.pixel_aspect, tags)


def _write(rest: memoryview) -> None:
    try:
        while rest:
            rest = rest[os.write(_STDOUT, rest) :]
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write to standard output: {error.strerror}") from None
