"""What commands that run for long share: how they are stopped, and how they show progress."""

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn, Self

from framelane._signals import StopHandler
from framelane._text import counted, printable
from framelane.errors import Timeout

if TYPE_CHECKING:
    from framelane.lane.writer import Writer

SOURCE_THREAD = "framelane-source"
_RETRY_S = 0.01  # To be out of the code that swallowed a stop.
_QUIET_WAIT_S = 1.0
_TERMINAL_GAP_S = 0.2
_LOG_GAP_S = 10.0
_ERASE_LINE = "\r\x1b[K"


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ctrl-C, SIGTERM or a terminal that hangs up ends the block with a KeyboardInterrupt."""
    is_inside, was_stopped = True, False

    class Interrupt(KeyboardInterrupt):
        def __del__(self) -> None:
            if is_inside:  # It was swallowed on its way, as PyAV and any finalizer may do.
                stop.stopped_at = None
                _thread.start_new_thread(_stop_again, ())  # A Thread would take locks.

    def interrupt() -> None:
        nonlocal was_stopped
        was_stopped = True
        if is_inside:
            raise Interrupt

    stop = StopHandler(interrupt)
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        is_inside = False
        if not was_stopped:  # Otherwise the command is ending, and an echo may come.
            for number, handler in previous.items():
                signal.signal(number, handler)


def _stop_again() -> None:
    time.sleep(_RETRY_S)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


@contextlib.contextmanager
def until_stopped() -> Iterator[None]:
    """Like `interruptible`, for work whose usual end is a stop: the code after the block runs."""
    with contextlib.suppress(KeyboardInterrupt), interruptible():
        yield


def exit_with(status: int) -> NoReturn:
    """A source's thread may still be in FFmpeg or a GPU's driver, waiting or freeing its decoder.

    Their exit handlers would tear them down under it, and so are left out.
    """
    if any(thread.name == SOURCE_THREAD for thread in threading.enumerate()):
        os._exit(status)
    sys.exit(status)


def await_readers(writer: "Writer", count: int, say: Callable[[str], None]) -> None:
    """Says so if they keep it waiting."""
    with contextlib.suppress(Timeout):
        return writer.wait_for_readers(count, _QUIET_WAIT_S)
    say(f"Waiting for {counted(count, 'reader')}.")
    return writer.wait_for_readers(count)


class Progress:
    """One line on standard error that is rewritten in place, and erased when the block ends.

    Where standard error is no terminal, it is a new line every ten seconds instead.
    """

    def __init__(self) -> None:
        self._in_place = sys.stderr.isatty()
        self._gap_s = _TERMINAL_GAP_S if self._in_place else _LOG_GAP_S
        self._due = time.monotonic() + self._gap_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._write("")

    def show(self, line: str) -> None:
        """Cheap enough to call for every frame: most calls do nothing."""
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + self._gap_s
        if self._in_place:
            self._write(printable(line)[: _columns() - 1])  # A wrapped line cannot be erased.
        else:
            self.say(line)

    def say(self, line: str) -> None:
        """Print a line that stays."""
        self._write(f"{printable(line)}\n")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # A closed terminal or pipe is no reason to stop.
            sys.stderr.write(_ERASE_LINE + text if self._in_place else text)
            sys.stderr.flush()


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except OSError:  # The terminal has hung up.
        return 80
