"""Where the time of each server's calls went."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from framelane.profile.records import Batch, Chunk, Function
from framelane.profile.report import ends
from framelane.profile.report.columns import SortedTable
from framelane.profile.report.stacks import Call, call_tree
from framelane.profile.report.words import process_name, ratio


@dataclass(frozen=True, kw_only=True)
class ServerTimes:
    """Times are means per call, but for the span. A call takes as long as its whole batch."""

    end: ends.End[Batch]
    name: str
    calls: int
    start_ns: int
    span_ns: int
    queue_ns: float
    copy_in_ns: float
    compute_ns: float
    copy_out_ns: float
    queued_share: float
    """Of the span, how long some call was waiting."""
    busy_share: float
    """Of the span, how long the average worker had a batch."""


@dataclass(frozen=True, kw_only=True)
class UnfinishedCall:
    server: str | None
    """None if its worker finished no other."""
    pid: int
    process: str
    samples: Call


def server_times(chunks: Sequence[Chunk]) -> list[ServerTimes]:
    return sorted(map(_server_times, ends.servers(chunks)), key=lambda server: server.name)


def unfinished_calls(chunks: Sequence[Chunk]) -> Iterator[UnfinishedCall]:
    """A batch is recorded when it ends, so only its worker's stack shows one that has not."""
    last = {(chunk.pid, batch.thread): batch for chunk in chunks for batch in chunk.batches}
    later: defaultdict[tuple[int, int], list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        places = {place for place, function in enumerate(chunk.functions) if _runs_batch(function)}
        for thread in {s.thread for s in chunk.stacks if not places.isdisjoint(s.functions)}:
            if (
                batch := last.get((chunk.pid, thread))
            ) is None or batch.replied_ns < chunk.start_ns:
                later[chunk.pid, thread].append(chunk)
    for (pid, thread), own in later.items():
        for function, call in call_tree(own, {thread}).main_path():
            if _runs_batch(function):
                server = last[pid, thread].server if (pid, thread) in last else None
                process = process_name(own[0])
                yield UnfinishedCall(server=server, pid=pid, process=process, samples=call)
                break


def _runs_batch(function: Function) -> bool:
    # A worker hangs in the function, or waiting for the device. 0.1.0's profiles have `_run`.
    names = ("Worker._launch", "Worker._reply", "Worker._run")
    return function.name in names and function.file.endswith("/server/worker.py")


def _server_times(server: ends.End[Batch]) -> ServerTimes:
    batches = server.events
    calls = sum(len(batch.sent_ns) for batch in batches)

    def per_call(times_ns: Iterable[int]) -> float:
        pairs = zip(batches, times_ns, strict=True)
        return sum(len(batch.sent_ns) * ns for batch, ns in pairs) / max(calls, 1)

    start_ns = min(min(b.sent_ns, default=b.start_ns) for b in batches)
    queues = SortedTable(2)
    for b in batches:
        queues.add((min(b.sent_ns, default=b.start_ns) - start_ns, b.start_ns - start_ns))
    span_ns = max(batch.replied_ns for batch in batches) - start_ns
    workers = len({batch.thread for batch in batches})
    return ServerTimes(
        end=server,
        name=batches[0].server,
        calls=calls,
        start_ns=start_ns,
        span_ns=span_ns,
        queue_ns=sum(b.start_ns - sent for b in batches for sent in b.sent_ns) / max(calls, 1),
        copy_in_ns=per_call(b.called_ns - b.start_ns for b in batches),
        compute_ns=per_call(b.computed_ns - b.called_ns for b in batches),
        copy_out_ns=per_call(b.replied_ns - b.computed_ns for b in batches),
        queued_share=ratio(_covered(queues), span_ns),
        busy_share=ratio(sum(b.replied_ns - b.start_ns for b in batches), span_ns * workers),
    )


def _covered(periods: SortedTable) -> float:
    """The length of the union of periods, which begin at 0 or later."""
    total, reached = 0.0, 0.0
    for start, end in periods:
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
