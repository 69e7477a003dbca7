"""The readers of an ivshmem lane: granting their seats, and evicting those that fall silent."""

import time
from dataclasses import dataclass

from framelane import _native
from framelane.errors import ProtocolError
from framelane.link.messages import Join
from framelane.link.reactor import log
from framelane.link.vm.bar import Bar, Seat
from framelane.link.vm.heartbeat import Pulse


@dataclass
class _Occupant:
    token: int
    pulse: Pulse
    join: Join | None = None  # Once it is granted.


class Seating:
    """Lives on the link thread. `readers()` is safe from any."""

    def __init__(self, bar: Bar, core: _native.WriterCore, epoch: int, silence_s: float) -> None:
        self._bar = bar
        self._core = core
        self._epoch = epoch
        self._silence_s = silence_s
        self._occupants: dict[int, _Occupant] = {}

    def readers(self) -> dict[int, Join]:
        occupants = self._occupants.copy()
        return {index: join for index, occupant in occupants.items() if (join := occupant.join)}

    def beat(self) -> None:
        seats = self._bar.seats
        pings = {index: seats[index]["ping"] for index in self._occupants}
        self._bar.header["beat"] = time.monotonic_ns()
        for index, ping in pings.items():
            seats[index]["echo"] = ping
        for report in self._core.report_readers():
            if report.faulty:
                self._dismiss(seats[report.id], "its shared page holds an impossible cursor")
        for seat in seats:
            self._attend(seat)

    def _attend(self, seat: Seat) -> None:
        token, occupant = seat["claim"], self._occupants.get(seat.index)
        if occupant is not None and occupant.token != token:
            self._dismiss(seat, None)
            occupant = None
        if token == 0 or (occupant is None and token == seat["revoked"]):
            return
        if occupant is None:
            occupant = self._occupants[seat.index] = _Occupant(token, Pulse(self._silence_s))
        if occupant.pulse.is_silent(seat["ping"]):
            self._dismiss(seat, f"it was silent for {self._silence_s:g} s")
        elif occupant.join is None and seat["request"] == token:
            try:
                self._grant(seat, occupant, seat.read_join())
            except ProtocolError as error:
                self._dismiss(seat, str(error))

    def _grant(self, seat: Seat, occupant: _Occupant, join: Join) -> None:
        depth, fd = join.depth if join.mode == "fifo" else 0, self._bar.window.file.fileno()
        seat["start"] = self._core.add_seated_reader(seat.index, fd, depth, join.max_held)
        seat["epoch"] = self._epoch
        seat["grant"] = occupant.token
        occupant.join = join
        self._core.nudge()

    def _dismiss(self, seat: Seat, offence: str | None) -> None:
        occupant = self._occupants.pop(seat.index)
        if offence is not None and seat["claim"] == occupant.token:
            who = f'reader "{occupant.join.name}"' if occupant.join else "a reader"
            log.warning("lane %s evicted %s: %s", self._bar.window.address, who, offence)
        seat.revoke(occupant.token)  # Before the core may reuse its slots.
        self._core.remove_reader(seat.index)
