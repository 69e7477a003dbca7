"""Publishes one remote lane here. Each stream gets a writer of its own, so a break always shows."""

import contextlib
import threading
from collections.abc import Callable

import msgspec
import zenoh

from framelane.bridge import wire
from framelane.bridge.stream import Stream
from framelane.errors import Closed, LimitExceeded, PeerDied, ProtocolError, Timeout
from framelane.lane.internal import checked_notes, fail, loan_like, raw_arrays, set_timestamp, skip
from framelane.lane.writer import Writer
from framelane.memory.layout import Layout

_PAUSE_AFTER_BREAK_S = 0.2
_WITHDRAWAL_S = 0.5  # For an exporter to notice that a matched lane is gone.
_INT64_MAX = 2**63 - 1


class LaneCopy:
    """A thread that writes the lane exported as `name` to `address`.

    With `is_offered`, it ends between streams once that is false. `error` is set if it ends
    because it cannot go on, as when the exporter sends something that cannot be published.
    """

    def __init__(
        self,
        session: zenoh.Session,
        address: str,
        name: str,
        mode: wire.Mode,
        group: int | None,
        *,
        is_offered: Callable[[], bool] | None,
        report: Callable[[str], None],
        on_end: Callable[["LaneCopy"], None],
    ) -> None:
        self.name = name
        self.error: Exception | None = None
        self._session = session
        self._address = address
        self._mode = mode
        self._group = group
        self._is_offered = is_offered
        self._report = report
        self._on_end = on_end
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._writer = Writer(address, group=group)
        self._thread = threading.Thread(target=self._run, name=f"bridge {name}", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            # Even on Ctrl-C: the source goes on, so readers have not seen its end.
            fail(self._writer, "the bridge was stopped")

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            while True:
                failure = self._import_one_stream()
                fail(self._writer, failure and f"the bridge's stream broke: {failure}")
                if failure is None:
                    self._report("The stream ended: its writer closed it.")
                else:
                    self._report(f"The stream broke: {failure}.")
                if self._is_offered is not None:
                    self._stopped.wait(_WITHDRAWAL_S)
                elif failure is not None:
                    self._stopped.wait(_PAUSE_AFTER_BREAK_S)
                with self._lock:
                    self._check()
                    self._writer = Writer(self._address, group=self._group)
        except Closed as cause:
            fail(self._writer, str(cause))
        except Exception as error:
            self.error = error
        finally:
            self.stop()
            self._on_end(self)

    def _check(self) -> None:
        if self._stopped.is_set():
            raise Closed("the bridge was stopped")
        if self._is_offered is not None and not self._is_offered():
            raise Closed("the lane is no longer exported")

    def _await_reader(self) -> None:
        """So that the source's wait_for_readers() waits for one here."""
        while True:
            with contextlib.suppress(Timeout):
                return self._writer.wait_for_readers(timeout=_WITHDRAWAL_S)
            self._check()

    def _import_one_stream(self) -> str | None:
        """Returns why it broke, or None if the source closed."""
        self._await_reader()
        with Stream(self._session, self.name, self._mode, self._check) as stream:
            self._report("Connected to the exporter.")
            try:
                while True:
                    piece, chunk = stream.receive()
                    if isinstance(piece, wire.End):
                        return piece.failure
                    if not isinstance(piece, wire.Frames):
                        raise ProtocolError("the exporter sent a message out of turn")
                    self._publish(piece.heads, memoryview(chunk), stream)
            except PeerDied as error:
                return str(error)

    def _publish(self, heads: list[wire.Head], rest: memoryview, stream: Stream) -> None:
        writer, last = self._writer, heads[-1]
        encoded = None
        for head in heads:
            if head.dropped:
                if self._mode != "latest":
                    raise ProtocolError("the exporter skipped frames of a lossless stream")
                skip(writer, head.dropped)
            if head.layout != encoded or head.meta is not None or head.outline is not None:
                layout, notes = _checked(head)
                is_one, size = wire.is_one_numpy_array(layout), layout.nbytes
                encoded = head.layout if notes is None else None  # Its like need no second check.
            with loan_like(layout, writer) as draft:
                draft.meta = notes
                stamp = head.timestamp_ns
                if head.is_default_timestamp:
                    stamp += stream.clock_offset_ns
                    if abs(stamp) > _INT64_MAX:
                        stamp = _INT64_MAX if stamp > 0 else -_INT64_MAX
                set_timestamp(draft, stamp, is_default=head.is_default_timestamp)
                if is_one and size <= len(rest):
                    draft.array.data.cast("B")[:], rest = rest[:size], rest[size:]
                else:
                    for array in raw_arrays(draft):
                        rest = _fill(array, rest, stream)
                if rest and head is last:
                    raise ProtocolError("the exporter sent more bytes than a frame's shape holds")


def _checked(head: wire.Head) -> tuple[Layout, msgspec.Raw | None]:
    try:
        layout = wire.decode_layout(head.layout, head.outline is not None)
        return layout, checked_notes(layout, head.outline, head.meta)
    except (ValueError, LimitExceeded) as error:
        raise ProtocolError(f"the exporter sent a malformed layout: {str(error)[:200]}") from None


def _fill(array: memoryview, rest: memoryview, stream: Stream) -> memoryview:
    """Takes bytes from `rest`, and then from further pieces. Returns those that are left."""
    while len(rest) < len(array):
        array[: len(rest)] = rest
        array = array[len(rest) :]
        piece, chunk = stream.receive()
        if not isinstance(piece, wire.More) or not chunk:
            raise ProtocolError("the exporter sent fewer bytes than a frame's shape needs")
        rest = memoryview(chunk)
    array[:] = rest[: len(array)]
    return rest[len(array) :]
