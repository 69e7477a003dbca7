"""The GPU method. When it fails, each chunk says why, and the other methods go on."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from framelane.errors import DeviceError
from framelane.profile import cupti
from framelane.profile.records import Chunk, PcCount

_DEVICE_FILES = b" /dev/nvidia"
_FIRST_LOOK_NS = 1_000_000_000
_HOW_TO_TURN_ON = (
    "a GPU was in use, but sampling it is off, since that slows each kernel's launch. Turn it on "
    "with --gpu, or Profile(gpu=True)."
)


class UnsampledGpu:
    """Stands in while the method is off, and says how to turn it on if the process uses a GPU.

    Such a process has mapped the driver's device files, which shows without a call to CUDA.
    """

    def __init__(self) -> None:
        self._is_used = False
        self._began_ns = time.monotonic_ns()
        self._next_look_ns = self._began_ns + _FIRST_LOOK_NS

    def drain_into(self, chunk: Chunk, *, may_be_last: bool) -> None:
        if not self._is_used and (may_be_last or chunk.end_ns >= self._next_look_ns):
            # Ever more rarely, because a large program's list of mappings is slow to read.
            self._next_look_ns = 2 * chunk.end_ns - self._began_ns
            with contextlib.suppress(OSError):  # The program may have used up its descriptors.
                self._is_used = _DEVICE_FILES in Path("/proc/self/maps").read_bytes()
        if self._is_used:
            chunk.unavailable["gpu"] = _HOW_TO_TURN_ON


class Gpu:
    def __init__(self, interval_us: float) -> None:
        self._interval_us = interval_us
        self._sampler: cupti.PcSampler | None = None
        self._failure: str | None = None
        self._pcs: list[PcCount] = []
        self._lost = 0

    def start(self) -> None:
        with self._noting_failure():
            self._sampler = cupti.PcSampler(self._interval_us)
            self._sampler.start()

    def stop(self) -> None:
        """The last samples are in the next chunk."""
        sampler, self._sampler = self._sampler, None
        if sampler is not None:
            with self._noting_failure():
                sampler.stop()
                self._take_from(sampler)

    def poll(self) -> None:
        """Looks for a first context. After that once a chunk will do, and costs less."""
        if self._sampler is not None and not self._sampler.has_gpu():
            self._take_from(self._sampler)

    def drain_into(self, chunk: Chunk) -> None:
        if self._sampler is not None:
            self._take_from(self._sampler)
        chunk.pcs, self._pcs = self._pcs, []
        if self._lost:
            chunk.lost["gpu"] = self._lost
        if self._failure is not None:
            chunk.unavailable["gpu"] = self._failure
        self._lost = 0

    def _take_from(self, sampler: cupti.PcSampler) -> None:
        with self._noting_failure():
            pcs, lost = sampler.drain()
            self._pcs += pcs
            self._lost += lost

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            self._failure = self._failure or str(error)
            self.stop()
