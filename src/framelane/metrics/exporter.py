"""Serves the metrics over HTTP. One thread looks, so that no scrape depends on a peer."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from framelane.errors import Error
from framelane.lane.address import Address
from framelane.metrics.endings import Endings
from framelane.metrics.families import families
from framelane.metrics.tracker import Tracker
from framelane.monitor.watcher import watching

_LOOK_GAP_S = 1.0  # Between scrapes, to meet lanes before they die.
_SCRAPE_PATIENCE_S = 0.2


def export(
    addresses: Sequence[Address],
    host: str,
    port: int,
    *,
    keep_s: float,
    on_listening: Callable[[str], None],
) -> NoReturn:
    """`on_listening` gets the URL."""
    with watching(addresses) as watcher, contextlib.closing(Endings()) as endings:
        looks = _Looks(Tracker(watcher, endings, addresses, keep_s))
        registry = CollectorRegistry()
        registry.register(looks)
        try:
            server, _ = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "that is no host name")
            raise Error(f'cannot listen on port {port} of "{host}": {cause}') from None
        with server:
            try:
                name = f"[{host}]" if ":" in host else host
                on_listening(f"http://{name}:{server.server_port}/metrics")
                looks.run()
            finally:
                server.shutdown()


class _Looks(Collector):
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._is_wanted = threading.Event()
        self._changed = threading.Condition()
        self._began, self._entries = time.monotonic(), tracker.look()

    def run(self) -> NoReturn:
        while True:
            self._is_wanted.wait(_LOOK_GAP_S)
            self._is_wanted.clear()
            began, entries = time.monotonic(), self._tracker.look()
            with self._changed:
                self._began, self._entries = began, entries
                self._changed.notify_all()

    def collect(self) -> Iterator[Metric]:
        """From a new look, or from the last one if a peer that has just paused delays that."""
        asked = time.monotonic()
        self._is_wanted.set()
        with self._changed:
            self._changed.wait_for(lambda: self._began >= asked, _SCRAPE_PATIENCE_S)
            entries = self._entries
        return families(entries)
