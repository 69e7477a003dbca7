"""All that a Client owns: finding servers, one after another, and the connection to each."""

import contextlib
import math
import threading
from concurrent.futures import Future, InvalidStateError

from framelane._native import Channel, Connector, Descriptor
from framelane.errors import Closed, Error, PeerDied, ServerStopped, Timeout
from framelane.lane.address import Address
from framelane.serving import wire
from framelane.serving.client.connection import ServerConnection
from framelane.serving.control_thread import get_control_thread

_HANDSHAKE_GRACE_S = 0.25  # So that connect_timeout=0 finds a server that is there.


class ClientState:
    """Changes on the control thread only."""

    def __init__(self, address: Address, spin_us: float | None, *, reconnect: bool) -> None:
        self.address = address
        self.connection: ServerConnection | None = None  # The one that takes calls.
        self.ending: Exception | None = None  # Raised `afresh` from then on.
        self._control = get_control_thread()
        self._connector: Connector | None = None
        self._settled = threading.Event()  # Set once there has been a server, or an end.
        self._spin_us = spin_us
        self._reconnect = reconnect
        self._newest: ServerConnection | None = None
        self._connections: set[ServerConnection] = set()  # Older ones stay until their last reply.
        self._change: Future[None] | None = None
        self._changing = threading.Lock()

    def open(self) -> None:
        self._control.call(self._open)

    def wait_for_server(self, seconds: float) -> None:
        connector, settled = self._connector, self._settled
        is_late = not settled.wait(None if seconds == math.inf else seconds)
        if (
            is_late
            and connector
            and (connector.finds_nobody or not settled.wait(_HANDSHAKE_GRACE_S))
        ):
            cause = connector.explain_wait()
            raise Timeout(f"could not reach server {self.address} within {seconds:g} s: {cause}")
        self.raise_if_ended()

    def raise_if_ended(self) -> None:
        if (ending := self.ending) is not None:
            raise wire.afresh(ending)

    def close(self) -> None:
        if not self._control.inherited:
            self._control.call(self._close)

    def close_unattended(self) -> None:
        if self in self._control.endpoints:
            self._control.finalize(self._close)

    def next_change(self) -> Future[None]:
        """Done when a call that could not be sent is worth trying again."""
        with self._changing:
            if self._change is None or self._change.done():
                change: Future[None] = Future()
                change.set_running_or_notify_cancel()  # It is shared, so none may cancel it.
                self._change = change
            return self._change

    def abandon(self) -> None:
        self._change = None
        self._settled = threading.Event()  # Another thread may have held its lock at the fork.
        self._end(
            Closed(
                f"the client of server {self.address} belongs to the process that this one forked "
                "from. Open a Client after forking."
            )
        )

    def _open(self) -> None:
        self._control.endpoints.add(self)
        greeting = wire.encode(wire.Connect())
        self._connector = Connector.open(
            self.address, greeting, self._post_answer, self._post_failure
        )
        self._connector.start()

    def _post_answer(self, channel: Channel, answer: object, files: list[Descriptor]) -> None:
        self._control.post(lambda: self._take_answer(channel, answer, files))

    def _post_failure(self, error: Exception) -> None:
        self._control.post(lambda: self._fail(error))

    def _announce(self) -> None:
        if (change := self._change) is not None:
            with contextlib.suppress(InvalidStateError):  # Another thread was first.
                change.set_result(None)
            with self._changing:
                if self._change is change:
                    self._change = None

    def _take_answer(self, channel: Channel, answer: object, files: list[Descriptor]) -> None:
        if self.ending is not None:
            return channel.close()
        try:
            self._newest = ServerConnection(
                self._control,
                self.address,
                channel,
                wire.decode(answer),
                files,
                self._spin_us,
                self._review,
                self._announce,
            )
        except Error as error:
            channel.close()
            return self._fail(error)
        return self._connections.add(self._newest)

    def _review(self, connection: ServerConnection) -> None:
        if connection.is_closed:
            self._connections.discard(connection)
        if connection is not self._newest:
            return
        if connection.ending is None:
            self.connection = connection
        else:
            self.connection = self._newest = None
            server_left = isinstance(connection.ending, PeerDied | ServerStopped)
            if server_left and self._connector and not connection.is_established:
                self._connector.retry_later()
            elif server_left and self._connector and self._reconnect:
                self._connector.start()
            else:
                self.ending = connection.ending
        if self.connection is not None or self.ending is not None:
            self._settled.set()
        self._announce()

    def _fail(self, error: Exception) -> None:
        self.ending = self.ending or type(error)(f"server {self.address}: {error}")
        self._settled.set()
        self._announce()

    def _close(self) -> None:
        self._end(Closed(f"the client of server {self.address} is closed"))

    def _end(self, ending: Closed) -> None:
        self.ending = ending
        self._control.endpoints.discard(self)
        if self._connector is not None:
            self._connector.close()
        self.connection = self._newest = self._connector = None
        for connection in list(self._connections):
            connection.close(ending)
        self._announce()
        self._settled.set()
