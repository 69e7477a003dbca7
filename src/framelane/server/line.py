"""A client's tie to one server: a socket, a lane for requests and a lane for replies."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from framelane import _native
from framelane.errors import Closed, EndOfStream, Error, PeerDied, ProtocolError, ServerStopped
from framelane.lane.reader import Reader
from framelane.lane.writer import Writer
from framelane.link.address import Address
from framelane.link.channel import Channel, HungUp, Tether, error_for
from framelane.link.messages import Accepted, Message, Refusal, Stopping
from framelane.link.reactor import Reactor
from framelane.link.seeker import afresh
from framelane.memory.block import any_memory_in_use
from framelane.memory.descriptor import Descriptor
from framelane.server.calls import Call, Calls
from framelane.server.sharing import Sharing
from framelane.server.wire import FLAG, MAX_IN_FLIGHT


class Line:
    """Opens and ends on the link thread. `send` is for any thread."""

    def __init__(
        self,
        reactor: Reactor,
        address: Address,
        channel: Channel,
        answer: Message,
        files: list[Descriptor],
        spin_us: float | None,
        on_change: Callable[["Line"], None],
        on_vacancy: Callable[[], None],
    ) -> None:
        if not isinstance(answer, Accepted) or len(files) != 2:
            raise ProtocolError("the peer did not answer as a server does")
        self.is_established = False
        self.ending: Exception | None = None  # Why it takes no more calls. Never raised itself.
        self.is_closed = False
        self._reactor = reactor
        self._address = address
        self._channel = channel
        self._on_change = on_change
        self._on_vacancy = on_vacancy
        self._sharing = Sharing(reactor, channel)
        # Sharing an array shows the server its whole block, for as long as that lives.
        self._is_other_user = channel.peer.uid != os.geteuid()
        self._is_built = False
        with contextlib.ExitStack() as on_failure:
            requests, replies = (
                Tether.of(address, on_failure.enter_context(Channel.adopt(file)), self._review)
                for file in files
            )
            self._requests = on_failure.enter_context(Writer(requests))
            self._replies = Reader(
                replies, depth=MAX_IN_FLIGHT, max_held=_native.MAX_HELD, wait=False, spin_us=spin_us
            )
            on_failure.pop_all()
        self._is_built = True
        self.calls = Calls(self._replies, str(address), self._explain_end, self._note_vacancy)
        reactor.watch(channel.fileno(), self._hear)

    def send(self, call: Call, data: Any, meta: Any) -> bool:
        """False when the line has no room or has ended, and the call was not made."""
        sent = False
        try:
            # The end is checked once admitted, so that closing cannot miss the call.
            if self.calls.admit(call) and self.ending is None:
                copy = self._is_other_user if call.copy is None else call.copy
                may_share = not copy and any_memory_in_use()
                packed = self._sharing.pack(data, meta) if may_share else None
                if packed is not None:
                    data, meta, call.blocks = packed
                tag = call.tag if packed is None else call.tag | FLAG
                self._requests.write(data, meta=meta, timestamp_ns=tag, timeout=call.time_left())
                sent = True
        except Closed:
            if self.ending is None:  # It is about `data`, then.
                raise
        finally:
            if not sent:
                self.calls.withdraw(call)
        return sent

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
        self._reactor.hang_up(self._channel)
        self._requests._lane.shut()

    def _died(self) -> Error:
        pid = f" (pid {self._channel.peer.pid})" if self._channel.peer.pid else ""
        return PeerDied(
            f"server {self._address}{pid} died. A call in flight may or may not have run. With "
            "reconnect=True, later calls wait for the next server."
        )

    def _stopped(self) -> Error:
        return ServerStopped(
            f"server {self._address} has stopped. With reconnect=True, later calls wait for the "
            "next server."
        )

    def _review(self) -> None:
        """One of the lanes has been joined, or has broken."""
        if not self._is_built or self.is_closed:
            return
        replies = self._replies._lane
        if not self.is_established and (replies.ending or self._requests._lane.closed):
            self.close(self._died())
        elif not self.is_established and replies.connections and self._requests._lane.readers():
            self.is_established = True
            self._on_change(self)

    def _hear(self) -> None:
        try:
            if (received := self._channel.receive()) is None:
                return
            if isinstance(received[0], Refusal):
                raise error_for(received[0])
            if not isinstance(received[0], Stopping):
                raise ProtocolError("the server sent a message out of turn")
            self.ending = self.ending or self._stopped()
        except HungUp:
            self.ending = self.ending or self._died()
            self._hang_up()
        except Error as error:
            self.close(type(error)(f"server {self._address}: {error}"))
        self._on_change(self)
        self._close_when_done()

    def _note_vacancy(self) -> None:
        self._on_vacancy()
        if self.ending is not None and not self.is_closed:
            self._reactor.post(self._close_when_done)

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

        return self._reactor.call(end)
