"""How much the profiler slows two processes, at the default interval and when it is off.

python -m benchmarks.profiling [--device cuda] [--off]

The same processes take turns with and without a profile, so that the machine's drift cancels.
A model on a GPU also takes turns with the gpu method.
With --off, two such pairs take turns, before and after one of them has been profiled.
"""

import argparse
import contextlib
import os
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import numpy as np

import framelane as fl
from benchmarks.harness import FORK, WARM_UP, describe_machine
from benchmarks.workloads import WORKLOADS, ServedModel, Step, Workload

FIRST_TURN_S = 1.5
SHORT_TURN_S = 0.025


UNPROFILED, PROFILE, GPU_PROFILE = "nothing", "a profile", "a profile with gpu=True"
TOOLS: dict[str, Callable[[], contextlib.AbstractContextManager]] = {
    UNPROFILED: contextlib.nullcontext,
    PROFILE: lambda: fl.profile.Profile(),
    GPU_PROFILE: lambda: fl.profile.Profile(gpu=True),
}


def sampler_cpu_s() -> float:
    samplers = [thread for thread in threading.enumerate() if thread.name == "framelane-sampler"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in samplers)


def time_step(step: Step, seconds: float) -> float:
    for _ in range(WARM_UP):  # Frames have queued up between the turns.
        step()
    steps, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds:
        step()
        steps += 1
    return spent / steps


def supply(workload: Workload, orders: Connection) -> None:
    threading.Thread(target=workload.supply, daemon=True).start()
    while True:
        tool, is_checked = orders.recv()
        with TOOLS[tool]() as profile:
            before_s = sampler_cpu_s()
            orders.send(None)
            orders.recv()
            used_s = sampler_cpu_s() - before_s
        if is_checked:
            workload.check(profile.summary())
        orders.send(used_s)


def count(workload: Workload, orders: Connection) -> None:
    step = workload.connect()
    while True:
        tool, seconds = orders.recv()
        with TOOLS[tool]():
            before_s = sampler_cpu_s()
            outcome = time_step(step, seconds), sampler_cpu_s() - before_s
        orders.send(outcome)


class Pair:
    def __init__(self, supplier: Connection, counter: Connection) -> None:
        self._supplier, self._counter = supplier, counter

    def time(self, seconds: float) -> float:
        self._counter.send((UNPROFILED, seconds))
        return self._counter.recv()[0]

    def time_under(
        self, tool: str, seconds: float, *, is_checked: bool = False
    ) -> tuple[float, float]:
        """Also gives the share of a CPU that the busier of the two sampler threads took."""
        self._supplier.send((tool, is_checked))
        self._supplier.recv()
        self._counter.send((tool, seconds))
        step_s, used_s = self._counter.recv()
        self._supplier.send(None)
        return step_s, max(used_s, self._supplier.recv()) / seconds


@contextlib.contextmanager
def running(
    role: Callable[[Workload, Connection], None], workload: Workload
) -> Iterator[Connection]:
    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=role, args=(workload, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def warm_pair(workload: Workload) -> Iterator[Pair]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FRAMELANE_DIR"] = folder
        with running(supply, workload) as supplier, running(count, workload) as counter:
            pair = Pair(supplier, counter)
            pair.time(FIRST_TURN_S)
            yield pair


def row(tool: str, unprofiled_s: np.ndarray, ratios: np.ndarray) -> str:
    resampled = np.random.default_rng(0).choice(ratios, (2000, len(ratios)))
    low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5]) - 1
    overhead = f"{np.median(ratios) - 1:+.1%} | {low:+.1%} to {high:+.1%}"
    return f"{tool} | {np.median(unprofiled_s) * 1e6:,.1f} | {overhead}"


def fullest_profile(workload: Workload) -> str:
    return (
        GPU_PROFILE if isinstance(workload, ServedModel) and workload.device == "cuda" else PROFILE
    )


def measure_on(workload: Workload, seconds: float, rounds: int) -> Iterator[str]:
    on_gpu = fullest_profile(workload) == GPU_PROFILE
    tools, order = list(TOOLS) if on_gpu else [UNPROFILED, PROFILE], random.Random(0)
    turns: dict[str, list[tuple[float, float]]] = {tool: [] for tool in tools}
    with warm_pair(workload) as pair:
        pair.time_under(fullest_profile(workload), FIRST_TURN_S, is_checked=True)
        for _ in range(rounds):
            for tool in order.sample(tools, len(tools)):
                turns[tool].append(pair.time_under(tool, seconds))
    off, _ = np.transpose(turns.pop(UNPROFILED))
    for tool, outcomes in turns.items():
        on, sampler_share = np.transpose(outcomes)
        yield f"{row(tool, off, on / off)} | {np.median(sampler_share):.1%}"


def take_turns(pairs: tuple[Pair, Pair], seconds: float) -> np.ndarray:
    turns = range(max(round(seconds / 2 / SHORT_TURN_S), 1))
    return np.mean([[pair.time(SHORT_TURN_S) for pair in pairs] for _ in turns], axis=0)


def measure_off(workload: Workload, seconds: float, rounds: int) -> Iterator[str]:
    """What a profile leaves behind is there for good, so each round has new processes."""
    before, after = np.empty((2, rounds, 2))
    for number in range(rounds):
        with warm_pair(workload) as profiled, warm_pair(workload) as untouched:
            before[number] = take_turns((profiled, untouched), seconds)
            profiled.time_under(fullest_profile(workload), FIRST_TURN_S, is_checked=True)
            after[number] = take_turns((profiled, untouched), seconds)
    changes = after / before
    yield f"{row('a profile that has ended', before, changes[:, 0] / changes[:, 1])} | none"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of the model")
    parser.add_argument("--off", action="store_true", help="measure once a profile has ended")
    parser.add_argument("--only", default="", help="run the cases whose title contains this")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each turn")
    parser.add_argument("--rounds", type=int, default=30, help="a worst case takes a fifth")
    options = parser.parse_args()
    measure = measure_off if options.off else measure_on

    print(f"{describe_machine(['numpy', 'torch'])}; the model on {options.device}\n")
    print("| Case | Under | Unprofiled, us a step | Slower by | 95% interval | Sampler's CPU |")
    print("|---|---|--:|--:|--:|--:|")
    for title, kind in WORKLOADS.items():
        if options.only not in title or (kind.needs_gpu and options.device == "cpu"):
            continue
        rounds = max(options.rounds // 5, 1) if title.startswith("worst") else options.rounds
        for figures in measure(kind(options.device), options.seconds, rounds):
            print(f"| {title} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
