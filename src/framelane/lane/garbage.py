"""Frees the frames and drafts that nothing uses, so that they count toward no limit."""

import gc
import sys
import time

_PATIENCE_S = 1.0


def collect(generation: int) -> None:
    """gc.collect() returns at once while another thread collects. Without a GIL that is common."""
    before, deadline = _collections(), time.monotonic() + _PATIENCE_S
    gc.collect(generation)
    while "t" in sys.abiflags and _collections() == before and time.monotonic() < deadline:
        time.sleep(0.001)
        gc.collect(generation)


def free_dropped() -> None:
    """Without a GIL, what others have dropped is freed when its maker next runs any Python code."""


def _collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())
