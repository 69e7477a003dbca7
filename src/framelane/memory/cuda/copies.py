"""Copies to, from and within GPUs."""

import ctypes
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple, Self

from framelane._native import Region, allocate_pinned
from framelane.memory.cuda import scratch
from framelane.memory.cuda.driver import Gpu
from framelane.memory.cuda.errors import check
from framelane.memory.cuda.kernel import Kernel
from framelane.memory.layout import MAX_DIMENSIONS


class StridedArray(NamedTuple):
    address: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.

    @classmethod
    def of(
        cls, address: int, itemsize: int, shape: Sequence[int], strides: Sequence[int] | None
    ) -> Self:
        dense = (itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(address, itemsize, tuple(shape), tuple(strides or dense))

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)

    def extent(self) -> tuple[int, int]:
        """The lowest address of a non-empty array, and the one just past its highest."""
        spans = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        below, above = sum(s for s in spans if s < 0), sum(s for s in spans if s > 0)
        return self.address + below, self.address + above + self.itemsize

    def runs(self) -> tuple[int, list[tuple[int, int]]]:
        """The bytes in each unbroken run, and the (length, stride) of the axes around the runs."""
        # An axis of length 1 may have any stride.
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        run = self.itemsize
        while axes and axes[-1][1] == run:
            run *= axes.pop()[0]
        return run, axes


_AXES = MAX_DIMENSIONS + 1
_GATHER = Kernel(
    "gather",
    f"struct Axes {{ long long length[{_AXES}], stride[{_AXES}]; }};"
    """
    extern "C" __global__ void gather(char* to, const char* from, long long count, int unit,
                                      int axis_count, Axes axes) {
      const long long step = (long long)gridDim.x * blockDim.x;
      for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step) {
        const char* source = from;
        long long rest = i;
        for (int axis = axis_count - 1; axis >= 0; --axis) {
          source += rest % axes.length[axis] * axes.stride[axis];
          rest /= axes.length[axis];
        }
        switch (unit) {
          case 16: ((int4*)to)[i] = *(const int4*)source; break;
          case 8: ((long long*)to)[i] = *(const long long*)source; break;
          case 4: ((int*)to)[i] = *(const int*)source; break;
          case 2: ((short*)to)[i] = *(const short*)source; break;
          default: to[i] = *source;
        }
      }
    }
    """,
)


def _gather(gpu: Gpu, to: int, array: StridedArray, stream: int) -> None:
    run, axes = array.runs()
    unit = math.gcd(16, run, to, array.address, *(stride for _, stride in axes))
    axes.append((run // unit, unit))
    table = (ctypes.c_int64 * (2 * _AXES))()
    for i, (length, stride) in enumerate(axes):
        table[i], table[_AXES + i] = length, stride
    count = array.nbytes // unit
    pointers = ctypes.c_void_p(to), ctypes.c_void_p(array.address)
    numbers = ctypes.c_int64(count), ctypes.c_int(unit), ctypes.c_int(len(axes))
    _GATHER.launch(gpu, stream, count, [*pointers, *numbers, table])


def pack(gpu: Gpu, to: int, array: StridedArray, stream: int, *, to_host: bool) -> None:
    """Queue a dense copy of `array` on `stream`."""
    with gpu as cuda:
        if not array.runs()[1]:
            copy = cuda.cuMemcpyDtoHAsync if to_host else cuda.cuMemcpyDtoDAsync
            check(copy(to, array.address, array.nbytes, stream))
        elif not to_host:
            _gather(gpu, to, array, stream)
        else:
            dense = scratch.allocate(gpu, array.nbytes, stream)
            try:
                _gather(gpu, dense, array, stream)
                check(cuda.cuMemcpyDtoHAsync(to, dense, array.nbytes, stream))
            finally:
                cuda.cuMemFreeAsync(dense, stream)


def _copy_now(gpu: Gpu, call: str, to: int, source: int, size: int) -> None:
    with gpu as cuda:
        check(getattr(cuda, call)(to, source, size, gpu.own_stream))
        check(cuda.cuStreamSynchronize(gpu.own_stream))


def upload(gpu: Gpu, to: int, source: int, size: int) -> None:
    _copy_now(gpu, "cuMemcpyHtoDAsync", to, source, size)


def download(gpu: Gpu, to: int, source: int, size: int) -> None:
    _copy_now(gpu, "cuMemcpyDtoHAsync", to, source, size)


def duplicate(gpu: Gpu, to: int, source: int, size: int) -> None:
    """`source` is on `gpu`, or on a peer that it may read."""
    _copy_now(gpu, "cuMemcpyDtoDAsync", to, source, size)


_staging = threading.local()


def staging_buffer(gpu: Gpu, size: int) -> Region:
    """Pinned host memory that is this thread's until its next call."""
    buffer = _staging.buffer = pinned_buffer(gpu, size, getattr(_staging, "buffer", None))
    return buffer


def pinned_buffer(gpu: Gpu, size: int, old: Region | None) -> Region:
    """`old`, if it is large enough."""
    if old is not None and old.size >= size:
        return old
    return allocate_pinned(gpu.ordinal, 1 << max(size - 1, 1 << 15).bit_length())


def fetch(gpu: Gpu, to: int, array: StridedArray, stream: int) -> None:
    """Make a dense copy of `array` on the host, behind the work on `stream`, and wait."""
    pack(gpu, to, array, stream, to_host=True)
    wait_for(gpu, stream)


def wait_for(gpu: Gpu, stream: int) -> None:
    with gpu as cuda:
        check(cuda.cuStreamSynchronize(stream))


def stage(target: Gpu, to: int, gpu: Gpu, array: StridedArray, stream: int) -> None:
    """Copy between GPUs that cannot reach each other, through pinned host memory, and wait."""
    buffer = staging_buffer(gpu, array.nbytes)
    fetch(gpu, buffer.address, array, stream)
    upload(target, to, buffer.address, array.nbytes)
