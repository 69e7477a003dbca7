"""`framelane record`: lanes to a file."""

import enum
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from framelane._text import counted, printable
from framelane.cli.arguments import Frames, check_lane, check_time
from framelane.cli.running import Progress, until_stopped
from framelane.cli.text import size
from framelane.errors import Error
from framelane.lane.patterns import is_pattern

if TYPE_CHECKING:
    from framelane._output import OutputFile
    from framelane.recording.archive import Sink
    from framelane.recording.recorder import Tally

_UNITS_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SHORTEST_SEGMENT_S, _LONGEST_SEGMENT_S = 0.1, 1e9


class Codec(enum.StrEnum):
    zstd = "zstd"
    lz4 = "lz4"


def record(
    lanes: Annotated[
        list[str],
        typer.Argument(metavar="LANE...", help="Names, other addresses, or patterns: 'robot.*'."),
    ],
    path: Annotated[
        Path, typer.Argument(metavar="FILE", help="NAME.mcap, or NAME.mp4.", readable=False)
    ],
    frames: Frames = None,
    seconds: Annotated[
        float | None,
        typer.Option("--seconds", metavar="N", help="Stop N seconds after joining the first lane."),
    ] = None,
    reconnect: Annotated[
        bool, typer.Option("--reconnect", help="Wait for the next writer when one closes or dies.")
    ] = False,
    drop: Annotated[
        bool, typer.Option("--drop", help="Skip and count frames rather than delay a writer.")
    ] = False,
    compress: Annotated[
        Codec | None, typer.Option("--compress", help="Compress an .mcap file, losing nothing.")
    ] = None,
    segment: Annotated[
        float | None,
        typer.Option("--segment", metavar="SECONDS", help="Begin a new file this often."),
    ] = None,
    keep: Annotated[
        str | None,
        typer.Option(
            "--keep", metavar="DURATION", help="Remove older segments: 90s, 30m, 12h, 7d."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE, once the first frame has come.")
    ] = False,
) -> None:
    """Record lanes to a file, until their writers close or Ctrl-C.

    An .mcap file holds every value, meta and timestamp unchanged, for framelane play, Foxglove,
    Rerun and ROS 2. An .mp4 file is ordinary video of one lane. Without --drop no frame is skipped,
    so a writer waits if the recording falls behind.

    \b
    Examples:
      framelane record cam depth imu run.mcap
      framelane record 'robot.*' log.mcap --reconnect --segment 60 --keep 2h
      framelane record cam clip.mp4 --seconds 10
    """
    patterns = [lane for lane in lanes if is_pattern(lane)]
    names = [lane for lane in lanes if not is_pattern(lane)]
    _check_file(path, is_one_lane=len(set(names)) == 1 and not patterns, compress=compress)
    check_time(seconds, "--seconds")
    keep_s = _check_archive(segment, keep)
    for name in names:
        check_lane(name)

    # Imported here, so that --help does not pay for them.
    from framelane.recording import require_media
    from framelane.recording.archive import Archive
    from framelane.recording.recorder import Recorder

    require_media()
    sink_for = _sink_for(path, compress)
    archive = Archive(path, sink_for, overwrite=overwrite, segment_s=segment, keep_s=keep_s)
    failure = None
    with Progress() as progress, until_stopped(), archive:
        recorder = Recorder(
            archive,
            max_frames=frames,
            seconds=seconds,
            reconnect=reconnect,
            drop=drop,
            say=progress.say,
        )

        def total() -> str:
            return _described(list(recorder.tallies.values()), size(archive.size))

        for name in names:
            recorder.join(name)
        quoted = ", ".join(f'"{lane}"' for lane in lanes)
        what = f"lane {quoted} once it" if len(lanes) == len(names) == 1 else f"{quoted}, as each"
        progress.say(f"Recording {what} has a writer. Stop with Ctrl-C.")
        try:
            recorder.run(patterns, lambda: progress.show(total()))
            if not any(tally.frames for tally in recorder.tallies.values()):
                failure = Error(f"no frame came on {quoted}, so nothing was written")
        except Error as error:
            failure = error

    if failure and (archive.has_failed or not archive.finished):
        raise failure
    if not archive.finished:
        return typer.echo("Stopped before any frame.", err=True)
    if len(recorder.tallies) > 1:
        for lane, tally in sorted(recorder.tallies.items()):
            typer.echo(printable(f"  {lane}: {_described([tally])}"), err=True)
    place = f'"{path}"'
    if segment is not None:
        place = f'"{path.with_stem(f"{path.stem}-*")}" ({counted(archive.finished, "segment")})'
    if failure:
        raise Error(f"{str(failure).rstrip('.')}. {place} is finished, with {total()}.")
    return typer.echo(printable(f"Recorded {total()} to {place}."), err=True)


def _described(tallies: "list[Tally]", *notes: str) -> str:
    if missed := sum(tally.dropped for tally in tallies):
        notes += (f"{missed:,} missed",)
    frames = counted(sum(tally.frames for tally in tallies), "frame")
    return f"{frames} ({', '.join(notes)})" if notes else frames


def _check_file(path: Path, *, is_one_lane: bool, compress: Codec | None) -> None:
    if path.suffix.lower() not in (".mcap", ".mp4"):
        raise typer.BadParameter(f'"{path}" ends in neither .mcap nor .mp4', param_hint="FILE")
    if path.suffix.lower() == ".mp4" and not is_one_lane:
        advice = "a video holds one lane. Name one, or record to an .mcap file"
        raise typer.BadParameter(advice, param_hint="LANE")
    if path.suffix.lower() == ".mp4" and compress:
        raise typer.BadParameter("a video is compressed already", param_hint="--compress")


def _check_archive(segment: float | None, keep: str | None) -> float | None:
    """Gives `keep` in seconds."""
    check_time(segment, "--segment", _LONGEST_SEGMENT_S)
    if segment is not None and segment < _SHORTEST_SEGMENT_S:
        advice = f"give at least {_SHORTEST_SEGMENT_S} seconds"
        raise typer.BadParameter(advice, param_hint="--segment")
    if keep is None:
        return None
    if segment is None:
        raise typer.BadParameter("it removes segments, so add --segment", param_hint="--keep")
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd]?)", keep)
    if not match or not float(match[1]):
        advice = f'"{keep}" is not a duration such as 90s, 30m, 12h or 7d'
        raise typer.BadParameter(advice, param_hint="--keep")
    return float(match[1]) * _UNITS_S[match[2]]


def _sink_for(path: Path, compress: Codec | None) -> "Callable[[OutputFile], Sink]":
    if path.suffix.lower() == ".mp4":
        from framelane.recording.mp4_sink import Mp4Sink

        return Mp4Sink
    from framelane.recording.mcap_sink import McapSink

    return functools.partial(McapSink, compression=str(compress or ""))
