"""The tables of a report, with their cells as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from framelane.profile.records import Chunk
from framelane.profile.report import gpu
from framelane.profile.report.lanes import LaneTimes
from framelane.profile.report.servers import ServerTimes
from framelane.profile.report.shares import ShareTotals
from framelane.profile.report.stacks import FunctionTime
from framelane.profile.report.words import duration, function_name, percent, ratio


@dataclass(frozen=True)
class Table:
    title: str
    headings: tuple[str, ...]
    figures: range
    """The columns that hold numbers."""
    rows: list[tuple[str, ...]]
    shares: list[float] = field(default_factory=list)
    """Of each row, in a ranking. A ranking may be cut short."""

    def heading(self, shown: int) -> str:
        cut = shown < len(self.rows)
        return f"{self.title}, the first {shown} of {len(self.rows):,}" if cut else self.title


def writers(lanes: LaneTimes) -> Table:
    rows: list[tuple[str, ...]] = []
    for writer in lanes.writers:
        frames = writer.end.events
        between_ns = frames[-1].published_ns - frames[0].published_ns
        rows.append(
            (
                f"{writer.lane} from {writer.name}" if writer.name else writer.lane,
                f"{len(frames):,}",
                f"{(len(frames) - 1) * 1e9 / between_ns:,.1f}" if between_ns > 0 else "-",
                duration(writer.wait_ns),
                duration(writer.write_ns),
                writer.end.process,
            )
        )
    return Table(
        "Writers", ("lane", "frames", "per s", "wait", "write", "process"), range(1, 5), rows
    )


def readers(lanes: LaneTimes) -> Table:
    headings = "lane reader frames dropped queued p99 work idle stalls process"
    rows: list[tuple[str, ...]] = [
        (
            reader.lane,
            f"{reader.name} in {reader.share}" if reader.share else reader.name,
            f"{len(reader.end.events):,}",
            percent(reader.dropped_share),
            duration(reader.queued_ns),
            duration(reader.queued_p99_ns),
            duration(reader.work_ns),
            percent(reader.idle_share),
            percent(sum(stall.share for stall in lanes.stalls if stall.reader is reader.end)),
            reader.end.process,
        )
        for reader in lanes.readers
    ]
    return Table("Readers", tuple(headings.split()), range(2, 9), rows)


def shares(totals: list[ShareTotals]) -> Table:
    headings = "lane,share,members,done,retries,given up,dropped,stalls"
    rows: list[tuple[str, ...]] = [
        (
            share.lane,
            share.name,
            f"{share.members:,}",
            f"{share.done:,}",
            f"{share.retried:,}",
            f"{share.given_up:,}",
            f"{share.dropped:,}",
            percent(share.stall_share),
        )
        for share in totals
    ]
    return Table("Shares", tuple(headings.split(",")), range(2, 8), rows)


def collectors(lanes: LaneTimes) -> Table:
    rows: list[tuple[str, ...]] = []
    for reader in lanes.readers:
        if reader.end.events[0].is_collector:
            frames = Counter(frame.epoch for frame in reader.end.events).values()
            figures = len(frames), sum(frames), min(frames), max(frames)
            rows.append((reader.lane, reader.name, *(f"{figure:,}" for figure in figures)))
    headings = ("lane", "reader", "writers", "frames", "fewest", "most")
    return Table("Collectors", headings, range(2, 6), rows)


def calls(servers: list[ServerTimes]) -> Table:
    headings = "server,calls,per batch,queue,copy in,compute,copy out,busy,process"
    rows: list[tuple[str, ...]] = [
        (
            server.name,
            f"{server.calls:,}",
            f"{server.calls / len(server.end.events):.1f}",
            duration(server.queue_ns),
            duration(server.copy_in_ns),
            duration(server.compute_ns),
            duration(server.copy_out_ns),
            percent(server.busy_share),
            server.end.process,
        )
        for server in servers
    ]
    return Table("Servers", tuple(headings.split(",")), range(1, 8), rows)


def functions(times: list[FunctionTime]) -> Table:
    running_ns = sum(time.self_ns for time in times)
    rows: list[tuple[str, ...]] = [
        (
            percent(ratio(time.self_ns, running_ns), 1),
            percent(ratio(time.total_ns, running_ns), 1),
            duration(time.self_ns),
            function_name(time.function),
            time.process,
        )
        for time in times
    ]
    shares = [ratio(time.self_ns, running_ns) for time in times]
    headings = ("self", "total", "cpu", "function", "process")
    return Table("Python functions", headings, range(3), rows, shares)


def gpu_spots(chunks: Sequence[Chunk]) -> Iterator[Table]:
    for title, heading, name in (
        ("Kernels", "kernel", gpu.kernel),
        ("Source lines", "line", gpu.source_line),
        ("Instructions", "instruction", gpu.instruction),
        ("Stall reasons", "reason", gpu.stall_reason),
    ):
        spots = gpu.spots(chunks, name)
        with_stalls = name is not gpu.stall_reason and any(spot.stall for spot in spots)
        headings = ("share", "samples", *["main stall"] * with_stalls, heading)
        rows = [
            (percent(spot.share, 1), f"{spot.samples:,}", *[_stall(spot)] * with_stalls, spot.name)
            for spot in spots
        ]
        yield Table(title, headings, range(2), rows, [spot.share for spot in spots])


def _stall(spot: gpu.Spot) -> str:
    return f"{spot.stall} {percent(spot.stall_share)}" if spot.stall else "-"
