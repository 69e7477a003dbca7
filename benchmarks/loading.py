"""framelane's DataLoader beside torch's and SPDL: python -m benchmarks.loading [--device cuda]

On the CPU, the loop adds 1 in place to every element of every batch. On a GPU, it gets every
tensor there without blocking, reads from each page of the first, and runs at most two steps ahead.
There the row "framelane" has device="cuda", and torch's rows have pin_memory=True.
"""

import argparse
import collections
import contextlib
import importlib.util
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch

from benchmarks.harness import FORK, describe_machine
from benchmarks.loading_contenders import (
    PREFETCH,
    Job,
    Jpegs,
    Ready,
    arrays,
    contenders,
    dicts,
    leaves,
)
from benchmarks.loading_training import LOADERS, TRAININGS, train

IMAGE = (3, 224, 224)
Report = Callable[[Any], None]


@dataclass
class Case:
    title: str
    batch_size: int
    dataset: Callable[[], Ready]
    # To keep a run on a GPU short, only these join torch and framelane there, unless asked for.
    also_on_gpu: tuple[str, ...]


# A dataset has one sample more than a batch, so that a stale batch differs from the right one.
CASES = {
    "u8": Case(
        "256 x 3x224x224 uint8",
        256,
        partial(arrays, 257, IMAGE, torch.uint8),
        ("torch-no-workers", "framelane-pin_memory", "spdl-threads", "spdl-pool"),
    ),
    "f32": Case(
        "256 x 3x224x224 float32",
        256,
        partial(arrays, 257, IMAGE, torch.float32),
        ("framelane-pin_memory", "spdl-threads"),
    ),
    "video": Case(
        "16 clips of 16x3x224x224 float32", 16, partial(arrays, 17, (16, *IMAGE), torch.float32), ()
    ),
    "dict": Case(
        "32 dicts of 48 small tensors",
        32,
        dicts,
        ("torch-file_system", "torch-no-workers", "framelane-pin_memory", "spdl-pool"),
    ),
    "jpeg": Case("64 JPEGs, decoded", 64, Jpegs, ("framelane-pin_memory", "spdl-threads")),
}


@dataclass(order=True)
class Result:
    rate: float
    trainer_cpu: float  # Seconds for each batch.
    all_cpu: float


class Loop:
    """What a trainer does with each batch, less the model."""

    def __init__(self, job: Job, contender: str) -> None:
        self.job = job
        self.loader = contenders(job.device)[contender](job)
        self.batches = iter(self.loader)
        self.events: collections.deque[torch.cuda.Event] = collections.deque()

    def step(self) -> list[torch.Tensor]:
        tensors = leaves(next(self.batches))
        if self.job.device == "cpu":
            return [tensor.add_(1) for tensor in tensors]
        tensors = [tensor.to("cuda", non_blocking=True) for tensor in tensors]
        tensors[0].view(-1)[:: 4096 // tensors[0].element_size()].sum()
        self.events.append(torch.cuda.Event(blocking=True))
        self.events[-1].record()
        if len(self.events) > 2:
            self.events.popleft().synchronize()
        return tensors

    def run(self, seconds: float, rounds: int) -> tuple[list[torch.Tensor], int, float]:
        """Whole rounds of the workers, since their batches come in bursts."""
        start, count, workers = time.perf_counter(), 0, self.job.workers
        while count < rounds * workers or time.perf_counter() - start < seconds:
            for _ in range(workers):
                tensors = self.step()
            count += workers
        if self.events:
            self.events[-1].synchronize()
        return tensors, count, time.perf_counter() - start

    def check(self, tensors: list[torch.Tensor]) -> None:
        added = int(self.job.device == "cpu")
        number = (int(tensors[-1][0]) - added) // self.job.batch_size
        for got, wanted in zip(tensors, leaves(self.job.batch(number)), strict=True):
            assert got.dtype == wanted.dtype, f"batch {number} has the wrong type"
            assert torch.equal(got, wanted.to(got.device) + added), f"batch {number} is wrong"


def measure(report: Report, job: Job, contender: str, seconds: float) -> None:
    loop = Loop(job, contender)
    loop.check(loop.step())
    children = psutil.Process().children(recursive=True)

    def cpu() -> tuple[float, float]:
        return time.process_time(), sum(sum(child.cpu_times()[:2]) for child in children)

    loop.run(0.4, PREFETCH + 3)  # Uses up what was prefetched, and fills and pins the pools.
    before = cpu()
    last, count, spent = loop.run(seconds, 2)
    trainer, workers = (now - then for now, then in zip(cpu(), before, strict=True))
    loop.check(last)
    report(Result(count / spent, trainer / count, (trainer + workers) / count))


def measure_dma(report: Report, sizes: list[int]) -> None:
    """Copies a second of each size, from pinned memory to the GPU."""
    host = torch.zeros(max(sizes), dtype=torch.uint8, pin_memory=True)
    gpu, rates = host.to("cuda"), {}
    for size in sizes:
        source, target, copies = host[:size], gpu[:size], 50
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(copies):
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        rates[size] = copies / (time.perf_counter() - start)
    report((torch.cuda.get_device_name(), rates))


def isolated(limit: float, function: Callable[..., None], *arguments: Any) -> Any:
    """What `function` reports from a fresh process, or None if it fails or takes too long."""
    receiving, sending = FORK.Pipe(duplex=False)

    def run() -> None:
        os.setpgid(0, 0)
        function(sending.send, *arguments)

    process = FORK.Process(target=run)
    process.start()
    deadline = time.monotonic() + limit
    try:
        while not receiving.poll(0.1) and process.is_alive() and time.monotonic() < deadline:
            pass
        if not receiving.poll():
            return None
        deadline = time.monotonic() + 5  # For the loader to remove its files from /dev/shm.
        while process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.02)
        return receiving.recv()
    finally:
        if process.exitcode != 0:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.join()


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def ratio(value: float, base: float | None, form: str = "{:.2f}x") -> str:
    return form.format(value / base) if base else ""


