"""The boxes of a flame graph: all processes, then each thread, then its calls."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from framelane._text import printable
from framelane.profile.records import Chunk
from framelane.profile.report.findings import Blame
from framelane.profile.report.stacks import Call, by_process, call_tree


class Box(NamedTuple):
    depth: int
    name: str
    place: str
    """A function's file and line, and otherwise empty."""
    running_ms: float
    waiting_ms: float
    is_blamed: bool = False


def flames(chunks: Sequence[Chunk], blame: Blame | None) -> list[Box]:
    """Each box comes before those inside it."""
    processes = by_process(chunks)
    boxes = [box for name in sorted(processes) for box in _of_process(name, processes[name], blame)]
    return [_around(boxes, 0, "all processes"), *boxes] if boxes else []


def _of_process(name: str, chunks: list[Chunk], blame: Blame | None) -> list[Box]:
    names = {thread: name for chunk in chunks for thread, name in chunk.threads.items()}
    boxes: list[Box] = []
    for thread in sorted({stack.thread for chunk in chunks for stack in chunk.stacks}):
        root = call_tree(chunks, {thread})
        blamed = _blamed_calls(root, blame) if blame and blame.pid == chunks[0].pid else []
        boxes += _of_thread(names.get(thread, f"thread {thread}"), root, blamed)
    return [_around(boxes, 1, name), *boxes] if boxes else []


def _blamed_calls(call: Call, blame: Blame) -> list[Call]:
    """None in a thread that never had the whole stack."""
    calls = []
    for function in blame.stack:
        if function not in call.callees:
            return []
        call = call.callees[function]
        if function in blame.named:
            calls.append(call)
    return calls


def _of_thread(name: str, root: Call, blamed: list[Call]) -> Iterator[Box]:
    """A loop, because a stack may be deeper than Python lets this one be."""
    pending = [(2, name, "", root)] if root.callees else []
    while pending:
        depth, name, place, call = pending.pop()
        times_ms = round(call.running_ns / 1e6, 3), round(call.waiting_ns / 1e6, 3)
        is_blamed = any(call is each for each in blamed)
        yield Box(depth, printable(name), printable(place), *times_ms, is_blamed)
        callees = [(depth + 1, f.name, f"{f.file}:{f.line}", c) for f, c in call.callees.items()]
        pending += sorted(callees, key=lambda callee: callee[3].running_ns)


def _around(boxes: list[Box], depth: int, name: str) -> Box:
    inside = [box for box in boxes if box.depth == depth + 1]
    times_ms = sum(box.running_ms for box in inside), sum(box.waiting_ms for box in inside)
    return Box(depth, printable(name), "", *times_ms)
