"""A host frame goes to the GPU and comes back, through two lanes and by bare DMA."""

import ctypes
import time
from typing import Any

from cuda.bindings import driver

import framelane as fl
from benchmarks.harness import STOP, WARM_UP, Contender


class LaneTrip(Contender):
    """Side 0 has no CUDA. Side 1 reads each frame onto the GPU, and writes it to a host lane."""

    def __init__(
        self, pixels: tuple[int, int], stream: int | None = None, **reader_options: Any
    ) -> None:
        self.pixels = pixels
        self.stream = stream  # With one, the upload does not block.
        self.reader_options = reader_options

    def open(self, side: int) -> None:
        self.writer = fl.Writer(f"from {side}")
        device = "cuda" if side else None
        self.reader = fl.Reader(f"from {1 - side}", device=device, **self.reader_options)
        self.writer.wait_for_readers()

    def send(self, value: int) -> None:
        with self.writer.loan(self.pixels, "int32") as draft:
            draft.array[-1, -1] = draft.timestamp_ns = value

    def receive(self) -> int:
        return self.reader.read().array[-1, -1]

    def follow(self) -> None:
        while (frame := self.reader.read(stream=self.stream)).timestamp_ns != STOP:
            self.writer.write(frame, stream=self.stream)


class BareTrip(Contender):
    """The floor: one process queues both copies, between pinned buffers, and waits once."""

    def __init__(self, pixels: tuple[int, int]) -> None:
        self.count = pixels[0] * pixels[1]

    def lead(self, seconds: float) -> list[float]:
        driver.cuInit(0)
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
        stream = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)[1]
        size = 4 * self.count
        source, target = (driver.cuMemHostAlloc(size, 0)[1] for _ in range(2))
        on_gpu = driver.cuMemAlloc(size)[1]
        sent, echoed = (ctypes.c_int32.from_address(at + size - 4) for at in (source, target))
        times, end = [], time.perf_counter_ns() + seconds * 1e9
        while (start := time.perf_counter_ns()) < end or len(times) < 2 * WARM_UP:
            sent.value += 1
            driver.cuMemcpyHtoDAsync(on_gpu, source, size, stream)
            driver.cuMemcpyDtoHAsync(target, on_gpu, size, stream)
            driver.cuStreamSynchronize(stream)
            assert echoed.value == sent.value
            times.append((time.perf_counter_ns() - start) / 2)
        return times[WARM_UP:]

    def follow(self) -> None:
        pass
