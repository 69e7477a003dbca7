"""A reader's tie to one writer of an ivshmem lane: a seat, and the heartbeats."""

import time

from framelane import _native
from framelane.errors import ProtocolError
from framelane.lane.frame import Frame
from framelane.lane.tie import Tie
from framelane.link.messages import Join
from framelane.link.reactor import Reactor
from framelane.link.vm.finders import Stay
from framelane.link.vm.heartbeat import PeerClock, Pulse
from framelane.memory.cuda.driver import Gpu

_FIRST_BLOCK = _native.BAR_BLOCKS_OFFSET
_MAX_SEQ = 1 << 62
_MAX_NS = (1 << 63) - 1


class BarConnection(Tie):
    """`seen` is the last seq that this reader took from the same writer before an eviction."""

    def __init__(
        self,
        inbox: _native.Inbox,
        stay: Stay,
        join: Join,
        *,
        epoch: int,
        seen: int | None,
        copies: bool,
        silence_s: float,
    ) -> None:
        window, start = stay.bar.window, max(stay.seat["start"], seen or 0)
        if start > _MAX_SEQ:
            raise ProtocolError("the writer granted a seat with an impossible start")
        self._is_fifo = join.mode == "fifo"
        super().__init__(
            inbox,
            window.file.fileno(),
            seat=stay.seat.index,
            token=stay.token,
            epoch=epoch,
            fifo=self._is_fifo,
            max_held=join.max_held,
            start=start,
        )
        self.start = start
        self.epoch = epoch
        self.stay = stay
        self.is_silent = False
        self._missed = 0 if seen is None else start - seen
        self._inbox = inbox
        self._copies = copies
        self._blocks = window.map(
            _FIRST_BLOCK,
            window.size - _FIRST_BLOCK,
            writable=False,
            edits=None if copies else "private",
        )
        self._pulse = Pulse(silence_s)
        self._clock = PeerClock()

    @property
    def is_live(self) -> bool:
        return super().is_live and not self.is_silent

    @property
    def dropped(self) -> int:
        return super().dropped + self._missed

    @property
    def unread(self) -> int:
        return 0 if self.is_revoked else super().unread

    @property
    def lag_ns(self) -> int:
        return max(self.behind_ns - self._clock.offset_ns, 0) if self.unread else 0

    @property
    def lost_nothing(self) -> bool:
        seat = self.stay.seat
        if self.closed_cleanly and not self.is_revoked:
            return True
        is_complete = not self._is_fifo or self.cursor == seat["last_seq"]
        return seat["farewell"] == self.stay.token and is_complete

    def beat(self) -> None:
        seat, claimed_ns = self.stay.seat, self.stay.claimed_ns
        echo, theirs = seat["echo"], self.stay.bar.header["beat"]
        now = time.monotonic_ns()
        if self.is_revoked:
            return
        seat["ping"] = now
        self._clock.observe(echo if claimed_ns <= echo <= now else claimed_ns, theirs, now)
        self.is_silent = self._pulse.is_silent(theirs)

    def explain_end(self) -> str:
        if not self.is_revoked:
            return self.explain_failure() or "died, failed or fell silent"
        if self.stay.bar.header["owner"] == self.epoch:
            return "evicted this reader for a silence longer than FRAMELANE_SILENCE_S, or a fault"
        return "is gone, and so are the frames that this reader had yet to read"

    def has_block(self, block_id: int) -> bool:
        return True

    def prepare(self, moves: bool, target: Gpu | None) -> None:
        self.device, self.moves_frames = "cpu", True

    def map_block(self, block_id: int) -> None:
        blocks, offset = self._blocks, block_id * _native.BAR_PAGE - _FIRST_BLOCK
        if not 0 <= offset < blocks.size:
            raise ProtocolError("a frame lies outside the region")
        self.add_block(block_id, blocks, blocks.address + offset, blocks.size - offset)

    def deliver(self, frame: Frame, target: Gpu | None) -> Frame:
        """read() drops the result if the seat turns out to be lost, and so verifies the copy."""
        self._inbox.nudge()  # Polling starts again at its fastest.
        published_ns = self._clock.to_ours(frame._published_ns)
        if frame._is_monotonic:  # One that the caller chose may be anything.
            moved_ns = frame.timestamp_ns + published_ns - frame._published_ns
            frame._timestamp_ns = max(-_MAX_NS, min(moved_ns, _MAX_NS))
        frame._published_ns = published_ns
        if self.received == 0:
            frame._dropped += self._missed
        if self._copies or target is not None:
            return frame._moved_to(target)
        frame._seat = self
        return frame

    def let_go(self, reactor: Reactor) -> None:
        self.detach()
        if not reactor.inherited:
            self.stay.leave()
