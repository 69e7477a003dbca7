"""The arguments of `framelane pub`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from framelane.cli.arguments import (
    Device,
    Frames,
    Lane,
    Loop,
    WaitForReaders,
    check_device,
    check_lane,
)
from framelane.cli.running import until_stopped
from framelane.sources.pixel_formats import PIXEL_FORMATS, Form, shape_of

_LONGEST_SIDE = 16384
_SLOWEST_RATE, _FASTEST_RATE = 0.001, 100_000


def pub(
    lane: Lane,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A video file, a URL, a camera such as /dev/video0, an image or a folder of them, "
            "julia, or - for raw frames on standard input.",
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
    frames: Frames = None,
    loop: Loop = False,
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
            f"{', '.join(PIXEL_FORMATS)}. Default: rgb24, or rgba for fmvk:.",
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
    """Publish a video, a camera, images or raw frames on a lane.

    Each frame's meta has its pixel format, "pix_fmt", and its time in seconds, "pts".

    \b
    Examples:
      framelane pub cam clip.mp4 --loop
      framelane pub cam /dev/video0 --size 1280x720
      framelane pub cam photos/ --fps 0 --wait-for-readers 1
      framelane pub cam julia --device cuda --size 1920x1080
      ffmpeg -i clip.mp4 -s 640x360 -pix_fmt rgb24 -f rawvideo - |
        framelane pub cam - --size 640x360
    """
    if "://" in lane:  # Later messages would show its password.
        raise typer.BadParameter("it is a URL. The lane comes first.", param_hint="LANE")
    check_lane(lane)
    check_device(device)
    if fps and not _SLOWEST_RATE <= fps <= _FASTEST_RATE:
        message = f"{fps:g} is neither 0 nor from {_SLOWEST_RATE} to {_FASTEST_RATE}"
        raise typer.BadParameter(message, param_hint="--fps")
    form = _parse_form(size, pix_fmt, is_fmvk=lane.startswith("fmvk:"))
    if ca_file is not None:
        _check_ca_file(ca_file)

    # Imported here, so that --help does not pay for them.
    from framelane.cli.pub.publishing import Tally, publish
    from framelane.cli.pub.records import Job

    tally = Tally()
    with until_stopped():
        job = Job(lane, source, form, device, fps, loop, ca_file)
        publish(job, frames, wait_for_readers, tally)
    typer.echo(f"Published {tally}.")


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
    if pix_fmt is None:
        pix_fmt = choices[0]
    if pix_fmt not in choices:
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
        shape_of(pix_fmt, width, height)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--size") from None
    return Form(pix_fmt, (width, height))
