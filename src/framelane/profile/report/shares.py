"""What became of each share's frames."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from framelane.profile.records import Chunk, ShareCount
from framelane.profile.report.lanes import LaneTimes
from framelane.profile.report.words import ratio


@dataclass(frozen=True, kw_only=True)
class ShareTotals:
    lane: str
    name: str
    span_ns: int
    members: int
    """The most at one time."""
    done: int
    retried: int
    given_up: int
    dropped: int
    stall_share: float

    def part(self, count: int) -> float:
        """Of the frames that came to an end."""
        return ratio(count, self.done + self.given_up + self.dropped)


def share_totals(chunks: Sequence[Chunk], lanes: LaneTimes) -> list[ShareTotals]:
    counts: defaultdict[tuple[str, str], list[tuple[Chunk, ShareCount]]] = defaultdict(list)
    for chunk in chunks:
        for count in chunk.shares:
            counts[count.lane, count.share].append((chunk, count))
    return [
        ShareTotals(
            lane=lane,
            name=name,
            span_ns=sum(chunk.end_ns - chunk.start_ns for chunk, _ in rows),
            members=max(count.members for _, count in rows),
            done=sum(count.done for _, count in rows),
            retried=sum(count.retried for _, count in rows),
            given_up=sum(count.given_up for _, count in rows),
            dropped=sum(count.dropped for _, count in rows),
            stall_share=min(
                sum(s.share for s in lanes.stalls if (s.lane, s.member_of) == (lane, name)), 1
            ),
        )
        for (lane, name), rows in sorted(counts.items())
    ]
