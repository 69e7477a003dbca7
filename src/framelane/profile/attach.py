"""Asks the processes on a lane, or a server, to sample themselves for a while."""

import contextlib
import socket
import time
from typing import NamedTuple, Self

from framelane._native import Channel
from framelane.errors import Error
from framelane.lane.address import Address
from framelane.profile.collector import Collector

_ASK_EVERY_S = 0.25
_PATIENCE_S = 2.0


class Request(NamedTuple):
    interval_us: float | None
    gpu: bool = False


class Attachment:
    """Every process gets the same end of one socket, and samples until the other end shuts.

    The request is repeated, which reaches new readers, and new or restarted writers.
    """

    def __init__(self, address: Address, request: Request, collector: Collector) -> None:
        self._address = address
        self._request = request
        self._collector = collector
        self._channel: Channel | None = None  # Asked, and not yet answered.
        self._expected: dict[int, str] = {}
        self._next_request = 0.0
        self._ours, self._theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        collector.listen_to(self._ours)

    def __enter__(self) -> Self:
        if not self._ask():
            raise Error(
                f"There is no writer or server at {self._address.path}. Start it, and check that "
                "it uses the same name and FRAMELANE_DIR."
            )
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Gathers the last chunks. It gives up on a process that is paused."""
        self._hang_up()
        self._theirs.close()
        self._ours.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + _PATIENCE_S
        while self._collector.is_listening and (left := deadline - time.monotonic()) > 0:
            self._collector.gather(left)
        for pid in self._expected.keys() - self._collector.pids - self._collector.aliases - {0}:
            note = (
                f"Not profiled: {self._expected[pid]} (pid {pid}). "
                "It is paused, has left, or belongs to another user."
            )
            self._collector.notes[note] = None

    def gather(self, seconds: float) -> None:
        self._collector.gather(seconds)
        if self._channel is not None:
            self._hear(self._channel)
        elif time.monotonic() >= self._next_request:
            self._ask()

    def _ask(self) -> bool:
        self._next_request = time.monotonic() + _ASK_EVERY_S
        self._channel = Channel.connect(self._address)
        if self._channel is None:
            return False
        self._expected[self._channel.pid] = f"the owner of {self._address}"
        if not self._channel.ask_for_samples(*self._request, self._theirs.fileno()):
            self._hang_up()
        return True

    def _hear(self, channel: Channel) -> None:
        with contextlib.suppress(EOFError):
            if (status := channel.receive_status()) is None:
                return
            if isinstance(status, dict):
                for role, ends in ("reader", status["readers"]), ("writer", status["senders"]):
                    self._expected |= {end["pid"]: f'{role} "{end["name"]}"' for end in ends}
        self._hang_up()

    def _hang_up(self) -> None:
        if self._channel is not None:
            self._channel.close()
        self._channel = None
