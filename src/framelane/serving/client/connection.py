"""A client's connection to one server: a socket, a lane for requests and a lane for replies."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from framelane import _native
from framelane._native import Channel, Descriptor
from framelane.errors import Closed, EndOfStream, Error, PeerDied, ProtocolError, ServerStopped
from framelane.lane.address import Address
from framelane.lane.internal import PrivateReader, PrivateWriter
from framelane.memory.block import any_memory_in_use
from framelane.serving import wire
from framelane.serving.client.pending_calls import Call, PendingCalls
from framelane.serving.client.sharing import Sharing
from framelane.serving.control_thread import ControlThread
from framelane.serving.wire import (
    FLAG,
    MAX_IN_FLIGHT,
    WRAPPED,
    Accepted,
    Message,
    Profile,
    Stopping,
    afresh,
)

_ABOUT_NOW_S = 0.001


class ServerConnection:
    """Opens and ends on the control thread. `send` is for any thread."""

    def __init__(
        self,
        control: ControlThread,
        address: Address,
        channel: Channel,
        answer: Message | None,
        files: list[Descriptor],
        spin_us: float | None,
        on_change: Callable[["ServerConnection"], None],
        on_vacancy: Callable[[], None],
    ) -> None:
        if not isinstance(answer, Accepted) or len(files) != 2:
            raise ProtocolError("the peer did not answer as a server does")
        self.is_established = False
        self.ending: Exception | None = None  # Why it takes no more calls. Never raised itself.
        self.is_closed = False
        self.calls_to_keep_busy = answer.calls_to_keep_busy
        # A container may have a clock of its own. Then a call that expires is cancelled instead.
        self._has_our_clock = 0 <= time.monotonic_ns() - answer.now_ns < 250_000_000
        self._control = control
        self._address = address
        self._channel = channel
        self._on_change = on_change
        self._on_vacancy = on_vacancy
        self._sharing = Sharing(control, channel)
        # Sharing an array shows the server its whole block, for as long as that lives.
        self._is_other_user = channel.uid != os.geteuid()
        self._is_built = False
        with contextlib.ExitStack() as on_failure:
            requests, replies = map(Channel, files)
            self._requests = on_failure.enter_context(
                PrivateWriter(address, requests, self._post_review)
            )
            self._replies = PrivateReader(
                address,
                replies,
                self._post_review,
                depth=MAX_IN_FLIGHT,
                max_held=_native.MAX_HELD,
                spin_us=spin_us,
            )
            on_failure.pop_all()
        self._is_built = True
        self.calls = PendingCalls(
            self._replies, str(address), self._explain_end, self._note_vacancy
        )
        control.watch(channel.fileno(), self._hear)

    def send(self, call: Call, data: Any, meta: Any) -> bool:
        """False when the connection has no room or has ended, and the call was not made."""
        sent = False
        try:
            # The end is checked once admitted, so that closing cannot miss the call.
            if self.calls.admit(call) and self.ending is None:
                tag, left = call.tag, call.time_left()
                if left is not None and self._has_our_clock:
                    tag |= wire.timeout_bits(left)
                if type(data) is not np.ndarray and wire.is_scalar(data):
                    data, tag = (data,), tag | WRAPPED
                copy = self._is_other_user if call.copy is None else call.copy
                may_share = not copy and any_memory_in_use()
                packed = self._sharing.pack(data, meta) if may_share else None
                if packed is not None:
                    (data, meta, call.blocks), tag = packed, tag | FLAG
                call.cancel = self._cancel
                self._requests.write(data, meta=meta, timestamp_ns=tag, timeout=left)
                sent = True
                if left is not None and self._has_our_clock:  # It counts from the end of the copy.
                    call.expires_on_server = time.monotonic() + left
        except Closed:
            if self.ending is None:  # It is about `data`, then.
                raise
        finally:
            if not sent:
                self.calls.withdraw(call)
        return sent

    def _cancel(self, call: Call) -> None:
        is_known = time.monotonic() >= call.expires_on_server - _ABOUT_NOW_S
        if not is_known and self.calls.in_flight.get(call.tag) is call:
            with contextlib.suppress(Error):  # Then it runs, and its reply is dropped.
                self._requests.write({}, timestamp_ns=-call.tag, timeout=0)

    def pass_on(self, profile: Profile, socket: Descriptor) -> None:
        wire.send(self._channel, profile, [socket.fileno()])

    def close(self, ending: Exception) -> None:
        """Calls still in flight fail."""
        if self.is_closed:
            return
        self.is_closed = True
        if self.ending is None or isinstance(ending, Closed):
            self.ending = ending
        self._hang_up()
        self._replies.close()
        self.calls.close()
        self._on_change(self)

    def _hang_up(self) -> None:
        self._sharing.close()
        self._control.hang_up(self._channel)
        self._requests.close_at_once()

    def _died(self) -> Error:
        pid = f" (pid {self._channel.pid})" if self._channel.pid else ""
        return PeerDied(
            f"server {self._address}{pid} died. A call in flight may or may not have run. With "
            "reconnect=True, later calls wait for the next server."
        )

    def _stopped(self) -> Error:
        return ServerStopped(
            f"server {self._address} has stopped. With reconnect=True, later calls wait for the "
            "next server."
        )

    def _post_review(self) -> None:
        self._control.post(self._review)

    def _review(self) -> None:
        """One of the lanes has been joined, or has broken."""
        if not self._is_built or self.is_closed or self.is_established:
            return
        if self._replies.ending() or self._requests.is_closed:
            self.close(self._died())
        elif self._replies.stats().attached and self._requests.stats().readers:
            self.is_established = True
            self._on_change(self)

    def _hear(self) -> None:
        try:
            if (received := wire.receive(self._channel)) is None:
                return
            if not isinstance(received[0], Stopping):
                raise ProtocolError("the server sent a message out of turn")
            self.ending = self.ending or self._stopped()
        except EOFError:
            self.ending = self.ending or self._died()
            self._hang_up()
        except Error as error:
            self.close(type(error)(f"server {self._address}: {error}"))
        self._on_change(self)
        self._close_when_done()

    def _note_vacancy(self) -> None:
        self._on_vacancy()
        if self.ending is not None and not self.is_closed:
            self._control.post(self._close_when_done)

    def _close_when_done(self) -> None:
        """Replies that the server sent before its end are still read."""
        if self.ending is not None and not self.calls.in_flight:
            self.close(self.ending)

    def _explain_end(self, error: Error) -> Exception:
        """The reply lane raised `error`, and gives no more."""

        def end() -> Exception:
            if not self.is_closed and self._channel.fileno() >= 0:
                self._hear()  # The socket may say why.
            if isinstance(error, EndOfStream):
                self.close(self._stopped())
            elif isinstance(error, PeerDied):
                self.close(self._died())
                if isinstance(self.ending, ServerStopped):  # It was killed while stopping.
                    return self._died()
            else:
                self.close(afresh(error))
            assert self.ending is not None
            return self.ending

        return self._control.call(end)
