"""When a lane's memory grows and shrinks. Which slot comes next is up to the native core."""

import collections
import itertools
import mmap
import threading
from collections.abc import Callable
from dataclasses import dataclass

from framelane import _native
from framelane.errors import LimitExceeded
from framelane.link.reactor import Reactor
from framelane.memory import host
from framelane.memory.block import Block
from framelane.memory.cuda import vmm
from framelane.memory.cuda.driver import Gpu
from framelane.memory.layout import ALIGNMENT, Layout, round_up

_SHARED_BLOCK_BYTES = 128 << 10  # Small frames share a block, which saves descriptors.
_MAX_SLOTS_PER_BLOCK = 256
_CHEAP_BLOCK_BYTES = 1 << 20
# A block is kept for so many frames, so that alternating shapes do not allocate each time...
_RECENT_FRAMES = 8
# ...and, if it still fits, for so many calls of tidy(), so that bursts do not either.
_RECENT_TIDIES = 5


@dataclass(frozen=True)
class _Slots:
    """How a block is divided."""

    for_notes: bool
    largest: int
    count: int
    charge: int  # What each slot counts toward max_bytes.

    @property
    def stride(self) -> int:
        return round_up(max(self.largest, 1), ALIGNMENT)

    @property
    def smallest(self) -> int:
        return 0 if self.largest <= mmap.PAGESIZE else self.largest // 2

    def fit(self, size: int, for_notes: bool) -> bool:
        return self.for_notes == for_notes and self.smallest <= size <= self.largest


