"""All that the Writer of a lane with a socket owns."""

import contextlib
from collections.abc import Callable

import msgspec

from framelane.errors import Error, ProtocolError
from framelane.lane.pool import Pool
from framelane.lane.publication import Publication, create_core
from framelane.lane.sockets.roster import Roster
from framelane.link.address import Address
from framelane.link.channel import Channel, HungUp, Tether, notify_owner
from framelane.link.lobby import Lobby
from framelane.link.messages import Connect, Inquiry, Join, Message, Status
from framelane.memory.cuda.driver import Gpu
from framelane.memory.descriptor import Descriptor


class SocketPublication(Publication):
    def __init__(self, address: Address, gpu: Gpu | None, max_bytes: int | None) -> None:
        super().__init__(address, gpu, max_bytes)
        self._lobby: Lobby | None = None
        self.core, control = create_core(self._epoch, max_bytes)
        self.pool = Pool(
            self.reactor, self.core, gpu, max_bytes, lambda: self._roster.send_blocks()
        )
        self._roster: Roster = Roster(
            self.reactor, address, self.core, control, gpu.uuid if gpu else None, self.pool.blocks
        )

    @property
    def shortage(self) -> str | None:
        return self._lobby.shortage if self._lobby else None

    def readers(self) -> dict[int, Join]:
        return self._roster.readers()

    def _welcome_readers(self, group: int | None) -> None:
        self._lobby = Lobby(
            self.reactor, self.address, group, self._greet, self.core.nudge, self._roster.pass_on
        )

    def _greet(self, channel: Channel, message: Message, files: list[Descriptor]) -> bool:
        if isinstance(message, Join):
            # After a GPU fault, a reader with reconnect=True would join and leave without pause.
            return self.core.is_open and self._roster.admit(channel, message, files)
        if isinstance(message, Connect):
            raise ProtocolError("this is a lane. Read it with a Reader.")
        if not isinstance(message, Inquiry):
            raise ProtocolError("the peer sent a message out of turn")
        channel.send(Status(msgspec.Raw(msgspec.msgpack.encode(self.stats()))))
        return False

    def _part_with_readers(self, close_core: Callable[[], None]) -> None:
        if self._lobby is not None:
            self._lobby.close()  # First, so that a reader who sees the end finds the name free.
        if not self.reactor.inherited:
            self._roster.send_blocks(last_chance=True)
        close_core()
        self._roster.close()


class TetheredPublication(SocketPublication):
    """A lane between a client and a server, whose one reader is connected already."""

    address: Tether

    def close_until_exit(self, patience_s: float, failure_if_late: str | None) -> None:
        """Its owner's socket tells the peer how the process ended."""
        self.close_unattended(None)

    def shut(self, failure: str | None = None) -> None:
        if not self.closed:
            super().shut(failure)
            self.reactor.hang_up(self.address.channel)
            notify_owner(self.address)

    def _welcome_readers(self, group: int | None) -> None:
        channel = self.address.channel
        self.reactor.watch(channel.fileno(), lambda: self._hear_only_reader(channel))

    def _hear_only_reader(self, channel: Channel) -> None:
        with contextlib.suppress(HungUp, Error):
            if (received := channel.receive()) is None:
                return
            if self._greet(channel, *received):
                notify_owner(self.address)
                return
        self.shut("its reader did not join")
