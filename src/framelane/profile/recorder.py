"""Runs the three methods, and cuts what they see into chunks. Lives on the sampler thread."""

import os
import sys
import time

from framelane._text import storable, without_secrets
from framelane.profile.gpu import Gpu, UnsampledGpu
from framelane.profile.lanes import Lanes
from framelane.profile.records import Chunk
from framelane.profile.stacks import Stacks

_POLL_NS = 100_000_000
_CHUNK_NS = 500_000_000
_MAX_NAME_LENGTH = 80


def new_chunk(interval_us: float) -> Chunk:
    now = time.monotonic_ns()
    return Chunk(
        pid=os.getpid(), process=_process_name(), start_ns=now, end_ns=now, interval_us=interval_us
    )


class Recorder:
    def __init__(self, interval_us: float) -> None:
        self._stacks = Stacks(interval_us)
        self._lanes = Lanes()
        self._gpu: Gpu | None = None
        self._unsampled_gpu = UnsampledGpu()
        self._chunk = new_chunk(interval_us)
        self._began_ns = self._chunk.start_ns

    def start(self, *, gpu: bool) -> None:
        if gpu:
            self._start_gpu()  # First, because it may take a while.
        self._began_ns = self._chunk.start_ns = time.monotonic_ns()
        self._lanes.start()
        self._stacks.start()

    def record(self) -> Chunk | None:
        """For up to a tenth of a second, or until it is woken. Returns a chunk when one is due."""
        self._stacks.sample_until(time.monotonic_ns() + _POLL_NS)
        # The first ones are short, for processes that are killed young, as a Pool's workers are.
        start_ns = self._chunk.start_ns
        if time.monotonic_ns() - start_ns >= min(start_ns - self._began_ns, _CHUNK_NS):
            return self._take_chunk(may_be_last=False)
        self._lanes.poll(self._chunk)
        if self._gpu is not None:
            self._gpu.poll()
        return None

    def cut(self, *, then_gpu: bool) -> Chunk:
        """The chunk has all that was seen so far, with the last GPU samples if those end here."""
        if not then_gpu and self._gpu is not None:
            self._gpu.stop()
        chunk = self._take_chunk(may_be_last=True)
        if not then_gpu:
            self._gpu = None
        elif self._gpu is None:
            self._start_gpu()
        return chunk

    def stop(self) -> Chunk:
        try:
            return self.cut(then_gpu=False)
        finally:
            self._stacks.stop()
            self._lanes.stop()

    def abandon(self) -> None:
        """In the child of a fork, where the core has stopped tracing and CUDA is unusable."""
        self._stacks.stop()

    def _start_gpu(self) -> None:
        self._gpu = Gpu(self._chunk.interval_us)
        self._gpu.start()

    def _take_chunk(self, *, may_be_last: bool) -> Chunk:
        chunk, self._chunk = self._chunk, new_chunk(self._chunk.interval_us)
        chunk.end_ns, chunk.process = self._chunk.start_ns, self._chunk.process
        for method in (self._lanes, self._stacks, self._gpu):
            if method is not None:
                method.drain_into(chunk)
        if self._gpu is None:
            self._unsampled_gpu.drain_into(chunk, may_be_last=may_be_last)
        return chunk


def _process_name() -> str:
    current_process = getattr(sys.modules.get("multiprocessing"), "current_process", None)
    if current_process is not None and (name := current_process().name) != "MainProcess":
        return storable(name)[:_MAX_NAME_LENGTH]
    words = [os.path.basename(word) if os.path.isabs(word) else word for word in sys.orig_argv]
    return storable(" ".join(map(without_secrets, " ".join(words).split())) or "python")[
        :_MAX_NAME_LENGTH
    ]
