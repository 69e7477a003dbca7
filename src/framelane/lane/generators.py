"""Why a generator is being closed. Python gives it GeneratorExit, whatever the reason."""

import enum
import gc
import inspect
import itertools
import opcode
import sys
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from framelane import _native

_ACLOSE_TYPE = next(t for t in object.__subclasses__() if t.__name__ == "async_generator_athrow")
_EXITS = ("__exit__", "__aexit__")
_YIELDS = ("YIELD_VALUE", "RESUME")
_RERAISES = ("RERAISE", "RAISE_VARARGS", "CLEANUP_THROW")


class Drop(enum.Enum):
    """How a generator lost its last reference, if not in the ordinary way."""

    BY_ERROR = enum.auto()  # An exception is leaving the loop over it.
    WITH_TRACEBACK = enum.auto()  # It was in a variable of a function that an exception ended.
    IN_CYCLE = enum.auto()


Cause = BaseException | Drop | None  # None if nothing failed.


class Watch:
    """Made as `owner`'s block is entered, within whatever generators there are."""

    def __init__(self, owner: object) -> None:
        # The collector clears one that has a callback before it closes any generator.
        self._owner = weakref.ref(owner, id)
        self._began_in_clean_up = _error_leaving_with(_stack()) is not None
        self._async_cause: Cause = None
        self._has_loop_ended_well = False  # Then a traceback or a cycle that lingers is no sign.
        frames = [frame for frame in _stack() if not _is_plain(frame)]
        # An event loop closes these only later, when nothing shows why they were dropped.
        self._finalizers = [
            weakref.finalize(_native.generator_of(frame), self._note_async_drop)
            for frame in frames
            if frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR
        ]
        for finalizer in self._finalizers:
            finalizer.atexit = False
        self._task: weakref.ref[Any] | None = None
        if frames and (task := _current_task()):
            task.add_done_callback(self._note_end_of)
            self._task = weakref.ref(task)

    def cause(self, interruption: BaseException | None) -> Cause:
        """Call it as the block is left."""
        if (known := self._error_outside() or self._async_cause) is not None:
            return known
        if self._owner() is None:
            return None if self._has_loop_ended_well else Drop.IN_CYCLE
        is_closing = isinstance(interruption, GeneratorExit)
        return self._drop_by(itertools.dropwhile(_is_plain, _stack())) if is_closing else None

    def stop(self) -> None:
        self._async_cause = None
        for finalizer in self._finalizers:
            finalizer.detach()
        if self._task and (task := self._task()):
            task.remove_done_callback(self._note_end_of)

    def _note_async_drop(self) -> None:
        if self._async_cause is None and self._owner() is not None:
            callers = itertools.islice(_stack(), 2, None)  # Beyond this and the finalizer.
            self._async_cause = self._error_outside() or self._drop_by(callers)
            self._has_loop_ended_well |= self._async_cause is None

    def _note_end_of(self, task: Any) -> None:
        # task.exception() would keep asyncio from logging one that nobody retrieves.
        self._has_loop_ended_well |= not isinstance(task._exception, Exception | BaseExceptionGroup)

    def _error_outside(self) -> BaseException | None:
        if self._began_in_clean_up:
            return None
        return _error_leaving_with(_stack()) or _error_cancelling(_current_task())

    def _drop_by(self, callers: Iterator[FrameType]) -> Drop | None:
        is_cancelled = bool((task := _current_task()) and task.cancelling())
        if _native.is_dropped_with_error(_ACLOSE_TYPE):
            if self._task and (task := self._task()) and task.done():  # Its callback comes later.
                self._note_end_of(task)
            return None if is_cancelled or self._has_loop_ended_well else Drop.WITH_TRACEBACK
        if (entry := _traceback_under_way(callers)) is None:
            return None
        while entry.tb_next is not None:
            entry = entry.tb_next
        # A cancellation begins at an await. A task may count as cancelled long after one.
        is_raised = instruction_at(entry.tb_frame, entry.tb_lasti) == "RAISE_VARARGS"
        return None if is_cancelled and not is_raised else Drop.BY_ERROR


def is_interruption(error: object) -> bool:
    """GeneratorExit, or the cancellation of any event loop."""
    tells_cause = Exception | KeyboardInterrupt | SystemExit | BaseExceptionGroup
    return isinstance(error, BaseException) and not isinstance(error, tells_cause)


def instruction_at(frame: FrameType, offset: int) -> str:
    return opcode.opname[frame.f_code.co_code[offset]]


def _error_leaving_with(frames: Iterator[FrameType]) -> BaseException | None:
    """That of a block such as `closing`, `aclosing` or asyncio.run's, which is cleaning up."""
    for frame in frames:
        if frame.f_code.co_name in _EXITS:
            names, rest, _, values = inspect.getargvalues(frame)
            for value in (*map(values.get, names), *values.get(rest or "", ())):
                is_end = is_interruption(value) or type(value) in (
                    StopIteration,
                    StopAsyncIteration,
                )
                if isinstance(value, BaseException) and not is_end:
                    return value
    return None


def _error_cancelling(task: Any) -> BaseException | None:
    """That for which a TaskGroup has cancelled `task`. asyncio offers no public way to ask."""
    if not task or not task.cancelling():
        return None
    for callback, _ in getattr(task, "_callbacks", None) or ():
        group: Any = getattr(callback, "__self__", None)
        if isinstance(group, sys.modules["asyncio"].TaskGroup):
            parent = group._parent_task
            error: BaseException | None = next(iter(group._errors), None)
            return error or _error_leaving_with(_awaiting(parent)) or _error_cancelling(parent)
    return None


def _awaiting(task: Any) -> Iterator[FrameType]:
    coroutine = task.get_coro()
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await


def _traceback_under_way(frames: Iterator[FrameType]) -> TracebackType | None:
    """Python hides an exception that is leaving a loop, but not its entry for the consumer."""
    consumers = []
    for frame in frames:
        if frame.f_code.co_name not in _EXITS:  # Those only pass the GeneratorExit on.
            consumers.append(frame)
            if _is_plain(frame):
                break

    def is_under_way(entry: TracebackType) -> bool:
        frame, inner = entry.tb_frame, entry.tb_next
        instruction = instruction_at(frame, frame.f_lasti)
        if instruction == "END_ASYNC_FOR":  # A loop's own end comes from no generator's frame.
            return inner is not None and not _is_plain(inner.tb_frame)
        if not _is_plain(frame) and instruction_at(frame, entry.tb_lasti) in _YIELDS:
            return False  # It too is being closed.
        return entry.tb_lasti == frame.f_lasti or instruction in _RERAISES

    entries = (entry for entry in gc.get_referrers(*consumers) if isinstance(entry, TracebackType))
    return next(filter(is_under_way, entries), None)


def _current_task() -> Any:
    asyncio = sys.modules.get("asyncio")
    return asyncio and asyncio._get_running_loop() and asyncio.current_task()


def _stack() -> Iterator[FrameType]:
    """From the caller outward."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _is_plain(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
