"""What `framelane pub` says about one source, in few enough lines to run for a year."""

import time
from collections.abc import Callable

import framelane as fl
from framelane._text import counted, long_duration
from framelane.lane.internal import set_outage

_OUTAGES_SHOWN, _PERIOD_S = 5, 3600
_MOST_NOTICES = 100


class Notices:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._said: set[str] = set()
        self._down_since: float | None = None
        self._causes: set[str] = set()  # Of this outage.
        self._period_began, self._outages = time.monotonic(), 0

    def say_once(self, text: str) -> None:
        """A source that loops or reconnects has the same things to say each time."""
        if text not in self._said and len(self._said) < _MOST_NOTICES:
            self._said.add(text)
            self._say(text)

    def report_outage(self, writer: fl.Writer, cause: str | None) -> None:
        """With None, it is over."""
        set_outage(writer, cause)
        now = time.monotonic()
        if self._down_since is None:
            self._down_since = now
            self._count_outage(now)
        is_shown = self._outages <= _OUTAGES_SHOWN
        if cause is None:
            if is_shown:
                self._say(f"Frames resume after {long_duration(now - self._down_since)}.")
            self._down_since = None
            self._causes.clear()
        elif is_shown and cause not in self._causes:
            self._causes.add(cause)
            self._say(f"{cause.rstrip('.')}. Trying again.")

    def _count_outage(self, now: float) -> None:
        if now - self._period_began > _PERIOD_S:
            if (hidden := self._outages - _OUTAGES_SHOWN) > 0:
                self._say(f"There were {counted(hidden, 'more outage')}.")
            self._period_began, self._outages = now, 0
        self._outages += 1
        if self._outages == _OUTAGES_SHOWN + 1:
            self._say("It keeps breaking. For up to an hour, only framelane ls shows its outages.")
