"""The arguments of `framelane cat`."""

import enum
from typing import Annotated

import typer

from framelane.cli.arguments import Frames, check_lane
from framelane.cli.running import until_stopped


class Format(enum.StrEnum):
    RAW = "raw"
    NUT = "nut"


def cat(
    lane: Annotated[str, typer.Argument(metavar="LANE", help="A name, or any other address.")],
    frames: Frames = None,
    latest: Annotated[
        bool, typer.Option("--latest", help="Skip frames rather than make the writer wait.")
    ] = False,
    array: Annotated[
        str | None,
        typer.Option(
            "--array",
            metavar="NAME",
            help="Which one, if a frame has several: rgb, or a path like obs/rgb.",
        ),
    ] = None,
    container: Annotated[
        Format,
        typer.Option(
            "--format", help="raw is the bytes alone. nut adds their size, format and times."
        ),
    ] = Format.RAW,
) -> None:
    """Write a lane's frames to standard output, raw or in NUT.

    It waits for a writer, and stops when the writer closes. The flags that ffmpeg needs to read
    the frames go to standard error.

    \b
    Examples:
      framelane cat cam --format nut | ffplay -
      framelane cat cam |
        ffmpeg -f rawvideo -pixel_format rgb24 -video_size 1280x720 -framerate 30 -i - out.mp4
    """
    check_lane(lane)

    # Imported here, so that --help does not pay for it.
    from framelane.cli.cat.output import write_frames

    with until_stopped():
        write_frames(
            lane, frames, "latest" if latest else "fifo", array, as_nut=container is Format.NUT
        )
