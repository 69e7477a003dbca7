"""The sampler thread: one per process, there while any profile runs.

It owns the recorder, and other threads ask it to act, so Ctrl-C leaves nothing half changed.
"""

import atexit
import collections
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from framelane import _native
from framelane.errors import Closed, LimitExceeded
from framelane.profile.methods import DEFAULT_INTERVAL_US
from framelane.profile.recorder import Recorder
from framelane.profile.records import Chunk

# Gets each chunk on the sampler thread. It must neither block nor change the chunk.
Sink = Callable[[Chunk], None]


class _Settings(NamedTuple):
    interval_us: float  # The same for every sink.
    gpu: bool


class _Request(NamedTuple):
    sinks: dict[Sink, _Settings]  # Who wants chunks from now on.
    on_done: Callable[[], None]


class _Sampler:
    def __init__(self) -> None:
        self.thread = threading.Thread(target=self._run, name="framelane-sampler", daemon=True)
        self.wanted: dict[Sink, _Settings] = {}  # Under the lock, as is `has_left`.
        self.has_left = False
        self.requests = collections.deque[_Request]()
        self.recorder: Recorder | None = None
        self._served: dict[Sink, _Settings] = {}

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            while not self.has_left:
                if self.requests:
                    self._serve(self.requests.popleft())
                elif self.recorder is not None and (chunk := self.recorder.record()):
                    self._deliver(chunk)
        finally:
            self.has_left = True
            if self.recorder is not None:
                self.recorder.stop()

    def _serve(self, request: _Request) -> None:
        recorder, gpu = self.recorder, any(settings.gpu for settings in request.sinks.values())
        if recorder is not None and request.sinks:
            self._deliver(recorder.cut(then_gpu=gpu))
        elif recorder is not None:
            last, self.recorder = recorder.stop(), None
            self._deliver(last)
        elif request.sinks:
            self.recorder = Recorder(*{settings.interval_us for settings in request.sinks.values()})
            self.recorder.start(gpu=gpu)
        self._served = request.sinks
        with _lock:
            self.has_left = not (self._served or self.requests)
        request.on_done()

    def _deliver(self, chunk: Chunk) -> None:
        for sink in self._served:
            sink(chunk)


_lock = threading.RLock()
_sampler: _Sampler | None = None


def start(sink: Sink, interval_us: float | None, *, gpu: bool) -> None:
    """Returns at once, and `flush` waits for it. With no interval, any running one will do."""
    global _sampler
    if sys.is_finalizing():
        raise Closed("Python is exiting, so no profile can start")
    with _lock:
        if (sampler := _live_sampler()) is None:
            sampler = _Sampler()
        running = next((settings.interval_us for settings in sampler.wanted.values()), None)
        if interval_us and running and interval_us != running:
            raise ValueError(
                f"this process is being sampled every {running:g} microseconds, so it cannot be "
                f"every {interval_us:g} too. Give that interval or none, or stop the other profile."
            )
        settings = _Settings(running or interval_us or DEFAULT_INTERVAL_US, gpu)
        _ask(sampler, {**sampler.wanted, sink: settings})
        if sampler is not _sampler:
            _sampler = sampler
            try:
                sampler.thread.start()
            except RuntimeError as error:
                raise LimitExceeded(
                    f"the profiler needs one thread ({error}). Check ulimit -u and ulimit -v."
                ) from None


def stop(sink: Sink, on_done: Callable[[], None] = lambda: None) -> None:
    """Returns at once, and `flush` waits for it. `on_done` follows the sink's last chunk."""
    with _lock:
        if (sampler := _live_sampler()) is not None:
            _ask(sampler, {s: w for s, w in sampler.wanted.items() if s != sink}, on_done)
            return
    on_done()


def flush(timeout: float = math.inf) -> None:
    """Wait until all that was asked for has happened, and every sink has all that was seen."""
    if sys.is_finalizing():  # The thread never runs again.
        return
    done = threading.Event()
    with _lock:
        sampler = _live_sampler()
        if sampler is None or sampler.thread.ident == threading.get_ident():
            return
        _ask(sampler, sampler.wanted, done.set)
    deadline = time.monotonic() + timeout
    while not done.wait(0.1) and sampler.thread.is_alive() and time.monotonic() < deadline:
        pass
    if sampler.has_left:
        sampler.thread.join()


def _live_sampler() -> _Sampler | None:
    if _sampler is None or not _sampler.thread.is_alive():
        return None
    if _sampler.has_left:
        _sampler.thread.join()
        return None
    return _sampler


def _ask(
    sampler: _Sampler, sinks: dict[Sink, _Settings], on_done: Callable[[], None] = lambda: None
) -> None:
    sampler.wanted = sinks
    sampler.requests.append(_Request(sinks, on_done))
    _native.wake_sampler()


@atexit.register
def _stop_all() -> None:
    with _lock:
        if (sampler := _live_sampler()) is not None:
            _ask(sampler, {})
    flush()


def _start_afresh() -> None:
    global _lock, _sampler
    inherited, _sampler, _lock = _sampler, None, threading.RLock()
    if inherited is not None and inherited.recorder is not None:
        inherited.recorder.abandon()


os.register_at_fork(after_in_child=_start_afresh)
