"""Profiles whose every time is chosen, so that a report's figures can be checked exactly."""

from support.commands import run

from framelane._output import OutputFile
from framelane.profile.records import Batch, Chunk, Function, Published, StackCount, Taken
from framelane.profile.report import files, summarize

MS = 1_000_000
# Both are odd and above 2**53, so a pass through a double would change them.
START = 2**53 + 1
EPOCH = 2**64 - 1
HOSTILE = '</script><img src=x onerror="alert(1)">\x1b]0;x\x07\u202e\n[bold]'


def save(chunks, path):
    with OutputFile(path, overwrite=True, allow_pipe=True) as file:
        files.save(chunks, file)


def at(ms):
    return START + round(ms * MS)


def chunk(pid, second=0, **fields):
    """One second of a process. Its main thread has the id `pid`."""
    defaults = {"process": f"p{pid}", "threads": {pid: "MainThread"}, "interval_us": 10_000}
    start_ns = at(1000 * second)
    return Chunk(pid=pid, start_ns=start_ns, end_ns=start_ns + 1000 * MS, **defaults | fields)


def writes(thread, lane="cam", *, every, wait=0.0, write=0.1, first=0.0, epoch=EPOCH):
    starts = (first + every * number for number in range(int(1000 / every)))
    return [
        Published(lane, epoch, seq, thread, at(ms), at(ms + wait), at(ms + wait + write))
        for seq, ms in enumerate(starts, 1)
    ]


def reads(thread, name, frames, *, work):
    taken, asked_ns = [], at(0)
    for frame in frames:
        taken_ns = max(asked_ns, frame.published_ns) + 20_000
        identity = frame.lane, name, frame.epoch, frame.seq, thread
        taken.append(Taken(*identity, asked_ns, frame.published_ns, taken_ns))
        asked_ns = taken_ns + round(work * MS)
    return taken


def batches(thread, name="embed", *, every, queue, compute, calls=2):
    return [
        Batch(
            name,
            thread,
            (at(ms - queue),) * calls,
            *(at(ms + offset) for offset in (0, 0.2, 0.2 + compute, 0.5 + compute)),
        )
        for ms in range(0, 1000, every)
    ]


def samples(thread, stacks, file="/app/pipeline.py"):
    """A chunk's fields for `{"outer inner@file": (running, waiting)}`, of 100 ticks."""
    names = list(dict.fromkeys(name for stack in stacks for name in stack.split(" ")))
    return {
        "ticks": 100,
        "functions": [Function(*[*name.split("@"), file][:2], 7) for name in names],
        "stacks": [
            StackCount(thread, tuple(map(names.index, stack.split(" "))), *counts)
            for stack, counts in stacks.items()
        ],
    }


def findings(*chunks):
    return [line.removeprefix("  also: ") for line in paragraphs(*chunks)[0]]


def paragraphs(*chunks):
    return [paragraph.splitlines() for paragraph in summarize(chunks).split("\n\n")]


def rows(title, *chunks):
    [table] = [lines for lines in paragraphs(*chunks) if lines[0].startswith(title)]
    return [" ".join(line.split()) for line in table[2:]]


def report(*arguments):
    return run("report", *arguments)
