"""Offers lanes to importers, each of which gets a feed of a lane for as long as it lives."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence

import zenoh

from framelane.bridge import wire
from framelane.bridge.feed import Feed, finish
from framelane.errors import ProtocolError
from framelane.lane.address import Address, parse_address
from framelane.lane.discovery import Inquirer
from framelane.lane.patterns import matching
from framelane.lane.stats import WriterStats

MAX_IMPORTERS = 32  # Of one lane.
_SCAN_S = 0.2


class Exporter:
    """Offers the `named` addresses, by their names on the network, and what `patterns` match."""

    def __init__(
        self,
        session: zenoh.Session,
        named: Mapping[str, str],
        patterns: Sequence[str],
        report: Callable[[str], None],
    ) -> None:
        self._session = session
        self._named = named
        self._patterns = patterns
        self._report = report
        self._offers: dict[str, _Offer] = {}
        self._was_full = False

    def run(self) -> None:
        """Until it is interrupted."""
        try:
            for name, address in self._named.items():
                self._offers[name] = _Offer(self._session, address, name, self._report)
            wanted = ", ".join(f'"{each}"' for each in (*self._named, *self._patterns))
            self._report(f"Exporting {wanted}. Stop with Ctrl-C.")
            with Inquirer() as inquirer:
                while True:
                    if self._patterns:
                        self._follow_lane_folder(inquirer)
                    time.sleep(_SCAN_S)
        finally:
            feeds = [feed for offer in self._offers.values() for feed in offer.close()]
            for feed in feeds:
                feed.join()

    def _follow_lane_folder(self, inquirer: Inquirer) -> None:
        present = set(matching(self._patterns))
        for name in self._offers.keys() - self._named.keys():
            self._offers[name].announce(name in present)
            # Its last frames may still be on their way.
            if name not in present and not self._offers[name].has_feeds():
                self._offers.pop(name).close()
        new: list[Address] = []
        for name in sorted(present - self._offers.keys()):
            with contextlib.suppress(ValueError):  # Another program's file.
                new.append(parse_address(name))
        room = wire.MAX_MATCHED_LANES + len(self._named) - len(self._offers)
        if new and not room and not self._was_full:
            self._report(f"More than {wire.MAX_MATCHED_LANES} lanes match. The others must wait.")
            self._was_full = True
        # Servers, collectors and dead writers have sockets too.
        found = [
            answer.address.name
            for answer in inquirer.ask(new if room else [])
            if (stats := answer.decode(WriterStats)) and not stats.is_collector
        ]
        for name in found[:room]:
            self._offers[name] = _Offer(self._session, name, name, self._report)
            self._report(f'Found "{name}".')


class _Offer:
    """Offers the lane at `address` as `name`, and tells `report` who comes and goes."""

    def __init__(
        self, session: zenoh.Session, address: str, name: str, report: Callable[[str], None]
    ) -> None:
        self._session = session
        self._address = address
        self._name = name
        self._key = wire.frames_key(name)
        self._report: Callable[[str], None] = lambda line: report(f"{name}: {line}")
        self._lock = threading.Lock()
        self._streams: dict[str, Feed | None] = {}  # Those whose token is alive.
        self._is_closed = False
        self._token: zenoh.LivelinessToken | None = None
        self._subscriber = session.liveliness().declare_subscriber(
            wire.stream_key(name, "*"), self._note_token, history=True
        )
        self._queryable = session.declare_queryable(self._key, self._answer, complete=True)
        self.announce(True)

    def announce(self, is_there: bool) -> None:
        if is_there and self._token is None:
            key = wire.offer_key(self._name, secrets.token_hex(8))
            self._token = self._session.liveliness().declare_token(key)
        elif not is_there and self._token is not None:
            token, self._token = self._token, None
            token.undeclare()  # type: ignore[no-untyped-call]

    def has_feeds(self) -> bool:
        with self._lock:
            return any(self._streams.values())

    def close(self) -> list[Feed]:
        """Returns the feeds that it has stopped."""
        with self._lock:
            self._is_closed = True
            feeds = [feed for feed in self._streams.values() if feed is not None]
            self._streams.clear()
        for feed in feeds:
            feed.stop()
        self.announce(False)
        self._queryable.undeclare()  # type: ignore[no-untyped-call]
        self._subscriber.undeclare()  # type: ignore[no-untyped-call]
        return feeds

    def _answer(self, query: zenoh.Query) -> None:
        if not self._hand_over(query):
            finish(query)

    def _note_token(self, sample: zenoh.Sample) -> None:
        stream = str(sample.key_expr).rpartition("/")[2]
        with self._lock:
            if sample.kind == zenoh.SampleKind.PUT:
                self._streams.setdefault(stream, None)
            elif (feed := self._streams.pop(stream, None)) is not None:
                feed.stop()
                self._report(f"Importer {stream[:6]} left.")

    def _hand_over(self, query: zenoh.Query) -> bool:
        """Whether a feed took the query."""
        try:
            pull = wire.decode_pull(query.payload)
        except ProtocolError as error:
            self._refuse(query, str(error))
            return False
        with self._lock:
            if self._is_closed or pull.stream not in self._streams:
                return False
            if (feed := self._streams[pull.stream]) is not None:
                return feed.offer(pull, query)
            if pull.number != 0:
                return False
            if sum(feed is not None for feed in self._streams.values()) < MAX_IMPORTERS:
                feed = Feed(self._address, self._key, pull, self._report)
                self._streams[pull.stream] = feed
                taken = feed.offer(pull, query)
                self._report(f"Importer {pull.stream[:6]} joined, {pull.mode}.")
                return taken
        self._refuse(query, f"it has {MAX_IMPORTERS} importers. Export an imported copy too.")
        return False

    def _refuse(self, query: zenoh.Query, reason: str) -> None:
        message = wire.encode(wire.Refusal(0, reason))
        query.reply(self._key, b"", attachment=message)
