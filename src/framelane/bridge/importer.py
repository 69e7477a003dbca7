"""Publishes a remote lane here. Each stream gets a writer of its own, so a break always shows."""

import time
from collections.abc import Callable

import zenoh

from framelane.bridge import wire
from framelane.bridge.stream import Stream
from framelane.errors import LimitExceeded, PeerDied, ProtocolError
from framelane.lane.frame import Draft
from framelane.lane.internal import checked_notes, fail, loan_like, raw_arrays, set_timestamp, skip
from framelane.lane.writer import Writer

_PAUSE_AFTER_BREAK_S = 0.2
_INT64_MAX = 2**63 - 1


class Importer:
    """Writes the lane exported as `name` to `address`, and tells `report` of each start and end."""

    def __init__(
        self,
        session: zenoh.Session,
        address: str,
        name: str,
        mode: wire.Mode,
        group: str | int | None,
        report: Callable[[str], None],
    ) -> None:
        self._session = session
        self._address = address
        self._name = name
        self._mode = mode
        self._group = group
        self._report = report

    def run(self) -> None:
        """Until it is interrupted, or the exporter sends something that cannot be published."""
        writer = Writer(self._address, group=self._group)
        try:
            self._report(f'Importing "{self._name}", {self._mode}. Stop with Ctrl-C.')
            while True:
                failure = self._import_one_stream(writer)
                fail(writer, failure and f"the bridge's stream broke: {failure}")
                if failure is None:
                    self._report("The stream ended: its writer closed it.")
                else:
                    self._report(f"The stream broke: {failure}.")
                    time.sleep(_PAUSE_AFTER_BREAK_S)
                writer = Writer(self._address, group=self._group)
        finally:
            # Even on Ctrl-C: the source goes on, so readers have not seen its end.
            fail(writer, "the bridge was stopped")

    def _import_one_stream(self, writer: Writer) -> str | None:
        """Returns why it broke, or None if the source closed."""
        writer.wait_for_readers()  # So that the source's wait_for_readers() waits for one here.
        with Stream(self._session, self._name, self._mode) as stream:
            self._report("Connected to the exporter.")
            try:
                while True:
                    piece, chunk = stream.receive()
                    if isinstance(piece, wire.End):
                        return piece.failure
                    if not isinstance(piece, wire.Head):
                        raise ProtocolError("the exporter sent a message out of turn")
                    self._skip(writer, piece.dropped)
                    with _loan_for(piece, writer) as draft:
                        stamp = _local_timestamp(piece, stream)
                        set_timestamp(draft, stamp, is_default=piece.is_default_timestamp)
                        _fill(draft, chunk, stream)
            except PeerDied as error:
                return str(error)

    def _skip(self, writer: Writer, count: int) -> None:
        """Leaves a gap in the seqs, which readers count as dropped."""
        if count and self._mode != "latest":
            raise ProtocolError("the exporter skipped frames of a lossless stream")
        skip(writer, count)


def _loan_for(head: wire.Head, writer: Writer) -> Draft:
    try:
        layout = wire.decode_layout(head.layout, head.outline is not None)
        notes = checked_notes(layout, head.outline, head.meta)
    except (ValueError, LimitExceeded) as error:
        raise ProtocolError(f"the exporter sent a malformed layout: {str(error)[:200]}") from None
    draft = loan_like(layout, writer)
    draft.meta = notes
    return draft


def _fill(draft: Draft, chunk: bytes, stream: Stream) -> None:
    """Begins with `chunk`, which came with the frame's head."""
    for array in raw_arrays(draft):
        filled = 0
        while filled < len(array):
            if not chunk:
                piece, chunk = stream.receive()
                if not isinstance(piece, wire.More) or not chunk:
                    raise ProtocolError("the exporter sent fewer bytes than a frame's shape needs")
            if len(chunk) > len(array) - filled:
                break
            array[filled : filled + len(chunk)] = chunk
            filled, chunk = filled + len(chunk), b""
        if chunk:
            break
    if chunk:
        raise ProtocolError("the exporter sent more bytes than a frame's shape holds")


def _local_timestamp(head: wire.Head, stream: Stream) -> int:
    if not head.is_default_timestamp:
        return head.timestamp_ns
    return max(-_INT64_MAX, min(head.timestamp_ns + stream.clock_offset_ns, _INT64_MAX))
