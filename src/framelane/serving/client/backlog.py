"""Calls that were submitted while there was no server."""

import collections
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from framelane.serving.client.pending_calls import Call

# Sends the call, raises why it never will, or returns what to wait for before trying again.
TryToSend = Callable[[Call, Any, Any], Future[None] | None]


class Backlog:
    """A thread sends them in order, and lives only while there are some."""

    def __init__(self) -> None:
        self._calls = collections.deque[tuple[Call, Any, Any]]()
        self._lock = threading.Lock()
        self._news = threading.Event()
        self._emptied = threading.Event()
        self._next_expiry = math.inf
        self._thread: threading.Thread | None = None

    def __bool__(self) -> bool:
        return self._thread is not None

    def add(self, call: Call, data: Any, meta: Any, try_to_send: TryToSend) -> None:
        with self._lock:
            self._emptied.clear()
            if self._thread is None:
                thread = threading.Thread(
                    target=self._send_all,
                    args=(try_to_send,),
                    name="framelane-backlog",
                    daemon=True,
                )
                thread.start()
                self._thread = thread
            self._next_expiry = min(self._next_expiry, call.deadline)
            self._calls.append((call, data, meta))
        self._news.set()

    def is_sender(self) -> bool:
        return threading.current_thread() is self._thread

    def wait_until_empty(self, timeout: float) -> None:
        self._emptied.wait(timeout)

    def _send_all(self, try_to_send: TryToSend) -> None:
        awaited = None
        while True:
            self._news.clear()
            with self._lock:
                if not self.is_sender():  # Ctrl-C struck as it started, so another may follow.
                    return
                if not self._calls:
                    self._thread, self._next_expiry = None, math.inf
                    self._emptied.set()
                    return
                if time.monotonic() >= self._next_expiry:
                    self._put_expired_first()
            if (change := _settle(*self._calls[0], try_to_send)) is None:
                self._calls.popleft()
                continue
            if change is not awaited:
                (awaited := change).add_done_callback(lambda _: self._news.set())
            self._news.wait(min(max(self._next_expiry - time.monotonic(), 0), 3600))

    def _put_expired_first(self) -> None:
        now = time.monotonic()
        calls = sorted(self._calls, key=lambda entry: entry[0].deadline > now)
        later = (call.deadline for call, _, _ in calls if call.deadline > now)
        self._calls, self._next_expiry = collections.deque(calls), min(later, default=math.inf)


def _settle(call: Call, data: Any, meta: Any, try_to_send: TryToSend) -> Future[None] | None:
    assert call.future is not None
    try:
        change = None if call.future.cancelled() else try_to_send(call, data, meta)
    except Exception as error:
        call.deliver(error.with_traceback(None))
        return None
    if call.future.cancelled():  # Perhaps while it was being sent.
        call.give_up()
    return change
