"""What SOURCE stands for, as frames that are ready to publish."""

import contextlib
import itertools
import os
import queue
import re
import threading
from collections.abc import Iterator
from pathlib import Path

import typer

import framelane as fl
from framelane.cli.pub.in_place import julia_source, raw_source
from framelane.cli.pub.records import DEFAULT_RATE, Cue, Job, Source
from framelane.cli.running import Progress
from framelane.sources.decoding import require_pyav
from framelane.sources.images import is_image, list_images, read_image
from framelane.sources.streams import read_camera, read_stream
from framelane.sources.video import read_video


def prepare(job: Job, progress: Progress) -> Source:
    """Checks all that can be checked now. What is live is opened only once the readers wait."""
    if job.source == "julia":
        return julia_source(job)
    if job.is_in_a_vm and job.device != "cpu":
        message = "this lane lies in host memory, and only julia is made on a GPU"
        raise typer.BadParameter(message, param_hint="--device")
    if job.source == "-":
        return raw_source(job)
    if not job.source:  # It would be the current folder.
        raise typer.BadParameter("it is empty", param_hint="SOURCE")
    require_pyav()
    path = Path(job.source)
    if re.match(r"[A-Za-z][A-Za-z0-9+]*://", job.source):
        return _in_background(_stream_cues(job))
    if os.path.isfile(job.lane) and not os.path.exists(path):
        raise fl.Error(f'"{path}" does not exist. Is it the lane, which comes first?')
    if os.path.isdir(path):
        images, others = list_images(path)
        if others:
            more = f" and {len(others) - 1} more" if others[1:] else ""
            progress.say(f'Passing over what is no image: "{others[0].name}"{more}.')
        return _begun(_image_cues(job, images))
    if os.path.exists(path) and path.is_char_device():
        pictures = read_camera(path, job.form, job.fps)
        return _in_background(Cue(*picture, is_live=True) for picture in pictures)
    return _begun(_image_cues(job, [path]) if is_image(path) else _file_cues(job))


def _file_cues(job: Job) -> Iterator[Cue]:
    for index, (pixels, seconds) in enumerate(read_video(job.source, job.form, loop=job.loop)):
        yield Cue(pixels, index / job.fps if job.fps else seconds)


def _image_cues(job: Job, images: list[Path]) -> Iterator[Cue]:
    for index, path in enumerate(itertools.cycle(images) if job.loop else images):
        yield Cue(read_image(path, job.form), index / (job.fps or DEFAULT_RATE))


def _stream_cues(job: Job) -> Iterator[Cue]:
    pictures = read_stream(job.source, job.form, loop=job.loop, ca_file=job.ca_file)
    for index, ((pixels, seconds), is_live) in enumerate(pictures):
        if is_live and job.fps:
            raise typer.BadParameter("a live stream sets its own pace", param_hint="--fps")
        yield Cue(pixels, index / job.fps if job.fps else seconds, is_live)


def _begun(cues: Iterator[Cue]) -> Source:
    """Takes the first one now, which shows whether the file can be read."""
    all_cues = itertools.chain([next(cues)], cues)
    return lambda _: all_cues


def _in_background(cues: Iterator[Cue]) -> Source:
    """FFmpeg answers no signal while it waits for input. The main thread must."""
    handed: queue.Queue[Cue | Exception | None] = queue.Queue(1)
    unwanted = threading.Event()

    def produce() -> None:
        try:
            for cue in cues:
                handed.put(cue)
                if unwanted.is_set():
                    return
            handed.put(None)
        except Exception as error:
            handed.put(error)

    def consume(_: fl.Writer) -> Iterator[Cue]:
        threading.Thread(target=produce, name="framelane-source", daemon=True).start()
        try:
            while (item := handed.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            unwanted.set()
            with contextlib.suppress(queue.Empty):
                handed.get_nowait()  # Room for the last that it puts.

    return consume
