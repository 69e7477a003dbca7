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


class AsyncDrops:
    """Watches the async generators that are running now. Their loop closes them only later."""

    def __init__(self) -> None:
        self.drop: Drop | None = None
        self._finalizers = [
            weakref.finalize(_native.generator_of(frame), self._note)
            for frame in _stack()
            if frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR
        ]
        for finalizer in self._finalizers:
            finalizer.atexit = False

    def stop(self) -> None:
        for finalizer in self._finalizers:
            finalizer.detach()

    def _note(self) -> None:
        if _is_task_cancelled():
            return
        frames = _stack()
        next(frame for frame in frames if frame.f_code is weakref.finalize.__call__.__code__)
        self.drop = self.drop or _drop(frames, collector="")


def drop_of_closing() -> Drop | None:
    """Call it from a plain generator that has got GeneratorExit."""
    return _drop(itertools.dropwhile(_is_plain, _stack()), collector="finalizer")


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


def _drop(frames: Iterator[FrameType], collector: str) -> Drop | None:
    """`collector` is what the C stack shows when the garbage collector is the caller."""
    dropper = _native.outermost_dropper(_ACLOSE_TYPE)
    if dropper == collector:
        return Drop.IN_CYCLE
    if dropper == "traceback":
        return Drop.WITH_TRACEBACK
    return Drop.BY_ERROR if dropper == "deallocator" and _is_raising(frames) else None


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
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _is_plain(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
