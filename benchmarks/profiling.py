"""How much a profile at the default interval slows two processes that are both in it.

python -m benchmarks.profiling [--device cuda]

The same processes take turns with and without a profile, so that the machine's drift cancels.
"""

import argparse
import itertools
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import numpy as np

import framelane as fl
from benchmarks import clients
from benchmarks.harness import FORK, WARM_UP, describe_machine

FRAME = (1080, 1920, 3)
IMAGE = (3, 224, 224)
Step = Callable[[], object]


class Workload:
    """`supply` runs on a thread of one process, and the other counts its own steps."""

    def __init__(self, device: str) -> None:
        self.device = device

    def supply(self) -> None:
        raise NotImplementedError

    def connect(self) -> Step:
        raise NotImplementedError

    def check(self, summary: str) -> None:
        """Of the supplier's profile. A method that did not run would cost nothing."""
        assert "\nWriters\n" in summary, summary


class Pipeline(Workload):
    """The writer copies each frame in, and the reader sums it."""

    def supply(self) -> None:
        picture = np.random.default_rng(0).integers(0, 256, FRAME, np.uint8)
        with fl.Writer("cam") as writer:
            while True:
                writer.write(picture)

    def connect(self) -> Step:
        reader = fl.Reader("cam")
        return lambda: reader.read().array.reshape(-1).view(np.uint64).sum()


class BareLane(Workload):
    """Nothing but the steps that a profile records."""

    def supply(self) -> None:
        with fl.Writer("cam") as writer:
            while True:
                writer.loan(FRAME, "uint8").publish()

    def connect(self) -> Step:
        return fl.Reader("cam").read


class ContendedGil(Pipeline):
    """The reader's threads compete for the GIL, which a profile passes round more often."""

    def connect(self) -> Step:
        reader, pool = fl.Reader("cam"), ThreadPoolExecutor(2)

        def count(row: np.ndarray) -> int:
            return sum(value > 127 for value in row.tobytes() * 30)

        return lambda: list(pool.map(count, reader.read().array[:2]))


class ServedModel(Workload):
    """A small convolutional network, run eagerly. Weights do not affect its speed."""

    def supply(self) -> None:
        import torch
        from torch import nn

        torch.set_num_threads(1)
        widths = [3, 16, 32, 64, 128] if self.device == "cpu" else [3, 256, 512, 1024, 2048]
        model = nn.Sequential()
        for before, after in itertools.pairwise(widths):
            model.extend([nn.Conv2d(before, after, 3, 2), nn.ReLU(), nn.Conv2d(after, after, 3)])
        model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        model.to(self.device).requires_grad_(False)
        with fl.Server("model", model, device=self.device, arrays="torch", max_batch=1):
            threading.Event().wait()

    def connect(self) -> Step:
        client, image = fl.Client("model", connect_timeout=300), np.ones(IMAGE, np.float32)
        return lambda: client.call(image)

    def check(self, summary: str) -> None:
        assert "\nServers\n" in summary, summary
        if self.device != "cpu":
            assert "\nKernels" in summary, summary
            assert "The gpu method did not run" not in summary, summary


class ServedResNet(ServedModel):
    """The model of `benchmarks.serving`, with one client, where the host's share is largest."""

    def supply(self) -> None:
        from benchmarks.serving import FramelaneServer

        FramelaneServer(1).serve()

    def connect(self) -> Step:
        client = fl.Client("resnet", connect_timeout=300)
        image = np.random.default_rng(0).integers(0, 256, clients.IMAGE, np.uint8)
        return lambda: client.call(image)


WORKLOADS = {
    "1080p pipeline": Pipeline,
    "served eager torch model": ServedModel,
    "served ResNet-50 in a CUDA graph": ServedResNet,
    "worst case: a lane with no copy and no work": BareLane,
    "worst case: two threads of pure Python": ContendedGil,
}


def sampler_cpu_s() -> float:
    [thread] = [thread for thread in threading.enumerate() if thread.name == "framelane-sampler"]
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


def supply(workload: Workload, orders: Connection) -> None:
    threading.Thread(target=workload.supply, daemon=True).start()
    while True:
        is_checked = orders.recv()
        with fl.profile.Profile() as profile:
            before_s = sampler_cpu_s()
            orders.send(None)
            orders.recv()
            used_s = sampler_cpu_s() - before_s
        if is_checked:
            workload.check(profile.summary())
        orders.send(used_s)


def time_step(step: Step, seconds: float) -> float:
    for _ in range(WARM_UP):  # Frames have queued up between the turns.
        step()
    steps, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds:
        step()
        steps += 1
    return spent / steps


def time_profiled_step(
    step: Step, seconds: float, orders: Connection, *, is_checked: bool = False
) -> tuple[float, float]:
    """Also gives the share of a CPU that the busier of the two sampler threads took."""
    orders.send(is_checked)
    orders.recv()
    with fl.profile.Profile():
        start, before_s = time.perf_counter(), sampler_cpu_s()
        step_s = time_step(step, seconds)
        spent_s, used_s = time.perf_counter() - start, sampler_cpu_s() - before_s
        orders.send(None)
    return step_s, max(used_s, orders.recv()) / spent_s


def measure(
    title: str, workload: Workload, orders: Connection, seconds: float, rounds: int
) -> None:
    step = workload.connect()
    time_step(step, seconds)
    time_profiled_step(step, 1.5, orders, is_checked=True)
    off, on, sampler_share = np.empty((3, rounds))
    for number in range(rounds):
        for is_on in (False, True) if number % 2 else (True, False):
            if is_on:
                on[number], sampler_share[number] = time_profiled_step(step, seconds, orders)
            else:
                off[number] = time_step(step, seconds)
    overheads = on / off - 1
    resampled = np.random.default_rng(0).choice(overheads, (2000, rounds))
    low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5])
    print(
        f"| {title} | {np.median(off) * 1e6:,.1f} | {np.median(on) * 1e6:,.1f} "
        f"| {np.median(overheads):+.1%} | {low:+.1%} to {high:+.1%} "
        f"| {np.median(sampler_share):.1%} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of the model")
    parser.add_argument("--only", default="", help="run the cases whose title contains this")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each turn")
    parser.add_argument("--rounds", type=int, default=30, help="a worst case takes a fifth")
    options = parser.parse_args()

    print(f"{describe_machine(['numpy', 'torch'])}; the model on {options.device}\n")
    print("| Case | Off, us a step | On | Median overhead | 95% interval | Sampler's CPU |")
    print("|---|--:|--:|--:|--:|--:|")
    for title, kind in WORKLOADS.items():
        if options.only not in title or (kind is ServedResNet and options.device == "cpu"):
            continue
        rounds = max(options.rounds // 5, 1) if title.startswith("worst") else options.rounds
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FRAMELANE_DIR"] = folder
            workload, (ours, theirs) = kind(options.device), FORK.Pipe()
            supplier = FORK.Process(target=supply, args=(workload, theirs))
            supplier.start()
            theirs.close()
            arguments = title, workload, ours, options.seconds, rounds
            counter = FORK.Process(target=measure, args=arguments)
            try:
                counter.start()
                counter.join()
            finally:
                supplier.kill()
            if counter.exitcode:
                raise SystemExit(f"{title} failed")


if __name__ == "__main__":
    main()
