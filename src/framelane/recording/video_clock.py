"""The times of a lane's frames in a video file."""

from fractions import Fraction
from typing import Any

TICKS_PER_S = 90_000
TIME_BASE = Fraction(1, TICKS_PER_S)
USUAL_RATE = 30
_LONGEST_GAP_S = 3600  # In MP4, a frame's duration has 31 bits of ticks.


class VideoClock:
    """It starts at 0 and always rises."""

    def __init__(self) -> None:
        self._previous: tuple[int, float | None] | None = None  # A frame's time_ns and pts.
        self._seconds, self._gap_s = 0.0, 1 / USUAL_RATE

    def advance(self, time_ns: int, meta: Any) -> tuple[int, int]:
        """The next frame's time, and its gap from the last, in ticks.

        It goes by `meta["pts"]` while that rises, and otherwise by the times of publishing.
        """
        pts = meta.get("pts") if isinstance(meta, dict) else None
        pts = pts if isinstance(pts, int | float) else None
        if self._previous is not None:
            previous_ns, previous_pts = self._previous
            gap_s = (time_ns - previous_ns) / 1e9
            if pts is not None and previous_pts is not None and pts > previous_pts:
                gap_s = pts - previous_pts
            self._gap_s = min(max(gap_s, 2 / TICKS_PER_S), _LONGEST_GAP_S)
            self._seconds += self._gap_s
        self._previous = time_ns, pts
        return round(self._seconds * TICKS_PER_S), round(self._gap_s * TICKS_PER_S)
