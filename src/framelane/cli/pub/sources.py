"""What SOURCE stands for, as frames with their times."""

import functools
import itertools
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import typer

import framelane as fl
from framelane._text import without_secrets
from framelane.cli.pipes import widen_pipe
from framelane.cli.pub.in_place import julia_source, raw_cues
from framelane.cli.pub.notices import Notices
from framelane.cli.pub.records import DEFAULT_RATE, Cue, Job, Source
from framelane.sources.decoding import Decoded, Settings, require_pyav
from framelane.sources.images import is_image, list_images, read_images
from framelane.sources.pixel_formats import PIXEL_FORMATS
from framelane.sources.streams import Camera, Stream, keep_playing
from framelane.sources.video import decode_file, decode_pipe, describes_itself

_STDIN = 0


def prepare(job: Job, notices: Notices, stop: threading.Event) -> Source:
    """Checks all that can be checked now. What is live is opened only once the readers wait."""
    if job.source == "julia":
        return julia_source(job)
    if job.is_in_a_vm and job.device != "cpu":
        message = "this lane lies in host memory, and only julia is made on a GPU"
        raise typer.BadParameter(message, param_hint="--device")
    keeps_alpha = PIXEL_FORMATS[job.form.pix_fmt or "rgb24"].channels == (4,)
    settings = Settings(job.options, keeps_alpha, job.ca_file, notices.say_once, job.gpu)
    if job.source == "-":
        return _pipe_source(job, settings)
    require_pyav()
    path = Path(job.source)
    live_cues = functools.partial(_live_cues, job, notices, stop)
    if re.match(r"[A-Za-z][A-Za-z0-9+]*://", job.source):
        return functools.partial(live_cues, Stream(job.source, settings))
    if "://" in job.source and not os.path.exists(path):  # Later messages would show a password.
        raise fl.Error(f'"{without_secrets(job.source)}" is neither a URL nor a file')
    if _is_camera(path):
        return functools.partial(live_cues, Camera(path, settings, job.form.size, job.fps))
    if os.path.isfile(job.lane) and not os.path.exists(path):
        raise fl.Error(f'"{path}" does not exist. Is it the lane, which comes first?')
    if os.path.isdir(path):
        images, others = list_images(path)
        if others:
            more = f" and {len(others) - 1} more" if others[1:] else ""
            notices.say_once(f'Passing over what is no image: "{others[0].name}"{more}.')
        return _begun(_image_cues(job, images, notices))
    if is_image(path):
        return _begun(_image_cues(job, [path], notices))
    return _begun(_at_given_rate(job, decode_file(path, settings, loop=job.loop)))


def _is_camera(path: Path) -> bool:
    if os.path.exists(path):
        return path.is_char_device()
    return str(path).startswith(("/dev/video", "/dev/v4l/"))  # It may be plugged in later.


def _pipe_source(job: Job, settings: Settings) -> Source:
    if os.isatty(_STDIN):
        raise fl.Error("standard input is a terminal. Pipe frames into it, as in --help.")
    widen_pipe(_STDIN)

    def cues(writer: fl.Writer) -> Iterator[Cue]:
        with open(_STDIN, "rb", closefd=False) as pipe:
            if not (head := pipe.peek(1)):
                raise fl.Error("standard input ended before any frame")
            if job.form.size is None or describes_itself(head):
                yield from _at_given_rate(job, decode_pipe(pipe, settings))
            else:
                yield from raw_cues(job, job.form.size, pipe, writer)

    return cues


def _at_given_rate(job: Job, frames: Iterator[Decoded]) -> Iterator[Cue]:
    for index, decoded in enumerate(frames):
        if job.fps:
            yield Cue(decoded, index / job.fps)
        else:
            yield Cue(decoded, decoded.seconds, decoded.is_live)


def _image_cues(job: Job, images: list[Path], notices: Notices) -> Iterator[Cue]:
    paths = itertools.cycle(images) if job.loop else images
    pages = (page for path in paths for page in read_images(path, job.form, notices.say_once))
    for index, (pixels, meta) in enumerate(pages):
        yield Cue(pixels, index / (job.fps or DEFAULT_RATE), meta=meta)


def _live_cues(
    job: Job, notices: Notices, stop: threading.Event, source: Stream | Camera, writer: fl.Writer
) -> Iterator[Cue]:
    report = functools.partial(notices.report_outage, writer)
    frames = keep_playing(
        source, loop=job.loop, reconnect=job.reconnect, on_outage=report, stop=stop
    )
    if isinstance(source, Camera):  # It was asked for the rate.
        job = job._replace(fps=None)
    for cue in _at_given_rate(job, frames):
        if source.is_live and job.fps:
            message = "a live stream sets its own pace. To thin it, give --max-fps"
            raise typer.BadParameter(message, param_hint="--fps")
        yield cue


def _begun(cues: Iterator[Cue]) -> Source:
    """Takes the first one now, which shows whether the file can be read."""
    all_cues = itertools.chain([next(cues)], cues)
    return lambda _: all_cues
