"""All that the Reader of an `fmvk:` address owns. Frames are copied out as they are asked for."""

import dataclasses
import functools
import threading
import time

import numpy as np

from framelane import _native
from framelane.errors import ProtocolError
from framelane.lane.frame import Frame
from framelane.lane.stats import ReaderStats
from framelane.lane.subscription import Subscription
from framelane.link.messages import Join
from framelane.link.vm import fmvk
from framelane.link.vm.address import VmAddress
from framelane.link.vm.finders import FmvkFinder
from framelane.link.vm.window import Window
from framelane.memory import transfer
from framelane.memory.layout import layout_for
from framelane.memory.limits import naming_limits

_CHECK_FILE_EVERY_S = 0.25
_SAME_SEQ_WAIT_S = 0.1
_NO_FRAME = fmvk.FrameId(0, 0)


class FmvkSubscription(Subscription):
    def __init__(self, address: VmAddress, join: Join, spin_ns: int) -> None:
        super().__init__(address, join, spin_ns, reconnect=True)
        self.dialer = FmvkFinder(self.reactor, address, self._watch, self._fail)
        self._window: Window | None = None
        self._taking = threading.Lock()
        self._ready: Frame | None = None
        self._seq = 0  # Of the frame copied last.
        self._done_with = _NO_FRAME  # The last frame that was copied, or found overwritten.
        self._same_seq_header: bytes | None = None
        self._same_seq_due = 0.0
        self._epoch = 0
        self._faulty_header: bytes | None = None
        self.inbox.fetches = True
        with naming_limits():
            self.inbox.poll_with_back_off()

    def stats(self) -> ReaderStats:
        window = self._window
        has_news = window is not None and self._is_news(fmvk.copy_header(window))
        unread = self._ready is not None or has_news
        return dataclasses.replace(
            super().stats(), mode="latest", attached=window is not None, unread=int(unread)
        )

    def can_fetch(self) -> bool:
        """Only a copy shows whether a frame is usable, so one is made and kept for `fetch`."""
        if self.ending is None:  # In a fork it is not, and the lock may be held for good.
            with self._taking:
                self._refresh()
        return self._ready is not None

    def fetch(self) -> Frame | None:
        with self._taking:
            self._refresh()
            frame, self._ready = self._ready, None
            if frame is not None:
                self.received_before += 1
                self.dropped_before += frame.dropped
            return frame

    def _let_go(self, ending: Exception) -> None:
        self._window = self._ready = None
        super()._let_go(ending)

    def _watch(self, window: Window) -> None:
        self._window, self._seq, self._epoch = window, 0, time.time_ns()
        self._done_with = _NO_FRAME
        self._check_file(window)
        self._settled.set()
        self.inbox.nudge()

    def _check_file(self, window: Window) -> None:
        if window is not self._window:
            return
        if window.is_replaced():
            self._window = None
            self.dialer.start()
        else:
            self.reactor.after(_CHECK_FILE_EVERY_S, lambda: self._check_file(window))

    def _is_news(self, raw: bytes) -> bool:
        seq, stamp = fmvk.frame_id(raw)
        if seq == 0 or fmvk.is_overwriting(raw) or fmvk.is_stamping(raw):
            return False
        # A producer that starts may clear the timestamp, and leave the old seq.
        return seq != self._done_with.seq or stamp not in (0, self._done_with.timestamp_ns)

    def _has_lasted(self, raw: bytes) -> bool:
        if raw != self._same_seq_header:
            self._same_seq_header, self._same_seq_due = raw, time.monotonic() + _SAME_SEQ_WAIT_S
        return time.monotonic() >= self._same_seq_due

    def _refresh(self) -> None:
        if (window := self._window) is None:
            return
        raw = fmvk.copy_header(window)
        if fmvk.is_overwriting(raw):  # If its writer dies, the next producer may clear the mark.
            self._done_with = fmvk.frame_id(raw)
        if not self._is_news(raw):
            return
        # The same seq is a new producer's, unless an old one is just about to store the next.
        if fmvk.frame_id(raw).seq == self._done_with.seq and not self._has_lasted(raw):
            return
        try:
            header = fmvk.parse_header(raw, window.size)
        except ProtocolError as error:
            # A producer that is rewriting its header gets until the next look to finish.
            if raw == self._faulty_header:
                self.reactor.call(functools.partial(self._fail, error))
            self._faulty_header = raw
            return
        if (frame := self._copy(window, header, raw)) is not None:
            self._done_with = fmvk.frame_id(raw)
            self._number(frame, header)
            self._ready = frame
            self.inbox.nudge()  # Polling starts again at its fastest.

    def _copy(self, window: Window, header: fmvk.Header, raw: bytes) -> Frame | None:
        """None if the frame changed meanwhile. Only a second look shows an unmarked write."""
        layout = layout_for((header.height, header.width, 4), "uint8")
        lease, shared = transfer.lend_private(layout.size), fmvk.pixels_of(window, header)
        copy = _native.numpy_view(lease, lease.address, shared.dtype, shared.shape, (), True)
        np.copyto(copy, shared)
        # The first check is for a writer that would restore the header during the comparison.
        is_steady = (
            fmvk.copy_header(window) == raw
            and np.array_equal(copy, shared)
            and fmvk.copy_header(window) == raw
        )
        return Frame._around(lease, layout) if is_steady else None

    def _number(self, frame: Frame, header: fmvk.Header) -> None:
        if header.seq <= self._seq:  # A new producer counts from 1.
            self._seq, self._epoch = 0, time.time_ns()
        frame._dropped = header.seq - self._seq - 1 if self._seq else 0
        if self._ready is not None:
            frame._dropped += self._ready.dropped + 1
        frame._seq = self._seq = header.seq
        frame._epoch = self._epoch
        frame._timestamp_ns, frame._published_ns = header.timestamp_ns, time.monotonic_ns()
