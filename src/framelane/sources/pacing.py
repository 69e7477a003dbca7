"""Playing frames at their presentation times."""

import time

# Lateness up to this is jitter, and is made up for. More is a stall, and is not.
_LONGEST_CATCH_UP_S = 0.1


class Pacer:
    """Keeps a source's own pace, times `speed`. With `math.inf` it never waits."""

    def __init__(self, speed: float = 1.0) -> None:
        self._speed = speed
        self._origin: float | None = None

    def wait_until(self, seconds: float) -> None:
        """Sleep until the presentation time `seconds`. The first call sets the clock.

        A stall sets it again, so that the frames after it keep their gaps and come in no burst.
        """
        now, offset = time.monotonic(), seconds / self._speed
        if self._origin is None or now - (self._origin + offset) > _LONGEST_CATCH_UP_S:
            self._origin = now - offset
        elif (remaining := self._origin + offset - now) > 0:
            time.sleep(remaining)
