"""Whether a writer that was not closed by a call has ended its stream, or failed."""

import atexit
import functools
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from framelane import _native
from framelane._native import WriterCore
from framelane._text import storable, without_secrets
from framelane.lane.generators import Cause, Drop, instruction_at

# The exit status comes last of all, and an exit handler may be waiting for a reader to end. So the
# readers are told after this long all the same: soon if the program ran to its end.
_PATIENCE_AFTER_END_S = 0.2
_PATIENCE_AFTER_SYS_EXIT_S = 5.0

_PATIENCE_WITH_GPU_S = 10.0
_THREAD_ERROR_S = 1.0  # A writer that is dropped so soon after one was most likely its victim.
_LOOP_FAILED = "an error ended the loop over its generator"

_main_code: FrameType | None = None
_is_exiting = False
_thread_error = "", 0.0  # The last that ended a thread, and when.
_undecided: dict[WriterCore, int] = {}  # Closed by an exception that Python hides, on that thread.


def failure_of(error: BaseException | None) -> str | None:
    """The cause to give readers. None for Ctrl-C, a cancellation and a successful sys.exit."""
    if isinstance(error, SystemExit):
        return None if error.code in (None, 0) else _for_readers(f"sys.exit({error.code!r})")
    if isinstance(error, Exception):
        return _for_readers(traceback.format_exception_only(error)[0].strip())
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(failure_of, error.exceptions)), None)
    return None


def end_interrupted(lane: WriterCore, cause: Cause) -> None:
    """For a `with` block that got GeneratorExit or a cancellation, which hide their reason."""
    if isinstance(cause, BaseException):
        _close_unattended(lane, failure_of(cause))
    elif cause is Drop.BY_ERROR:
        lane.wait_for_gpu(_PATIENCE_WITH_GPU_S)
        # If it is Ctrl-C or sys.exit(0), the program's end will soon show that.
        lane.close_until_exit(_PATIENCE_AFTER_END_S, _LOOP_FAILED)
        _undecided[lane] = threading.get_ident()
        _native.call_later(_PATIENCE_AFTER_END_S, functools.partial(_undecided.pop, lane, None))
    elif cause is Drop.WITH_TRACEBACK:
        end_dropped(lane, _LOOP_FAILED, False)
    elif cause is Drop.IN_CYCLE:
        end_dropped(lane, None, True)
        _close_until_exit(lane)  # At exit it was left open.


def end_dropped(lane: WriterCore, failure: str | None, is_in_cycle: bool) -> None:
    """For a Writer that has lost its last reference. `failure` is set if an error did that."""
    if lane.is_closed:
        return
    if is_in_cycle and failure is None:  # The cycle hides whether an error made it.
        if _is_exiting:
            return  # The way that the process ends decides.
        failure = "it was collected in a reference cycle, and nothing closed it"
    if failure is not None and (cause := _recent_thread_error()):
        _close_unattended(lane, cause)
    elif failure is not None and _main_code_has_raised():  # What kept it is likely a sys.exit.
        _close_until_exit(lane)
    else:
        _close_unattended(lane, failure)


def watch() -> None:
    """From now on, a lane that is open when its thread or process ends gets its ending."""
    _watch_threads()
    if "multiprocessing" in sys.modules:
        _close_with_multiprocessing_child(os.getpid())


@functools.cache
def _watch_threads() -> None:
    global _main_code
    _main_code = _outermost_main_frame() or _main_code
    threading.excepthook = functools.partial(_note_thread_error, threading.excepthook)


def _note_thread_error(
    next_hook: Callable[[threading.ExceptHookArgs], object], details: threading.ExceptHookArgs
) -> None:
    global _thread_error
    try:
        next_hook(details)
    finally:
        _thread_error = failure_of(details.exc_value) or "", time.monotonic()
        for lane, thread in _undecided.copy().items():
            if thread == threading.get_ident():
                lane.decide_ending(failure_of(details.exc_value))
        if _open_lanes():  # The traceback may be in a cycle, and readers would wait on it.
            _native.call_later(_THREAD_ERROR_S / 10, gc.collect)


def _recent_thread_error() -> str:
    cause, moment = _thread_error
    return cause if time.monotonic() - moment < _THREAD_ERROR_S else ""


def _open_lanes() -> list[WriterCore]:
    return WriterCore.all_open(True)


def _close_unattended(lane: WriterCore, failure: str | None) -> None:
    lane.wait_for_gpu(_PATIENCE_WITH_GPU_S)
    lane.close(failure)


def _for_readers(text: str) -> str:
    return storable(without_secrets(text))


def _is_main_stack_hidden() -> bool:
    """Without a GIL, to look at another thread's running frames may crash."""
    main = threading.main_thread()
    return _native.IS_FREE_THREADED and threading.get_ident() != main.ident and main.is_alive()


def _outermost_main_frame() -> FrameType | None:
    if _is_main_stack_hidden():
        return None
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _main_code_has_raised() -> bool:
    if (code := _main_code) is None or _is_main_stack_hidden() or code is _outermost_main_frame():
        return False
    return not instruction_at(code, code.f_lasti).startswith("RETURN")


if _native.IS_FREE_THREADED:  # The first writer may be on another thread.
    _main_code = _outermost_main_frame()


def _close_until_exit(lane: WriterCore) -> None:
    lane.wait_for_gpu(_PATIENCE_WITH_GPU_S)
    if lane.is_private:  # Its owner's socket tells the peer how the process ended.
        lane.close(None)
    elif _main_code_has_raised():
        lane.close_until_exit(_PATIENCE_AFTER_SYS_EXIT_S, "sys.exit, and nothing closed it")
    else:
        lane.close_until_exit(_PATIENCE_AFTER_END_S, None)


def _known_exit() -> BaseException | None:
    """What ends this process, if Python shows that. It does not show the status of a sys.exit."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        match frame.f_globals.get("__name__"), frame.f_code.co_name:
            # A child of multiprocessing runs its exit handlers from here, or from 3.12.4 on...
            case "multiprocessing.process", "_bootstrap":
                return sys.exception() or SystemExit()
            # ...from here, just before os._exit.
            case ("multiprocessing.popen_fork", "_launch") | ("multiprocessing.forkserver", "main"):
                return SystemExit(frame.f_locals.get("code", 1))
    if hasattr(sys, "ps1"):
        return SystemExit()
    uncaught: BaseException | None = getattr(sys, "last_value", None)
    return uncaught


@functools.cache
def _close_with_multiprocessing_child(pid: int) -> None:
    """A forked child may leave without our exit handler, and a parent joins its children first."""
    import multiprocessing.util

    multiprocessing.util.Finalize(None, _close_after_threads, exitpriority=0)


def _close_after_threads() -> None:
    if _open_lanes():  # Before 3.12.4, a child's threads are joined only after its finalizers.
        threading._shutdown()  # type: ignore[attr-defined]
    _close_open_lanes()
    _native.outlast_shares()  # The core's own exit handler would not run.


@atexit.register
def _close_open_lanes() -> None:
    global _is_exiting
    if not (lanes := _open_lanes()) and not _undecided:
        return
    ending = _known_exit()
    for lane in list(_undecided) if ending is not None else ():
        lane.decide_ending(failure_of(ending))
    # Garbage may hold the traceback of an error that a pool's worker caught. That of a sys.exit
    # would later pass for one.
    if _main_code_has_raised() if ending is None else isinstance(ending, SystemExit):
        _is_exiting = True
        gc.collect()
    for lane in lanes:
        if ending is None:
            _close_until_exit(lane)
        else:
            _close_unattended(lane, failure_of(ending))