def compare_rates(options: argparse.Namespace, cases: list[Case]) -> bool:
    """Returns whether every contender finished."""
    cuda, finished = options.device == "cuda", True
    jobs = [Job(case.dataset(), case.batch_size, options.workers, options.device) for case in cases]
    sizes, dma = [job.batch_bytes() for job in jobs], {}
    if cuda:
        gpu, dma = isolated(options.limit, measure_dma, sizes) or sys.exit("The GPU failed.")
        print(gpu)
    print(
        "\n| Batch | Loader | Batches/s | GB/s | Trainer's CPU ms | All CPU ms | / torch "
        f"| / torch's best |{' Of DMA |' * cuda}\n|---|---|{'--:|' * (6 + cuda)}"
    )
    for case, job, size in zip(cases, jobs, sizes, strict=True):
        known = contenders(options.device)
        usual = ("torch", "framelane", *case.also_on_gpu) if cuda else known
        chosen = known if options.contenders == ["all"] else options.contenders or usual
        turns: dict[str, list[Result | None]] = {name: [] for name in known if name in chosen}
        # Taking turns spreads the machine's drift over all of them.
        for _ in range(options.rounds):
            for name, results in turns.items():
                results.append(isolated(options.limit, measure, job, name, options.seconds))
        medians = {name: sorted(all_)[len(all_) // 2] for name, all_ in turns.items() if all(all_)}
        rates = {name: result.rate for name, result in medians.items() if name.startswith("torch")}
        for number, name in enumerate(turns):
            title = "" if number else case.title
            if not (result := medians.get(name)):
                row(title, name, "failed")
                finished = False
                continue
            row(
                title,
                name,
                f"{result.rate:,.1f}",
                f"{result.rate * size / 1e9:.2f}",
                f"{result.trainer_cpu * 1e3:.2f}",
                f"{result.all_cpu * 1e3:.2f}",
                ratio(result.rate, rates.get("torch")),
                ratio(result.rate, max(rates.values(), default=None)),
                *([ratio(result.rate, dma[size], "{:.0%}")] if cuda else []),
            )
        if cuda:
            row("", "bare DMA", f"{dma[size]:,.1f}", f"{dma[size] * size / 1e9:.2f}")
    return finished


def compare_trainings(options: argparse.Namespace, names: list[str]) -> bool:
    """Returns whether every run finished."""
    finished = True
    print(
        "\n| Training | Loader | Whole run s | First epoch s | Last epoch s | Last loss "
        "| Whole run, faster by |\n|---|---|--:|--:|--:|--:|--:|"
    )
    for training in (TRAININGS[options.device][name] for name in names):
        job, totals = training.job(options.workers, options.device), {}
        for number, name in enumerate(LOADERS):
            title = "" if number else training
            if not (result := isolated(options.limit, train, training, job, name)):
                row(title, name, "failed")
                finished = False
                continue
            epochs, loss = result
            totals[name] = sum(epochs)
            times = (f"{seconds:.2f}" for seconds in (totals[name], epochs[0], epochs[-1]))
            gain = ratio(totals["torch"], totals[name]) if "torch" in totals else ""
            row(title, name, *times, f"{loss:.4f}", gain)
    return finished


def main() -> int:
    began, everything = time.monotonic(), [*CASES, *TRAININGS["cpu"]]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workers", type=int, default=min(12, len(os.sched_getaffinity(0))))
    parser.add_argument("--cases", nargs="+", choices=everything, default=everything)
    parser.add_argument("--contenders", nargs="+", choices=["all", *contenders("cuda")])
    parser.add_argument("--seconds", type=float, default=0.8, help="for each turn")
    parser.add_argument("--rounds", type=int, default=1, help="turns, of which the median counts")
    parser.add_argument("--limit", type=float, default=30, help="seconds until a turn has failed")
    options = parser.parse_args()

    # This process only forks, so it must start neither threads nor CUDA. Trainers inherit the one
    # thread, which is also what torchrun gives them.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    has_spdl = importlib.util.find_spec("spdl") is not None
    print(describe_machine(["torch", "spdl"] if has_spdl else ["torch"]))
    free = shutil.disk_usage("/dev/shm").free / 1e9
    print(f"{options.workers} workers, to {options.device}; {free:.0f} GB free in /dev/shm")
    if not has_spdl:
        print("SPDL is not installed.")
    finished = True
    if cases := [CASES[name] for name in options.cases if name in CASES]:
        finished &= compare_rates(options, cases)
    if trainings := [name for name in options.cases if name not in CASES]:
        finished &= compare_trainings(options, trainings)
    print(f"\nCPU times are for one batch. This took {time.monotonic() - began:.0f} s.")
    return 0 if finished else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FRAMELANE_DIR"] = folder
        sys.exit(main())
