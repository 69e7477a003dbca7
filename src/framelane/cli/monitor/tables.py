"""An overview as tables: what each cell says, and which deserve a colour."""

from collections.abc import Callable, Iterator

from rich.console import Console
from rich.text import Text

from framelane.cli.monitor.grid import Column, Row, cell, lay_out
from framelane.cli.text import duration, size
from framelane.lane.address import lane_folder
from framelane.monitor.records import Lane, Overview, Reader, Server, Share, Unreachable
from framelane.monitor.stalls import NOTABLE_STALL, explain_stalls, full_senders, is_full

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
_MEMBER_COLUMNS = (Column("SHARE", 6, "left"), Column("OWED", 4))
_SHARE_COLUMNS = (
    Column("SHARE", 0, "left"),
    Column("LANE", 9, "left"),
    Column("MEMBERS", 8),
    Column("DONE/S", 7, width=8),
    Column("WAITING", 4),
    Column("OWED", 1),
    Column("RETRIES", 3),
    Column("GIVEN UP", 6),
    Column("DROPS", 5),
    Column("STALL", 2),
)
_COLLECTOR_COLUMNS = (
    Column("COLLECTOR", 0, "left"),
    Column("PID", 1),
    Column("WRITERS", 5),
    Column("FRAMES/S", 7),
    Column("LAG", 6, width=3),
    Column("ENDED", 3),
    Column("FAILED", 4),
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
    Column("EXPIRED", 7, optional=True),
    Column("CANCELLED", 4, optional=True),
    Column("REFUSED", 7, optional=True),
    Column("PROCESSES", 4, optional=True),
    Column("RESTARTS", 7, optional=True),
)
_UNREACHABLE_COLUMNS = (
    Column("ADDRESS", 0, "left"),
    Column("PID", 2),
    Column("STATE", 3, "left"),
)


def print_overview(console: Console, overview: Overview) -> None:
    """As text that stays: for `ls`, and for `top` without a terminal."""
    blocks = tables(console, overview) or [[nothing_found()]]
    if stalls := [cell(sentence, "bold red") for sentence in explain_stalls(overview.lanes)]:
        blocks.append(stalls)
    console.print(Text("\n\n").join(Text("\n").join(block) for block in blocks), soft_wrap=True)


def tables(console: Console, overview: Overview) -> list[list[Text]]:
    """Each is its heading and its lines."""
    lanes = overview.lanes
    shares = [_share_row(lane, share) for lane in lanes for share in lane.shares]
    lane_columns = (*_LANE_COLUMNS[:3], *(_MEMBER_COLUMNS if shares else ()), *_LANE_COLUMNS[3:])
    contents = (
        (lane_columns, [row for lane in lanes for row in _lane_rows(lane)]),
        (_SHARE_COLUMNS, shares),
        (_COLLECTOR_COLUMNS, [row for lane in lanes for row in _collector_rows(lane)]),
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
    rate = _figure(lane.frames_per_s, _per_second, "bold")
    yield {
        "LANE": cell(lane.name, "bold cyan"),
        "PID": _pid(lane.pid),
        "MODE": cell(lane.device, "cyan"),
        "FRAMES/S": cell("down", "bold red") if lane.outage else rate,
        "BANDWIDTH": _figure(lane.bytes_per_s, _bandwidth),
        "MEMORY": _figure(lane.pool_bytes, size),
        "STALL": _stall(lane.wait_share, "yellow"),
    }
    yield from (_reader_row(lane, reader) for reader in lane.readers)


def _reader_row(lane: Lane, reader: Reader) -> Row:
    is_stalling = (reader.stall_share or 0) >= NOTABLE_STALL
    has_depth = reader.mode != "latest" and not lane.is_collector
    lag = f"{reader.unread}/{reader.depth}" if has_depth else reader.unread
    has_no_room = bool(full_senders(lane)) if lane.is_collector else is_full(reader)
    row = {
        "LANE": cell(f"  {reader.name}", "bold red" if is_stalling else ""),
        "PID": _pid(reader.pid),
        "MODE": cell("collect" if lane.is_collector else reader.mode),
        "FRAMES/S": _figure(reader.frames_per_s, _per_second),
        "LAG": cell(lag, "yellow" if has_no_room else "" if reader.unread else "dim"),
        "DROPS": _figure(reader.dropped, str, "yellow" if reader.drops_per_s else ""),
        "HELD": _figure(reader.held, str, "yellow" if reader.held >= reader.max_held else ""),
        "LATENCY": _figure(reader.latency_s or None, duration),
        "STALL": _stall(reader.stall_share, "bold red"),
    }
    if reader.share is not None:
        row |= {"SHARE": cell(reader.share), "OWED": _figure(reader.owed, str)}
    return row


def _share_row(lane: Lane, share: Share) -> Row:
    return {
        "SHARE": cell(share.name, "bold cyan"),
        "LANE": cell(lane.name, "cyan"),
        "MEMBERS": cell(share.members, "" if share.members else "yellow"),
        "DONE/S": _figure(share.done_per_s, _per_second, "bold"),
        "WAITING": _figure(share.waiting, str, "yellow"),
        "OWED": _figure(share.owed, str),
        "RETRIES": _figure(share.retried, str, "yellow"),
        "GIVEN UP": _figure(share.given_up, str, "red"),
        "DROPS": _figure(share.dropped, str, "yellow" if share.drops_per_s else ""),
        "STALL": _stall(share.stall_share, "bold red"),
    }


def _collector_rows(lane: Lane) -> Iterator[Row]:
    if not (lane.is_collector and lane.readers):
        return
    collector = lane.readers[0]
    yield {
        "COLLECTOR": cell(lane.name, "bold cyan"),
        "PID": _pid(lane.pid),
        "WRITERS": _figure(collector.writers, str),
        "FRAMES/S": _figure(lane.frames_per_s, _per_second, "bold"),
        "LAG": _figure(collector.unread, str),
        "ENDED": _figure(collector.writers_ended, str),
        "FAILED": _figure(collector.writers_failed, str, "red"),
    }
    for sender in lane.senders:
        style = "yellow" if sender.unread >= collector.depth else "" if sender.unread else "dim"
        yield {
            "COLLECTOR": cell(f"  {sender.name}"),
            "PID": _pid(sender.pid),
            "FRAMES/S": _figure(sender.frames_per_s, _per_second),
            "LAG": cell(f"{sender.unread}/{collector.depth}", style),
        }


def _server_row(server: Server) -> Row:
    rare = {
        "EXPIRED": (server.expired, "yellow"),
        "CANCELLED": (server.cancelled, ""),
        "REFUSED": (server.refused, "yellow"),
        "RESTARTS": (server.restarts, "red"),
    }
    row = {title: cell(count, style) for title, (count, style) in rare.items() if count}
    if server.processes or server.restarts:
        row["PROCESSES"] = cell(len(server.processes), "" if server.processes else "red")
    return row | {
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


def _stall(fraction: float | None, style: str) -> Text:
    return _figure(fraction, "{:.0%}".format, style if (fraction or 0) >= NOTABLE_STALL else "dim")


def _per_second(rate: float) -> str:
    return f"{rate:.1f}" if rate < 1000 else f"{rate:.0f}"


def _bandwidth(rate: float) -> str:
    return f"{size(rate)}/s"
