"""The Python method: the stack of every thread, at random moments."""

import os
import threading
from types import CodeType

from framelane import _native, _switch_interval
from framelane._text import storable
from framelane.profile.records import Chunk, Function, StackCount

# A thread gives the GIL up only after this long, or sooner in a call such as os.stat. With
# Python's 5 ms, such calls would get the samples of all that ran in the 5 ms before them.
_SWITCH_INTERVAL_S = 100e-6
_COMPREHENSIONS = {"<listcomp>", "<dictcomp>", "<setcomp>"}  # Python 3.12 inlines them too.

WHY_UNAVAILABLE = (
    "free-threaded Python cannot show the stacks of running threads safely. To sample them, run "
    "the program on a Python with the GIL."
    if _native.IS_FREE_THREADED
    else None
)


class Stacks:
    def __init__(self, interval_us: float) -> None:
        self._sampler = _native.StackSampler(round(interval_us * 1000))
        self._names: dict[int, str] = {}

    def start(self) -> None:
        self._note_names()
        _switch_interval.limit(self, _SWITCH_INTERVAL_S)

    def stop(self) -> None:
        _switch_interval.lift_limit(self)

    def sample_until(self, end_ns: int) -> None:
        """Or until a new thread is seen, which may not live long enough to be named later."""
        self._sampler.run(end_ns)
        self._note_names()

    def drain_into(self, chunk: Chunk) -> None:
        if WHY_UNAVAILABLE:
            chunk.unavailable["python"] = WHY_UNAVAILABLE
        rows, chunk.ticks, lost = self._sampler.drain()
        if lost:
            chunk.lost["python"] = lost
        for _, stack, _, _ in rows:
            stack[1:] = [code for code in stack[1:] if not _is_plumbing(code)]
        # By identity, because equal code may come from different files.
        codes = {id(code): code for _, stack, _, _ in rows for code in stack}
        places = {identity: place for place, identity in enumerate(codes)}
        chunk.functions = [_describe(code) for code in codes.values()]
        chunk.stacks = [
            StackCount(thread, tuple(places[id(code)] for code in stack), running, waiting)
            for thread, stack, running, waiting in rows
        ]
        chunk.threads = {thread: storable(name) for thread, name in self._names.items()}
        self._names.clear()
        self._note_names()

    def _note_names(self) -> None:
        for thread in threading.enumerate():
            # After a fork, the main thread's `native_id` may still be the parent's.
            native_id = os.getpid() if thread is threading.main_thread() else thread.native_id
            if native_id is not None and thread is not threading.current_thread():
                self._names[native_id] = thread.name


def _is_plumbing(code: CodeType) -> bool:
    """Its time goes to its caller."""
    return code.co_name in _COMPREHENSIONS or code.co_filename.startswith("<frozen importlib.")


def _describe(code: CodeType) -> Function:
    return Function(storable(code.co_qualname), storable(code.co_filename), code.co_firstlineno)
