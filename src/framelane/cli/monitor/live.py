"""The loop of `top` on a terminal, and its keys."""

import contextlib
import os
import re
import select
import signal
import termios
import time
import tty
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live

from framelane.cli.monitor.screen import Screen
from framelane.monitor.records import Overview

_ATTENTION_S = 0.1  # How soon a new size or Ctrl-Z is noticed.
_STDIN = 0
_KEY = re.compile(rb"\x1b[\[O][0-9;]*[A-Z~]|.", re.DOTALL)
_LINE_KEYS = {b"\x1b[A": -1, b"\x1bOA": -1, b"k": -1, b"\x1b[B": 1, b"\x1bOB": 1, b"j": 1}
_PAGE_KEYS = {b"\x1b[5~": -1, b"b": -1, b"\x1b[6~": 1, b" ": 1}


def show_live(console: Console, look: Callable[[], Overview], interval: float) -> None:
    """Until q is pressed."""
    screen = Screen(console)
    while _show_until_suspended(console, screen, look, interval):
        signal.raise_signal(signal.SIGTSTP)  # Now that the terminal is as the shell left it.


def _show_until_suspended(
    console: Console, screen: Screen, look: Callable[[], Overview], interval: float
) -> bool:
    due, drawn_at_size = 0.0, None
    live = Live(console=console, screen=True, auto_refresh=False)
    with _noting(signal.SIGTSTP) as noted, _keyboard() as wait_for_keys, live:
        while not noted:
            if time.monotonic() >= due:
                overview, drawn_at_size = look(), None
                due = time.monotonic() + interval
            if drawn_at_size != console.size:
                drawn_at_size = console.size
                live.update(screen.draw(overview), refresh=True)
            for key in wait_for_keys(min(max(due - time.monotonic(), 0), _ATTENTION_S)):
                if key.lower() == b"q":
                    return False
                screen.scroll(lines=_LINE_KEYS.get(key, 0), pages=_PAGE_KEYS.get(key, 0))
                drawn_at_size = None
    return True


@contextlib.contextmanager
def _noting(number: signal.Signals) -> Iterator[list[int]]:
    """Gives a list to which the signal is added, in place of its usual effect."""
    noted: list[int] = []
    previous = signal.signal(number, lambda *_: noted.append(number))
    try:
        yield noted
    finally:
        signal.signal(number, previous)


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], list[bytes]]]:
    """Gives a function that waits for keys, for at most so many seconds."""
    if not os.isatty(_STDIN):
        yield _no_keys
        return
    settings = termios.tcgetattr(_STDIN)
    try:
        tty.setcbreak(_STDIN)
        yield _keys
    finally:
        with contextlib.suppress(termios.error):  # The terminal has hung up.
            termios.tcsetattr(_STDIN, termios.TCSAFLUSH, settings)


def _keys(timeout: float) -> list[bytes]:
    poll = select.poll()
    poll.register(_STDIN, select.POLLIN)
    if not poll.poll(timeout * 1000):
        return []
    return _KEY.findall(os.read(_STDIN, 1024) or b"q")


def _no_keys(timeout: float) -> list[bytes]:
    time.sleep(timeout)
    return []
