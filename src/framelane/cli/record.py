"""`framelane record`: a lane to a file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from framelane._text import counted, printable
from framelane.cli.arguments import Frames, Lane, check_lane, check_time
from framelane.cli.running import Progress, until_stopped
from framelane.cli.text import size
from framelane.errors import Error

if TYPE_CHECKING:
    from framelane._output import OutputFile
    from framelane.recording.recorder import Sink


def record(
    lane: Lane,
    path: Annotated[
        Path, typer.Argument(metavar="FILE", help="NAME.mcap, or NAME.mp4.", readable=False)
    ],
    frames: Frames = None,
    seconds: Annotated[
        float | None,
        typer.Option("--seconds", metavar="N", help="Stop N seconds after joining the lane."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE, once the first frame has come.")
    ] = False,
) -> None:
    """Record a lane to a file, until its writer closes or Ctrl-C.

    An .mcap file holds every array, meta and timestamp unchanged, for framelane play. An .mp4 file
    is ordinary video. No frame is skipped, so the writer waits if the recording falls behind.

    \b
    Examples:
      framelane record cam run.mcap
      framelane record cam clip.mp4 --seconds 10
    """
    if path.suffix.lower() not in (".mcap", ".mp4"):
        raise typer.BadParameter(f'"{path}" ends in neither .mcap nor .mp4', param_hint="FILE")
    check_time(seconds, "--seconds")
    check_lane(lane)

    # Imported here, so that --help does not pay for them.
    from framelane._output import OutputFile
    from framelane.lane.reader import Reader
    from framelane.recording.recorder import Recorder

    # The file comes first: a writer that waits for a reader must not start in vain.
    with Progress() as progress, OutputFile(path, overwrite=overwrite) as file:
        recorder = Recorder(file, _sink_for(file, lane), max_frames=frames, seconds=seconds)

        def tally() -> str:
            missed = f", {recorder.dropped:,} missed" if recorder.dropped else ""
            return f"{counted(recorder.frames, 'frame')} ({size(file.size)}{missed})"

        try:
            with until_stopped():
                progress.say(f'Recording lane "{lane}" once it has a writer. Stop with Ctrl-C.')
                reader = Reader(lane, device="cpu", connect_timeout=None, name="framelane record")
                recorder.run(reader, lambda: progress.show(tally()))
                if not recorder.frames:
                    raise Error(f'no frame came on lane "{lane}", so nothing was written')
        except Error as error:
            if not recorder.is_finished:
                raise
            raise Error(
                f'{str(error).rstrip(".")}. "{path}" is finished, with {tally()}.'
            ) from None
    done = f'Recorded {tally()} to "{path}".' if recorder.frames else "Stopped before any frame."
    typer.echo(printable(done), err=True)


def _sink_for(file: "OutputFile", lane: str) -> "Sink":
    if file.path.suffix.lower() == ".mp4":
        from framelane.recording.mp4_sink import Mp4Sink

        return Mp4Sink(file)
    from framelane.recording.mcap_sink import McapSink

    return McapSink(file, lane)
