"""`framelane view`: lanes on a web page, or one frame in an image file."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from framelane._text import printable
from framelane.cli.arguments import check_lane, check_time
from framelane.cli.running import interruptible, until_stopped


def view(
    lane: Annotated[
        str | None,
        typer.Argument(
            metavar="[LANE]",
            help="A lane's name or address. By default, every lane in the lane folder.",
            show_default=False,
        ),
    ] = None,
    port: Annotated[
        int,
        typer.Option("--port", metavar="N", min=0, max=65535, help="0 takes any free port."),
    ] = 0,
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
      framelane view cam --snapshot cam.png
    """
    if snapshot is not None and snapshot.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        problem = f'"{snapshot}" ends in neither .png nor .jpg'
        raise typer.BadParameter(problem, param_hint="--snapshot")
    check_time(timeout, "--timeout")
    address = None if lane is None else check_lane(lane)

    if snapshot is None:
        from framelane.viewer.server import serving  # --help does not pay for it.

        with until_stopped(), serving(address, port) as url:
            typer.echo(url)
            typer.echo("Open that in a browser on this machine. Stop with Ctrl-C.", err=True)
            while True:
                signal.pause()
    elif lane is None:
        raise typer.BadParameter("name the lane to save", param_hint="--snapshot")
    else:
        _save(lane, snapshot, timeout, overwrite)


def _save(lane: str, path: Path, timeout: float, overwrite: bool) -> None:
    from framelane.viewer.snapshot import save_snapshot

    with interruptible():
        width, height = save_snapshot(lane, path, timeout=timeout, overwrite=overwrite)
    typer.echo(printable(f'Saved a picture of {width}x{height} to "{path}".'), err=True)
