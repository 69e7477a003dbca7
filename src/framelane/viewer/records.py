"""What the page and the server tell each other. `static/viewer.js` is the other side."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from framelane.monitor.records import Lane

_Side = Annotated[int, Meta(ge=1, le=1 << 14)]
Size = tuple[_Side, _Side]
Wishes = dict[str, Size]
"""The page's request: the width and height, in pixels, of each lane's tile that is in sight."""

FULL_DETAIL = (8192, 8192)
"""The wish of a tile that fills the window."""

State = Literal["waiting", "live", "idle", "blocked", "down", "paused", "closed", "died", "failed"]


class LaneStatus(Struct, frozen=True):
    name: str
    state: State
    problem: str
    rate: float | None
    stats: Lane | None  # As `ls` has them. None when the writer cannot be asked.


class Stall(Struct, frozen=True):
    lane: str
    text: str
    is_cause: bool  # Or else it is only passed on from another lane.


class Box(Struct, frozen=True):
    """Its corners are shares of the picture's width and height."""

    x1: float
    y1: float
    x2: float
    y2: float
    label: str
    score: float | None


class ArrayNote(Struct):
    name: str
    shape: tuple[int, ...]
    dtype: str
    reading: str = ""
    size: tuple[int, int] | None = None  # Of its picture, if an image is sent for it.
    boxes: list[Box] = []
    bad_boxes: int = 0
    values: list[str] = []  # Of a small one.


class Plot(Struct, frozen=True):
    """One moment of a plot. The page keeps the earlier ones."""

    name: str
    values: list[float]  # What is not finite goes as null.
    texts: list[str]
    count: int


class FrameNote(Struct, frozen=True):
    """The counts include what was left out."""

    lane: str
    seq: int
    arrays: list[ArrayNote]
    array_count: int
    meta: list[tuple[str, str]]
    meta_count: int
    plots: list[Plot]


class Update(Struct, frozen=True):
    """The answer to a request. Its images go before it, one message each, in the arrays' order."""

    lanes: list[LaneStatus] | None  # All of them, or None for no news.
    stalls: list[Stall]  # News only with `lanes`.
    frames: list[FrameNote]
    viewer_pid: int
