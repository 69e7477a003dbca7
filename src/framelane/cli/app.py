"""The list of commands, and how every one of them ends."""

import os
import signal
import sys
from typing import Annotated

import typer

from framelane import __version__
from framelane._native import allow_descriptors
from framelane._text import printable
from framelane.cli.bridge import bridge
from framelane.cli.cat.command import cat
from framelane.cli.config import config
from framelane.cli.demo.command import demo
from framelane.cli.devices import devices
from framelane.cli.doctor.command import doctor
from framelane.cli.ls import ls
from framelane.cli.metrics import metrics
from framelane.cli.play import play
from framelane.cli.profile import profile
from framelane.cli.pub.command import pub
from framelane.cli.record import record
from framelane.cli.report import report
from framelane.cli.running import exit_with
from framelane.cli.serve.command import serve
from framelane.cli.text import describe_error
from framelane.cli.top import top
from framelane.cli.view import view

# Plain help, because importing rich would take longer than all the rest of --help.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo)
app.command()(pub)
app.command()(cat)
app.command()(view)
app.command()(record)
app.command()(play)
app.command()(ls)
app.command()(top)
app.command()(metrics)
app.command()(profile)
app.command()(report)
app.command()(serve)
app.command()(devices)
app.command()(doctor)
app.command()(config)
app.add_typer(bridge, name="bridge")


@app.callback(invoke_without_command=True)
def framelane(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Move frames and tensors between processes with no copy, in host or GPU memory.

    \b
    Example:
      framelane demo
    """
    if version:
        typer.echo(f"framelane {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
    elif context.invoked_subcommand != "doctor":  # It reports the limit that programs get.
        allow_descriptors()  # Each lane takes several.


def main() -> None:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # It was closed, so a lane or a file would get its number.
            setattr(sys, name, open(os.devnull, mode, errors="replace"))  # noqa: SIM115
    exit_with(run_command())


def run_command() -> int:
    """Whatever goes wrong becomes one line and a non-zero status."""
    try:
        status = typer.main.get_command(app).main(prog_name="framelane", standalone_mode=False)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except Exception as error:
        # A usage error's class comes from click or from typer, depending on typer's version.
        if hasattr(error, "format_message"):
            status, message = 2, f"{error.format_message()} (see --help)"
        else:
            status, message = 1, describe_error(error)
        print(f"framelane: {printable(message)}", file=sys.stderr)
    return status or 0
