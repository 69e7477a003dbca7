"""`framelane play`: a recording to its lanes."""

import contextlib
import itertools
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from framelane._text import counted
from framelane.cli.arguments import Loop, check_lane, check_time
from framelane.cli.running import Progress, await_readers, until_stopped
from framelane.errors import Error

if TYPE_CHECKING:
    from framelane.lane.frame import Draft
    from framelane.recording.format import RecordedFrame

_MAX_LANES = 1024
_SLOWEST_SPEED = 0.001


def play(
    path: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="An .mcap file from framelane record, or a ROS 2 bag."),
    ],
    target: Annotated[
        str | None,
        typer.Argument(metavar="[LANE]", help="Where to publish a single lane. Default: its name."),
    ] = None,
    lanes: Annotated[
        list[str] | None,
        typer.Option("--lane", metavar="NAME", help="Play only this lane or pattern. Repeatable."),
    ] = None,
    start: Annotated[
        float, typer.Option("--start", metavar="N", help="Skip the first N seconds.")
    ] = 0,
    seconds: Annotated[
        float | None, typer.Option("--seconds", metavar="N", help="Play N seconds of the file.")
    ] = None,
    speed: Annotated[
        float,
        typer.Option(
            "--speed", metavar="N", help="2 is twice as fast, and 0 as fast as the readers allow."
        ),
    ] = 1,
    loop: Loop = False,
    wait_for_readers: Annotated[
        int,
        typer.Option(
            "--wait-for-readers", metavar="N", min=0, max=256, help="Begin once each lane has N."
        ),
    ] = 0,
    restamp: Annotated[
        bool,
        typer.Option(
            "--restamp", help="Stamp frames as they are played, not as they were recorded."
        ),
    ] = False,
) -> None:
    """Publish a recording's lanes, with the recorded timing.

    Frames keep their values, meta and timestamp_ns. Of a ROS 2 bag, it plays the images. For a
    video file, use framelane pub.

    \b
    Examples:
      framelane play run.mcap
      framelane play run.mcap --lane 'robot.*' --start 60 --seconds 10 --loop
      framelane play run.mcap replay --lane cam --speed 0 --wait-for-readers 1
    """
    if speed and not _SLOWEST_SPEED <= speed < math.inf:
        advice = f"give 0, or a finite speed of at least {_SLOWEST_SPEED}"
        raise typer.BadParameter(advice, param_hint="--speed")
    if not 0 <= start < math.inf:
        raise typer.BadParameter(f"{start:g} is not a time of 0 or more", param_hint="--start")
    check_time(seconds, "--seconds")
    if target is not None:
        if target.endswith((".mcap", ".db3")):  # As from `play log-*.mcap`.
            advice = f'"{target}" is a second recording, and play takes one at a time'
            raise typer.BadParameter(advice, param_hint="LANE")
        check_lane(target)

    # Imported here, so that --help does not pay for them.
    from framelane.lane.writer import Writer
    from framelane.recording.opening import open_recording
    from framelane.sources.pacing import Pacer

    recording = open_recording(path, lanes=lanes or None, start=start, seconds=seconds)
    from framelane.recording.player import Player, timeline  # Opening checked for its extra.

    is_fmvk, played, pacer = (target or "").startswith("fmvk:"), 0, Pacer(speed or math.inf)
    with Progress() as progress, recording:
        addresses = _addresses(path, recording.lanes, target)
        named: set[str] = set()

        def name_skipped() -> None:
            for topic, what in list(recording.skipped.items()):
                if topic not in named:
                    named.add(topic)
                    progress.say(f"Skipping {topic}, which holds {what}.")

        def before_publishing(due_s: float, frame: "RecordedFrame", draft: "Draft") -> None:
            nonlocal played
            draft.meta = None if is_fmvk else frame.contents.notes
            draft.timestamp_ns = None if restamp else frame.contents.timestamp_ns
            played += 1
            progress.show(f"{counted(played, 'frame')}, {due_s:.0f} s")
            if len(recording.skipped) > len(named):
                name_skipped()
            pacer.wait_until(due_s)

        frames = timeline(recording, loop=loop)
        first = next(frames, None)  # Readers never hear of a file that does not open.
        name_skipped()
        if first is None:
            raise Error(f'"{path}" lasts {recording.seconds:.3f} s, and has no frame to play there')
        if not recording.is_finished:
            progress.say(f'Warning: "{path}" was cut short. It plays up to its last whole chunk.')
        if is_fmvk and first[1].contents.notes is not None:
            progress.say("Warning: the FMVK format has no room for meta, so it is left out.")
        frames, writers = itertools.chain([first], frames), dict[str, Writer]()
        with until_stopped(), Player(frames, writers) as player, contextlib.ExitStack() as stack:
            for lane, address in addresses.items():
                writers[lane] = stack.enter_context(Writer(address))
            if target is None:
                line = f"Playing {', '.join(addresses.values())}"
                if wait_for_readers:
                    line += f", once each has {counted(wait_for_readers, 'reader')}"
                progress.say(f"{line}.")
            for writer in writers.values():
                await_readers(writer, wait_for_readers, progress.say)
            player.run(before_publishing)
        name_skipped()
        progress.say(f"Played {counted(played, 'frame')}.")


def _addresses(path: Path, lanes: tuple[str, ...], target: str | None) -> dict[str, str]:
    """A file never chooses a path or a region to write to, only names in the lane folder."""
    from framelane.lane.address import parse_address
    from framelane.recording.recording import plain_name

    if target is not None and len(lanes) > 1:
        raise Error(
            f'"{path}" has {len(lanes)} lanes: {", ".join(lanes[:20])}. Choose the one for '
            f'"{target}" with --lane, or leave "{target}" out to play all under their own names.'
        )
    if target is not None:
        return {lanes[0]: target}
    if len(lanes) > _MAX_LANES:
        raise Error(f'"{path}" has {len(lanes)} lanes. Choose up to {_MAX_LANES} with --lane.')
    plain = set()
    for lane in lanes:
        with contextlib.suppress(ValueError):
            if "/" not in lane and ":" not in lane:
                plain.add(parse_address(lane).name)
    taken = set(plain)
    return {lane: lane if lane in plain else plain_name(lane, taken) for lane in lanes}
