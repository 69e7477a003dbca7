"""Frees what the GPU may still be using, after waiting for it on a thread of its own."""

import atexit
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from framelane import _native
from framelane.memory.cuda.driver import Gpu, explain_fault

Release = Callable[[Any], object]  # Gets the driver's API, with the context current.


class _Reaper:
    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Gpu, Release]] = queue.SimpleQueue()
        self.working = threading.Lock()
        self.unstarted = threading.Lock()

    def start(self) -> None:
        if self.unstarted.acquire(blocking=False):
            threading.Thread(target=self._run, name="framelane-reaper", daemon=True).start()

    def _run(self) -> None:
        while True:
            self._release(*self.jobs.get())

    def _release(self, gpu: Gpu, release: Release) -> None:
        try:
            # Each lease left a fence. Waiting for the context would ruin graph captures.
            _native.wait_for_fences()
            with self.working, gpu as cuda:
                release(cuda)
        except Exception:
            logging.getLogger("framelane").exception("could not free GPU memory")


_reaper = _Reaper()


def release_after(owner: object, gpu: Gpu, release: Release) -> None:
    """Call `release` once `owner` is gone and the GPU is done with all leases that died before."""
    _reaper.start()
    weakref.finalize(owner, _reaper.jobs.put, (gpu, release)).atexit = False


def catch_up(gpu: Gpu) -> None:
    """Wait until everything that is already due has been freed."""
    done = threading.Event()
    _reaper.start()
    _reaper.jobs.put((gpu, lambda cuda: done.set()))
    done.wait(timeout=10)


def _replace_reaper() -> None:
    # What the parent allocated is queued for a thread that does not exist here, and stays so.
    global _reaper
    _reaper = _Reaper()


@atexit.register
def _leave_the_driver() -> None:
    """No thread may be inside the driver when the process tears it down."""
    explain_fault()
    _reaper.working.acquire(timeout=10)
    _native.stop_gpu_watcher()


os.register_at_fork(after_in_child=_replace_reaper)
