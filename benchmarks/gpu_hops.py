"""Two processes whose kernels take turns on one GPU, through a lane and by hand."""

import ctypes
import mmap
import time
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from cuda.core import Program, ProgramOptions

from benchmarks.gpu_contenders import HEIGHT, PIXELS, WIDTH, LaneHandOff
from benchmarks.harness import FORK, WARM_UP, Contender

DEFAULT_STREAM = 1
ADD_ONE = """
extern "C" __global__ void add_one(const int4* in, int4* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const int4 old = in[i];
  out[i] = make_int4(old.x + 1, old.y + 1, old.z + 1, old.w + 1);
}"""


class AddOne:
    """The kernel, launched straight through the driver."""

    def __init__(self) -> None:
        torch.cuda.synchronize()  # Makes the context current.
        options = ProgramOptions(arch="sm_{}{}".format(*torch.cuda.get_device_capability()))
        cubin = Program(ADD_ONE, "c++", options).compile("cubin").code
        function = driver.cuModuleGetFunction(driver.cuModuleLoadData(cubin)[1], b"add_one")[1]
        self.addresses = (ctypes.c_uint64 * 2)()
        first = ctypes.addressof(self.addresses)
        self.pointers = (ctypes.c_uint64 * 2)(first, first + 8)
        shape = WIDTH * HEIGHT // 4 // 256, 1, 1, 256, 1, 1
        stream = driver.CUstream(DEFAULT_STREAM)
        self.launch = function, *shape, 0, stream, ctypes.addressof(self.pointers), 0

    def __call__(self, source: int, target: int) -> None:
        self.addresses[:] = source, target
        driver.cuLaunchKernel(*self.launch)


class Hops(Contender):
    """Each side's kernel adds 1 to the other's frame, so the last frame counts every hop."""

    BATCH = 25

    def hop(self) -> Any:
        """Queue this side's kernel behind the other's next frame, and return its output."""
        raise TypeError("a subclass hops")

    def start(self) -> None:
        """Send a frame of zeros."""

    def last_value(self, output: Any) -> int:
        return int(torch.from_dlpack(output)[-1, -1].item())

    def lead(self, seconds: float) -> list[float]:
        self.start()
        times = []
        for batch in range(1, WARM_UP + self.BATCH + 1):
            start = time.perf_counter_ns()
            for _ in range(self.BATCH):
                output = self.hop()
            assert self.last_value(output) == 2 * batch * self.BATCH
            times.append((time.perf_counter_ns() - start) / (2 * self.BATCH))
        return times[WARM_UP:]

    def follow(self) -> None:
        for _ in range((WARM_UP + self.BATCH) * self.BATCH):
            self.hop()
        torch.cuda.synchronize()


class LaneHops(Hops, LaneHandOff):
    def open(self, side: int) -> None:
        super().open(side)
        self.add_one = AddOne()

    def start(self) -> None:
        self.writer.write(np.zeros(PIXELS, np.int32))

    def hop(self) -> Any:
        with self.writer.loan(PIXELS, "int32") as draft:
            target = draft.array.data_ptr()
            frame = self.reader.read()
            self.add_one(frame.array.data_ptr(), target)
        frame.release(DEFAULT_STREAM)
        return draft


class TorchLaneHops(LaneHops):
    """`target` outlives publishing, so with `protect` each frame goes out as a copy."""

    def __init__(self, *, protect: bool) -> None:
        super().__init__()
        self.protect = protect

    def hop(self) -> Any:
        with self.writer.loan(PIXELS, "int32", protect=self.protect) as draft:
            target = torch.from_dlpack(draft)
            source = torch.from_dlpack(self.reader.read())
            torch.add(source, 1, out=target)
        return draft


class EventHops(Hops):
    """The floor: fixed buffers and IPC events. Each kernel is queued before its input is ready."""

    def __init__(self) -> None:
        self.queues = FORK.SimpleQueue(), FORK.SimpleQueue()
        self.page = mmap.mmap(-1, mmap.PAGESIZE)

    def open(self, side: int) -> None:
        self.add_one = AddOne()
        self.output = torch.zeros(PIXELS, dtype=torch.int32, device="cuda")
        self.done = torch.cuda.Event(interprocess=True)
        self.done.record()
        self.queues[side].put((self.output, self.done))
        self.input, self.input_done = self.queues[1 - side].get()
        self.recorded = memoryview(self.page).cast("q")
        self.own, self.other, self.taken = 16 * side, 16 * (1 - side), 0

    def start(self) -> None:
        self.recorded[self.own] += 1

    def hop(self) -> Any:
        self.taken += 1
        while self.recorded[self.other] < self.taken:
            pass
        self.input_done.wait()
        self.add_one(self.input.data_ptr(), self.output.data_ptr())
        self.done.record()
        self.recorded[self.own] += 1
        return self.output

    def close(self) -> None:
        del self.input
