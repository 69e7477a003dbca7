"""Looks at lanes, servers and regions again and again, and works out their rates."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

import msgspec

from framelane._native import RegionFile, check_lane_folder
from framelane.errors import Error
from framelane.lane.address import Address, parse_address
from framelane.lane.discovery import PATIENCE_S, Answer, Inquirer, listed_addresses
from framelane.monitor.records import Lane, Overview, Reader, Sender, Server, Share, Unreachable

_Part = TypeVar("_Part", Reader, Share, Sender)


class Observation(NamedTuple):
    found: Lane | Server | Unreachable
    at: float


@contextlib.contextmanager
def watching(addresses: Sequence[str | Address]) -> Iterator["Watcher"]:
    """With no addresses, it watches whatever is in the lane folder."""
    parsed = list(dict.fromkeys(map(parse_address, addresses)))
    if not parsed:
        check_lane_folder()  # Another user's would seem empty.
    with Inquirer() as inquirer:
        yield Watcher(inquirer, parsed)


class Watcher:
    def __init__(self, inquirer: Inquirer, addresses: list[Address]) -> None:
        self._inquirer = inquirer
        self._addresses = addresses
        self.observations: dict[Address, Observation] = {}  # Of the last look.
        self._beats: dict[Address, tuple[int | None, float]] = {}  # And when each was first seen.

    def look(self) -> Overview:
        addresses = self._addresses or listed_addresses()
        sockets = [address for address in addresses if address.kind == "socket"]
        answers = {answer.address: answer for answer in self._inquirer.ask(sockets)}
        observations: dict[Address, Observation] = {}
        for address in addresses:
            if address.kind != "socket":
                observations[address] = Observation(self._look_into(address), time.monotonic())
            elif answer := answers.get(address):
                observations[address] = Observation(_understand(answer), answer.at)
            elif self._addresses:
                reason = f"there is no lane or server at {address.path}"
                observations[address] = Observation(_absent(address, reason), 0)
        overview = Overview()
        for address, (found, at) in observations.items():
            before, then = self.observations.get(address, (None, 0))
            if isinstance(found, Lane):
                if isinstance(before, Lane):
                    _compare_lanes(found, before, at - then)
                overview.lanes.append(found)
            elif isinstance(found, Server):
                if isinstance(before, Server):
                    _compare_servers(found, before, at - then)
                overview.servers.append(found)
            else:
                overview.unreachable.append(found)
        self.observations = observations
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
    lane.idle_s = status["idle_s"]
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


def _compare_lanes(now: Lane, before: Lane, seconds: float) -> None:
    if now.epoch != before.epoch or now.frames < before.frames:  # Another writer.
        return
    now.frames_per_s = (now.frames - before.frames) / seconds
    now.bytes_per_s = _rate(now.bytes_published, before.bytes_published, seconds)
    if now.frame_bytes is not None:
        now.bytes_per_s = now.frames_per_s * now.frame_bytes
    now.wait_share = _fraction(now.waited_s, before.waited_s, seconds)
    for reader, was in _pairs(now.readers, before.readers, "id"):
        reader.frames_per_s = _rate(reader.received, was.received, seconds)
        reader.drops_per_s = _rate(reader.dropped, was.dropped, seconds)
        reader.stall_share = _fraction(reader.stalled_s, was.stalled_s, seconds)
    for share, earlier in _pairs(now.shares, before.shares, "name"):
        share.done_per_s = _rate(share.done, earlier.done, seconds)
        share.drops_per_s = _rate(share.dropped, earlier.dropped, seconds)
        share.stall_share = min(sum(each.stall_share or 0 for each in now.members_of(share)), 1.0)
    for sender, former in _pairs(now.senders, before.senders, "id"):
        sender.frames_per_s = _rate(sender.frames, former.frames, seconds)


def _compare_servers(now: Server, before: Server, seconds: float) -> None:
    if now.pid != before.pid or now.calls < before.calls:  # Another server.
        return
    calls = now.calls - before.calls
    batches = sum(now.batch_sizes.values()) - sum(before.batch_sizes.values())
    now.calls_per_s = calls / seconds
    now.bytes_per_s = _rate(now.bytes_received, before.bytes_received, seconds)
    now.mean_batch = _rate(now.calls, before.calls, batches)
    now.mean_queue_s = _rate(now.queue_s, before.queue_s, calls)
    now.mean_compute_s = _rate(now.compute_s, before.compute_s, batches)


def _rate(now: float | None, before: float | None, per: float) -> float | None:
    if now is None or before is None or now < before or per <= 0:
        return None
    return (now - before) / per


def _fraction(now_s: float | None, before_s: float | None, seconds: float) -> float | None:
    """The two sides time a look a little differently, which may give just over 1."""
    rate = _rate(now_s, before_s, seconds)
    return None if rate is None else min(rate, 1.0)


def _pairs(now: list[_Part], before: list[_Part], identity: str) -> list[tuple[_Part, _Part]]:
    """Each with what it was, going by the field that `identity` names."""
    key = attrgetter(identity)
    earlier = {key(part): part for part in before}
    return [(part, earlier[key(part)]) for part in now if key(part) in earlier]
