"""Says who is holding whom up."""

from collections.abc import Iterator

from framelane._text import counted, long_duration
from framelane.monitor.records import Lane, Reader, Sender, Share

NOTABLE_STALL = 0.01  # Of the time.


def explain_stalls(lanes: list[Lane]) -> Iterator[str]:
    """A sentence for each source that is down, and each writer that is held up, the worst first."""
    for lane in lanes:
        if lane.outage is not None:
            yield f'"{lane.name}" has been down for {long_duration(lane.outage_s)}: {lane.outage}'
    waiting = [lane for lane in lanes if (lane.wait_share or 0) >= NOTABLE_STALL]
    waiting.sort(key=lambda lane: -round(lane.wait_share or 0, 1))  # Rounded, to keep them still.
    # Each process that waits, and the lane for which it does.
    held_up = [(lane.pid, lane) for lane in waiting]
    held_up += [(sender.pid, lane) for lane in lanes for sender in full_senders(lane)]

    def onward(lane: Lane, readers: list[Reader], words: str) -> str:
        pids = {reader.pid for reader in readers} - {pid for pid, own in held_up if own is lane}
        names = (other.name for pid, other in held_up if pid in pids)
        return next((f' {words} waits to write "{name}".' for name in names), "")

    for lane in waiting:
        if (cause := _worst_cause(lane)) is None:
            yield f'"{lane.name}" waits {lane.wait_share:.0%} of the time for a free slot.'
            continue
        effect = f'stalls "{lane.name}" {cause.stall_share:.0%} of the time.'
        if isinstance(cause, Share):
            reason = onward(lane, lane.members_of(cause), "A member's process")
            yield f"{_introduce_share(cause)} {effect}{reason}"
        else:
            yield f"{_introduce(cause)} {effect}{onward(lane, [cause], 'Its process')}"
    for lane in lanes:
        if senders := full_senders(lane):
            who = f'"{senders[0].name}"' if len(senders) == 1 else counted(len(senders), "writer")
            yield (
                f'Collector "{lane.readers[0].name}" (pid {lane.pid}) is behind, so {who} cannot '
                f'write "{lane.name}" until it reads.{onward(lane, lane.readers, "Its process")}'
            )
        elif lane.wait_share is None and not lane.is_collector:  # As in a region: no waits show.
            for full in _full_readers_and_shares(lane):
                yield f'{full} is full, so "{lane.name}" cannot go on until it reads.'


def is_full(reader: Reader) -> bool:
    owes_most = reader.owed >= reader.depth + reader.max_held
    return reader.mode == "fifo" and (reader.unread >= reader.depth or owes_most)


def full_senders(lane: Lane) -> list[Sender]:
    """A collector's `depth` holds for each of its writers apart."""
    if not lane.readers:
        return []
    return [sender for sender in lane.senders if sender.unread >= lane.readers[0].depth]


def _full_readers_and_shares(lane: Lane) -> Iterator[str]:
    for reader in lane.readers:
        if reader.share is None and is_full(reader):
            yield _introduce(reader)
    for share in lane.shares:
        if (members := lane.members_of(share)) and all(map(is_full, members)):
            yield _introduce_share(share)


def _worst_cause(lane: Lane) -> Reader | Share | None:
    """A writer waits only when all of a share's members are full, so they count as one."""
    causes: list[Reader | Share] = [reader for reader in lane.readers if reader.share is None]
    stalling = [cause for cause in causes + list(lane.shares) if cause.stall_share]
    return max(stalling, key=lambda cause: cause.stall_share or 0, default=None)


def _introduce(reader: Reader) -> str:
    return f'Reader "{reader.name}" (pid {reader.pid})'


def _introduce_share(share: Share) -> str:
    return f'Share "{share.name}" ({counted(share.members, "member")})'
