"""`framelane report`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from framelane._text import printable

_SLOW_BYTES = 20 << 20


def report(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A saved profile, or a CSV from rocprofv3.")
    ],
    html: Annotated[
        Path | None,
        typer.Option("--html", metavar="OUT", help="Also write a self-contained page."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace OUT, once the page is whole.")
    ] = False,
) -> None:
    """Say where the time went in a saved profile.

    \b
    Examples:
      framelane report trace.json
      framelane report trace.json --html report.html
      framelane report out_pc_sampling_stochastic.csv
    """
    from framelane._output import OutputFile
    from framelane.profile.report import load, summarize
    from framelane.profile.report.page import save_page

    # As an exception, so that no unfinished page stays behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if html and html.exists() and file.exists() and html.samefile(file):
        raise typer.BadParameter("--html would overwrite FILE. Give it another name.")
    page = OutputFile(html, overwrite=overwrite, allow_pipe=True) if html else None
    if file.is_file() and (size := file.stat().st_size) > _SLOW_BYTES:
        typer.echo(f"Reading {size >> 20:,} MiB...", err=True)
    chunks = load(file)
    typer.echo(summarize(chunks))
    if page is not None:
        with page:
            save_page(chunks, page, title=file.name)
        typer.echo(f"Wrote {printable(str(html))}", err=True)
