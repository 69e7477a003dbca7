"""The importer's end of one stream: it keeps pulls open, and hands out their pieces in order."""

import collections
import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Self

import zenoh

from framelane.bridge import wire
from framelane.errors import Error, PeerDied, ProtocolError

_RETRY_S = 0.1
_TOKEN_PATIENCE = 10  # In retries.


class Stream:
    """Waits for an exporter of `name`. Closing it frees the source lane.

    `check` is called again and again until the first frame comes, and raises to end the wait.
    """

    def __init__(
        self, session: zenoh.Session, name: str, mode: wire.Mode, check: Callable[[], None]
    ) -> None:
        self._session = session
        self._name = name
        self._mode = mode
        self._check = check
        self.clock_offset_ns = 0
        """What to add to a time of the exporter's monotonic clock."""
        while not self._start():
            pass
        self._pieces = self._pull_for_ever()

    def receive(self) -> tuple[wire.Piece, bytes]:
        """The next piece, and its array bytes.

        Raises:
            PeerDied: the exporter or the link is gone, or a piece was lost.
        """
        return next(self._pieces)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._token.undeclare()  # type: ignore[no-untyped-call]

    def _start(self) -> bool:
        """Try for a while under a new id. An exporter answers once it has seen the id's token."""
        self._id = secrets.token_hex(8)
        key = wire.stream_key(self._name, self._id)
        self._token = self._session.liveliness().declare_token(key)
        with contextlib.ExitStack() as unless_started:
            unless_started.push(self)
            for _ in range(_TOKEN_PATIENCE):
                self._check()
                asked_ns = time.monotonic_ns()
                for piece, _ in _pieces_of(self._pull(0)):
                    if isinstance(piece, wire.Refusal):
                        raise Error(f'the exporter of "{self._name}" refused: {piece.reason}')
                    if not isinstance(piece, wire.Hello):
                        raise ProtocolError("the exporter did not begin with a greeting")
                    self.clock_offset_ns = (asked_ns + time.monotonic_ns()) // 2 - piece.clock_ns
                    unless_started.pop_all()
                    return True
                time.sleep(_RETRY_S)
        return False

    def _pull_for_ever(self) -> Iterator[tuple[wire.Piece, bytes]]:
        pulls = wire.OPEN_PULLS[self._mode]
        unfinished = collections.deque(self._pull(number + 1) for number in range(pulls))
        expected, has_begun = 1, False
        while True:
            first = expected
            for piece, chunk in _pieces_of(unfinished.popleft()):
                if piece.number != expected:
                    raise PeerDied("a part of it was lost on the way")
                expected += 1
                if not isinstance(piece, wire.Idle):
                    has_begun = True
                    yield piece, chunk
                elif not has_begun:
                    self._check()
            if expected == first:
                raise PeerDied("the exporter or the link to it is gone")
            pulls += 1
            unfinished.append(self._pull(pulls))

    def _pull(self, number: int) -> Iterator[zenoh.Reply]:
        replies = self._session.get(
            wire.frames_key(self._name),
            payload=wire.encode(wire.Pull(self._id, number, self._mode)),
            consolidation=zenoh.ConsolidationMode.NONE,  # Or only the last reply would be kept.
            congestion_control=zenoh.CongestionControl.BLOCK,  # Its replies inherit this.
            timeout=wire.PULL_TIMEOUT_S,
        )
        return iter(replies)


def _pieces_of(replies: Iterator[zenoh.Reply]) -> Iterator[tuple[wire.Piece, bytes]]:
    for reply in replies:
        if (sample := reply.ok) is None:  # Zenoh gave up on the query.
            return
        yield wire.decode_piece(sample.attachment), sample.payload.to_bytes()
