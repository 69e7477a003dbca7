"""`framelane view`: lanes on a web page, or one frame in an image file."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from framelane._text import printable
from framelane.cli.arguments import check_lane, check_time
from framelane.cli.running import interruptible, until_stopped
from framelane.lane.patterns import is_pattern


def view(
    lanes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[LANE]...",
            help="Names, addresses, or patterns like 'robot.*'. Default: all in the lane folder.",
            show_default=False,
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            "--port",
            metavar="N",
            min=0,
            max=65535,
            help="By default the same one each time, so that an open page outlasts a restart.",
        ),
    ] = None,
    snapshot: Annotated[
        Path | None,
        typer.Option(
            "--snapshot",
            metavar="FILE",
            readable=False,
            help="Save the newest frame of LANE as .png or .jpg, and exit.",
        ),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option("--timeout", metavar="SECONDS", help="How long a snapshot waits for a frame."),
    ] = 10,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE, once the snapshot is whole.")
    ] = False,
) -> None:
    """Show lanes live on a web page, until Ctrl-C.

    Open the URL that it prints. The page is served to this machine only, and needs the token in
    that URL. It skips frames rather than slow a writer.

    \b
    Examples:
      framelane view
      framelane view cam 'robot.*'
      framelane view cam --snapshot cam.png
    """
    if snapshot is not None and snapshot.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        problem = f'"{snapshot}" ends in neither .png nor .jpg'
        raise typer.BadParameter(problem, param_hint="--snapshot")
    check_time(timeout, "--timeout")
    lanes = list(dict.fromkeys(lanes or ()))
    chosen = [lane if is_pattern(lane) else check_lane(lane) for lane in lanes]

    if snapshot is None:
        from framelane.viewer.server import serving  # --help does not pay for it.

        with until_stopped(), serving(*chosen, port=port) as url:
            typer.echo(url)
            typer.echo("Open that in a browser on this machine. Stop with Ctrl-C.", err=True)
            while True:
                signal.pause()
    elif len(lanes) != 1:
        raise typer.BadParameter("name the lane to save, and only one", param_hint="--snapshot")
    else:
        check_lane(lanes[0])
        _save(lanes[0], snapshot, timeout, overwrite)


def _save(lane: str, path: Path, timeout: float, overwrite: bool) -> None:
    from framelane.viewer.snapshot import save_snapshot

    with interruptible():
        width, height = save_snapshot(lane, path, timeout=timeout, overwrite=overwrite)
    typer.echo(printable(f'Saved a picture of {width}x{height} to "{path}".'), err=True)
