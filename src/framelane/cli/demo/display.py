"""The demo's spinner, its page and its table."""

import contextlib
import html
import os
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from pathlib import Path

from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from framelane._text import printable
from framelane.cli.demo.records import Outcome, ReaderReport, WriterReport
from framelane.cli.terminal import open_console
from framelane.cli.text import duration
from framelane.lane.address import parse_address


@contextlib.contextmanager
def progress(seconds: float) -> Iterator[None]:
    """It shows only on a terminal, and leaves no trace."""
    console = Console(stderr=True)
    message = f"Running a writer and two readers for {seconds:g} s"
    with console.status(message) if console.is_interactive else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def in_a_browser(address: str) -> Iterator[None]:
    from framelane.viewer.server import serving  # It needs the media extra.

    with serving(parse_address(address)) as url, contextlib.ExitStack() as stack:
        print(f"Watch at {url}", flush=True)
        # Without a desktop, a browser for text would take over the terminal.
        if any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
            page = stack.enter_context(_redirect_to(url))
            threading.Thread(target=webbrowser.open, args=(page,), daemon=True).start()
        yield


@contextlib.contextmanager
def _redirect_to(url: str) -> Iterator[str]:
    """The URL of a private file. Every user can read a command line, and `url` has the token."""
    with tempfile.NamedTemporaryFile("w", prefix="framelane-", suffix=".html") as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(url)}">')
        file.flush()
        yield Path(file.name).as_uri()


def show(outcome: Outcome, video: Path | None) -> None:
    console = open_console()
    source = "Julia set" if video is None else printable(video.name)
    console.print(_heading(source, outcome.writer), style="bold", soft_wrap=True)
    console.print(_table(outcome))
    for note in _notes(outcome):
        console.print(note, style="dim")


def _heading(source: str, writer: WriterReport) -> str:
    height, width, _ = writer.shape
    return (
        f"{source}, {width}x{height} on {writer.device}: "
        f"{filesize.decimal(writer.bytes_published)} in {writer.seconds:.1f} s"
    )


def _table(outcome: Outcome) -> Table:
    table = Table("process", box=box.ROUNDED, border_style="dim")
    for title in ("frames", "drops", "corrupt", "latency", "bytes copied"):
        table.add_column(title, justify="right")
    writer = outcome.writer
    copied = filesize.decimal(writer.bytes_copied + writer.bytes_downloaded)
    table.add_row("writer", str(writer.frames), "-", "-", "-", copied)
    table.add_row("FIFO reader", *_cells(outcome.fifo))
    table.add_row("latest reader", *_cells(outcome.latest))
    return table


def _cells(reader: ReaderReport) -> list[str | Text]:
    return [
        str(reader.frames),
        str(reader.dropped),
        Text(str(reader.corrupt), "bold red" if reader.corrupt else "green"),
        "-" if reader.median_latency_ns is None else duration(reader.median_latency_ns / 1e9),
        filesize.decimal(reader.bytes_downloaded),
    ]


def _notes(outcome: Outcome) -> Iterator[str]:
    yield "Latency is the median time from publishing a frame to reading it."
    yield "The latest reader is slow on purpose: it skips frames and delays nobody."
    if outcome.writer.bytes_copied:
        yield "The writer copies each decoded frame into the lane once."
    else:
        yield "The writer renders each frame straight into the lane."
    if outcome.fifo.bytes_downloaded:
        who = "every process" if outcome.writer.bytes_downloaded else "each reader"
        yield f"For its checksums {who} downloads frames from the GPU, which is a copy."
