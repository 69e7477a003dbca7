"""Frame: what a reader gets."""

from typing import Any, Self

from framelane import _native
from framelane.errors import Closed
from framelane.lane.contents import Contents
from framelane.lane.meta import decode_meta
from framelane.memory import transfer
from framelane.memory.cuda.driver import Gpu
from framelane.memory.device import device_name, resolve_device


class Frame(_native.FrameBase, Contents):
    """One published array or dict of arrays, in the writer's memory.

    The frame is held until it is released or collected and every view taken from it has died.
    A view keeps its content for as long as it lives, whatever happens to the lane. Only
    views of an ivshmem lane need `valid()`.
    """

    __slots__ = ("_meta", "_seat")

    _seat: _native.Attachment  # Set for a view of an ivshmem lane.

    _writable = False

    @property
    def meta(self) -> Any:
        """What the writer gave as `meta`, or None."""
        if self._encoded_meta is None:
            return None
        if not hasattr(self, "_meta"):
            self._meta = decode_meta(self._encoded_meta)
        return self._meta

    def valid(self) -> bool:
        """Whether all that was taken from this frame so far is true. Ask after using it.

        It is False only for a view from `Reader("ivshmem:...", copy=False)`, once that reader has
        been evicted or closed, or another writer has started.
        """
        return not (hasattr(self, "_seat") and self._seat.is_revoked)

    def copy(self) -> Any:
        """A private, writable NumPy array, or a dict of them. It holds no slot."""
        lease, layout = self._held(), self._layout
        arrays = [transfer.to_numpy(lease, layout, i) for i in range(len(layout.specs))]
        return dict(zip(self.keys(), arrays, strict=True)) if layout.is_dict else arrays[0]

    def to(self, device: str) -> Self:
        """This frame if it is on `device`, and otherwise a copy there, which holds no slot."""
        gpu = resolve_device(device)
        return self if gpu is self._held().region.gpu else self._moved_to(gpu)

    def __repr__(self) -> str:
        state = "" if self._lease else ", released"
        return f"<Frame {self.seq}: {self._describe()} on {self.device}{state}>"

    def _moved_to(self, gpu: Gpu | None) -> Self:
        lease = transfer.relocate(self._held(), self._layout, gpu)
        moved = self._relocated(lease, device_name(gpu), gpu is None)
        if not self.valid():
            moved._seat = self._seat
        return moved

    def _gone(self) -> Closed:
        return Closed(f"frame {self.seq} was released. Take its array, or a copy, before that.")
