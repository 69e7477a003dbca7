"""Learns whether each lane or server closed or died."""

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from framelane._native import Channel, has_full_backlog
from framelane.errors import Error
from framelane.lane.address import Address

Ending = Literal["closed", "died"]
_File = tuple[int, int]


@dataclass
class _Connection:
    channel: Channel
    is_accepted: bool = False


class Endings:
    """Keeps a connection to each, on which a clean close is announced. It is no reader or client.

    A socket file that is left behind shows a death too, but any process may remove it first.
    """

    def __init__(self) -> None:
        self._connections: dict[Address, _Connection] = {}
        self._files: dict[Address, _File] = {}  # Those that are followed, or whose end is known.

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].channel.close()

    def is_following(self, address: Address) -> bool:
        return address in self._connections

    def news(self, sockets: Sequence[Address]) -> Iterator[tuple[Address, Ending]]:
        """What has ended since the last call. From now on it follows `sockets` too."""
        for address in list(self._connections):
            if ending := self._hear(address):
                yield address, ending
        for address in self._files.keys() - self._connections.keys() - set(sockets):
            del self._files[address]
        for address in sockets:
            if not self.is_following(address) and (ending := self._follow(address)):
                yield address, ending

    def _hear(self, address: Address) -> Ending | None:
        connection = self._connections[address]
        message = None
        with contextlib.suppress(EOFError, Error):
            message = connection.channel.receive_status()
            if message == "open":
                connection.is_accepted = True
                message = connection.channel.receive_status()
            if message is None:
                return None
        self._connections.pop(address).channel.close()
        if connection.is_accepted:
            return "closed" if message == "closed" else "died"
        del self._files[address]  # It never heard us, so only its file can tell.
        return None

    def _follow(self, address: Address) -> Ending | None:
        file = _socket_file(address)
        if file is None or file == self._files.get(address):
            return None
        try:
            channel = Channel.connect(address)
        except (Error, ValueError):  # A look finds the same, and calls it unreadable.
            return None
        if channel is not None:
            self._connections[address], self._files[address] = _Connection(channel), file
            channel.follow()
        elif not has_full_backlog(address) and file == _socket_file(address):
            self._files[address] = file
            return "died"  # One that closes removes its file before it stops listening.
        return None


def _socket_file(address: Address) -> _File | None:
    """None unless framelane made it. The time tells apart files that reuse an inode."""
    try:
        status = os.stat(address.path)
    except OSError:
        return None
    is_ours = stat.S_ISSOCK(status.st_mode) and status.st_mode & stat.S_ISVTX
    return (status.st_ino, status.st_mtime_ns) if is_ours else None