class Pool:
    """Allocates on the writing thread. Its tables change on the link thread only."""

    def __init__(
        self,
        reactor: Reactor,
        core: _native.WriterCore,
        gpu: Gpu | None,
        max_bytes: int | None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.blocks: dict[int, Block] = {}
        self.max_bytes = max_bytes
        self._reactor = reactor
        self._core = core
        self._gpu = gpu
        self._on_change = on_change
        self._slots: dict[int, _Slots] = {}
        self._ids = itertools.count(1)
        self._growing = threading.RLock()
        self._last_size: int | None = None
        self._frames_at_tidy = collections.deque([0], maxlen=_RECENT_TIDIES)

    @property
    def nbytes(self) -> int:
        return sum(block.size for block in list(self.blocks.values()))

    @property
    def slot_count(self) -> int:
        return sum(slots.count for slots in list(self._slots.values()) if not slots.for_notes)

    def grow(self, layout: Layout, for_copy: bool) -> bool:
        """Provide a slot for `layout`. False when max_bytes forbids it until one is freed.

        The copy of a draft always gets one, since the draft's own slot stops counting.
        """
        with self._growing:
            if self.max_bytes is None:
                self._allocate(self._divide(self._with_slack(layout.size), for_notes=False))
                return True
            if 2 * layout.nbytes > self.max_bytes:
                raise LimitExceeded(
                    f"max_bytes is {self.max_bytes}, but a lane needs room for two frames, which "
                    f"is {2 * layout.nbytes} bytes. Raise max_bytes."
                )
            if self._has_free_slot(layout.size):
                return True
            room = self._room()
            if room < layout.nbytes and self._has_misfits(layout.size):
                self._reactor.call(lambda: self._retire(self._is_misfit(layout.size)))
                room = self._room()
            if room < layout.nbytes and any(r.left and not r.retired for r, _ in self._reports()):
                self._reactor.call(lambda: self._retire(lambda report: report.left > 0))
                room = self._room()
            if room < layout.nbytes and not for_copy:
                return False
            room = max(room, layout.nbytes)
            self._allocate(self._divide_within(layout, min(room, self.max_bytes // 2), room))
            return True

    def grow_notes(self, size: int) -> None:
        """Provide host memory for a layout and meta that do not fit in a record."""
        with self._growing:
            self._allocate(self._divide(1 << (size - 1).bit_length(), for_notes=True))

    def tidy(self) -> None:
        """Give back what has been idle for a while. For the link thread, once a second."""
        frames = self._core.totals().frames
        lately = max(frames - self._frames_at_tidy[0], _RECENT_FRAMES)
        self._frames_at_tidy.append(frames)
        self._retire(lambda report: report.busy == 0 and report.frames_since_use > lately)

    def clear(self) -> None:
        """After the core has closed. Drafts and readers keep what they still use."""
        self.blocks.clear()
        self._slots.clear()

    def _with_slack(self, size: int) -> int:
        """A stream whose size varies gets slots of a few standard sizes, to reuse them."""
        varies, self._last_size = self._last_size not in (None, size), size
        return round_up(max(size, 1), max(ALIGNMENT, 1 << size.bit_length() >> 3 if varies else 0))

    def _count_for(self, size: int, for_notes: bool) -> int:
        gpu = None if for_notes else self._gpu
        block_bytes = _SHARED_BLOCK_BYTES if gpu is None else vmm.granularity(gpu)
        return min(max(block_bytes // round_up(max(size, 1), ALIGNMENT), 1), _MAX_SLOTS_PER_BLOCK)

    def _divide(self, size: int, *, for_notes: bool) -> _Slots:
        return _Slots(for_notes, size, self._count_for(size, for_notes), 0)

    def _divide_within(self, layout: Layout, largest_charge: int, room: int) -> _Slots:
        """Alignment is free of charge, so that a cap of n equal frames gives n slots."""
        size = min(self._with_slack(layout.size), layout.size + largest_charge - layout.nbytes)
        charge = layout.nbytes + max(size - round_up(layout.size, ALIGNMENT), 0)
        count = min(self._count_for(size, False), room // max(charge, 1))
        return _Slots(False, size, max(count, 1), charge)

    def _reports(self) -> list[tuple[_native.BlockReport, _Slots]]:
        known = self._slots.copy()
        return [(r, known[r.id]) for r in self._core.report_blocks() if r.id in known]

    def _has_free_slot(self, size: int) -> bool:
        return any(
            slots.fit(size, False) and not report.retired and report.busy < slots.count
            for report, slots in self._reports()
        )

    def _room(self) -> int:
        """Slots left to views are free of charge, or a kept tensor could stop the next loan."""
        reports = self._reports()
        used = sum(s.charge * (r.busy - r.left if r.retired else s.count) for r, s in reports)
        return (self.max_bytes or 0) - used

    def _is_misfit(self, size: int) -> Callable[[_native.BlockReport], bool]:
        def is_misfit(report: _native.BlockReport) -> bool:
            slots = self._slots.get(report.id)
            return slots is not None and not slots.for_notes and not slots.fit(size, False)

        return is_misfit

    def _has_misfits(self, size: int) -> bool:
        is_misfit = self._is_misfit(size)
        return any(is_misfit(report) and not report.retired for report, _ in self._reports())

    def _is_stale(self, report: _native.BlockReport) -> bool:
        """Small blocks cost little to keep, and a stream of many sizes would evict them in turn."""
        is_large = self.blocks[report.id].size > _CHEAP_BLOCK_BYTES
        age = _RECENT_FRAMES if is_large else 8 * _RECENT_FRAMES
        return report.busy == 0 and report.frames_since_use > age

    def _allocate(self, slots: _Slots) -> None:
        size = round_up(slots.stride * slots.count, mmap.PAGESIZE)
        self._reactor.call(lambda: self._retire(self._is_stale))
        try:
            block = self._create_block(size, slots.for_notes)
        except LimitExceeded:
            self._reactor.call(lambda: self._retire(lambda report: report.busy == 0))
            block = self._create_block(size, slots.for_notes)
        self._reactor.call(lambda: self._add(block, slots))

    def _create_block(self, size: int, for_notes: bool) -> Block:
        gpu = None if for_notes else self._gpu
        block = Block.create(size, gpu, "frames", None if for_notes else "private")
        if gpu is None:
            host.forbid_new_writers(block.file)
        return block

    def _id_for(self, block: Block) -> int:
        return next(self._ids)

    def _add(self, block: Block, slots: _Slots) -> None:
        if not self._core.is_open:
            return
        block_id, region = self._id_for(block), block.region()
        self.blocks[block_id], self._slots[block_id] = block, slots
        self._on_change()  # Readers are sent the block before any frame can lie in it.
        sizes = slots.smallest, slots.largest, slots.stride
        self._core.add_block(block_id, slots.for_notes, region, region.address, *sizes, slots.count)

    def _retire(self, condition: Callable[[_native.BlockReport], bool]) -> None:
        if not self._core.is_open:
            return
        for report in self._core.report_blocks():
            if condition(report):
                self._core.retire_block(report.id)
        if gone := self._core.sweep_blocks():
            for block_id in gone:
                del self.blocks[block_id], self._slots[block_id]
            self._on_change()
