"""The sources that fill a draft themselves: the Julia set, and raw frames from a pipe."""

import io
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import typer
from numpy.typing import NDArray

import framelane as fl
from framelane.cli.pub.records import DEFAULT_RATE, Cue, Job, Source
from framelane.errors import Error
from framelane.sources.julia import render_julia
from framelane.sources.pixel_formats import PIXEL_FORMATS, shape_of

_JULIA_SIZE = (1280, 720)


def julia_source(job: Job) -> Source:
    if (pix_fmt := job.form.pix_fmt or "rgb24") not in ("rgb24", "rgba"):
        raise typer.BadParameter("julia is rgb24 or rgba", param_hint="--pix-fmt")
    shape = shape_of(pix_fmt, *(job.form.size or _JULIA_SIZE))
    rate = min(job.fps or DEFAULT_RATE, job.max_fps or math.inf)  # Renders none to be thinned.
    canvas = None
    if job.is_in_a_vm and job.device != "cpu":  # Such a lane has no drafts on a GPU.
        canvas = fl.Memory.create(math.prod(shape), device=job.device).array(shape, "uint8")

    def cues(writer: fl.Writer) -> Iterator[Cue]:
        for index in itertools.count():
            content = writer.loan(shape, "uint8") if canvas is None else canvas
            render_julia(content.array if canvas is None else canvas, index / rate)
            yield Cue(content, index / rate, meta={"pix_fmt": pix_fmt})

    return cues


def raw_cues(
    job: Job, size: tuple[int, int], pipe: io.BufferedReader, writer: fl.Writer
) -> Iterator[Cue]:
    pix_fmt = job.form.pix_fmt or "rgb24"
    shape, dtype = shape_of(pix_fmt, *size), PIXEL_FORMATS[pix_fmt].dtype
    staging = None if job.device == "cpu" else np.empty(shape, dtype)
    padded = None if job.stride is None else np.empty((shape[0], job.stride), np.uint8)
    index, started = 0, time.monotonic()
    while pipe.peek(1):
        seconds = index / job.fps if job.fps else time.monotonic() - started
        content = writer.loan(shape, dtype, protect=False) if staging is None else staging
        array = content.array if isinstance(content, fl.Draft) else content
        target = array if padded is None else padded
        if (count := pipe.readinto(target.data)) < target.nbytes:
            raise Error(
                f"standard input ended within frame {index + 1}, after {count} of its "
                f"{target.nbytes} bytes. Is it really {size[0]}x{size[1]} {pix_fmt}? "
                "Check --size, --pix-fmt and --stride."
            )
        if padded is not None:
            _unpad(padded, array.view(np.uint8).reshape(shape[0], -1), pix_fmt)
        yield Cue(content, seconds, not job.fps, {"pix_fmt": pix_fmt})
        index += 1


def _unpad(padded: NDArray[Any], rows: NDArray[Any], pix_fmt: str) -> None:
    count, width = rows.shape
    whole = count * 2 // 3 if pix_fmt == "yuv420p" else count
    rows[:whole] = padded[:whole, :width]
    if whole < count:  # Rows of colour are half as long, and so is their stride.
        halves = padded[whole:].reshape(-1, padded.shape[1] // 2)
        rows[whole:].reshape(-1, width // 2)[:] = halves[:, : width // 2]
