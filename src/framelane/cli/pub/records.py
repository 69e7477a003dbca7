"""What the user asked of `framelane pub`, and what a source gives it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import framelane as fl
from framelane.lane.address import REGION_SCHEMES
from framelane.memory.cuda.driver import Gpu
from framelane.memory.device import resolve_device
from framelane.sources.pixel_formats import Form

DEFAULT_RATE = 30


class Job(NamedTuple):
    """One source and its lane."""

    lane: str
    source: str
    form: Form
    device: str
    fps: float | None
    loop: bool
    ca_file: Path | None
    reconnect: bool
    max_fps: float | None
    stride: int | None
    options: dict[str, str]
    frames: int | None
    readers: int

    @property
    def gpu(self) -> Gpu | None:
        return resolve_device(self.device)

    @property
    def is_fmvk(self) -> bool:
        return self.lane.startswith("fmvk:")

    @property
    def is_in_a_vm(self) -> bool:
        return self.lane.startswith(REGION_SCHEMES)


class Cue(NamedTuple):
    content: Any
    """A `Decoded` frame, or else a filled draft or an array to copy."""
    seconds: float
    is_live: bool = False
    """Whether it is due at once, because something else sets the pace."""
    meta: dict[str, Any] | None = None
    """That of a draft or an array, but for its time."""


Source = Callable[[fl.Writer], Iterator[Cue]]
