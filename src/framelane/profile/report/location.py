"""Where a thread's time went, in terms of the program's own code."""

import re
from typing import NamedTuple

from framelane.profile.records import Function
from framelane.profile.report.stacks import Call
from framelane.profile.report.words import function_name, percent

# Stored profiles name the files of every release.
_PACKAGES = "lane|link|memory|server|serving|media|sources|recording|viewer|bridge|torch"
_FRAMELANE = re.compile(f"/framelane/({_PACKAGES})/")
_LIBRARY = re.compile(rf"^<frozen |/lib(64)?/python3[\d.t]*/|-packages/|{_FRAMELANE.pattern}")


class Location(NamedTuple):
    text: str
    named: list[Function]


def locate_time(path: list[tuple[Function, Call]], whole_ns: float) -> Location:
    """Names the last of the program's functions on a main path, and the library's below it."""
    own = [place for place, (f, _) in enumerate(path) if not _LIBRARY.search(f.file)]
    below = path[own[-1] + 1 :] if own else path
    for place, (function, _) in enumerate(below if own else ()):
        if _FRAMELANE.search(function.file):  # The program knows it by the call that it made.
            below = below[: place + 1]
            break
    innermost, call = (below or path)[-1]
    share = percent(call.wall_ns / whole_ns)
    state = "running" if call.running_ns >= call.waiting_ns else "blocked"
    # A coroutine that awaits is on no stack.
    if state == "blocked" and any("/asyncio/" in function.file for function, _ in below):
        return Location(f"{share} of its time is spent awaiting", [])
    if own and below:
        caller = path[own[-1]][0]
        where = f"{function_name(caller)}, {state} in {function_name(innermost)}"
        return Location(f"{share} of its time is in {where}", [caller, innermost])
    return Location(f"{share} of its time is in {function_name(innermost)}, {state}", [innermost])
