"""Decides which remote lanes to publish here, and keeps a copy of each."""

import fnmatch
import queue
from collections.abc import Callable, Mapping, Sequence

import zenoh

from framelane.bridge import wire
from framelane.bridge.lane_copy import LaneCopy
from framelane.errors import Error
from framelane.lane.address import parse_address, resolve_group

_SIGNAL_CHECK_S = 0.2  # A signal that another thread gets does not end our wait.


class Importer:
    """Writes lanes to the `named` addresses, by their names on the network, and under their own
    names those that `patterns` match.
    """

    def __init__(
        self,
        session: zenoh.Session,
        named: Mapping[str, str],
        patterns: Sequence[str],
        mode: wire.Mode,
        group: str | int | None,
        report: Callable[[str], None],
    ) -> None:
        self._session = session
        self._named = named
        self._patterns = patterns
        self._mode = mode
        self._group = resolve_group(group)
        self._report = report
        self._news: queue.SimpleQueue[zenoh.Sample | LaneCopy] = queue.SimpleQueue()
        self._offers: dict[str, set[str]] = {}  # The keys of the live tokens, by name.
        self._copies: dict[str, LaneCopy] = {}
        self._failed: set[str] = set()  # Left out until they are offered anew.
        self._was_full = False

    def run(self) -> None:
        """Until it is interrupted, or every lane that it could have has failed.

        It closes the session, since nothing else ends a wait for a silent exporter.
        """
        try:
            for name in self._named:
                self._start(name)
            wanted = ", ".join(f'"{each}"' for each in (*self._named, *self._patterns))
            self._report(f"Importing {wanted}, {self._mode}. Stop with Ctrl-C.")
            liveliness = self._session.liveliness()
            with liveliness.declare_subscriber(wire.ALL_OFFERS, self._news.put, history=True):
                while True:
                    self._take_news()
        finally:
            for copy in self._copies.values():
                copy.stop()
            self._session.close()  # type: ignore[no-untyped-call]
            for copy in self._copies.values():
                copy.join()

    def _take_news(self) -> None:
        try:
            news = self._news.get(timeout=_SIGNAL_CHECK_S)
        except queue.Empty:
            return
        if isinstance(news, LaneCopy):
            del self._copies[news.name]
            if news.error is not None:
                self._leave_out(news.name, news.error)
        elif not self._note_offer(news):
            return
        for name in sorted(self._offers.keys() - self._copies.keys() - self._failed):
            if name in self._named or self._has_room():
                try:
                    self._start(name)
                except (Error, OSError) as error:
                    self._leave_out(name, error)

    def _note_offer(self, sample: zenoh.Sample) -> bool:
        """Whether it is of a lane that the user asked for."""
        key = str(sample.key_expr)
        name = wire.offered_name(key)
        if name is None or not (name in self._named or self._matches(name)):
            return False
        if sample.kind == zenoh.SampleKind.PUT:
            if key not in self._offers.setdefault(name, set()):
                self._offers[name].add(key)
                self._failed.discard(name)
        elif name in self._offers:
            self._offers[name].discard(key)
            if not self._offers[name]:
                del self._offers[name]
                self._failed.discard(name)
        return True

    def _matches(self, name: str) -> bool:
        """A peer chose the name, so it must be a plain one: no path, and no region."""
        if "/" in name or ":" in name:
            return False
        try:
            parse_address(name)
        except ValueError:
            return False
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self._patterns)

    def _has_room(self) -> bool:
        has_room = len(self._copies.keys() - self._named.keys()) < wire.MAX_MATCHED_LANES
        if not has_room and not self._was_full:
            self._report(f"More than {wire.MAX_MATCHED_LANES} lanes match. The others must wait.")
            self._was_full = True
        return has_room

    def _start(self, name: str) -> None:
        self._copies[name] = LaneCopy(
            self._session,
            self._named.get(name, name),
            name,
            self._mode,
            self._group,
            is_offered=None if name in self._named else lambda: name in self._offers,
            report=lambda line: self._report(f"{name}: {line}"),
            on_end=self._news.put,
        )
        if name not in self._named:
            self._report(f'Found "{name}".')

    def _leave_out(self, name: str, error: Exception) -> None:
        if not self._patterns and not self._copies:
            raise error
        self._failed.add(name)
        self._report(f"{name}: Left out until it is exported anew: {error}")
