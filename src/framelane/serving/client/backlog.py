"""Calls that were submitted while there was no server."""

import collections
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from framelane._signals import Wakeup
from framelane.serving.client.pending_calls import Call
from framelane.serving.client.state import ClientState

# False if the call has to wait. Raises why it will never be sent.
TryToSend = Callable[[Call, Any, Any], bool]


class Backlog:
    """A thread sends them in order, and lives only while there are some."""

    def __init__(self, state: ClientState) -> None:
        self._state = state
        self._calls = collections.deque[tuple[Call, Any, Any]]()
        self._lock = threading.Lock()
        self._news = Wakeup()
        self._next_expiry = math.inf
        self._thread: threading.Thread | None = None

    def __bool__(self) -> bool:
        return self._thread is not None

    def add(self, call: Call, data: Any, meta: Any, try_to_send: TryToSend) -> None:
        """On the control thread, since Ctrl-C could leave this lock held, or one of `threading`."""
        with self._lock:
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
        if (thread := self._thread) is not None:
            thread.join(timeout)

    def _send_all(self, try_to_send: TryToSend) -> None:
        while True:
            with self._lock:
                if not self._calls:
                    self._thread, self._next_expiry = None, math.inf
                    return
                if time.monotonic() >= self._next_expiry:
                    self._put_expired_first()
            with self._state.on_change(self._news.set):
                if _settle(*self._calls[0], try_to_send):
                    self._calls.popleft()
                    continue
                self._news.wait(min(max(self._next_expiry - time.monotonic(), 0), 3600))

    def _put_expired_first(self) -> None:
        now = time.monotonic()
        calls = sorted(self._calls, key=lambda entry: entry[0].deadline > now)
        later = (call.deadline for call, _, _ in calls if call.deadline > now)
        self._calls, self._next_expiry = collections.deque(calls), min(later, default=math.inf)


def _settle(call: Call, data: Any, meta: Any, try_to_send: TryToSend) -> bool:
    """False if the call has to wait longer."""
    assert call.future is not None
    try:
        is_settled = call.future.cancelled() or try_to_send(call, data, meta)
    except Exception as error:
        call.deliver(error.with_traceback(None))
        return True
    if call.future.cancelled():  # Perhaps while it was being sent.
        call.give_up()
    return is_settled
