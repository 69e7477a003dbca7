"""Frames and drafts that only garbage holds must not count toward a limit."""

import gc
from collections.abc import Callable


def collect_until(has_room: Callable[[], bool]) -> bool:
    """Whether there is room in the end. The young generations come first, since they cost least."""
    for generation in range(3):
        if has_room():
            return True
        gc.collect(generation)
    return has_room()
