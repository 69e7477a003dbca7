"""What a frame costs through fl.wait, at few lanes and at many: python -m benchmarks.waiting"""

import itertools
import resource
import time
from functools import partial

import numpy as np

import framelane as fl
from benchmarks.harness import Case, Contender, describe_machine, main

MESSAGE = np.zeros(64, np.uint8)


class ManyLanes(Contender):
    """Side 1 writes to the lanes in turn. A time is side 0's CPU time for waiting and reading."""

    def __init__(self, lanes: int, *, gap_s: float = 0) -> None:
        self.names = [f"lane {index}" for index in range(lanes)]
        self.gap_s = gap_s

    def open(self, side: int) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        if side:
            self.writers = [fl.Writer(name) for name in self.names]
        else:
            self.readers = [fl.Reader(name) for name in self.names]

    def lead(self, seconds: float) -> list[float]:
        times: list[float] = []
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            frames, start = 0, time.thread_time_ns()
            while frames < 64:
                frames += self.read_some()
            times.append((time.thread_time_ns() - start) / frames)
        for reader in self.readers:
            reader.close()
        return times

    def read_some(self) -> int:
        ready = fl.wait(self.readers)
        for reader in ready:
            reader.read()
        return len(ready)

    def follow(self) -> None:
        while self.writers[0].stats().readers:
            for writer in itertools.islice(itertools.cycle(self.writers), 512):
                writer.write(MESSAGE)
                if self.gap_s:
                    time.sleep(self.gap_s)


class OneAtATime(ManyLanes):
    """Each wait finds `ready` lanes with a frame, and only the first of them is read."""

    def __init__(self, lanes: int, ready: int) -> None:
        super().__init__(lanes)
        self.ready = ready

    def open(self, side: int) -> None:
        if side == 0:
            super().open(1)
            super().open(0)
            for writer in self.writers[: self.ready]:
                writer.write(MESSAGE)
            self.writer_of = dict(zip(self.readers, self.writers, strict=True))

    def read_some(self) -> int:
        reader = fl.wait(self.readers)[0]
        reader.read()
        self.writer_of[reader].write(MESSAGE)
        return 1

    def follow(self) -> None:
        """It has no part."""


CASES = [
    Case(
        "CPU for a frame through fl.wait",
        {
            "2 busy lanes": partial(ManyLanes, 2),
            "128 busy lanes": partial(ManyLanes, 128),
            "1 of 2 ready, with the write": partial(OneAtATime, 2, 1),
            "1 of 128 ready, with the write": partial(OneAtATime, 128, 1),
            "the first of 128 ready, with the write": partial(OneAtATime, 128, 128),
        },
    ),
    Case(
        "CPU for a frame through fl.wait, with a sleep before each",
        {f"{lanes} lanes": partial(ManyLanes, lanes, gap_s=2e-4) for lanes in (2, 128)},
    ),
]

if __name__ == "__main__":
    main(CASES, describe_machine(["numpy"]), rounds=5)
