"""Playing frames at their presentation times, and thinning them."""

import math
import time
from collections.abc import Callable

# Lateness up to this is jitter, and is made up for. More is a stall, and is not.
_LONGEST_CATCH_UP_S = 0.1
_STAMP_JITTER_S = 0.01


class Pacer:
    """Keeps a source's own pace, times `speed`. With `math.inf` it never waits."""

    def __init__(self, speed: float = 1.0, sleep: Callable[[float], object] | None = None) -> None:
        self._speed, self._sleep = speed, sleep or time.sleep
        self._origin: float | None = None

    def restart(self) -> None:
        """The next `wait_until` sets the clock."""
        self._origin = None

    def wait_until(self, seconds: float) -> None:
        """Sleep until the presentation time `seconds`. The first call sets the clock.

        A stall sets it again, so that the frames after it keep their gaps and come in no burst.
        """
        now, offset = time.monotonic(), seconds / self._speed
        if self._origin is None or now - (self._origin + offset) > _LONGEST_CATCH_UP_S:
            self._origin = now - offset
        elif (remaining := self._origin + offset - now) > 0:
            self._sleep(remaining)


class Thinner:
    """Keeps `rate` frames for each second of their presentation times, evenly spread."""

    def __init__(self, rate: float) -> None:
        self._gap_s, self._due = 1 / rate, -math.inf
        # Or a source at just this rate would lose frames to its rounded times.
        self._slack_s = min(self._gap_s / 4, _STAMP_JITTER_S)

    def keeps(self, seconds: float) -> bool:
        if seconds < self._due - self._slack_s:
            return False
        is_after_a_pause = seconds >= self._due + self._gap_s - self._slack_s
        self._due = (seconds if is_after_a_pause else self._due) + self._gap_s
        return True
