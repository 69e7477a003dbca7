"""What the layers above need of the private parts of writers, readers and frames."""

import operator
import select
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from framelane import _native
from framelane._native import Channel, ReaderSet
from framelane._text import printable
from framelane.errors import Error
from framelane.lane import endings
from framelane.lane.address import Address
from framelane.lane.frame import Contents, Draft, Frame
from framelane.lane.meta import MAX_META_BYTES, decode_meta, encode_meta
from framelane.lane.reader import Reader, reader_options
from framelane.lane.values import (
    join_notes,
    scalars_in,
    split_notes,
    template_of,
)
from framelane.lane.waiting import armed, check_timeout
from framelane.lane.writer import Writer
from framelane.memory.layout import Layout

__all__ = [
    "MAX_META_BYTES",
    "Contents",
    "PrivateReader",
    "PrivateWriter",
    "ReaderSet",
    "arrays_by_name",
    "check_timeout",
    "checked_notes",
    "decode_meta",
    "encode_meta",
    "encoded_meta_of",
    "fail",
    "has_default_timestamp",
    "layout_of_frame",
    "lease_of",
    "loan_like",
    "notes_of",
    "outline_of",
    "published_ns_of",
    "raw_arrays",
    "reset_timestamp",
    "scalars_by_name",
    "set_outage",
    "set_timestamp",
    "skip",
    "template_of_frame",
]

_BYTE = np.dtype(np.uint8)
_MAX_SKIPPED = 1 << 62

layout_of_frame: Callable[[Contents], Layout] = operator.attrgetter("_layout")
lease_of: Callable[[Contents], _native.Lease] = Contents._held
notes_of: Callable[[Frame], bytes | None] = operator.attrgetter("_encoded_meta")
template_of_frame: Callable[[Frame], Any] = Frame._template
published_ns_of: Callable[[Frame], int] = operator.attrgetter("_published_ns")
# Whether its timestamp is a time on this machine's monotonic clock, and not one that a user chose.
has_default_timestamp: Callable[[Frame], bool] = operator.attrgetter("_is_monotonic")


def encoded_meta_of(frame: Frame) -> bytes | None:
    return split_notes(frame._layout, frame._encoded_meta)[1]


def outline_of(frame: Frame) -> bytes | None:
    """None unless its value is nested. Raises ProtocolError."""
    frame._template()
    return split_notes(frame._layout, frame._encoded_meta)[0]


def checked_notes(
    layout: Layout, outline: bytes | None, encoded_meta: bytes | None
) -> msgspec.Raw | None:
    """The `meta` for a draft from `loan_like`. Raises ProtocolError or LimitExceeded."""
    if encoded_meta is not None:
        decode_meta(encoded_meta)
    notes = join_notes(outline, encoded_meta)
    template_of(layout, notes)
    return None if notes is None else msgspec.Raw(notes)


def arrays_by_name(frame: Frame) -> dict[str, Any]:
    """Those of a nested value go by their paths, and a frame's only array by the empty name."""
    return {spec.name or "": frame._array_at(i) for i, spec in enumerate(frame._layout.specs)}


def scalars_by_name(frame: Frame) -> dict[str, Any]:
    return dict(scalars_in(frame._template()))


def set_timestamp(draft: Draft, timestamp_ns: int, *, is_default: bool) -> None:
    draft.timestamp_ns, draft._is_monotonic = timestamp_ns, is_default


def reset_timestamp(frame: Frame) -> None:
    """To the time of publishing."""
    frame._timestamp_ns = frame._published_ns


def raw_arrays(contents: Contents) -> list[memoryview]:
    """One view for each array that is not empty. The padding between them is left out."""
    lease, layout, writable = contents._held(), contents._layout, contents._writable
    return [
        _native.numpy_view(lease, lease.address + offset, _BYTE, (size,), (), writable).data
        for spec, offset in zip(layout.specs, layout.offsets, strict=True)
        if (size := spec.nbytes)
    ]


def loan_like(layout: Layout, writer: Writer) -> Draft:
    """The caller may keep `raw_arrays` of it, but must not write to them after publishing."""
    return writer.loan(layout, protect=False)


def skip(writer: Writer, count: int) -> None:
    """Leave a gap in the seqs, which readers count as dropped."""
    writer._skipped = min(writer._skipped + count, _MAX_SKIPPED)


def set_outage(writer: Writer, cause: str | None) -> None:
    """Say in its statistics why its source is down, or with None that it is up again."""
    writer._core.set_outage(printable(cause or ""))


def fail(writer: Writer, cause: str | None) -> None:
    """Close it. With a cause, readers get PeerDied."""
    writer._close(cause)


def _weakly(method: Callable[[], None] | None) -> Callable[[], None]:
    """The collector cannot see what the core refers to, and so could never free the owner."""
    if method is None:
        return lambda: None
    reference = weakref.WeakMethod(method)

    def call() -> None:
        if (alive := reference()) is not None:
            alive()

    return call


@_native.specialize
class PrivateWriter(Writer):
    """A lane to one peer, over a connected socket, which it takes over.

    `on_change`, a bound method, is called on another thread when the peer joins or the lane ends.
    `gives_frames_away` is for a `writable` reader, which edits frames in place and may keep them.
    """

    def __init__(
        self,
        owner: Address,
        channel: Channel,
        on_change: Callable[[], None] | None = None,
        *,
        gives_frames_away: bool = False,
    ) -> None:
        endings.watch()
        arguments = owner, channel, gives_frames_away, _weakly(on_change)
        self._adopt(owner, _native.WriterCore.open_private(*arguments))

    @property
    def is_closed(self) -> bool:
        return self._core.is_closed

    def close_at_once(self, failure: str | None = None) -> None:
        """Without waiting for the GPU."""
        self._core.close(failure)


@_native.specialize
class PrivateReader(Reader):
    """The other end of a PrivateWriter."""

    def __init__(
        self,
        owner: Address,
        channel: Channel,
        on_change: Callable[[], None] | None = None,
        *,
        depth: int,
        max_held: int,
        spin_us: float | None = None,
        writable: bool = False,
    ) -> None:
        options = reader_options(
            "private", depth=depth, max_held=max_held, spin_us=spin_us, writable=writable
        )
        core = _native.ReaderCore.open_private(owner, channel, options, _weakly(on_change))
        self._bind(core, Frame, None, None)
        self._address = owner
        self.is_ready = core.is_ready  # Whether read() would return or raise without waiting.
        self.wake = core.wake  # Ends a `sleep`.

    @property
    def held(self) -> int:
        return self._core.held

    def ending(self) -> Error | None:
        return self._core.ending()

    def sleep(self, seconds: float, has_work: Callable[[], object]) -> None:
        """Until there is news. `has_work` is asked once none can be missed."""
        with armed(self._core) as fd:
            if fd >= 0 and not has_work():
                poll = select.poll()
                poll.register(fd, select.POLLIN)
                poll.poll(seconds * 1000)
