"""Times contenders between two processes, in turns, and prints them side by side."""

import argparse
import ctypes
import importlib.metadata
import multiprocessing
import os
import platform
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np

STOP = 0
WARM_UP = 8
ALWAYS = 1e9  # Microseconds of polling.
# Contenders are made in a parent that has neither threads nor CUDA, and inherited by both sides.
FORK = multiprocessing.get_context("fork")


class Contender:
    """One way to send a frame that carries a number, and to get that number out at the far end."""

    def open(self, side: int) -> None:
        """Runs in each of the two processes, which are sides 0 and 1."""

    def send(self, value: int) -> None:
        raise TypeError(f"{type(self).__name__} times itself")

    def receive(self) -> int:
        raise TypeError(f"{type(self).__name__} times itself")

    def close(self) -> None:
        """Runs once both sides have finished."""

    def lead(self, seconds: float) -> list[float]:
        """One-way times in nanoseconds: by default, half of each round trip."""
        send, receive, clock = self.send, self.receive, time.perf_counter_ns
        for value in range(1, WARM_UP):
            send(value)
            receive()
        times: list[float] = []
        value, end = WARM_UP, clock() + seconds * 1e9
        while (start := clock()) < end or len(times) < 10:
            send(value)
            echoed = receive()
            times.append((clock() - start) / 2)
            assert echoed == value, f"sent {value} and got {echoed}"
            value += 1
        send(STOP)
        return times

    def follow(self) -> None:
        send, receive = self.send, self.receive
        while (value := receive()) != STOP:
            send(value)


@dataclass
class Case:
    """Every contender is compared with the first."""

    title: str
    contenders: dict[str, Callable[[], Contender]]


def _run_side(
    contender: Contender, side: int, seconds: float, meeting: Barrier, results: Connection
) -> None:
    contender.open(side)
    meeting.wait(120)
    times = contender.follow() if side else contender.lead(seconds)
    meeting.wait(120)
    contender.close()
    if side == 0:
        results.send(times)


def measure(make: Callable[[], Contender], seconds: float) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FRAMELANE_DIR"] = folder
        contender, meeting = make(), FORK.Barrier(2)
        receiving, sending = FORK.Pipe(duplex=False)
        sides = [
            FORK.Process(target=_run_side, args=(contender, side, seconds, meeting, sending))
            for side in (0, 1)
        ]
        for process in sides:
            process.start()
        try:
            while not receiving.poll(0.2):
                if any(process.exitcode for process in sides):
                    raise RuntimeError(f"{type(contender).__name__} failed")
            times: list[float] = receiving.recv()
            for process in sides:
                process.join(10)
            return times
        finally:
            for process in sides:
                process.kill()


def die_with_parent() -> None:
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, ctypes.c_ulong(signal.SIGKILL))


def describe_machine(packages: Sequence[str]) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    cpu = f"{models[0] if models else platform.machine()}, {len(os.sched_getaffinity(0))} cores"
    return f"{cpu}; Python {platform.python_version()}, {', '.join(versions)}"


def main(cases: Sequence[Case], machine: str, *, rounds: int) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", default="", help="run the cases whose title contains this")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each turn")
    parser.add_argument("--rounds", type=int, default=rounds, help="turns for each contender")
    options = parser.parse_args()

    print(f"{machine}\n\n| Case | Contender | p50 us | p99 us | Samples | p50 / first |")
    print("|---|---|--:|--:|--:|--:|")
    for case in (case for case in cases if options.only in case.title):
        times: dict[str, list[float]] = {name: [] for name in case.contenders}
        # Taking turns spreads the machine's drift over all of them.
        for _ in range(options.rounds):
            for name, make in case.contenders.items():
                times[name] += measure(make, options.seconds)
        first = np.median(next(iter(times.values())))
        for row, (name, samples) in enumerate(times.items()):
            p50, p99 = np.percentile(samples, [50, 99])
            print(
                f"| {'' if row else case.title} | {name} | {p50 / 1e3:,.2f} | {p99 / 1e3:,.2f} "
                f"| {len(samples):,} | {p50 / first:.2f} |",
                flush=True,
            )
