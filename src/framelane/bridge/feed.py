"""The exporter's end of one stream: a reader of the lane, and a thread that answers pulls."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable

import zenoh

from framelane.bridge import wire
from framelane.errors import Closed, EndOfStream, Error, PeerDied, Timeout
from framelane.lane.frame import Frame
from framelane.lane.internal import (
    encoded_meta_of,
    has_default_timestamp,
    layout_of_frame,
    notes_of,
    outline_of,
    raw_arrays,
)
from framelane.lane.reader import Reader

_DEPTH = 5
# After a full queue of frames, their writer is likely waking up with more. Fewer never wait.
_REFILL_S = 100e-6


def finish(query: zenoh.Query) -> None:
    """Tell the importer that no more replies come. With none at all, it starts again."""
    query.drop()  # type: ignore[no-untyped-call]


class Feed:
    def __init__(
        self, address: str, key: str, first: wire.Pull, report: Callable[[str], None]
    ) -> None:
        self._address = address
        self._key = key  # For replies. A query's own may hold wildcards.
        self._mode = first.mode
        self._name = f"bridge {first.stream[:6]}"
        self._report = report
        self._pulls: queue.SimpleQueue[tuple[zenoh.Query, float] | None] = queue.SimpleQueue()
        self._pulls_offered = 0
        self._query: zenoh.Query | None = None  # The pull being answered.
        self._pieces_left = self._bytes_left = 0
        self._finish_by = 0.0
        self._pieces_sent = 0
        self._heads: list[wire.Head] = []  # Of the frames that the next piece will hold.
        self._payload = bytearray()
        self._lock = threading.Lock()
        self._stopped = False
        self._reader: Reader | None = None
        self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        self._thread.start()

    def offer(self, pull: wire.Pull, query: zenoh.Query) -> bool:
        """Whether the feed took the query. A pull out of turn, or one too many, stops it."""
        with self._lock:
            has_room = self._pulls.qsize() < wire.OPEN_PULLS[self._mode]
            if has_room and pull.number == self._pulls_offered and not self._stopped:
                self._pulls_offered += 1
                self._pulls.put((query, time.monotonic() + wire.PULL_HOLD_S))
                return True
        self.stop()
        return False

    def stop(self) -> None:
        """Frees the lane's writer at once, even while a reply is stuck on a dead link."""
        with self._lock:
            self._stopped = True
            self._pulls.put(None)
            if self._reader is not None:
                self._reader.close()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            with contextlib.suppress(Closed, zenoh.ZError):
                self._await_pull()
                self._send(wire.Hello(0, time.monotonic_ns()))
                self._finish_pull()
                # The second pull proves that the importer will notice the loss of any frame.
                self._await_pull()
                failure = self._send_frames()
                self._send(wire.End(self._pieces_sent, failure))
        finally:
            self.stop()
            self._finish_pull()
            while not self._pulls.empty():
                if (unanswered := self._pulls.get()) is not None:
                    finish(unanswered[0])

    def _send_frames(self) -> str | None:
        """Until the lane ends. Returns why, unless its writer closed it."""
        try:
            reader = self._open_reader()
            while True:
                self._await_pull()  # First, so that a latest frame is as new as can be.
                self._send_next(reader)
        except EndOfStream:
            return None
        except PeerDied:
            return "its writer died"
        except Closed:
            raise
        except Error as error:
            self._report(f"Cannot read for {self._name}: {error}")
            return f"the exporter cannot read it ({type(error).__name__})"

    def _open_reader(self) -> Reader:
        with self._lock:
            if self._stopped:
                raise Closed
            self._reader = Reader(
                self._address,
                mode="fifo" if self._mode == "lossless" else "latest",
                depth=_DEPTH,
                device="cpu",
                wait=False,
                spin_us=0,  # Zenoh's threads need the core.
                name=self._name,
            )
            return self._reader

    def _send_next(self, reader: Reader) -> None:
        """The next frame, and in the same piece the small ones that wait behind it."""
        try:
            frame = reader.read(max(0, self._finish_by - time.monotonic()))
        except Timeout:
            self._send(wire.Idle(self._pieces_sent))
            return
        try:
            with contextlib.suppress(Timeout):
                self._gather(frame, reader)
        finally:  # Also ahead of the lane's end.
            self._send_batch()
        if self._mode == "latest":
            self._finish_pull()

    def _gather(self, frame: Frame, reader: Reader) -> None:
        """Copies frames into the batch until it is full. A large one is sent by itself."""
        heads, room, known = self._heads, wire.PIECE_BYTES, None
        most = wire.PIECE_FRAMES if self._mode == "lossless" else 1
        while True:
            with frame:
                if (layout := layout_of_frame(frame)) is not known:
                    known = layout
                    encoded, is_one = wire.encode_layout(layout), wire.is_one_numpy_array(layout)
                    bare_size = layout.nbytes + len(encoded)
                size, is_default = bare_size, has_default_timestamp(frame)
                head = wire.Head(encoded, None, frame.timestamp_ns, frame.dropped, is_default)
                if (notes := notes_of(frame)) or layout.is_nested:
                    head.outline, head.meta = outline_of(frame), encoded_meta_of(frame)
                    size += len(notes or b"")
                if size > room or 2 * size > wire.PIECE_BYTES:
                    self._send_batch()
                    self._send_alone(head, frame)
                    return
                self._payload += frame.array.data if is_one else b"".join(raw_arrays(frame))
            heads.append(head)
            room -= size
            if room < size or len(heads) == most:
                return
            frame = reader.read(0 if len(heads) < _DEPTH else _REFILL_S)

    def _send_batch(self) -> None:
        if self._heads:
            piece, payload = wire.Frames(self._pieces_sent, self._heads), self._payload
            self._heads, self._payload = [], bytearray()
            self._send(piece, payload)

    def _send_alone(self, head: wire.Head, frame: Frame) -> None:
        chunks = (
            array[start : start + wire.PIECE_BYTES].tobytes()
            for array in raw_arrays(frame)
            for start in range(0, len(array), wire.PIECE_BYTES)
        )
        self._send(wire.Frames(self._pieces_sent, [head]), next(chunks, b""))
        for chunk in chunks:
            self._send(wire.More(self._pieces_sent), chunk)

    def _send(self, piece: wire.Piece, chunk: bytes | bytearray = b"") -> None:
        query, message = self._await_pull(), wire.encode(piece)
        query.reply(self._key, chunk, attachment=message)
        self._pieces_sent += 1
        self._pieces_left -= 1
        self._bytes_left -= len(message) + len(chunk)
        if self._pieces_left == 0 or self._bytes_left <= 0 or time.monotonic() >= self._finish_by:
            self._finish_pull()

    def _await_pull(self) -> zenoh.Query:
        if self._query is None and (offered := self._pulls.get()) is not None:
            self._query, self._finish_by = offered
            self._pieces_left, self._bytes_left = wire.PULL_PIECES, wire.PULL_BYTES
        if self._query is None or self._stopped:
            raise Closed
        return self._query

    def _finish_pull(self) -> None:
        if self._query is not None:
            finish(self._query)
            self._query = None
