"""What slows the pipeline, as sentences, with the costliest cause first."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from framelane._text import counted
from framelane.profile.records import Chunk, Function
from framelane.profile.report import gpu
from framelane.profile.report.ends import End
from framelane.profile.report.lanes import LaneTimes, ReaderTimes
from framelane.profile.report.location import locate_time
from framelane.profile.report.servers import ServerTimes, unfinished_calls
from framelane.profile.report.shares import ShareTotals
from framelane.profile.report.stacks import Call, FunctionTime, call_tree
from framelane.profile.report.stalls import StallTimes
from framelane.profile.report.words import (
    duration,
    function_name,
    percent,
    process_name,
    ratio,
    shortened,
)

_MOST = 0.5
_NOTABLE = 0.25
_NOTABLE_LOSS = 0.05
_NOTABLE_QUEUE_NS = 1_000_000  # Any queue holds a call for as long as a wake-up takes.
_NOTABLE_CALL_NS = 1_000_000_000
_FEWEST_EVENTS = 3
_FEWEST_SAMPLES = 5
_MOST_FINDINGS = 5


@dataclass(frozen=True)
class Blame:
    """The functions that a finding names, and the stack on which it found them."""

    pid: int
    stack: list[Function]
    named: list[Function]


@dataclass(frozen=True)
class _Finding:
    text: str
    cost_ns: float
    pid: int | None = None
    samples: Call | None = None
    """Of the threads that cause it."""
    when: str = ""
    """Of those samples, unless they are from the whole time."""
    blame: Blame | None = None


def findings(
    chunks: Sequence[Chunk],
    lanes: LaneTimes,
    shares: list[ShareTotals],
    servers: list[ServerTimes],
    functions: list[FunctionTime],
) -> tuple[list[str], Blame | None]:
    """With what the first of them blames."""
    hot = _hot_functions(chunks, functions)
    of_ends = [*_stalling(chunks, lanes), *_dropping(lanes), *_slow_writers(lanes)]
    of_ends += [*_failing_shares(shares), *_servers(servers), *_unfinished(chunks)]
    found = [_explained(finding, hot) for finding in of_ends]
    found += hot.values()
    # GPU samples measure no time. The GPU costs at most what the process that drives it costs.
    drivers = {chunk.pid for chunk in chunks if chunk.pcs}
    gpu_ns = max((finding.cost_ns for finding in found if finding.pid in drivers), default=0)
    found += _hot_gpu_code(chunks, gpu_ns)
    found.sort(key=lambda finding: -finding.cost_ns)
    return [finding.text for finding in found[:_MOST_FINDINGS]], found[0].blame if found else None


def _stalling(chunks: Sequence[Chunk], lanes: LaneTimes) -> Iterator[_Finding]:
    readers = {reader.end: reader for reader in lanes.readers}
    # A writer waits only when all of a share's members are full, so they count as one.
    causes: defaultdict[object, list[StallTimes]] = defaultdict(list)
    for place, stall in enumerate(lanes.stalls):
        causes[(stall.lane, stall.member_of) if stall.member_of else place].append(stall)
    for stalls in causes.values():
        if (part := min(sum(stall.share for stall in stalls), 1)) < _NOTABLE_LOSS:
            continue
        worst = max(stalls, key=lambda stall: stall.stalled_ns)
        stalled_ns = sum(stall.stalled_ns for stall in stalls)
        effect = f"stalls {worst.lane} {percent(part)} of the time"
        if worst.member_of:
            effect = f"its share {worst.member_of} {effect}"
        if worst.reader:
            yield _of_reader(readers[worst.reader], effect, stalled_ns)
        else:
            yield _of_silent_reader(chunks, worst, effect, stalled_ns)


def _dropping(lanes: LaneTimes) -> Iterator[_Finding]:
    for reader in lanes.readers:
        dropped = reader.dropped_share or 0
        if dropped >= _NOTABLE_LOSS and reader.idle_share < _MOST:
            effect = f"drops {percent(dropped)} of the frames of {reader.lane}"
            yield _of_reader(reader, effect, dropped * reader.span_ns)


def _failing_shares(shares: list[ShareTotals]) -> Iterator[_Finding]:
    """A share promises every frame, so even one that is lost is worth a line."""
    for share in shares:
        troubles = []
        if share.given_up:
            troubles.append(f"gave up {counted(share.given_up, 'frame')}")
        if share.dropped:
            troubles.append(f"dropped {counted(share.dropped, 'frame')} for want of a member")
        if share.part(share.retried) >= _NOTABLE_LOSS:
            troubles.append(f"tried frames again {counted(share.retried, 'time')}")
        if troubles:
            cost_ns = share.part(share.given_up + share.dropped + share.retried) * share.span_ns
            yield _Finding(f"share {share.name} of {share.lane} {' and '.join(troubles)}", cost_ns)


def _of_reader(reader: ReaderTimes, effect: str, cost_ns: float) -> _Finding:
    end, long_ns = reader.end, [end - start for start, end in reader.long_holds]
    if sum(long_ns) > _MOST * cost_ns:  # What it does for the usual frame is then harmless.
        holds = f"holds some frames for up to {duration(max(long_ns))} and "
        chunks, when = end.mostly_within(reader.long_holds), "around then, "
    else:
        holds = (
            "" if reader.work_ns is None else f"holds each frame {duration(reader.work_ns)} and "
        )
        start_ns = end.events[0].taken_ns
        chunks, when = end.during(start_ns, start_ns + reader.span_ns), ""
    text, cost_ns = f"reader {reader.name} {holds}{effect}", cost_ns * reader.own_share
    if reader.own_share < _MOST:  # A stage that only passes on waits is not their cause.
        return _Finding(f"{text}, mostly because it waits for another lane", cost_ns)
    return _Finding(text, cost_ns, end.pid, _samples(end, chunks), when)


def _of_silent_reader(
    chunks: Sequence[Chunk], stall: StallTimes, effect: str, cost_ns: int
) -> _Finding:
    text = f"reader {stall.name} {'is full and ' if stall.member_of else ''}{effect}"
    if not (own := [chunk for chunk in chunks if chunk.pid == stall.pid and chunk.ticks]):
        return _Finding(f"{text}, and the profile has none of its reads", cost_ns)
    text += f", and read nothing while {process_name(own[0])} was profiled"
    # With no read to go by, its thread is known only if the program has no other.
    threads = {t for c in own for t, name in c.threads.items() if not name.startswith("framelane")}
    samples = call_tree(own, threads) if len(threads) == 1 else None
    return _Finding(text, cost_ns, stall.pid, samples)


def _slow_writers(lanes: LaneTimes) -> Iterator[_Finding]:
    """One that is always busy while all its readers wait. One that sleeps keeps its own pace."""
    for writer in lanes.writers:
        frames = len(writer.end.events)
        idle = min((r.idle_share for r in lanes.readers if r.lane == writer.lane), default=0)
        if idle < _MOST or frames < _FEWEST_EVENTS:
            continue
        start_ns = writer.end.events[0].asked_ns
        threads = _samples(writer.end, writer.end.during(start_ns, start_ns + writer.span_ns))
        writing = ratio(writer.write_ns * frames, writer.span_ns)
        waiting = ratio(writer.wait_ns * frames, writer.span_ns)
        busy = min(max(writing, ratio(threads.running_ns, threads.wall_ns)), 1 - waiting)
        if busy > 1 - _NOTABLE:
            who = f"writer {writer.name}" if writer.name else "the writer"
            text = (
                f"{who} of {writer.lane} takes {duration(busy * writer.span_ns / frames)} "
                f"to make each frame and keeps its readers waiting {percent(idle)} of the time"
            )
            yield _Finding(text, min(busy, idle) * writer.span_ns, writer.end.pid, threads)


def _servers(servers: list[ServerTimes]) -> Iterator[_Finding]:
    for server in servers:
        if len(server.end.events) < _FEWEST_EVENTS and server.span_ns < _NOTABLE_CALL_NS:
            continue
        queued = server.queued_share if server.queue_ns >= _NOTABLE_QUEUE_NS else 0
        if queued >= _NOTABLE or server.busy_share > 1 - _NOTABLE:
            text = (
                f"server {server.name} queues each call {duration(server.queue_ns)}, computes for "
                f"{duration(server.compute_ns)} and is busy {percent(server.busy_share)} "
                "of the time"
            )
            end, cost_ns = server.end, max(queued, server.busy_share) * server.span_ns
            if server.busy_share > _MOST:
                during = end.during(server.start_ns, server.start_ns + server.span_ns)
                yield _Finding(text, cost_ns, end.pid, _samples(end, during))
            else:
                yield _Finding(text, cost_ns)


def _unfinished(chunks: Sequence[Chunk]) -> Iterator[_Finding]:
    """The longest in each process."""
    calls = sorted(unfinished_calls(chunks), key=lambda call: call.samples.wall_ns)
    for call in {call.pid: call for call in calls}.values():
        if (wall_ns := call.samples.wall_ns) >= _NOTABLE_CALL_NS:
            server = f"server {call.server}" if call.server else f"a server in {call.process}"
            text = f"{server} has not finished a call after {duration(wall_ns)}"
            yield _Finding(text, wall_ns, call.pid, call.samples)


def _hot_functions(
    chunks: Sequence[Chunk], functions: list[FunctionTime]
) -> dict[tuple[int, Function], _Finding]:
    sampled_ns, ticks = Counter[int](), Counter[int]()
    for chunk in chunks:
        sampled_ns[chunk.pid] += chunk.end_ns - chunk.start_ns if chunk.ticks else 0
        ticks[chunk.pid] += chunk.ticks
    return {
        (hot.pid, hot.function): _Finding(
            f"function {function_name(hot.function)} uses "
            f"{percent(hot.self_ns / sampled_ns[hot.pid])} of a CPU in {hot.process}",
            hot.self_ns,
            pid=hot.pid,
        )
        for hot in functions
        if (share := ratio(hot.self_ns, sampled_ns[hot.pid])) >= _NOTABLE
        and share * ticks[hot.pid] >= _FEWEST_SAMPLES
    }


def _explained(finding: _Finding, hot: dict[tuple[int, Function], _Finding]) -> _Finding:
    """Say where its threads' time went, and take that function out of `hot`."""
    if finding.pid is None or finding.samples is None or not (path := finding.samples.main_path()):
        return finding
    same_cause = hot.pop((finding.pid, path[-1][0]), finding)
    location = locate_time(path, finding.samples.wall_ns)
    return dataclasses.replace(
        finding,
        text=f"{finding.text}; {finding.when}{location.text}",
        blame=Blame(finding.pid, [function for function, _ in path], location.named),
        cost_ns=max(finding.cost_ns, same_cause.cost_ns),
    )


def _samples(end: End[Any], chunks: Sequence[Chunk]) -> Call:
    return call_tree(chunks, {event.thread for event in end.events})


def _hot_gpu_code(chunks: Sequence[Chunk], gpu_ns: float) -> Iterator[_Finding]:
    """The hottest kernel or, where the samples name none, source line or instruction."""
    for noun, name in (
        ("kernel", gpu.kernel),
        ("source line", gpu.source_line),
        ("instruction", gpu.instruction),
    ):
        for spot in gpu.spots(chunks, name)[:1]:
            text = f"{noun} {shortened(spot.name)} has {percent(spot.share)} of the GPU's samples"
            if spot.stall:
                text += f", {percent(spot.stall_share)} of them stalled on {spot.stall}"
            yield _Finding(text, spot.share * gpu_ns)
            return
