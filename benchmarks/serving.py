"""Clients that share one ResNet-50 on a GPU.

python -m benchmarks.serving
"""

import argparse
import collections
import contextlib
import functools
import mmap
import os
import queue
import subprocess
import tempfile
import time
from typing import Any

import numpy as np
import torch
import torchvision
from numpy.typing import NDArray

import framelane as fl
from benchmarks.clients import IMAGE, Call, Setup, time_calls
from benchmarks.harness import FORK, describe_machine


@functools.cache
def network() -> torch.nn.Module:
    net = torchvision.models.resnet50().eval().half().cuda()
    return net.to(memory_format=torch.channels_last)


class Model:
    """ResNet-50 in fp16, as a CUDA graph for each batch size. Weights do not affect its speed."""

    def __init__(self, batch_sizes: list[int]) -> None:
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        self.graphs: dict[int, tuple[Any, torch.Tensor, torch.Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()  # Only one of these graphs runs at a time.
        for size in sorted(batch_sizes, reverse=True):
            images = torch.randint(0, 256, (size, *IMAGE), dtype=torch.uint8, device="cuda")
            for _ in range(3):
                self.forward(images)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool):
                scores = self.forward(images)
            for count in range(1, size + 1):  # Until a smaller graph takes it over.
                self.graphs[count] = graph, images[:count], scores[:count]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return network()(images.permute(0, 3, 1, 2).half() / 255)

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        graph, images, scores = self.graphs[batch.shape[0]]
        images.copy_(batch, non_blocking=True)
        graph.replay()
        return scores


class TimedModel(Model):
    """Notes the microseconds of each graph, of the gap after it, and of its own launch."""

    SPANS = np.frombuffer(mmap.mmap(-1, 1000 * 3 * 8)).reshape(-1, 3)  # The parent reads them.
    LAG = 4  # So many batches later, a graph has ended.

    def __init__(self, batch_sizes: list[int]) -> None:
        super().__init__(batch_sizes)
        event = functools.partial(torch.cuda.Event, enable_timing=True)
        self.events = collections.deque((event(), event()) for _ in range(self.LAG))
        self.stream, self.count = None, 0

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        called = time.perf_counter()
        graph, images, scores = self.graphs[batch.shape[0]]
        self.stream = self.stream or torch.cuda.current_stream()
        begun, ended = self.events[0]
        images.copy_(batch, non_blocking=True)
        begun.record(self.stream)
        graph.replay()
        launch_ms = (time.perf_counter() - called) * 1e3
        ended.record(self.stream)
        self.events.rotate(-1)
        self.count += 1
        if self.count >= self.LAG:
            (begun, ended), (following, _) = self.events[0], self.events[1]
            following.synchronize()
            spans_ms = begun.elapsed_time(ended), ended.elapsed_time(following), launch_ms
            self.SPANS[self.count % len(self.SPANS)] = np.multiply(spans_ms, 1e3)
        return scores


def batch_sizes_for(largest: int) -> list[int]:
    return [*(size for size in (1, 2, 4, 8, 12, 24) if size < largest), largest]


def gpu_memory_mib() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    return int(subprocess.run(query, capture_output=True, check=True).stdout)


class OwnContexts(Setup):
    def connect(self, number: int) -> Call:
        model = Model([1])
        return lambda image: model(torch.from_numpy(image[np.newaxis])).cpu().numpy()[0]


class Ceiling(Setup):
    """One process, with its whole batch already in pinned memory."""

    model = Model

    def __init__(self, clients: int) -> None:
        super().__init__(1)
        self.images_per_call = clients

    def connect(self, number: int) -> Call:
        model = self.model([self.images_per_call])
        shape = (self.images_per_call, *IMAGE)
        batch = torch.randint(0, 256, shape, dtype=torch.uint8).pin_memory()
        return lambda image: model(batch).cpu().numpy()[0]


class QueueServer(Setup):
    def __init__(self, clients: int) -> None:
        super().__init__(clients)
        self.requests = FORK.Queue()
        self.replies = [FORK.Queue() for _ in range(clients)]

    def serve(self) -> None:
        model = Model(batch_sizes_for(self.clients))
        while True:
            batch = [self.requests.get()]
            with contextlib.suppress(queue.Empty):
                while len(batch) < self.clients:
                    batch.append(self.requests.get(timeout=0.0005))
            scores = model(torch.from_numpy(np.stack([image for _, image in batch]))).cpu().numpy()
            for (number, _), row in zip(batch, scores, strict=True):
                self.replies[number].put(row)

    def connect(self, number: int) -> Call:
        def call(image: NDArray[np.uint8]) -> Any:
            self.requests.put((number, image))
            return self.replies[number].get()

        return call


class FramelaneServer(Setup):
    model = Model
    stream: int | None = None

    def serve(self) -> None:
        model = self.model(batch_sizes_for(self.clients))
        options = {"max_batch": self.clients, "stream": self.stream}
        with fl.Server("resnet", model, device="cuda", **options) as server:
            server.serve_forever()

    def connect(self, number: int) -> Call:
        return fl.Client("resnet").call


class TwoInFlight(FramelaneServer):
    """Each client sends its next call before it waits for the last, so a time is a period."""

    def connect(self, number: int) -> Call:
        client, futures = fl.Client("resnet"), collections.deque[Any]()

        def call(image: NDArray[np.uint8]) -> Any:
            while len(futures) < 2:
                futures.append(client.submit(image))
            return futures.popleft().result()

        return call


class OnDefaultStream(FramelaneServer):
    """Where the model was warmed up, and where every other set-up runs it."""

    stream = 0


class PollingClients(OnDefaultStream):
    """Each takes a core, as a client does that waits on a CUDA context of its own."""

    def connect(self, number: int) -> Call:
        return fl.Client("resnet", spin_us=5000).call


def measure(name: str, setup: Setup, seconds: float) -> None:
    idle_mib = gpu_memory_mib()
    times, (mib, servers) = time_calls(setup, seconds, lambda: (gpu_memory_mib(), fl.servers()))
    rate = len(times) * setup.images_per_call / seconds
    p50, p99 = np.percentile(times, [50, 99]) * 1e3
    count = setup.clients * setup.images_per_call
    parts = ""
    for stats in servers:  # Where a batch's time goes. The rest is waiting for the clients.
        batches = sum(stats.batch_sizes.values())
        each = stats.calls / batches / rate, stats.compute_s / batches, stats.copy_s / batches
        parts = ", ".join(f"{1e6 * s:.0f}" for s in each)
    cells = count, name, f"{rate:,.0f}", f"{p50:.2f}", f"{p99:.2f}", f"{mib - idle_mib:,}", parts
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def time_batches(clients: int, seconds: float) -> None:
    print("\n| us, by CUDA events | The graph | The GPU idles | The function's launch |")
    print("|---|--:|--:|--:|")
    for kind in (Ceiling, FramelaneServer, TwoInFlight):
        setup = kind(clients)
        setup.model, TimedModel.SPANS[:] = TimedModel, np.nan
        time_calls(setup, seconds, lambda: None)
        spans = " | ".join(f"{us:,.0f}" for us in np.nanmedian(TimedModel.SPANS, axis=0))
        print(f"| {kind.__name__} | {spans} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 12, 48], choices=[1, 12, 48])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--no-peers", action="store_true", help="only framelane and the ceiling")
    parser.add_argument("--events", action="store_true", help="also time 12 clients' batches")
    options = parser.parse_args()

    print(describe_machine(["numpy", "torch"]))
    print(
        "\n| Clients | Set-up | Images/s | p50 ms | p99 ms | GPU MiB "
        "| A batch's us: all, computing, copying |\n|--:|---|--:|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FRAMELANE_DIR"] = folder
        for clients in options.clients:
            setups = {
                "ceiling: one process": Ceiling,
                "framelane": FramelaneServer,
                "framelane, two calls in flight": TwoInFlight,
                "framelane, on the default stream": OnDefaultStream,
            }
            if 1 < clients < len(os.sched_getaffinity(0)):
                setups["the same, clients polling"] = PollingClients
            if not options.no_peers:
                setups["batching over multiprocessing.Queue"] = QueueServer
            if not options.no_peers and clients == 12:
                setups["a context per client"] = OwnContexts
            for name, kind in setups.items():
                measure(name, kind(clients), options.seconds)
        if options.events:
            time_batches(12, options.seconds)


if __name__ == "__main__":
    main()
