"""The pool of an ivshmem lane: its blocks are ranges of the region."""

from framelane import _native
from framelane.errors import LimitExceeded
from framelane.lane.pool import Pool
from framelane.link.reactor import Reactor
from framelane.link.vm.window import Window
from framelane.memory.block import Block
from framelane.memory.layout import Layout, round_up

_PAGE = _native.BAR_PAGE
# Notes have a share of their own, since a frame that is being published cannot wait for room.
_NOTES_SHARE = 16


class _RegionFull(LimitExceeded):
    pass


class BarPool(Pool):
    def __init__(
        self,
        reactor: Reactor,
        core: _native.WriterCore,
        window: Window,
        max_bytes: int | None,
    ) -> None:
        super().__init__(reactor, core, None, max_bytes)
        start, end = _native.BAR_BLOCKS_OFFSET, window.size // _PAGE * _PAGE
        border = start + round_up((end - start) // _NOTES_SHARE, _PAGE)
        self._window = window
        self._for_notes, self._for_frames = range(start, border), range(border, end)
        self._largest_frame = len(self._for_frames) // 2 // _PAGE * _PAGE

    def grow(self, layout: Layout, for_copy: bool) -> bool:
        """False also while the region is full of frames that are still in use."""
        if layout.size > self._largest_frame:
            raise self._too_small(f"two frames of {layout.size} bytes", 2 * layout.size)
        reports = [report for report, slots in self._reports() if not slots.for_notes]
        busy, left = sum(r.busy for r in reports), sum(r.left for r in reports)
        try:
            return super().grow(layout, for_copy)
        except _RegionFull:
            if busy - left > 1:
                return False
        # The newest frame keeps its place until the next is published, so waiting cannot help.
        kept = " and the drafts whose slices or tensors outlived publishing" if left else ""
        raise self._too_small(
            f"{layout.size} bytes beside the last frame{kept}", max(2 + left, 3) * layout.size
        )

    def grow_notes(self, size: int) -> None:
        try:
            super().grow_notes(size)
        except _RegionFull:
            raise LimitExceeded(
                f"lane {self._window.address} has {len(self._for_notes)} bytes for the meta of "
                f"all frames in flight, and no room for {size} more. Send large values as arrays, "
                "or give the ivshmem device a larger size."
            ) from None

    def _with_slack(self, size: int) -> int:
        return min(super()._with_slack(size), self._largest_frame)

    def _create_block(self, size: int, for_notes: bool) -> Block:
        area = self._for_notes if for_notes else self._for_frames
        offset = area.start
        for start, length in sorted((b.offset, b.size) for b in list(self.blocks.values())):
            if start in area and start < offset + size:
                offset = start + length
        if offset + size > area.stop:
            raise _RegionFull
        block = Block(self._window.file, size, None, offset=offset, writable=True)
        block.region()  # Here, and not on the link thread.
        return block

    def _id_for(self, block: Block) -> int:
        return block.offset // _PAGE

    def _too_small(self, wanted: str, frame_bytes: int) -> LimitExceeded:
        needed = _native.BAR_BLOCKS_OFFSET + (frame_bytes + 4 * _PAGE) * 16 // 15
        enough = max(1 << needed.bit_length(), 2 * self._window.size)
        return LimitExceeded(
            f"the {self._window.size} bytes of lane {self._window.address} have no room for "
            f"{wanted}. Give the ivshmem device a size of {enough >> 20} MiB or more."
        )
