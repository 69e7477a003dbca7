"""What a report says, for the terminal and the page alike."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from framelane._text import counted
from framelane.profile.records import Chunk
from framelane.profile.report import tables
from framelane.profile.report.findings import Blame, findings
from framelane.profile.report.lanes import LaneTimes, lane_times
from framelane.profile.report.servers import ServerTimes, server_times
from framelane.profile.report.shares import share_totals
from framelane.profile.report.stacks import by_process, function_times
from framelane.profile.report.words import duration

_LOST = {"lanes": "lane event", "python": "Python sample", "gpu": "GPU sample"}
_SLOWED_LAUNCHES = (
    "Sampling the GPU slows each kernel's launch, and the times above include that. For true "
    "times, profile without --gpu or gpu=True."
)


@dataclass(frozen=True, kw_only=True)
class Content:
    findings: list[str]
    blame: Blame | None
    all_clear: str
    """What to say when there are no findings."""
    lanes: LaneTimes
    servers: list[ServerTimes]
    latency_tables: list[tables.Table]
    python_tables: list[tables.Table]
    gpu_tables: list[tables.Table]
    notes: list[str]


def content(chunks: Sequence[Chunk]) -> Content:
    lanes, servers, functions = lane_times(chunks), server_times(chunks), function_times(chunks)
    shares = share_totals(chunks, lanes)
    found, blame = findings(chunks, lanes, shares, servers, functions)
    return Content(
        findings=found,
        blame=blame,
        all_clear=_all_clear(chunks),
        lanes=lanes,
        servers=servers,
        latency_tables=_filled(
            tables.writers(lanes),
            tables.readers(lanes),
            tables.shares(shares),
            tables.collectors(lanes),
            tables.calls(servers),
        ),
        python_tables=_filled(tables.functions(functions)),
        gpu_tables=_filled(*tables.gpu_spots(chunks)),
        notes=list(_notes(chunks)),
    )


def _filled(*candidates: tables.Table) -> list[tables.Table]:
    return [table for table in candidates if table.rows]


def _all_clear(chunks: Sequence[Chunk]) -> str:
    """Claims only what the profile could have shown."""
    checked = []
    if any(chunk.published or chunk.taken for chunk in chunks):
        checked.append("no writer or reader holds up a lane")
    if any(chunk.batches for chunk in chunks):
        checked.append("no server falls behind")
    if any(chunk.stacks for chunk in chunks):
        checked.append("no Python function is hot")
    if not checked:
        return "Nothing was recorded: the profile has no frames, calls or samples."
    return f"Nothing is wrong: {', '.join(checked)}."


def _notes(chunks: Sequence[Chunk]) -> Iterator[str]:
    """How far to trust the rest."""
    if timed := [chunk for chunk in chunks if chunk.end_ns > chunk.start_ns]:
        span_ns = max(chunk.end_ns for chunk in timed) - min(chunk.start_ns for chunk in timed)
        processes = counted(len({chunk.pid for chunk in timed}), "process")
        yield f"Profiled {processes} for {duration(span_ns)}."
    if ticked := [chunk for chunk in timed if chunk.ticks and chunk.interval_us > 0]:
        yield _rate(ticked)
    if samples := sum(pc.samples for chunk in chunks for pc in chunk.pcs):
        yield f"Counted {counted(samples, 'GPU sample')}."
    sampled = {chunk.pid for chunk in chunks if chunk.pcs}
    if any(c.pid in sampled and (c.batches or c.published or c.taken) for c in chunks):
        yield _SLOWED_LAUNCHES
    lost: Counter[str] = Counter()
    reasons: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for chunk in chunks:
        lost.update(chunk.lost)
        for method_and_reason in chunk.unavailable.items():
            reasons[method_and_reason].add(chunk.pid)
    if amounts := [counted(count, _LOST[method]) for method, count in lost.items() if count]:
        yield f"Lost {' and '.join(amounts)} to full buffers, so the counts above are too low."
    elif timed:
        yield "Nothing was lost."
    for (method, reason), pids in reasons.items():
        yield f"The {method} method did not run in {counted(len(pids), 'process')}: {reason}"


def _rate(chunks: list[Chunk]) -> str:
    processes = by_process(chunks)
    rates = {name: _ticks_per_second(own) for name, own in processes.items()}
    text = (
        f"Sampled Python {_ticks_per_second(chunks):,.0f} times a second, of "
        f"{1e6 / chunks[0].interval_us:,.0f} asked for"
    )
    slowest = min(rates, key=rates.__getitem__)
    return (
        f"{text}; least often in {slowest}: {rates[slowest]:,.0f}."
        if rates.keys() - {slowest}
        else f"{text}."
    )


def _ticks_per_second(chunks: list[Chunk]) -> float:
    return sum(c.ticks for c in chunks) * 1e9 / sum(c.end_ns - c.start_ns for c in chunks)
