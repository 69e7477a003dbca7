"""A recording or a bag that is open for reading: its lanes, and their frames in time order."""

import contextlib
import fnmatch
import functools
import itertools
import math
import operator
import platform
import re
import stat
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from framelane import _native
from framelane._text import printable
from framelane.errors import Closed
from framelane.lane.frame import Frame
from framelane.lane.internal import Contents as Arrays
from framelane.lane.internal import layout_of_frame, lease_of
from framelane.lane.patterns import is_pattern
from framelane.recording import RecordingError
from framelane.recording.decoding import decode_image, decode_version_1, decode_version_2
from framelane.recording.format import (
    COMPRESSED_IMAGE,
    FRAME,
    IMAGE,
    LANE_KEY,
    MACHINE_KEY,
    VERSION,
    VERSION_KEY,
    Contents,
    RecordedFrame,
)
from framelane.recording.mcap_source import MALFORMED, McapFile
from framelane.recording.ros_images import Unsupported

if TYPE_CHECKING:
    from framelane.recording.bag_source import Bag

_LONG_DOUBLES = {"float128", "complex256"}  # The same bytes are other numbers on another CPU.
_VERSION_1, _PICTURE = "version 1", "picture"  # With the names of schemas, what a channel holds.
_BYTE = np.dtype(np.uint8)


class Recording:
    """Iterating over it gives `(lane, frame)` in time order, each time from the start.

    Attributes:
        lanes: the names of the chosen lanes.
        seconds: the length of the whole recording.
        is_finished: False for a file that was cut short.
        skipped: what each topic holds that gives no frames. Some are found only while iterating.
    """

    def __init__(
        self,
        path: Path,
        lanes: Iterable[str] | None = None,
        start: float = 0,
        seconds: float | None = None,
    ) -> None:
        if not 0 <= start < math.inf or not (seconds is None or seconds >= 0):
            raise ValueError(f"start and seconds are 0 or more, not {start} and {seconds}")
        self._path, self._is_closed = path, False
        self.skipped: dict[str, str] = {}
        with self._naming_damage():
            self._source = self._open()
        try:
            self.is_finished = self._source.is_finished
            self._roles = self._find_lanes()
            if lanes is not None:
                self._choose([lanes] if isinstance(lanes, str) else list(lanes))
        except BaseException:
            self.close()
            raise
        self.lanes = tuple(sorted({lane for lane, _ in self._roles.values()}))
        self.seconds = (self._source.last_ns - self._source.first_ns) / 1e9
        self._start_ns = self._source.first_ns + round(min(start, 1e11) * 1e9)
        self._end_ns = self._start_ns + round(
            min(math.inf if seconds is None else seconds, 1e11) * 1e9
        )
        if start == 0:  # In simulated time, a chunk may have only messages of the time 0.
            self._start_ns = 0

    def __iter__(self) -> Iterator[tuple[str, Frame]]:
        return ((each.lane, _as_frame(each)) for each in self.recorded_frames())

    def recorded_frames(self) -> Iterator[RecordedFrame]:
        """Raises RecordingError on reaching damage."""
        count, seqs = 0, {lane: itertools.count(1) for lane in self.lanes}
        messages = self._source.messages(self._roles.keys(), self._start_ns, self._end_ns)
        try:
            self._require_open()
            for time_ns, group in self._by_time(messages):
                for lane, contents in self._decode(group, seqs):
                    yield RecordedFrame(lane, time_ns, contents)
                    count += 1
                    self._require_open()
        except (*MALFORMED, OSError):
            with self._naming_damage(f" after {count} frames"):
                raise

    def close(self) -> None:
        """Frames that were read stay valid."""
        self._is_closed = True
        self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> "McapFile | Bag":
        mode = self._path.stat().st_mode
        if stat.S_ISDIR(mode) and not (self._path / "metadata.yaml").is_file():
            raise self._error("is a folder with no metadata.yaml. Name an .mcap file in it.")
        if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
            raise self._error("is a pipe or a device, not a recording")
        if stat.S_ISDIR(mode) or self._path.suffix == ".db3":
            from framelane.recording.bag_source import Bag

            return Bag(self._path)
        return McapFile(self._path)

    def _find_lanes(self) -> dict[int, tuple[str, str]]:
        """The lane and the role of each channel that gives frames."""
        channels = self._source.channels
        roles: dict[int, tuple[str, str]] = {}
        for number, channel in channels.items():
            version = channel.metadata.get(VERSION_KEY)
            if version == "1":
                roles[number] = channel.topic, _VERSION_1
            elif version not in (None, VERSION):
                raise self._error(
                    f"has version {printable(str(version)[:20])} of the recording format, and this "
                    f"framelane reads up to version {VERSION}. Upgrade framelane."
                )
            elif version and channel.type == FRAME:
                roles[number] = channel.metadata.get(LANE_KEY, channel.topic), FRAME
        whole = {lane for lane, role in roles.values() if role == FRAME}
        taken, by_topic = {lane for lane, _ in roles.values()}, {}
        for number, channel in channels.items():
            if number in roles:
                continue
            if channel.encoding != "cdr" or channel.type not in (IMAGE, COMPRESSED_IMAGE):
                self.skipped[channel.topic] = channel.type or channel.encoding
            elif (lane := channel.metadata.get(LANE_KEY)) in whole and channel.type == IMAGE:
                roles[number] = lane or "", _PICTURE
            else:
                if channel.topic not in by_topic:
                    by_topic[channel.topic] = plain_name(lane or channel.topic, taken)
                roles[number] = by_topic[channel.topic], channel.type
        if not roles and self.skipped:
            raise self._error(f"has no lanes and no ROS 2 images, only {_listed(self.skipped)}")
        if not roles or self._source.is_empty:
            raise self._error(
                "holds no frame" if self.is_finished else "was cut short before its first frame"
            )
        return roles

    def _choose(self, wanted: list[str]) -> None:
        names = {lane: lane for lane, _ in self._roles.values()}
        topics = {self._source.channels[n].topic: lane for n, (lane, _) in self._roles.items()}
        chosen: set[str] = set()
        for text in wanted:
            pattern = unicodedata.normalize("NFC", text)
            if (lane := (topics | names).get(text)) is not None:
                chosen.add(lane)
            elif is_pattern(text) and (found := fnmatch.filter(names, pattern)):
                chosen.update(found)
            else:
                raise self._error(f'has no lane "{text}", only {_listed(names)}')
        self._roles = {n: role for n, role in self._roles.items() if role[0] in chosen}
        self.skipped.clear()

    def _by_time(
        self, messages: Iterator[tuple[int, int, memoryview]]
    ) -> Iterator[tuple[int, list[tuple[int, int, memoryview]]]]:
        """A frame's messages have one time, and other tools may store them in any order.

        A group ends as soon as it is full, so that damage after it does not take it along.
        """
        pictures: dict[str, int] = {}
        for lane, role in self._roles.values():
            pictures[lane] = pictures.get(lane, 0) + (role == _PICTURE)
        for time_ns, same_time in itertools.groupby(messages, operator.itemgetter(0)):
            groups: dict[str, list[tuple[int, int, memoryview]]] = {}
            for message in same_time:
                lane = self._roles[message[1]][0]
                groups.setdefault(lane, []).append(message)
                if len(groups[lane]) > pictures[lane]:
                    yield time_ns, groups.pop(lane)
            yield from ((time_ns, group) for group in groups.values())

    def _decode(
        self, group: list[tuple[int, int, memoryview]], seqs: dict[str, Any]
    ) -> Iterator[tuple[str, Contents]]:
        channels = self._source.channels
        for _, number, data in group:
            (lane, role), channel = self._roles[number], channels[number]
            try:
                if role == _VERSION_1:
                    contents = decode_version_1(data)
                elif role == FRAME:
                    contents = decode_version_2(data, {channels[n].topic: d for _, n, d in group})
                elif role == _PICTURE:
                    continue
                else:
                    contents = decode_image(data, role, next(seqs[lane]))
            except Unsupported as error:
                self.skipped[channel.topic] = str(error)
                continue
            machine = channel.metadata.get(MACHINE_KEY)
            is_foreign = machine is not None and machine != platform.machine()
            if is_foreign and any(spec.dtype in _LONG_DOUBLES for spec in contents.layout.specs):
                raise self._error(
                    f"holds long doubles of {printable(str(machine)[:20])}, which this CPU would "
                    "misread. Play it on that kind of machine."
                )
            yield lane, contents

    def _require_open(self) -> None:
        if self._is_closed:
            raise Closed(f'the recording "{self._path}" is closed')

    @contextlib.contextmanager
    def _naming_damage(self, place: str = "") -> Iterator[None]:
        try:
            yield
        except MALFORMED as error:
            cause = error if isinstance(error, ValueError) else "a record is too short"
            raise self._error(f"is damaged{place}: {cause}") from None
        except OSError as error:
            raise self._error(f"cannot be read: {error.strerror}") from None

    def _error(self, predicate: str) -> RecordingError:
        return RecordingError(f'"{self._path}" {predicate}')


