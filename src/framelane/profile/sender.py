"""Sends this process's chunks to a profiler in another.

Each is one message with one anonymous file, so it arrives whole or not at all, whatever its size.
"""

import array
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager

import msgspec

from framelane import _native
from framelane.profile import sampler
from framelane.profile.records import Chunk
from framelane.profile.store import Losses, losses_without, with_losses

GREETING = b"framelane chunk 1"  # Its number rises with the saved format's version.


class Sender:
    """A sink that never waits. It counts what finds no room, and stops with the profiler."""

    def __init__(self, connect: Callable[[], AbstractContextManager[socket.socket]]) -> None:
        self._connect = connect
        self._lost = Losses()

    def __call__(self, chunk: Chunk) -> None:
        chunk, self._lost = with_losses(chunk, self._lost), Losses()
        try:
            with self._connect() as connection:
                _send(connection, chunk)
        except (ConnectionError, FileNotFoundError, PermissionError):
            sampler.stop(self)
        except OSError:
            self._lost = losses_without(chunk)


def _send(connection: socket.socket, chunk: Chunk) -> None:
    with open(_native.create_chunk_file(), "wb") as file:
        file.write(msgspec.msgpack.encode(chunk))
        file.flush()
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [file.fileno()])
        connection.sendmsg([GREETING], [rights], socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
