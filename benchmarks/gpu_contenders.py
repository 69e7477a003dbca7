"""framelane and its peers on one GPU, each used in its fastest way."""

import mmap
import os
import time
from typing import Any

import numpy as np
import torch
import torch.multiprocessing

import framelane as fl
from benchmarks.harness import FORK, STOP, WARM_UP, Contender
from framelane.sources.julia import render_julia

WIDTH, HEIGHT = 1920, 1080
PIXELS = (HEIGHT, WIDTH)  # Of int32, which makes a 1080p RGBA frame.


class LaneHandOff(Contender):
    """The number travels beside the frame: reading it from the GPU would be GPU work."""

    def __init__(self, **reader_options: Any) -> None:
        self.reader_options = reader_options

    def open(self, side: int) -> None:
        self.writer = fl.Writer(f"from {side}", device="cuda")
        self.reader = fl.Reader(f"from {1 - side}", **self.reader_options)
        self.writer.wait_for_readers()

    def send(self, value: int) -> None:
        with self.writer.loan(PIXELS, "int32") as draft:
            draft.timestamp_ns = value

    def receive(self) -> int:
        frame = self.reader.read()
        assert torch.from_dlpack(frame).is_cuda
        return frame.timestamp_ns


class CapsuleHandOff(LaneHandOff):
    """Given a capsule, torch does not look up its current stream, which a frame does not need."""

    def receive(self) -> int:
        frame = self.reader.read()
        assert torch.from_dlpack(frame.__dlpack__()).is_cuda
        return frame.timestamp_ns


class DlpackAlone(Contender):
    """A floor: one process makes a tensor of the same frame again and again, with no hand-off."""

    def lead(self, seconds: float) -> list[float]:
        with fl.Writer("own", device="cuda") as writer, fl.Reader("own") as reader:
            writer.loan(PIXELS, "int32").publish()
            frame, clock, times = reader.read(), time.perf_counter_ns, []
            for _ in range(10_000):
                start = clock()
                assert torch.from_dlpack(frame).is_cuda
                times.append(clock() - start)
        return times[WARM_UP:]

    def follow(self) -> None:
        """It has no part."""


class TorchHandOff(Contender):
    """SimpleQueue has no feeder thread, and reusing tensors lets torch cache their IPC handles."""

    def __init__(self) -> None:
        self.queues = FORK.SimpleQueue(), FORK.SimpleQueue()

    def open(self, side: int) -> None:
        self.side = side
        self.tensors = [torch.zeros(PIXELS, dtype=torch.int32, device="cuda") for _ in range(2)]
        self.last: torch.Tensor | None = None

    def send(self, value: int) -> None:
        self.queues[self.side].put((self.tensors[value % 2], value))

    def receive(self) -> int:
        # Keeping the last tensor until now keeps its allocation mapped.
        self.last, value = self.queues[1 - self.side].get()
        return value

    def close(self) -> None:
        self.last = None


class Download(Contender):
    """From the launch of the Julia kernel until a process without CUDA has checked the frame."""

    SHAPE = (HEIGHT, WIDTH, 4)

    def __init__(self) -> None:
        self.page = mmap.mmap(-1, mmap.PAGESIZE)
        self.checked = memoryview(self.page).cast("q")

    def open(self, side: int) -> None:
        if side == 0:
            self.picture = fl.Memory.create(WIDTH * HEIGHT * 4, device="cuda").array(
                self.SHAPE, "uint8"
            )
            self.tensor = torch.from_dlpack(self.picture)
            self.last_pixel = self.tensor.view(torch.int32)[-1, -1]

    def lead(self, seconds: float) -> list[float]:
        times = []
        for value in range(1, WARM_UP + 200):
            start = time.perf_counter_ns()
            render_julia(self.picture, value / 60)
            self.last_pixel.fill_(value)
            self.send(value)
            while self.checked[0] != value:
                pass
            times.append(time.perf_counter_ns() - start)
        self.last_pixel.fill_(STOP)
        self.send(STOP)
        return times[WARM_UP:]

    def follow(self) -> None:
        while (value := self.receive()) != STOP:
            self.checked[0] = value


class LaneDownload(Download):
    address = "julia"

    def __init__(self, **reader_options: Any) -> None:
        super().__init__()
        self.reader_options = reader_options

    def open(self, side: int) -> None:
        super().open(side)
        if side == 0:
            self.writer = fl.Writer(self.address)
            self.writer.wait_for_readers()
        else:
            self.reader = fl.Reader(self.address, **self.reader_options)

    def send(self, value: int) -> None:
        self.writer.write(self.picture)

    def receive(self) -> int:
        return self.reader.read().array.view(np.int32)[-1, -1, 0]


class IvshmemDownload(LaneDownload):
    """Through a file like the one behind a guest's ivshmem device."""

    def __init__(self, **reader_options: Any) -> None:
        super().__init__(copy=False, **reader_options)
        self.path = f"/dev/shm/framelane-benchmark-{os.getpid()}"
        self.address = f"ivshmem:{self.path}"

    def open(self, side: int) -> None:
        if side == 0:
            with open(self.path, "wb") as backing_file:
                backing_file.truncate(64 << 20)
        super().open(side)

    def lead(self, seconds: float) -> list[float]:
        try:
            return super().lead(seconds)
        finally:
            os.unlink(self.path)


class HeapDownload(Download):
    """Sync, copy to a reused heap buffer, copy to shared memory, and raise a flag."""

    def __init__(self) -> None:
        super().__init__()
        self.shared = np.frombuffer(mmap.mmap(-1, WIDTH * HEIGHT * 4), np.uint8).reshape(self.SHAPE)
        self.sent = memoryview(self.page).cast("q")[16:]
        self.heap = torch.from_numpy(np.ones(self.SHAPE, np.uint8))
        self.taken = 0

    def send(self, value: int) -> None:
        torch.cuda.synchronize()
        np.copyto(self.shared, self.heap.copy_(self.tensor).numpy())
        self.sent[0] += 1

    def receive(self) -> int:
        self.taken += 1
        while self.sent[0] < self.taken:
            pass
        return self.shared.view(np.int32)[-1, -1, 0]
