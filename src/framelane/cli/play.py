"""`framelane play`: a recording to a lane."""

import itertools
import math
from pathlib import Path
from typing import Annotated

import typer

from framelane._text import counted
from framelane.cli.arguments import Lane, Loop, WaitForReaders, check_lane
from framelane.cli.running import Progress, await_readers, until_stopped


def play(
    path: Annotated[
        Path, typer.Argument(metavar="FILE", help="An .mcap file from framelane record.")
    ],
    lane: Lane,
    speed: Annotated[
        float,
        typer.Option(
            "--speed", metavar="N", help="2 is twice as fast, and 0 as fast as the readers allow."
        ),
    ] = 1,
    loop: Loop = False,
    wait_for_readers: WaitForReaders = 0,
    restamp: Annotated[
        bool,
        typer.Option(
            "--restamp", help="Stamp frames as they are played, not as they were recorded."
        ),
    ] = False,
) -> None:
    """Publish a recording on a lane, with the recorded timing.

    Frames keep their arrays, meta and timestamp_ns. For a video file, use framelane pub.

    \b
    Examples:
      framelane play run.mcap cam --loop
      framelane play run.mcap cam --speed 0 --wait-for-readers 1
    """
    if not 0 <= speed < math.inf:
        raise typer.BadParameter(f"{speed:g} is not a speed of 0 or more", param_hint="--speed")
    check_lane(lane)

    # Imported here, so that --help does not pay for them.
    from framelane.lane.writer import Writer
    from framelane.recording.mcap_source import Recording
    from framelane.recording.player import draft_of, timeline
    from framelane.sources.pacing import Pacer

    is_fmvk, played = lane.startswith("fmvk:"), 0
    with Progress() as progress, Recording(path) as recording:
        frames, pacer = timeline(recording, loop=loop), Pacer(speed or math.inf)
        first = next(frames)  # Readers never hear of a file that does not open.
        if not recording.is_finished:
            progress.say(f'Warning: "{path}" was cut short. It plays up to its last whole chunk.')
        if is_fmvk and first[1].meta is not None:
            progress.say("Warning: the FMVK format has no room for meta, so it is left out.")
        with until_stopped(), Writer(lane) as writer:
            await_readers(writer, wait_for_readers, progress)
            for seconds, frame in itertools.chain([first], frames):
                with draft_of(frame, writer) as draft:
                    draft.meta = None if is_fmvk else frame.meta
                    draft.timestamp_ns = None if restamp else frame.timestamp_ns
                    pacer.wait_until(seconds)
                played += 1
                progress.show(
                    f"{counted(played, 'frame')}, at {recording.share_read:.0%} of the file"
                )
        progress.say(f"Played {counted(played, 'frame')}.")
