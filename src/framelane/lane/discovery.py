"""Asks lanes and servers how they are, all at once, so that all paused ones cost one wait."""

import contextlib
import os
import selectors
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import msgspec

from framelane import _native
from framelane._native import Channel
from framelane.errors import AccessDenied, Error, ProtocolError
from framelane.lane.address import SUFFIX, Address, lane_folder
from framelane.lane.stats import LaneInfo, WriterStats

PATIENCE_S = 0.5
_Stats = TypeVar("_Stats")


def lanes() -> list[LaneInfo]:
    """The lanes in the lane folder that this user may read, by name.

    Asking takes no reader's place. Paused processes delay the answer by half a second in all, and
    are listed with no `stats`. A paused server is among them, since it cannot say what it is.
    """
    found = []
    for answer in inquire_once():
        if (stats := answer.decode(WriterStats)) is not None:
            found.append(LaneInfo(name=answer.name(stats.name), pid=answer.pid, stats=stats))
        elif answer.is_silent:
            found.append(LaneInfo(name=answer.address.name, pid=answer.pid, stats=None))
    return sorted(found, key=lambda lane: lane.name)


@dataclass(frozen=True)
class Answer:
    address: Address
    pid: int = 0  # Also 0 in a PID namespace that we cannot see.
    # A lane's fields, or a server's in MessagePack. None from a listener that is silent,
    status: dict[str, Any] | bytes | None = None
    fault: str | None = None  # or that cannot be asked for this reason.
    at: float = 0.0  # When it came, on the monotonic clock.

    @property
    def is_silent(self) -> bool:
        return self.status is None and self.fault is None

    def decode(self, kind: type[_Stats]) -> _Stats | None:
        """None unless the status is well formed, and of this kind."""
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            if isinstance(self.status, bytes):
                return msgspec.msgpack.decode(self.status, type=kind)
            if self.status is not None:
                return msgspec.convert(self.status, kind)
        return None

    def name(self, own_name: str) -> str:
        """A name too long for a file is stored as a hash, so then the listener's own is better."""
        return own_name if self.address.name.startswith(":") else self.address.name


def listed_addresses() -> list[Address]:
    """The sockets of the lane folder, by name. Those of dead processes are removed first."""
    _native.sweep_lane_folder()
    return socket_files()


def socket_files() -> list[Address]:
    paths = sorted(lane_folder().glob(f"*{SUFFIX}"))
    return [Address(path.name.removesuffix(SUFFIX), path) for path in paths]


def inquire_once() -> list[Answer]:
    with Inquirer() as inquirer:
        return inquirer.ask(listed_addresses())


class Inquirer:
    """Keeps an unanswered inquiry open, and does not repeat it.

    So a stopped process is waited for only once, and its backlog stays free for its readers.
    """

    def __init__(self) -> None:
        self._open: dict[Address, Channel] = {}
        self._files: dict[Address, tuple[int, int] | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        for address in list(self._open):
            self._hang_up(address)

    def ask(self, addresses: Iterable[Address]) -> list[Answer]:
        """In the order given, without those at which nobody listens."""
        answers: dict[Address, Answer | None] = dict.fromkeys(addresses)
        for address in list(self._open):
            if address not in answers or not self._is_still_silent(address):
                self._hang_up(address)
        with selectors.DefaultSelector() as asked:
            for address in answers:
                if address in self._open:
                    answers[address] = Answer(address, self._open[address].pid)
                    continue
                answers[address] = self._send(address)
                if address in self._open:
                    asked.register(self._open[address], selectors.EVENT_READ, address)
            deadline = time.monotonic() + PATIENCE_S
            while asked.get_map() and (ready := asked.select(deadline - time.monotonic())):
                for key, _ in ready:
                    asked.unregister(key.fileobj)
                    answers[key.data] = self._hear(key.data)
                    self._hang_up(key.data)
        return [answer for answer in answers.values() if answer is not None]

    def _send(self, address: Address) -> Answer | None:
        """What holds unless it answers."""
        file = _file_at(address)
        try:
            channel = Channel.connect(address)
        except (AccessDenied, ProtocolError, ValueError) as error:
            return Answer(address, fault=str(error))
        if channel is None:
            return Answer(address) if _native.has_full_backlog(address) else None
        self._open[address], self._files[address] = channel, file
        channel.ask_for_status()
        return Answer(address, channel.pid)

    def _hear(self, address: Address) -> Answer | None:
        channel = self._open[address]
        try:
            message = channel.receive_status()
            if not isinstance(message, dict | bytes):
                raise ProtocolError("the peer sent a message out of turn")
        except EOFError:
            return None
        except Error as error:
            return Answer(address, channel.pid, fault=str(error))
        return Answer(address, channel.pid, message, at=time.monotonic())

    def _is_still_silent(self, address: Address) -> bool:
        """A late answer is of no use, since nothing tells how old it is."""
        with contextlib.suppress(EOFError, Error):
            is_silent = self._open[address].receive_status() is None
            return is_silent and self._files[address] == _file_at(address)
        return False

    def _hang_up(self, address: Address) -> None:
        self._open.pop(address).close()
        del self._files[address]


def _file_at(address: Address) -> tuple[int, int] | None:
    try:
        status = os.stat(address.path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
