"""All the lanes on one page."""

import os
import time

import numpy as np
from numpy.typing import NDArray

from framelane.viewer.contents import encode
from framelane.viewer.polling import Report
from framelane.viewer.records import FULL_DETAIL, Update, Wishes
from framelane.viewer.tile import Tile

_LINGER_S = 6.0  # How long a lane stays on the page after its writer has gone.
_LOSSLESS_PIXELS = 128 * 128  # Pictures this small are shown enlarged, where JPEG's flaws show.


class Board:
    """Shows the lanes of `names`, and others while they are reported. For one thread at a time."""

    def __init__(self, names: list[str]) -> None:
        self._names = set(names)
        self._tiles = {name: Tile(name, was_named=True) for name in names}
        self._listed_at: dict[str, float] = {}

    def update(self, wishes: Wishes, report: Report | None) -> tuple[Update, list[bytes]] | None:
        """The news and their images, or None if there are none."""
        frames = []
        images: list[bytes] = []
        for name, tile in self._tiles.items():
            is_due = report is not None or name in wishes
            if is_due and (sketch := tile.look(wishes.get(name))):
                frames.append(sketch.note)
                is_sharp = wishes[name] == FULL_DETAIL
                images += (_compress(pixels, is_sharp) for pixels in sketch.pictures)
        if report is None:
            return (Update(None, [], frames, os.getpid()), images) if frames else None
        self._follow(report)
        for tile in self._tiles.values():
            tile.hear(report)
        statuses = [tile.status() for tile in self._tiles.values()]
        return Update(statuses, report.stalls, frames, os.getpid()), images

    def close(self) -> None:
        while self._tiles:
            self._tiles.popitem()[1].close()

    def _follow(self, report: Report) -> None:
        now = time.monotonic()
        for name in report.lanes.keys() - self._names:
            self._listed_at[name] = now
            if name not in self._tiles:
                self._tiles[name] = Tile(name, was_named=False)
        for name, listed_at in list(self._listed_at.items()):
            if now - listed_at > _LINGER_S:
                self._tiles.pop(name).close()
                del self._listed_at[name]


def _compress(pixels: NDArray[np.uint8], is_sharp: bool) -> bytes:
    height, width, _ = pixels.shape
    is_tiny = height * width <= _LOSSLESS_PIXELS
    return encode(pixels, "png" if is_tiny else "mjpeg", is_sharp=is_sharp)
