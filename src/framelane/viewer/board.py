"""All the lanes on one page."""

import os
import time

import numpy as np
from numpy.typing import NDArray

from framelane.viewer.contents import encode
from framelane.viewer.polling import Reports
from framelane.viewer.records import Update, Wishes
from framelane.viewer.tile import Tile

_LINGER_S = 6.0  # How long a lane stays on the page after its writer has gone.
_LOSSLESS_PIXELS = 128 * 128  # Pictures this small are shown enlarged, where JPEG's flaws show.


class Board:
    """Shows the lane at `address`, or every lane of the lane folder. For one thread at a time."""

    def __init__(self, address: str | None) -> None:
        self._shows_all = address is None
        self._tiles = {} if address is None else {address: Tile(address, was_named=True)}
        self._listed_at: dict[str, float] = {}

    def update(self, wishes: Wishes, reports: Reports | None) -> tuple[Update, list[bytes]] | None:
        """The news and their images, or None if there are none."""
        frames = []
        images: list[bytes] = []
        for name, tile in self._tiles.items():
            is_due = reports is not None or name in wishes
            if is_due and (sketch := tile.look(wishes.get(name))):
                frames.append(sketch.note)
                images += map(_compress, sketch.pictures)
        if reports is None:
            return (Update(None, frames, os.getpid()), images) if frames else None
        if self._shows_all:
            self._follow(reports)
        for name, tile in self._tiles.items():
            tile.hear(reports.get(name))
        statuses = [tile.status() for tile in self._tiles.values()]
        return Update(statuses, frames, os.getpid()), images

    def close(self) -> None:
        while self._tiles:
            self._tiles.popitem()[1].close()

    def _follow(self, reports: Reports) -> None:
        now = time.monotonic()
        for name in reports:
            self._listed_at[name] = now
            if name not in self._tiles:
                self._tiles[name] = Tile(name, was_named=False)
        for name, listed_at in list(self._listed_at.items()):
            if now - listed_at > _LINGER_S:
                self._tiles.pop(name).close()
                del self._listed_at[name]


def _compress(pixels: NDArray[np.uint8]) -> bytes:
    height, width, _ = pixels.shape
    return encode(pixels, "png" if height * width <= _LOSSLESS_PIXELS else "mjpeg")
