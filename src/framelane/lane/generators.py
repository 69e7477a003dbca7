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

from framelane import _native

_ACLOSE_TYPE = next(t for t in object.__subclasses__() if t.__name__ == "async_generator_athrow")


class Drop(enum.Enum):
    """How a generator lost its last reference, if not in the ordinary way."""

    BY_ERROR = enum.auto()  # An exception is leaving the loop over it.
    WITH_TRACEBACK = enum.auto()  # It was in a variable of a function that an exception ended.
    IN_CYCLE = enum.auto()


class Watch:
    """Made as `owner`'s block is entered, within whatever generators there are."""

    def __init__(self, owner: object) -> None:
        # The collector clears one that has a callback before it closes any generator.
        self._owner = weakref.ref(owner, id)
        self._async_drop: Drop | None = None
        # An event loop closes these only later, when nothing shows why they were dropped.
        self._finalizers = [
            weakref.finalize(_native.generator_of(frame), self._note_async_drop)
            for frame in _stack()
            if frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR
        ]
        for finalizer in self._finalizers:
            finalizer.atexit = False

    def drop(self, interruption: BaseException | None) -> Drop | None:
        """Call it as the block is left."""
        if self._owner() is None:
            return Drop.IN_CYCLE
        if self._async_drop is None and isinstance(interruption, GeneratorExit):
            return _drop_by(itertools.dropwhile(_is_plain, _stack()))
        return self._async_drop

    def stop(self) -> None:
        for finalizer in self._finalizers:
            finalizer.detach()

    def _note_async_drop(self) -> None:
        if self._async_drop is None and not _is_task_cancelled():
            self._async_drop = _drop_by(itertools.islice(_stack(), 2, None))  # Past the finalizer.


def is_interruption(error: object) -> bool:
    """GeneratorExit, or the cancellation of any event loop."""
    tells_cause = Exception | KeyboardInterrupt | SystemExit | BaseExceptionGroup
    return isinstance(error, BaseException) and not isinstance(error, tells_cause)


def error_leaving_with() -> BaseException | None:
    """That of a block such as `closing`, `aclosing` or asyncio.run's, which is cleaning up."""
    for frame in _stack():
        if frame.f_code.co_name in ("__exit__", "__aexit__"):
            names, rest, _, values = inspect.getargvalues(frame)
            for value in (*map(values.get, names), *values.get(rest or "", ())):
                if isinstance(value, BaseException) and not is_interruption(value):
                    return value
    return None


def instruction_of(frame: FrameType) -> str:
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]]


def _drop_by(callers: Iterator[FrameType]) -> Drop | None:
    if _native.is_dropped_with_error(_ACLOSE_TYPE):
        return Drop.WITH_TRACEBACK
    return Drop.BY_ERROR if _is_raising(callers) else None


def _is_raising(frames: Iterator[FrameType]) -> bool:
    """Python hides that exception, but its traceback already has the consumer's instruction."""
    consumers = []
    for frame in frames:
        if instruction_of(frame) not in ("YIELD_VALUE", "RESUME"):  # Or it too is being closed.
            consumers.append(frame)
        if _is_plain(frame):
            break
    return any(
        isinstance(entry, TracebackType) and entry.tb_lasti == entry.tb_frame.f_lasti
        for entry in gc.get_referrers(*consumers)
    )


def _is_task_cancelled() -> bool:
    asyncio = sys.modules.get("asyncio")
    task = asyncio and asyncio._get_running_loop() and asyncio.current_task()
    return bool(task and task.cancelling())


def _stack() -> Iterator[FrameType]:
    """From the caller outward."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _is_plain(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
