"""Looks at lanes, servers and regions again and again, and keeps what the rates need."""

import contextlib
import resource
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from framelane._native import RegionFile, check_lane_folder
from framelane.cli.arguments import check_lane
from framelane.cli.monitor.rates import compare_lanes, compare_servers
from framelane.cli.monitor.records import Lane, Overview, Reader, Server, Unreachable
from framelane.errors import Error
from framelane.lane.address import Address
from framelane.lane.discovery import PATIENCE_S, Answer, Inquirer, listed_addresses


class _Observation(NamedTuple):
    found: Lane | Server | Unreachable
    at: float


@contextlib.contextmanager
def watching(addresses: Sequence[str]) -> Iterator["Watcher"]:
    """With no addresses, it watches whatever is in the lane folder."""
    parsed = list(dict.fromkeys(check_lane(address, "ADDRESS") for address in addresses))
    if not parsed:
        check_lane_folder()  # Another user's would seem empty.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # Each socket is asked at once.
    with Inquirer() as inquirer:
        yield Watcher(inquirer, parsed)


class Watcher:
    def __init__(self, inquirer: Inquirer, addresses: list[Address]) -> None:
        self._inquirer = inquirer
        self._addresses = addresses
        self._last: dict[Address, _Observation] = {}
        self._beats: dict[Address, tuple[int | None, float]] = {}  # And when each was first seen.

    def look(self) -> Overview:
        addresses = self._addresses or listed_addresses()
        sockets = [address for address in addresses if address.kind == "socket"]
        answers = {answer.address: answer for answer in self._inquirer.ask(sockets)}
        observations: dict[Address, _Observation] = {}
        for address in addresses:
            if address.kind != "socket":
                observations[address] = _Observation(self._look_into(address), time.monotonic())
            elif answer := answers.get(address):
                observations[address] = _Observation(_understand(answer), answer.at)
            elif self._addresses:
                reason = f"there is no lane or server at {address.path}"
                observations[address] = _Observation(_absent(address, reason), 0)
        overview = Overview()
        for address, (found, at) in observations.items():
            before, then = self._last.get(address, (None, 0))
            if isinstance(found, Lane):
                if isinstance(before, Lane):
                    compare_lanes(found, before, at - then)
                overview.lanes.append(found)
            elif isinstance(found, Server):
                if isinstance(before, Server):
                    compare_servers(found, before, at - then)
                overview.servers.append(found)
            else:
                overview.unreachable.append(found)
        self._last = observations
        return overview

    def _look_into(self, address: Address) -> Lane | Unreachable:
        if (absence := RegionFile.explain_absence(address)) is not None:
            return _absent(address, absence)
        try:
            lane, beat = _inspect(address)
        except Error as error:
            return Unreachable(name=address.name, state="unreadable", reason=str(error))
        if lane is None:
            return _absent(address, f"no writer uses {address.path}")
        if self._is_silent(address, beat):
            reason = "its writer is paused or dead"
            return Unreachable(name=address.name, state="not answering", reason=reason)
        return lane

    def _is_silent(self, address: Address, beat: int | None) -> bool:
        now = time.monotonic()
        last, since = self._beats.get(address, (None, now))
        if beat is None or beat != last:
            self._beats[address] = beat, now
            return False
        return now - since >= PATIENCE_S


def _inspect(address: Address) -> tuple[Lane | None, int | None]:
    """What a region shows to a bystander, and its writer's beat. FMVK has none."""
    file = RegionFile(address, False)
    lane = Lane(name=address.name, device="cpu", frames=0, pool_bytes=file.size, readers=[])
    if address.kind == "fmvk":
        from framelane.lane import fmvk  # It needs NumPy.

        if not file.is_in_use(False):
            return None, None
        header = fmvk.parse_header(fmvk.copy_header(file), file.size)
        lane.frames, lane.frame_bytes = header.seq, 4 * header.width * header.height
        return lane, None
    if (found := file.inspect_lane()) is None:
        return None, None
    status, beat, lane.frame_bytes = found
    unknown = {"behind_s": None, "stalled_s": None}
    lane.epoch, lane.frames = status["epoch"], status["frames"]
    lane.readers = [msgspec.convert(reader | unknown, Reader) for reader in status["readers"]]
    return lane, beat


def _absent(address: Address, reason: str) -> Unreachable:
    return Unreachable(name=address.name, state="absent", reason=reason)


def _understand(answer: Answer) -> Lane | Server | Unreachable:
    name, pid = answer.address.name, answer.pid
    if answer.is_silent:
        reason = "it may be paused or out of descriptors"
        return Unreachable(name=name, pid=pid, state="not answering", reason=reason)
    found = answer.decode(Lane) if isinstance(answer.status, dict) else answer.decode(Server)
    if found is None:
        reason = answer.fault or "its answer is malformed"
        return Unreachable(name=name, pid=pid, state="unreadable", reason=reason)
    if isinstance(found, Lane) and found.is_collector:  # Only its writers know these.
        found.bytes_published = found.waited_s = None
        for reader in found.readers:
            reader.stalled_s = None
    found.name, found.pid = answer.name(found.name), pid or found.pid
    return found
