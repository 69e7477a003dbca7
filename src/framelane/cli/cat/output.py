"""Copying frames to standard output."""

import contextlib
import os
import select
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import framelane as fl
from framelane._text import counted
from framelane.cli.pipes import widen_pipe
from framelane.cli.running import Progress
from framelane.errors import Error
from framelane.lane.internal import arrays_by_name, layout_of_frame
from framelane.sources.pixel_formats import form_of

_STDOUT = 1
_IDLE_CHECK_S = 1


def write_frames(
    lane: str, limit: int | None, mode: Literal["fifo", "latest"], name: str | None
) -> None:
    if os.isatty(_STDOUT):
        raise Error("raw frames would garble this terminal. Pipe them into ffmpeg, or into a file.")
    reader = fl.Reader(lane, mode=mode, device="cpu", wait=False, name="framelane cat")
    widen_pipe(_STDOUT)
    first = None
    with reader, Progress() as progress, contextlib.suppress(BrokenPipeError):
        for count, frame in enumerate(_frames(reader, lane, progress), 1):
            array = _chosen_array(frame, name)
            kind, advice = _describe(array, frame.meta)
            if first is None:
                first = kind
                progress.say(f"The frames are {kind}. {advice}")
            elif kind != first:
                raise Error(
                    f"frame {count} is {kind}, unlike the earlier ones of {first}, and raw output "
                    "cannot show a change. framelane pub --size gives all frames one size."
                )
            _write(array)
            if count == limit:
                return
            progress.show(f"Wrote {counted(count, 'frame')}")


def _frames(reader: fl.Reader, lane: str, progress: Progress) -> Iterator[fl.Frame]:
    """Until the writer closes, or nobody is left at the other end of the output."""
    hang_up = select.poll()
    hang_up.register(_STDOUT, 0)
    is_silent = True
    while not hang_up.poll(0):
        try:
            yield reader.read(_IDLE_CHECK_S)
        except fl.EndOfStream:
            return
        except fl.Timeout:
            if is_silent:
                progress.say(f'Waiting for a frame on lane "{lane}".')
        is_silent = False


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


def _describe(array: NDArray[Any], meta: Any) -> tuple[str, str]:
    """What the frame is, and how to read it."""
    declared = meta.get("pix_fmt") if isinstance(meta, dict) else None
    form = form_of(array.shape, array.dtype.name, declared)
    if form is None or form.size is None:
        return f"{array.dtype} of shape {array.shape}", "That is no pixel format of ffmpeg's."
    size = "{}x{}".format(*form.size)
    flags = f"-f rawvideo -pixel_format {form.pix_fmt} -video_size {size}"
    return f"{size} {form.pix_fmt}", f"For ffmpeg or ffplay: {flags}"


def _write(array: NDArray[Any]) -> None:
    """Straight from the lane's memory, through no buffer."""
    rest = array.reshape(-1).view(np.uint8)
    try:
        while rest.size:
            rest = rest[os.write(_STDOUT, rest.data) :]
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write to standard output: {error.strerror}") from None
