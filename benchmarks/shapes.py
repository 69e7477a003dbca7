"""Shares and collectors beside plain lanes and multiprocessing: python -m benchmarks.shapes"""

import time
from functools import partial

import numpy as np
from numpy.typing import NDArray

import framelane as fl
from benchmarks.harness import (
    ALWAYS,
    FORK,
    Case,
    Contender,
    describe_machine,
    die_with_parent,
    main,
)
from benchmarks.host_contenders import HostContender, Lane

FRAME_BYTES = 1920 * 1080 * 3
WORKERS = 4
IN_FLIGHT = 2 * WORKERS


class Share(Lane):
    def __init__(self) -> None:
        super().__init__(FRAME_BYTES, "hand-off", spin_us=ALWAYS, share="work")

    def receive(self) -> int:
        frame = self.reader.read()
        value: int = frame.array[0]
        frame.done()
        return value


class Collector(Lane):
    def __init__(self) -> None:
        super().__init__(FRAME_BYTES, "hand-off")

    def open(self, side: int) -> None:
        HostContender.open(self, side)
        self.reader = fl.Reader(f"to {side}", collect=True, spin_us=ALWAYS)
        self.writer = fl.Writer(f"to {1 - side}", connect=True)
        self.writer.wait_for_readers()


class Pool(Contender):
    """Side 0 keeps frames in flight through side 1's workers, which send each back whole.

    A time is the mean gap between results, so its inverse is the frames that the pool moves.
    """

    def __init__(self) -> None:
        self.started = FORK.Barrier(WORKERS + 1)

    def open(self, side: int) -> None:
        self.workers = [FORK.Process(target=self._run_worker) for _ in range(WORKERS * side)]
        for worker in self.workers:
            worker.start()
        if side == 0:
            self.source: NDArray[np.uint8] = np.random.default_rng(0).integers(
                0, 256, (1080, 1920, 3), np.uint8
            )
            self.open_ends()
            self.started.wait(120)

    def _run_worker(self) -> None:
        die_with_parent()  # The harness kills side 1 when something fails.
        self.work()

    def lead(self, seconds: float) -> list[float]:
        def time_a_batch() -> float:
            start = time.perf_counter_ns()
            for _ in range(IN_FLIGHT):
                self.take_result()
                self.submit()
            return (time.perf_counter_ns() - start) / IN_FLIGHT

        for _ in range(IN_FLIGHT):
            self.submit()
        for _ in range(4):  # Pools allocate at first.
            time_a_batch()
        times, end = [time_a_batch()], time.monotonic() + seconds
        while time.monotonic() < end:
            times.append(time_a_batch())
        for _ in range(IN_FLIGHT):
            self.take_result()
        return times

    def take_result(self) -> None:
        assert self.result()[-1, -1, -1] == self.source[-1, -1, -1]

    def follow(self) -> None:
        """Its workers do it all."""

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
            worker.join()

    def open_ends(self) -> None:
        """Runs on side 0."""

    def work(self) -> None:
        raise NotImplementedError

    def submit(self) -> None:
        raise NotImplementedError

    def result(self) -> NDArray[np.uint8]:
        raise NotImplementedError


class LanePool(Pool):
    def open_ends(self) -> None:
        self.jobs, self.results = fl.Writer("jobs"), fl.Reader("results", collect=True)

    def work(self) -> None:
        jobs, results = fl.Reader("jobs", share="pool"), fl.Writer("results", connect=True)
        self.started.wait(120)
        for frame in jobs:
            results.write(frame.array)

    def submit(self) -> None:
        self.jobs.write(self.source)

    def result(self) -> NDArray[np.uint8]:
        array: NDArray[np.uint8] = self.results.read().array
        return array


class QueuePool(Pool):
    def __init__(self) -> None:
        super().__init__()
        self.jobs, self.results = FORK.Queue(), FORK.Queue()

    def work(self) -> None:
        self.started.wait(120)
        while True:
            self.results.put(self.jobs.get())

    def submit(self) -> None:
        self.jobs.put(self.source)

    def result(self) -> NDArray[np.uint8]:
        array: NDArray[np.uint8] = self.results.get()
        return array


CASES = [
    Case(
        "Hand-off by shape, polling, 1080p",
        {
            "a plain lane": partial(Lane, FRAME_BYTES, "hand-off", spin_us=ALWAYS),
            "a share, with done()": Share,
            "a collector": Collector,
        },
    ),
    Case(
        f"A pool of {WORKERS} workers, each 1080p frame there and back",
        {"a share and a collector, with write()": LanePool, "multiprocessing.Queue": QueuePool},
    ),
]

if __name__ == "__main__":
    main(CASES, describe_machine(["numpy"]), rounds=5)
