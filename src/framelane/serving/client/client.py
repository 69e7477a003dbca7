"""Client: calls a Server's function from another process."""

import collections
import concurrent.futures
import contextlib
import functools
import math
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self

import msgspec

from framelane._signals import Wakeup
from framelane.errors import LimitExceeded, Timeout
from framelane.lane import garbage
from framelane.lane.address import parse_socket_address
from framelane.lane.frame import Frame
from framelane.lane.internal import check_timeout, encode_meta, encoded_meta_of, reset_timestamp
from framelane.serving.client.backlog import Backlog
from framelane.serving.client.connection import ServerConnection
from framelane.serving.client.pending_calls import Call
from framelane.serving.client.state import ClientState
from framelane.serving.snapshot import snapshot
from framelane.serving.wire import MAX_IN_FLIGHT

_MAX_HELD = 512
_PATIENCE_S = 0.05


class Client:
    """Calls the server at `address`. It needs no GPU, and threads and tasks may share it.

    Args:
        wait: whether to return only once connected, within `connect_timeout` seconds. Otherwise it
            connects in the background, whenever a server appears, and calls wait for that.
        reconnect: whether calls wait for the next server when one stops or dies. Calls that were
            in flight fail all the same, and are never sent again.
        max_held: how many replies of `call_frame` may be held at once.
        spin_us: how long a call polls for its reply before sleeping. None adapts, and 0 never
            polls. Polling for the whole call takes a core, and spares the server a wait for it.

    Raises:
        Timeout: no server appeared in time.
        AccessDenied: the server or the lane folder belongs to another user.
        LimitExceeded: the server has all the clients that it can take.
    """

    def __init__(
        self,
        address: str | os.PathLike[str],
        *,
        wait: bool = True,
        connect_timeout: float | None = 60,
        reconnect: bool = False,
        max_held: int = 8,
        spin_us: float | None = None,
    ) -> None:
        self._address = parse_socket_address(address)
        self._max_held = operator.index(max_held)
        if not 1 <= self._max_held <= _MAX_HELD:
            raise ValueError(f"max_held must be 1 to {_MAX_HELD}, not {max_held}")
        if spin_us is not None and not spin_us >= 0:
            raise ValueError(f"spin_us must be 0 or more, not {spin_us}")
        seconds = check_timeout(connect_timeout, "connect_timeout")
        state = self._state = ClientState(self._address, spin_us, reconnect=reconnect)
        self._backlog = Backlog(state)
        weakref.finalize(self, state.close_unattended).atexit = False
        try:
            state.open()
            if wait:
                state.wait_for_server(seconds)
        except BaseException:
            self.close()
            raise

    @property
    def connected(self) -> bool:
        """Whether a server is there now."""
        return self._state.connection is not None

    def call(self, data: Any, *, meta: Any = None, timeout: float | None = None) -> Any:
        """Run the server's function on a value, and return its result, with private NumPy arrays.

        A value is an array, a number, text or None, or dicts, lists and tuples of them. `data` is
        copied, except for an array inside a Memory, which a server of the same user reads in place.

        Raises:
            RemoteError: the function raised, returned what cannot be sent, or its process died.
            Timeout: no reply came in time. If the call has not begun, it never will.
            LimitExceeded: the server's queue is full.
            ServerStopped: the server stopped without running the call.
            PeerDied: the server died.
        """
        call = Call(check_timeout(timeout), None, as_frame=False, copy=None)
        return self._send(call, data, meta).calls.wait_for(call)

    def call_frame(self, data: Any, *, meta: Any = None, timeout: float | None = None) -> Frame:
        """Like `call`, but the result is a Frame, with no copy. It counts toward `max_held`.

        A result that is a lone number, text or None comes in a tuple.
        """
        connection = self._state.connection
        if connection is not None and not self._has_room_for_frame(connection):
            raise LimitExceeded(
                f"this client already holds {self._max_held} replies of server {self._address}. "
                "Use call(), which returns a copy, or raise max_held."
            )
        call = Call(check_timeout(timeout), None, as_frame=True, copy=None)
        frame: Frame = self._send(call, data, meta).calls.wait_for(call)
        reset_timestamp(frame)  # It was the tag.
        return frame

    def submit(
        self, data: Any, *, meta: Any = None, timeout: float | None = None, copy: bool = True
    ) -> Future[Any]:
        """Like `call`, but it returns a Future. If that is cancelled, the call does not begin.

        `data` may be reused at once. With `copy=False` an array inside a Memory is not copied, and
        must stay unchanged until the reply. It waits, within `timeout`, while a server has 128
        calls of this client. While there is no server, the call is kept for one.
        """
        call, future = self._new_future_call(timeout, copy)
        state, backlog = self._state, self._backlog
        state.raise_if_ended()
        # Earlier calls go first. A callback cannot wait for that, since they may wait for it.
        while backlog and (connection := state.connection) and call.time_left() != 0:
            if connection.calls.is_receiver() or backlog.is_sender():
                break
            backlog.wait_until_empty(_PATIENCE_S)
        if not backlog and (connection := self._send_if_connected(call, data, meta)):
            connection.calls.summon_receiver(call.deadline)
            return future
        add = functools.partial(backlog.add, call, *_kept(data, meta), self._send_later)
        try:
            state.control.call(add)
        except BaseException:  # After Ctrl-C it is added all the same.
            future.cancel()
            raise
        return future

    def map(self, values: Iterable[Any], *, timeout: float | None = None) -> Iterator[Any]:
        """The results for `values`, in order, with enough calls in flight for every worker.

        `timeout` is for each result, from when it is asked for. An error ends it, and so cancels
        the calls that have not begun.
        """
        seconds, futures = check_timeout(timeout), collections.deque[Future[Any]]()

        def next_result() -> Any:
            if seconds != math.inf and not concurrent.futures.wait([futures[0]], seconds).done:
                raise Timeout(f"server {self._address} did not reply within {seconds:g} s")
            return futures[0].result()

        try:
            for value in values:
                futures.append(self.submit(value, timeout=seconds * (len(futures) + 1)))
                connection = self._state.connection
                most = connection.calls_to_keep_busy if connection else 1
                while futures and (len(futures) >= most or futures[0].done()):
                    yield next_result()
                    futures.popleft()
            while futures:
                yield next_result()
                futures.popleft()
        finally:
            for future in futures:
                future.cancel()

    async def acall(
        self, data: Any, *, meta: Any = None, timeout: float | None = None, copy: bool = True
    ) -> Any:
        """Like `submit`, for asyncio. It copies `data` before it first lets another task run.

        When cancelled, a call that has not begun never will.
        """
        import asyncio

        call, future = self._new_future_call(timeout, copy)
        if (connection := self._try_to_send(call, data, meta)) is None:
            data, meta = _kept(data, meta)  # Other tasks may reuse them while this one waits.
        while connection is None:
            loop, changed = asyncio.get_running_loop(), asyncio.Event()
            with self._state.on_change(functools.partial(_call_soon, loop, changed.set)):
                if (connection := self._try_to_send(call, data, meta)) is None:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(call.time_left()):
                            await changed.wait()
        connection.calls.summon_receiver(call.deadline)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Leave the server. Calls in flight raise Closed, and replies that were read stay valid."""
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client of server {self._address}{', ended' if self._state.ending else ''}>"

    def __reduce__(self) -> str:
        raise TypeError("a Client cannot be pickled. Pass its address, and open it over there.")

    def _has_room_for_frame(self, connection: ServerConnection) -> bool:
        """Frames that only garbage holds must not count."""
        for generation in range(3):
            if connection.calls.frames_held < self._max_held:
                return True
            garbage.collect(generation)
        return connection.calls.frames_held < self._max_held

    def _new_future_call(self, timeout: float | None, copy: bool) -> tuple[Call, Future[Any]]:
        future: Future[Any] = Future()
        call = Call(check_timeout(timeout), future, as_frame=False, copy=copy)
        # This also keeps the client open for the call.
        future.add_done_callback(functools.partial(self._note_done, weakref.ref(call)))
        return call, future

    def _note_done(self, reference: weakref.ref[Call], future: Future[Any]) -> None:
        if future.cancelled():
            if (call := reference()) is not None:
                call.give_up()
            # Only this ends a concurrent.futures.wait for it.
            future.set_running_or_notify_cancel()

    def _send(self, call: Call, data: Any, meta: Any) -> ServerConnection:
        connection = self._try_to_send(call, data, meta)
        while connection is None:
            connection = self._send_or_wait(call, data, meta, waits_for_server=True)
        return connection

    def _send_if_connected(self, call: Call, data: Any, meta: Any) -> ServerConnection | None:
        connection = self._try_to_send(call, data, meta)
        while connection is None and self.connected:
            connection = self._send_or_wait(call, data, meta, waits_for_server=False)
        return connection

    def _send_later(self, call: Call, data: Any, meta: Any) -> bool:
        if (connection := self._try_to_send(call, data, meta)) is not None:
            connection.calls.summon_receiver(call.deadline)
        return connection is not None

    def _send_or_wait(
        self, call: Call, data: Any, meta: Any, *, waits_for_server: bool
    ) -> ServerConnection | None:
        """None once it is worth another try."""
        changed = Wakeup()
        with self._state.on_change(changed.set):
            if (connection := self._try_to_send(call, data, meta)) is not None:
                return connection
            if (connection := self._state.connection) is not None:
                connection.calls.summon_receiver()
                connection.calls.stand_in_until(changed.is_set, call)
            if connection is not None or waits_for_server:
                changed.wait(call.time_left())
        return None

    def _try_to_send(self, call: Call, data: Any, meta: Any) -> ServerConnection | None:
        """The connection that took the call, or None if it has to wait for a server or for room."""
        state = self._state
        if (connection := state.connection) is not None and connection.send(call, data, meta):
            return connection
        state.raise_if_ended()
        if call.time_left() == 0:
            cause = (
                "there is none" if connection is None else f"{MAX_IN_FLIGHT} calls are unanswered"
            )
            raise Timeout(f"could not call server {self._address} in {call.timeout:g} s: {cause}")
        return None


def _call_soon(loop: Any, callback: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(callback)


def _kept(data: Any, meta: Any) -> tuple[Any, Any]:
    """The arguments of a call that has to wait, safe from later changes to them."""
    encoded = None if meta is None else encode_meta(meta)
    if isinstance(data, Frame):  # It may be released meanwhile.
        data, encoded = data.value, encoded or encoded_meta_of(data)
    return snapshot(data), None if encoded is None else msgspec.Raw(encoded)
