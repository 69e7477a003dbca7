"""All that the Writer of an `fmvk:` address owns.

The format's one buffer is always on show. So frames are made in an ordinary pool that no reader
joins, and each is copied out when it is whole.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from framelane.errors import LimitExceeded, NameInUse
from framelane.lane.draft import Draft
from framelane.lane.pool import Pool
from framelane.lane.publication import Publication, create_core
from framelane.link.vm import fmvk
from framelane.link.vm.address import VmAddress
from framelane.link.vm.window import Window
from framelane.memory.cuda.driver import Gpu
from framelane.memory.layout import Layout

_WATCH_S = 0.1  # How long a producer under another kernel has to show that it is at work.


class _FmvkDraft(Draft):
    __slots__ = ()

    def publish(self, stream: Any = None) -> int:
        if self._writer is None:
            raise self._finished()
        if self.meta is not None:
            raise ValueError('the FMVK format has no room for meta. Use an "ivshmem:" lane.')
        lane: FmvkPublication = self._writer._lane
        with lane.showing:
            seq = super().publish(stream)
            lane.show(self, seq)
        return seq

    def __exit__(self, *exc_info: object) -> None:
        try:
            if self._writable and exc_info[0] is None:
                self.publish()
        finally:
            self.discard()


class FmvkPublication(Publication):
    draft_type = _FmvkDraft
    carries_meta = False

    def __init__(self, address: VmAddress, gpu: Gpu | None, max_bytes: int | None) -> None:
        super().__init__(address, gpu, max_bytes)
        self.showing = threading.RLock()
        window = self._window = Window(address, writable=True)
        is_in_use = window.is_in_use(NameInUse)
        self._lock = window.lock()
        try:
            if is_in_use:
                before = fmvk.copy_header(window)
                time.sleep(_WATCH_S)
                if fmvk.copy_header(window) != before:
                    raise window.taken()
            window.reserve()
            self.core, _ = create_core(self._epoch, max_bytes)
        except BaseException:
            self._lock.close()  # The traceback would keep it.
            raise
        self.pool = Pool(self.reactor, self.core, None, max_bytes)

    def has_readers(self, count: int) -> bool:
        """Readers leave no trace in this format, so there is nothing to wait for."""
        return True

    def check(self, layout: Layout) -> Layout:
        spec = None if layout.is_dict else layout.specs[0]
        if spec is None or spec.dtype != "uint8" or spec.shape[2:] != (4,) or 0 in spec.shape:
            found = "named arrays" if spec is None else f"{spec.shape} {spec.dtype}"
            raise ValueError(
                f"an FMVK frame is (height, width, 4) uint8, not {found}. Convert it to RGBA, or "
                'use an "ivshmem:" lane.'
            )
        if (needed := fmvk.PIXELS_AT + layout.size) > self._window.size:
            raise LimitExceeded(
                f"this frame needs a region of {needed} bytes, but lane {self.address} has "
                f"{self._window.size}. Give the ivshmem device a larger size."
            )
        return layout

    def show(self, draft: Draft, seq: int) -> None:
        self._await_gpu(None)
        if not self.core.is_open:
            raise self.failure()
        height, width, _ = draft.shape
        stamp = time.monotonic_ns() if draft.timestamp_ns is None else int(draft.timestamp_ns)
        header = fmvk.Header(width, height, 4 * width, (seq - 1) % fmvk.LAST_SEQ + 1, stamp)
        fmvk.write_frame(self._window, header, draft._held().address)

    def _welcome_readers(self, group: int | None) -> None:
        """They come and go unseen."""

    def _part_with_readers(self, close_core: Callable[[], None]) -> None:
        close_core()
        self._lock.close()
