"""Reads a ROS 2 bag that is a folder or an SQLite file, through rosbags. It is like McapFile."""

import contextlib
from collections.abc import Iterator, Set
from pathlib import Path

from rosbags.rosbag2 import Reader

from framelane.recording.format import Channel


class Bag:
    is_finished = True

    def __init__(self, path: Path) -> None:
        with _as_damage():
            self._reader = Reader(path)
            self._reader.open()
            self._connections = list(self._reader.connections)
            self.first_ns, self.last_ns = self._reader.start_time, self._reader.end_time
        self.channels = {
            connection.id: Channel(connection.topic, connection.msgtype, "cdr", {})
            for connection in self._connections
            if connection.msgcount
        }
        self.is_empty = not self.channels
        self._close = contextlib.ExitStack()
        self._close.callback(self._reader.close)

    def close(self) -> None:
        self._close.close()

    def messages(
        self, wanted: Set[int], start_ns: int, end_ns: int
    ) -> Iterator[tuple[int, int, memoryview]]:
        connections = [each for each in self._connections if each.id in wanted]
        if not connections:  # To rosbags, that means all.
            return
        limits = (min(time_ns, 2**63 - 1) for time_ns in (start_ns, end_ns))
        with _as_damage():
            for connection, time_ns, data in self._reader.messages(connections, *limits):
                yield time_ns, connection.id, memoryview(data)


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Those of YAML, SQLite and the codecs come through.
        raise ValueError(" ".join(str(error).split())[:200] or type(error).__name__) from None
