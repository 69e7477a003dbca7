"""The arguments of `framelane pub`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from framelane.cli.arguments import (
    Device,
    Frames,
    Loop,
    WaitForReaders,
    check_device,
    check_lane,
)
from framelane.errors import Error
from framelane.sources.pixel_formats import PIXEL_FORMATS, Form, shape_of

_LONGEST_SIDE = 16384
_LONGEST_STRIDE = 8 * _LONGEST_SIDE
_SLOWEST_RATE, _FASTEST_RATE = 0.001, 100_000


def pub(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="LANE SOURCE | NAME=SOURCE...",
            help="A SOURCE is a video file, a URL, a camera such as /dev/video0, an image or a "
            "folder of them, julia, or - for standard input.",
        ),
    ],
    device: Device = "cpu",
    fps: Annotated[
        float | None,
        typer.Option(
            "--fps",
            metavar="N",
            help="Frames a second. 0 is as fast as the readers allow. Default: the source's own "
            "pace, or 30 for images and julia.",
        ),
    ] = None,
    max_fps: Annotated[
        float | None,
        typer.Option("--max-fps", metavar="N", help="Leave out frames beyond N a second."),
    ] = None,
    frames: Frames = None,
    loop: Loop = False,
    reconnect: Annotated[
        bool,
        typer.Option("--reconnect", help="Keep the lane open while a stream or a camera is down."),
    ] = False,
    wait_for_readers: WaitForReaders = 0,
    size: Annotated[
        str | None,
        typer.Option(
            "--size",
            metavar="WxH",
            help="The size of raw frames or of julia. Other sources are scaled to it.",
        ),
    ] = None,
    pix_fmt: Annotated[
        str | None,
        typer.Option(
            "--pix-fmt",
            metavar="FORMAT",
            help="The format of raw frames. Other sources are converted to it. One of "
            f"{', '.join(PIXEL_FORMATS)}. Default: rgb24, an image's own, or rgba for fmvk:.",
        ),
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(
            "--stride",
            metavar="BYTES",
            min=1,
            max=_LONGEST_STRIDE,
            help="From one row of a raw frame to the next, if rows are padded.",
        ),
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(
            "--option",
            "-o",
            metavar="KEY=VALUE",
            help="An input option for FFmpeg, such as input_format=mjpeg. Give it for each.",
        ),
    ] = None,
    ca_file: Annotated[
        Path | None,
        typer.Option(
            "--ca-file",
            metavar="FILE",
            help="The certificates to trust for TLS, in PEM form. Default: the system's store.",
        ),
    ] = None,
) -> None:
    """Publish videos, cameras, images or raw frames on lanes.

    Each frame's meta has its pixel format, "pix_fmt", and its time in seconds, "pts".

    \b
    Examples:
      framelane pub cam clip.mp4 --loop
      framelane pub cam /dev/video0 --size 1280x720 -o input_format=mjpeg
      framelane pub door=rtsp://door/live yard=rtsp://yard/live --reconnect
      framelane pub cam photos/ --fps 0 --wait-for-readers 1
      framelane pub cam julia --device cuda --size 1920x1080
      ffmpeg -re -i clip.mp4 -f yuv4mpegpipe - | framelane pub cam -
    """
    sources = _parse_sources(arguments)
    check_device(device)
    if fps and not _SLOWEST_RATE <= fps <= _FASTEST_RATE:
        message = f"{fps:g} is neither 0 nor from {_SLOWEST_RATE} to {_FASTEST_RATE}"
        raise typer.BadParameter(message, param_hint="--fps")
    if max_fps is not None and not _SLOWEST_RATE <= max_fps <= _FASTEST_RATE:
        message = f"{max_fps:g} is not from {_SLOWEST_RATE} to {_FASTEST_RATE}"
        raise typer.BadParameter(message, param_hint="--max-fps")
    form = _parse_form(size, pix_fmt, is_fmvk=any(lane.startswith("fmvk:") for lane in sources))
    if "-" in sources.values() and (loop or reconnect) and len(sources) == 1:
        hint = "--loop" if loop else "--reconnect"
        raise typer.BadParameter("standard input cannot start again", param_hint=hint)
    if stride is not None:
        _check_stride(stride, form, is_piped="-" in sources.values())
    if ca_file is not None:
        _check_ca_file(ca_file)
    options = _parse_options(option or [])

    # Imported here, so that --help does not pay for them.
    from framelane.cli.pub.publishing import publish, tally
    from framelane.cli.pub.records import Job

    shared = form, device, fps, loop, ca_file, reconnect, max_fps, stride, options, frames
    publishers = publish(
        [Job(lane, source, *shared, wait_for_readers) for lane, source in sources.items()]
    )
    failures = {each.job.lane: each.error for each in publishers if each.error is not None}
    if failures and len(sources) == 1:
        raise failures.popitem()[1]
    typer.echo(f"Published {tally(publishers)}.")
    if failures:
        raise Error(f"{len(failures)} of {len(sources)} sources failed: {', '.join(failures)}")


def _parse_sources(arguments: list[str]) -> dict[str, str]:
    """By lane. A NAME has no / or :, so an = in a URL or a path makes no pair."""
    matches = [re.fullmatch(r"([^=/:]+)=(.*)", each, re.DOTALL) for each in arguments]
    pairs = [(match[1], match[2]) for match in matches if match]
    if len(pairs) < len(arguments):
        if len(arguments) != 2 or (matches[0] and "://" in arguments[0]):
            raise typer.BadParameter("give LANE SOURCE, or NAME=SOURCE for each source")
        pairs = [(arguments[0], arguments[1])]
    sources: dict[str, str] = {}
    for lane, source in pairs:
        if "://" in lane:  # Later messages would show its password.
            raise typer.BadParameter("it is a URL. The lane comes first.", param_hint="LANE")
        check_lane(lane)
        if lane in sources:
            raise typer.BadParameter(f'"{lane}" is given twice', param_hint="NAME")
        if not source:  # It would be the current folder.
            raise typer.BadParameter("it is empty", param_hint="SOURCE")
        if source == "-" and "-" in sources.values():
            raise typer.BadParameter("only one can be standard input", param_hint="SOURCE")
        sources[lane] = source
    return sources


def _parse_options(texts: list[str]) -> dict[str, str]:
    """No message shows a value, which may be a secret."""
    from framelane.sources.decoding import require_pyav
    from framelane.sources.ffmpeg_options import is_option
    from framelane.sources.tls import TLS_OPTIONS

    options = {}
    for text in texts:
        if (match := re.fullmatch(r"([\w-]+)=(.*)", text, re.DOTALL)) is None:
            raise typer.BadParameter("give KEY=VALUE, such as input_format=mjpeg", param_hint="-o")
        key, options[match[1]] = match.groups()
        if key in TLS_OPTIONS:
            message = f'"{key}" would change how certificates are checked. Use --ca-file'
            raise typer.BadParameter(message, param_hint="-o")
        require_pyav()
        if not is_option(key):
            raise typer.BadParameter(f'FFmpeg has no input option "{key}"', param_hint="-o")
    return options


def _check_stride(stride: int, form: Form, *, is_piped: bool) -> None:
    import numpy as np

    if not is_piped or form.size is None:
        raise typer.BadParameter("it is for raw frames, with - and --size", param_hint="--stride")
    pix_fmt = form.pix_fmt or "rgb24"
    row = np.empty(shape_of(pix_fmt, *form.size)[1:], PIXEL_FORMATS[pix_fmt].dtype).nbytes
    if stride < row:
        raise typer.BadParameter(f"a row alone has {row} bytes", param_hint="--stride")
    if pix_fmt == "yuv420p" and stride % 2:
        raise typer.BadParameter("that of yuv420p is even", param_hint="--stride")


def _check_ca_file(path: Path) -> None:
    import ssl

    try:
        if path.is_file():  # FFmpeg reads it for each connection, so a pipe would not do.
            ssl.create_default_context(cafile=path)
            return
        problem = "is not a file"
    except ssl.SSLError:
        problem = "holds no certificate in PEM form"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    raise typer.BadParameter(f'"{path}" {problem}', param_hint="--ca-file")


def _parse_form(size: str | None, pix_fmt: str | None, *, is_fmvk: bool) -> Form:
    choices = ["rgba"] if is_fmvk else list(PIXEL_FORMATS)
    if pix_fmt is None and is_fmvk:
        pix_fmt = "rgba"
    if pix_fmt is not None and pix_fmt not in choices:
        message = f'"{pix_fmt}" is not among those that this lane takes: {", ".join(choices)}'
        raise typer.BadParameter(message, param_hint="--pix-fmt")
    if size is None:
        return Form(pix_fmt)
    sides = re.fullmatch(r"([0-9]{1,9})[xX]([0-9]{1,9})", size)
    if sides is None or not all(1 <= int(side) <= _LONGEST_SIDE for side in sides.groups()):
        message = f'"{size}" is not a size such as 1280x720, with sides of 1 to {_LONGEST_SIDE}'
        raise typer.BadParameter(message, param_hint="--size")
    width, height = map(int, sides.groups())
    try:
        shape_of(pix_fmt or "rgb24", width, height)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--size") from None
    return Form(pix_fmt, (width, height))
