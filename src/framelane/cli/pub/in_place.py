"""The sources that fill a draft themselves: the Julia set, and raw frames on standard input."""

import itertools
import math
import os
import time
from collections.abc import Iterator

import numpy as np
import typer

import framelane as fl
from framelane.cli.pipes import widen_pipe
from framelane.cli.pub.records import DEFAULT_RATE, Cue, Job, Source
from framelane.errors import Error
from framelane.sources.julia import render_julia
from framelane.sources.pixel_formats import PIXEL_FORMATS, shape_of

_JULIA_SIZE = (1280, 720)
_STDIN = 0


def julia_source(job: Job) -> Source:
    if job.form.pix_fmt not in ("rgb24", "rgba"):
        raise typer.BadParameter("julia is rgb24 or rgba", param_hint="--pix-fmt")
    shape = shape_of(job.form.pix_fmt, *(job.form.size or _JULIA_SIZE))
    canvas = None
    if job.is_in_a_vm and job.device != "cpu":  # Such a lane has no drafts on a GPU.
        canvas = fl.Memory.create(math.prod(shape), device=job.device).array(shape, "uint8")

    def cues(writer: fl.Writer) -> Iterator[Cue]:
        for index in itertools.count():
            seconds = index / (job.fps or DEFAULT_RATE)
            content = writer.loan(shape, "uint8") if canvas is None else canvas
            render_julia(content.array if canvas is None else canvas, seconds)
            yield Cue(content, seconds)

    return cues


def raw_source(job: Job) -> Source:
    pix_fmt, size = job.form
    if size is None:
        raise typer.BadParameter("raw frames need --size, such as --size 1280x720")
    if job.loop:
        raise typer.BadParameter("standard input cannot start again", param_hint="--loop")
    if os.isatty(_STDIN):
        raise Error("standard input is a terminal. Pipe raw frames into it, as in --help.")
    shape, dtype = shape_of(pix_fmt, *size), PIXEL_FORMATS[pix_fmt].dtype
    widen_pipe(_STDIN)

    def cues(writer: fl.Writer) -> Iterator[Cue]:
        staging = None if job.device == "cpu" else np.empty(shape, dtype)
        with open(_STDIN, "rb", closefd=False) as stdin:
            if not stdin.peek(1):
                raise Error("standard input ended before any frame")
            index, started = 0, time.monotonic()
            while stdin.peek(1):
                seconds = index / job.fps if job.fps else time.monotonic() - started
                content = writer.loan(shape, dtype, protect=False) if staging is None else staging
                array = content.array if isinstance(content, fl.Draft) else content
                if (count := stdin.readinto(array.data)) < array.nbytes:
                    raise Error(
                        f"standard input ended within frame {index + 1}, after {count} of its "
                        f"{array.nbytes} bytes. Is it really {size[0]}x{size[1]} {pix_fmt}? "
                        "Check --size and --pix-fmt."
                    )
                yield Cue(content, seconds, is_live=not job.fps)
                index += 1

    return cues
