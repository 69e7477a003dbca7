"""Fills in the rates of a look, from the one before it."""

import collections
from collections.abc import Iterator
from operator import attrgetter
from typing import TypeVar

from framelane.cli.monitor.records import Lane, Reader, Sender, Server, Share

_Part = TypeVar("_Part", Reader, Share, Sender)


def compare_lanes(now: Lane, before: Lane, seconds: float) -> None:
    if now.epoch != before.epoch or now.frames < before.frames:  # Another writer.
        return
    now.frames_per_s = (now.frames - before.frames) / seconds
    now.bytes_per_s = _rate(now.bytes_published, before.bytes_published, seconds)
    if now.frame_bytes is not None:
        now.bytes_per_s = now.frames_per_s * now.frame_bytes
    now.wait_share = _share(now.waited_s, before.waited_s, seconds)
    for reader, was in _pairs(now.readers, before.readers, "name", "pid", "mode", "depth", "share"):
        reader.frames_per_s = _rate(reader.received, was.received, seconds)
        reader.drops_per_s = _rate(reader.dropped, was.dropped, seconds)
        reader.stall_share = _share(reader.stalled_s, was.stalled_s, seconds)
    for share, earlier in _pairs(now.shares, before.shares, "name"):
        share.done_per_s = _rate(share.done, earlier.done, seconds)
        share.drops_per_s = _rate(share.dropped, earlier.dropped, seconds)
        share.stall_share = min(sum(each.stall_share or 0 for each in now.members_of(share)), 1.0)
    for sender, former in _pairs(now.senders, before.senders, "name", "pid"):
        sender.frames_per_s = _rate(sender.frames, former.frames, seconds)


def compare_servers(now: Server, before: Server, seconds: float) -> None:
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


def _share(now_s: float | None, before_s: float | None, seconds: float) -> float | None:
    """The two sides time a look a little differently, which may give just over 1."""
    rate = _rate(now_s, before_s, seconds)
    return None if rate is None else min(rate, 1.0)


def _pairs(now: list[_Part], before: list[_Part], *identity: str) -> Iterator[tuple[_Part, _Part]]:
    """Each with what it was, going by the fields that `identity` names."""
    earlier = _grouped(before, identity)
    for key, alike in _grouped(now, identity).items():
        # Those that look alike keep their order, which tells nothing once one has come or gone.
        if len(alike) == len(earlier[key]):
            yield from zip(alike, earlier[key], strict=True)


def _grouped(parts: list[_Part], identity: tuple[str, ...]) -> dict[object, list[_Part]]:
    groups: dict[object, list[_Part]] = collections.defaultdict(list)
    for part in parts:
        groups[attrgetter(*identity)(part)].append(part)
    return groups
