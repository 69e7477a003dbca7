"""write() of a 4K array beside the best bare copy, on x86-64: python -m benchmarks.copying"""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import framelane as fl
from benchmarks.harness import describe_machine

SIZE = 3840 * 2160 * 4
ROUNDS, COPIES = 20, 8


def build_floor(folder: str) -> Callable[..., int]:
    source, library = Path(__file__).with_name("copy_floor.cpp"), f"{folder}/floor.so"
    flags = ["-std=c++17", "-O2", "-mavx2", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    copy = ctypes.CDLL(library).timed_copy
    copy.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_bool
    copy.restype = ctypes.c_long
    return copy


def main(folder: str) -> None:
    source = np.random.default_rng(0).integers(0, 256, SIZE, "uint8")
    timed_copy = build_floor(folder)
    # Two, as a lane has. NumPy asks for huge pages, which shared memory seldom gets.
    buffers = [np.ones(SIZE + 4096, "uint8") for _ in range(2)]
    targets = [-(-buffer.ctypes.data // 4096) * 4096 for buffer in buffers]

    def bare(threads: int, streaming: bool) -> int:
        targets.reverse()
        return timed_copy(targets[0], source.ctypes.data, SIZE, threads, streaming)

    with fl.Writer(f"{folder}/lane") as writer, fl.Reader(f"{folder}/lane") as reader:

        def write() -> int:
            start = time.perf_counter_ns()
            writer.write(source)
            took = time.perf_counter_ns() - start
            assert reader.read().array[-1] == source[-1]
            return took

        contenders = {"framelane": write}
        for threads in (n for n in (1, 2, 4, 8, 16) if n <= len(os.sched_getaffinity(0))):
            contenders[f"memcpy on {threads}"] = partial(bare, threads, False)
            contenders[f"streaming stores on {threads}"] = partial(bare, threads, True)
        times: dict[str, list[int]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, copy in contenders.items():
                times[name] += [copy() for _ in range(COPIES)]

    print(f"{describe_machine(['numpy'])}\n\n| Copy, and threads | p50 us | framelane / this |")
    print("|---|--:|--:|")
    for name, samples in times.items():
        median = np.median(samples)
        print(f"| {name} | {median / 1e3:,.0f} | {np.median(times['framelane']) / median:.2f} |")


def while_busy(folder: str) -> None:
    """Other programs keep every core but one busy."""
    source = np.random.default_rng(0).integers(0, 256, SIZE, "uint8")
    targets, others = [source.copy() for _ in range(2)], len(os.sched_getaffinity(0)) - 1

    def copy() -> None:
        targets.reverse()
        np.copyto(targets[0], source)

    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(fl.Writer(f"{folder}/busy"))
        for _ in range(others):
            program = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(program.kill)
        contenders = {"framelane": partial(writer.write, source), "np.copyto": copy}
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            for name, run in contenders.items():
                times[name] += timeit.repeat(run, number=1, repeat=2 * COPIES)
    print(f"\n| With {others} cores busy | p50 us | p95 us |\n|---|--:|--:|")
    for name, samples in times.items():
        print("| {} | {:,.0f} | {:,.0f} |".format(name, *np.percentile(samples, [50, 95]) * 1e6))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
        while_busy(scratch)
