"""All that a Client owns: finding servers, one after another, and the connection to each."""

import contextlib
import math
from collections.abc import Callable, Iterator

from framelane._native import Channel, Connector, Descriptor
from framelane._signals import Wakeup
from framelane.errors import Closed, Error, PeerDied, ServerStopped, Timeout
from framelane.lane.address import Address
from framelane.serving import wire
from framelane.serving.client.connection import ServerConnection
from framelane.serving.control_thread import get_control_thread

_HANDSHAKE_GRACE_S = 0.25  # So that connect_timeout=0 finds a server that is there.


class ClientState:
    """Changes on the control thread only.

    Callers wait for it with no lock, Event or Future, all of which Ctrl-C can leave locked.
    """

    def __init__(self, address: Address, spin_us: float | None, *, reconnect: bool) -> None:
        self.address = address
        self.connection: ServerConnection | None = None  # The one that takes calls.
        self.ending: Exception | None = None  # Raised `afresh` from then on.
        self.control = get_control_thread()
        self._connector: Connector | None = None
        self._settled = Wakeup()  # Set by the first server, or the end.
        self._spin_us = spin_us
        self._reconnect = reconnect
        self._newest: ServerConnection | None = None
        self._connections: set[ServerConnection] = set()  # Older ones stay until their last reply.
        self._waiters: dict[object, Callable[[], object]] = {}

    def open(self) -> None:
        self.control.call(self._open)

    def wait_for_server(self, seconds: float) -> None:
        connector = self._connector
        if (
            not self._settles_within(seconds)
            and connector
            and (connector.finds_nobody or not self._settles_within(_HANDSHAKE_GRACE_S))
        ):
            cause = connector.explain_wait()
            raise Timeout(f"could not reach server {self.address} within {seconds:g} s: {cause}")
        self.raise_if_ended()

    def raise_if_ended(self) -> None:
        if (ending := self.ending) is not None:
            raise wire.afresh(ending)

    def close(self) -> None:
        if not self.control.inherited:
            self.control.call(self._close)

    def close_unattended(self) -> None:
        if self in self.control.endpoints:
            self.control.finalize(self._close)

    @contextlib.contextmanager
    def on_change(self, wake: Callable[[], object]) -> Iterator[None]:
        """Some thread calls `wake` at the first change after which sending is worth another try."""
        key = object()
        try:
            self._waiters[key] = wake
            yield
        finally:
            self._waiters.pop(key, None)

    def abandon(self) -> None:
        self._waiters.clear()
        self._end(
            Closed(
                f"the client of server {self.address} belongs to the process that this one forked "
                "from. Open a Client after forking."
            )
        )

    def _settles_within(self, seconds: float) -> bool:
        return self._settled.wait(None if seconds == math.inf else seconds)

    def _open(self) -> None:
        self.control.endpoints.add(self)
        greeting = wire.encode(wire.Connect())
        self._connector = Connector.open(
            self.address, greeting, self._post_answer, self._post_failure
        )
        self._connector.start()

    def _post_answer(self, channel: Channel, answer: object, files: list[Descriptor]) -> None:
        self.control.post(lambda: self._take_answer(channel, answer, files))

    def _post_failure(self, error: Exception) -> None:
        self.control.post(lambda: self._fail(error))

    def _announce(self) -> None:
        """From any thread."""
        if self._waiters:
            for key, wake in self._waiters.copy().items():
                wake()
                self._waiters.pop(key, None)

    def _note_change(self) -> None:
        if self.connection is not None or self.ending is not None:
            self._settled.set()
        self._announce()

    def _take_answer(self, channel: Channel, answer: object, files: list[Descriptor]) -> None:
        if self.ending is not None:
            return channel.close()
        try:
            self._newest = ServerConnection(
                self.control,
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
        self._note_change()

    def _fail(self, error: Exception) -> None:
        self.ending = self.ending or type(error)(f"server {self.address}: {error}")
        self._note_change()

    def _close(self) -> None:
        self._end(Closed(f"the client of server {self.address} is closed"))

    def _end(self, ending: Closed) -> None:
        self.ending = ending
        self.control.endpoints.discard(self)
        if self._connector is not None:
            self._connector.close()
        self.connection = self._newest = self._connector = None
        for connection in list(self._connections):
            connection.close(ending)
        self._note_change()
