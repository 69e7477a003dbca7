"""Reads a ROS 2 bag that is a folder or an SQLite file, through rosbags. It is like McapFile."""

import contextlib
from collections.abc import Iterator, Set
from pathlib import Path

from rosbags.rosbag2 import Reader

from framelane.recording.format import FRAME, Channel
from framelane.recording.mcap_source import McapFile


class Bag:
    is_finished = True

    def __init__(self, path: Path) -> None:
        with _as_damage():
            self._reader = Reader(path)
            self._reader.open()
            self._connections = list(self._reader.connections)
            self.first_ns, self.last_ns = self._reader.start_time, self._reader.end_time
            has_lanes = any(each.msgtype == FRAME for each in self._connections)
            metadata = _metadata_by_topic(path) if has_lanes else {}
        self.channels = {
            each.id: Channel(each.topic, each.msgtype, "cdr", metadata.get(each.topic, {}))
            for each in self._connections
            if each.msgcount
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


def _metadata_by_topic(folder: Path) -> dict[str, dict[str, str]]:
    """It names the lanes of our own recordings, and rosbags does not pass it on."""
    found: dict[str, dict[str, str]] = {}
    for path in folder.glob("*.mcap"):
        with contextlib.closing(McapFile(path)) as file:
            found |= {channel.topic: channel.metadata for channel in file.channels.values()}
    return found


@contextlib.contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Those of YAML, SQLite and the codecs come through.
        raise ValueError(" ".join(str(error).split())[:200] or type(error).__name__) from None