def plain_name(text: str, taken: set[str]) -> str:
    """A name in the lane folder for a topic or an address. It is added to `taken`."""
    stem = re.sub("[/:]+", ".", "".join(c if c.isprintable() else "_" for c in text)).strip(".")
    name, number = stem[-_native.MAX_NAME_LENGTH :] or "unnamed", 1
    while name in taken:
        name = f"{stem}.{(number := number + 1)}"[-_native.MAX_NAME_LENGTH :]
    taken.add(name)
    return name


def _listed(names: Iterable[str]) -> str:
    some = [f'"{printable(name[:100])}"' for name in itertools.islice(sorted(names), 21)]
    return ", ".join(some[:20]) + (" and more" if some[20:] else "")


def fill(target: Arrays, contents: Contents) -> None:
    """Copies the arrays into a new draft or frame, while other threads run."""
    lease, layout, sources = lease_of(target), layout_of_frame(target), iter(contents.arrays)
    for spec, offset in zip(layout.specs, layout.offsets, strict=True):
        if size := spec.nbytes:
            place = _native.numpy_view(lease, lease.address + offset, _BYTE, (size,), (), True)
            place[:] = np.frombuffer(next(sources), _BYTE)


class _FileFrame(Frame):
    """A frame that came through no lane, and so keeps its own notes."""

    _encoded_meta: bytes | None = None

    @functools.cached_property
    def meta(self) -> Any:
        return None if self._encoded_meta is None else self._decode_meta(self._encoded_meta)

    def _relocated(self, lease: _native.Lease, /) -> Self:
        moved = super()._relocated(lease)
        moved._encoded_meta = self._encoded_meta
        return moved


def _as_frame(recorded: RecordedFrame) -> Frame:
    contents = recorded.contents
    frame = _FileFrame._around(_native.lend_private(contents.layout.size), contents.layout)
    fill(frame, contents)
    frame._seq, frame._epoch, frame._dropped, frame._timestamp_ns = contents[:4]
    frame._lane = recorded.lane
    frame._encoded_meta = None if contents.notes is None else bytes(contents.notes)
    return frame
