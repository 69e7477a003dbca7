"""An overview as tables: what each cell says, and which deserve a colour."""

from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

from framelane.cli.monitor.grid import Column, Row, cell, lay_out
from framelane.cli.monitor.records import Lane, Overview, Reader, Server, Unreachable
from framelane.cli.monitor.stalls import NOTABLE_SHARE, is_full
from framelane.cli.text import duration, size
from framelane.lane.address import lane_folder

_LANE_COLUMNS = (
    Column("LANE", 0, "left"),
    Column("PID", 1),
    Column("MODE", 5, "left", 6),
    Column("FRAMES/S", 9),
    Column("BANDWIDTH", 4, width=11),
    Column("MEMORY", 2, width=9),
    Column("LAG", 8, width=3),
    Column("DROPS", 6),
    Column("HELD", 3),
    Column("LATENCY", 7, width=8),
    Column("STALL", 10),
)
_SERVER_COLUMNS = (
    Column("SERVER", 0, "left"),
    Column("PID", 1),
    Column("DEVICE", 4, "left"),
    Column("CALLS/S", 11, width=8),
    Column("BANDWIDTH", 3, width=11),
    Column("MEMORY", 2, width=9),
    Column("CLIENTS", 9),
    Column("QUEUED", 10),
    Column("BATCH", 5),
    Column("WAIT", 6, width=8),
    Column("COMPUTE", 8, width=8),
    Column("FAILED", 7),
)
_UNREACHABLE_COLUMNS = (
    Column("ADDRESS", 0, "left"),
    Column("PID", 2),
    Column("STATE", 3, "left"),
)


def tables(console: Console, overview: Overview) -> list[list[Text]]:
    """Each is its heading and its lines."""
    contents = (
        (_LANE_COLUMNS, [row for lane in overview.lanes for row in _lane_rows(lane)]),
        (_SERVER_COLUMNS, list(map(_server_row, overview.servers))),
        (_UNREACHABLE_COLUMNS, list(map(_unreachable_row, overview.unreachable))),
    )
    laid_out = [lay_out(columns, rows, console.width) for columns, rows in contents if rows]
    for note in dict.fromkeys(f"{each.state}: {each.reason}" for each in overview.unreachable):
        laid_out[-1] += cell(note, "dim").wrap(console, console.width)
    return laid_out


def nothing_found() -> Text:
    return cell(f"There is no lane or server in {lane_folder()}.")


def _lane_rows(lane: Lane) -> Iterator[Row]:
    yield {
        "LANE": cell(lane.name, "bold cyan"),
        "PID": _pid(lane.pid),
        "MODE": cell(lane.device, "cyan"),
        "FRAMES/S": _figure(lane.frames_per_s, _per_second, "bold"),
        "BANDWIDTH": _figure(lane.bytes_per_s, _bandwidth),
        "MEMORY": _figure(lane.pool_bytes, size),
        "STALL": _share(lane.wait_share, "yellow"),
    }
    yield from map(_reader_row, lane.readers)


def _reader_row(reader: Reader) -> Row:
    is_stalling = (reader.stall_share or 0) >= NOTABLE_SHARE
    lag = f"{reader.unread}/{reader.depth}" if reader.mode == "fifo" else reader.unread
    return {
        "LANE": cell(f"  {reader.name}", "bold red" if is_stalling else ""),
        "PID": _pid(reader.pid),
        "MODE": cell(reader.mode),
        "FRAMES/S": _figure(reader.frames_per_s, _per_second),
        "LAG": cell(lag, "yellow" if is_full(reader) else "" if reader.unread else "dim"),
        "DROPS": _figure(reader.dropped, str, "yellow" if reader.drops_per_s else ""),
        "HELD": _figure(reader.held, str, "yellow" if reader.held >= reader.max_held else ""),
        "LATENCY": _figure(reader.latency_s or None, duration),
        "STALL": _share(reader.stall_share, "bold red"),
    }


def _server_row(server: Server) -> Row:
    return {
        "SERVER": cell(server.name, "bold cyan"),
        "PID": _pid(server.pid),
        "DEVICE": cell(",".join(dict.fromkeys(server.devices)), "cyan"),
        "CALLS/S": _figure(server.calls_per_s, _per_second, "bold"),
        "BANDWIDTH": _figure(server.bytes_per_s, _bandwidth),
        "MEMORY": _figure(server.pool_bytes, size),
        "CLIENTS": _figure(server.clients, str),
        "QUEUED": _figure(server.queued, str),
        "BATCH": _figure(server.mean_batch, "{:.1f}".format),
        "WAIT": _figure(server.mean_queue_s, duration),
        "COMPUTE": _figure(server.mean_compute_s, duration),
        "FAILED": _figure(server.failures, str, "red"),
    }


def _unreachable_row(unreachable: Unreachable) -> Row:
    return {
        "ADDRESS": cell(unreachable.name, "bold cyan"),
        "PID": _pid(unreachable.pid),
        "STATE": cell(unreachable.state, "yellow"),
    }


def _figure(value: float | None, spell: Callable[[float], str], style: str = "") -> Text:
    return cell("-" if value is None else spell(value), style if value else "dim")


def _pid(pid: int) -> Text:
    return cell(pid or "-", "dim")


def _share(share: float | None, style: str) -> Text:
    return _figure(share, "{:.0%}".format, style if (share or 0) >= NOTABLE_SHARE else "dim")


def _per_second(rate: float) -> str:
    return f"{rate:.1f}" if rate < 1000 else f"{rate:.0f}"


def _bandwidth(rate: float) -> str:
    return f"{size(rate)}/s"
