"""The writers and readers of the chaos run. They run until they are killed."""

import collections
import math
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import NDArray

import framelane as fl
from benchmarks.chaos_checks import FRAMES, Checker, Counters, Label, checksum
from framelane.sources.julia import render_julia

WITNESS = "witness"
_LONGEST_SIDES = (16, 64, 256, 512)
_LARGEST_SHAPE = (512, 512, 3)
_LARGEST_FRAME = math.prod(_LARGEST_SHAPE)
_CALM_SHAPE = (16, 16, 4)
_LONGEST_HOLD_S = 0.03
_NOISE = np.random.default_rng(0).integers(0, 256, 2 * _LARGEST_FRAME, np.uint8)

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Role:
    lane: str
    kind: Literal["writer", "fifo", "latest", "member", "sender", "collector"]
    language: Literal["Python", "C", "either"] = "Python"  # "either" is drawn for each process.
    survivor: bool = False  # Paused like the others, but never killed.
    capped: bool = False

    def __str__(self) -> str:
        what = f"{self.kind} reader" if self.kind in ("fifo", "latest") else self.kind
        return f'{"surviving " * self.survivor}{what} of "{self.lane}"'


@dataclass(frozen=True)
class Part:
    """What one process needs to play a role."""

    role: Role
    life: int  # How many have played it before.
    device: str
    rng: random.Random
    score: Counters
    published: Counters
    calm: Counters  # While set, frames are small and alike, so that pools shrink.


def c_arguments(part: Part) -> list[str]:
    """For chaos_actor.c."""
    role, seed = part.role, part.rng.getrandbits(31)
    files = [counters.filename for counters in (part.score, part.published, part.calm)]
    words = role.lane, role.kind, int(role.survivor), part.device, part.life, seed, *files
    return list(map(str, words))


def play_in_c(part: Part, program: Path) -> NoReturn:
    os.execv(program, [program, *c_arguments(part)])


def play(part: Part) -> NoReturn:
    if part.role.kind == "writer":
        _write(part)
    _read(part, "fifo" if part.role.kind == "fifo" else "latest")


def _write(part: Part) -> NoReturn:
    max_bytes = 3 * _LARGEST_FRAME if part.role.capped else None
    writer = fl.Writer(part.role.lane, device=part.device, max_bytes=max_bytes)
    while not any(reader.name == WITNESS for reader in writer.stats().readers):
        time.sleep(0.001)
    write_frames(writer, part)


def write_frames(
    writer: fl.Writer, part: Part, before_each: Callable[[int], None] = lambda seq: None
) -> NoReturn:
    rng, on_host = part.rng, part.device == "cpu"
    gallery, shape, seq = _Gallery(rng), _any_shape(rng), 0
    while True:
        before_each(seq + 1)
        seq, calm = seq + 1, bool(part.calm[0])
        if rng.random() < 0.1:
            shape = _any_shape(rng)
        # Long meta does not fit in a frame's record, and takes a slot of its own.
        padding = bytes(rng.randrange(2000) if not calm and rng.random() < 0.1 else 0)
        image = _noise(rng, _CALM_SHAPE if calm else shape)
        label = Label(part.life, seq, checksum(image), padding)
        if calm or rng.random() < 0.5:
            writer.write(image, meta=label)
        elif on_host:
            _loan_and_fill(writer, image, label, rng)
        else:
            gallery.loan_and_render(writer, label)
        if on_host:  # A GPU may not have finished it yet, so there the readers vouch for it.
            part.published[part.life] = seq
        part.score[FRAMES] += 1
        if calm or rng.random() < 0.25:
            time.sleep(rng.uniform(0, 0.004))


def _any_shape(rng: random.Random) -> Shape:
    longest = rng.choice(_LONGEST_SIDES)
    return rng.randint(1, longest), rng.randint(1, longest), 3


def _noise(rng: random.Random, shape: Shape) -> NDArray[np.uint8]:
    start = rng.randrange(_LARGEST_FRAME)
    return _NOISE[start : start + shape[0] * shape[1] * shape[2]].reshape(shape)


def _loan_and_fill(
    writer: fl.Writer, image: NDArray[np.uint8], label: Label, rng: random.Random
) -> None:
    with writer.loan(image.shape, image.dtype) as draft:
        draft.meta, middle = label, len(image) // 2
        draft.array[:middle] = image[:middle]
        if rng.random() < 0.1:  # So that many kills find a draft half filled.
            time.sleep(0.001)
        draft.array[middle:] = image[middle:]


class _Gallery:
    """A few pictures that a kernel renders into drafts.

    Each is read back only the first time, to learn its checksum. After that its drafts are
    published while their kernels are still queued.
    """

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        shapes = 3 * [_any_shape(rng), _LARGEST_SHAPE]
        self._pictures = [(shape, rng.uniform(0, 20)) for shape in shapes]
        self._checksums: dict[tuple[Shape, float], int] = {}

    def loan_and_render(self, writer: fl.Writer, label: Label) -> None:
        shape, seconds = picture = self._rng.choice(self._pictures)
        with writer.loan(shape, "uint8") as draft:
            render_julia(draft.array, seconds)
            if picture not in self._checksums:
                self._checksums[picture] = checksum(draft.array)
            draft.meta = label._replace(checksum=self._checksums[picture])


def _read(part: Part, mode: Literal["fifo", "latest"]) -> NoReturn:
    rng, role = part.rng, part.role
    witness = role.survivor and mode == "fifo"
    checker = Checker(part.score, part.published, fifo=mode == "fifo", witness=witness)
    max_held = rng.randint(2, 6)
    held: collections.deque[tuple[float, Any, Label]] = collections.deque()

    def take(reader: fl.Reader) -> None:
        # Holds end by the clock, because a capped writer may be waiting for these slots.
        while held and (len(held) >= max_held or held[0][0] < time.monotonic()):
            checker.check_again(*held.popleft()[1:])
        try:
            frame = reader.read(_LONGEST_HOLD_S / 4 if held else None)
        except fl.Timeout:
            return
        with frame:
            label = checker.check(frame)
            if part.device != "cpu" and part.published[label.life] < frame.seq:
                part.published[label.life] = frame.seq  # Losing a race here only lowers it.
            if rng.random() < 0.2:
                held.append(
                    (time.monotonic() + rng.uniform(0, _LONGEST_HOLD_S), frame.array, label)
                )

    while True:
        with fl.Reader(
            role.lane,
            mode=mode,
            depth=rng.randint(1, 8),
            max_held=max_held,
            connect_timeout=None,
            reconnect=role.survivor or rng.random() < 0.5,
            spin_us=rng.choice([0, None]),
            name=WITNESS if witness else "bystander",
        ) as reader:
            try:
                while True:
                    take(reader)
            except fl.PeerDied:
                checker.check_end()
