"""`framelane profile`: of a command that it starts, or of the processes on a lane."""

import math
import os
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from framelane._signals import StopHandler
from framelane._text import printable
from framelane.cli.arguments import check_socket_address
from framelane.cli.running import Progress, until_stopped
from framelane.errors import Error
from framelane.lane.address import REGION_SCHEMES, Address

if TYPE_CHECKING:
    from framelane._output import OutputFile
    from framelane.profile.attach import Request
    from framelane.profile.collector import Collector
    from framelane.profile.records import Chunk


def profile(
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- COMMAND...]", help="What to run.", show_default=False),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Save a trace for Perfetto and framelane report."
        ),
    ] = None,
    lane: Annotated[
        str | None,
        typer.Option("--lane", metavar="LANE", help="Attach to this running lane or server."),
    ] = None,
    seconds: Annotated[
        float | None,
        typer.Option(
            "--seconds", metavar="S", help="How long to stay attached. Default: until Ctrl-C."
        ),
    ] = None,
    interval_us: Annotated[
        float | None,
        typer.Option(
            "--interval-us",
            metavar="US",
            help="Microseconds between samples, from 100 to 100000. Default: 20000.",
        ),
    ] = None,
    gpu: Annotated[
        bool,
        typer.Option(
            "--gpu/--no-gpu",
            help="Sample the GPU's kernels too, which slows their launch. Default: off.",
            show_default=False,
        ),
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE, once the trace is whole.")
    ] = False,
) -> None:
    """Find out where a frame's time goes, across processes.

    Runs a command with all its Python processes sampled, and exits with its status. With --lane it
    attaches to the writer and the readers of a running lane instead.

    \b
    Examples:
      framelane profile -o trace.json -- python pipeline.py
      framelane profile --lane cam --seconds 5 -o trace.json
    """
    if bool(command) == (lane is not None):
        raise typer.BadParameter("give either a command after --, or --lane")
    if command and not command[0]:
        raise typer.BadParameter("the command's name is empty")
    if seconds is not None and lane is None:
        raise typer.BadParameter("it goes with --lane only", param_hint="--seconds")
    if seconds is not None and not seconds > 0:
        raise typer.BadParameter("it must be above 0", param_hint="--seconds")

    from framelane._output import OutputFile
    from framelane.profile.attach import Request
    from framelane.profile.collector import Collector
    from framelane.profile.methods import check_interval

    try:
        check_interval(interval_us)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--interval-us") from None
    trace = OutputFile(output, overwrite=overwrite, allow_pipe=True) if output else None

    status, request = 0, Request(interval_us, gpu=gpu)
    with Collector() as collector:
        if lane is None:
            status = _launch(command or [], request, collector)
        else:
            _attach(_socket_address(lane), seconds or math.inf, request, collector)
        _outlast_a_stop()
    for note in collector.notes:
        _say(note)
    if collector.pids:
        _present(collector, trace, shares_stdout=lane is None)
    elif lane is None:
        _say("No Python process took part, so there is no profile. -E, -I and -S keep one out.")
    else:
        raise Error("No process answered, so there is no profile.")
    raise typer.Exit(status)


def _launch(command: list[str], request: "Request", collector: "Collector") -> int:
    from framelane.profile.launch import CannotRun, run_command
    from framelane.profile.methods import DEFAULT_INTERVAL_US

    interval_us = request.interval_us or DEFAULT_INTERVAL_US
    try:
        return run_command(command, collector, interval_us=interval_us, gpu=request.gpu)
    except CannotRun as error:
        _say(f"framelane: {error}")
        raise typer.Exit(error.status) from None


def _attach(address: Address, seconds: float, request: "Request", collector: "Collector") -> None:
    from framelane.profile.attach import Attachment

    with (
        Attachment(address, request, collector) as attachment,
        Progress() as progress,
        until_stopped(),
    ):
        progress.say(f"Profiling {address}. Stop with Ctrl-C.")
        start = time.monotonic()
        while (spent := time.monotonic() - start) < seconds:
            attachment.gather(min(seconds - spent, 0.1))
            progress.show(f"{spent:.0f} s, processes: {len(collector.pids)}")


def _socket_address(lane: str) -> Address:
    if lane.startswith(REGION_SCHEMES):
        raise typer.BadParameter(
            "this kind of lane has no socket to attach by. Start its process with "
            "framelane profile -- COMMAND",
            param_hint="--lane",
        )
    return check_socket_address(lane, "--lane")


def _outlast_a_stop() -> None:
    """Saving can take seconds, in which an impatient second Ctrl-C would cost the whole profile."""
    # Straight to the descriptor, since the signal may come in the middle of a print.
    stop = StopHandler(lambda: os.write(2, b"\nFinishing the profile. Ctrl-C again gives it up.\n"))
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
        stop.insist[number] = signal.default_int_handler


def _present(collector: "Collector", trace: "OutputFile | None", *, shares_stdout: bool) -> None:
    from framelane.profile import report

    chunks = collector.store.chunks()
    try:
        if trace is not None:
            _save(chunks, trace)
    finally:  # Neither a full disk nor a closed pipe costs both the trace and the summary.
        typer.echo(report.summarize(chunks), err=shares_stdout)
    if trace is not None:
        _say(f"Saved {trace.path}. Open it in Perfetto, or with framelane report.")


def _save(chunks: list["Chunk"], trace: "OutputFile") -> None:
    from framelane.profile import report

    try:
        with trace:
            report.save(chunks, trace)
    except KeyboardInterrupt:
        _say(f"Did not save {trace.path}.")
        raise


def _say(line: str) -> None:
    typer.echo(printable(line), err=True)
