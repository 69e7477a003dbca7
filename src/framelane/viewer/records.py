"""What the page and the server tell each other. `static/viewer.js` is the other side."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from framelane.lane.stats import ReaderStats

_Side = Annotated[int, Meta(ge=1, le=1 << 14)]
Size = tuple[_Side, _Side]
Wishes = dict[str, Size]
"""The page's request: the width and height, in pixels, of each lane's tile that is in sight."""

State = Literal["waiting", "live", "idle", "paused", "closed", "died", "failed"]


class LaneStatus(Struct, frozen=True):
    name: str
    state: State
    problem: str
    rate: float | None
    device: str | None
    readers: tuple[ReaderStats, ...] | None  # None when the writer cannot be asked.


class ArrayNote(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    dtype: str
    reading: str
    has_image: bool


class FrameNote(Struct, frozen=True):
    lane: str
    seq: int
    arrays: list[ArrayNote]
    meta: list[tuple[str, str]]


class Update(Struct, frozen=True):
    """The answer to a request. Its images go before it, one message each, in the arrays' order."""

    lanes: list[LaneStatus] | None  # All of them, or None for no news.
    frames: list[FrameNote]
    viewer_pid: int
