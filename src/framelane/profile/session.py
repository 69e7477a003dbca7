"""A profile of this process."""

import os
import threading
from pathlib import Path
from typing import Self

from framelane.errors import Closed
from framelane.profile import sampler
from framelane.profile.methods import check_interval
from framelane.profile.records import Chunk
from framelane.profile.store import Store


class Profile:
    """Records this process's lanes and Python stacks during a `with` block.

    Profiles may overlap, on any threads. They share one sampler, and so one interval.

    Args:
        interval_us: the mean gap between samples, from 100 to 100,000 microseconds. By default
            that of a profile that is running, or else 20,000.
        gpu: whether to sample GPU instructions too. That slows launches, and keeps other
            profilers out.
    """

    def __init__(self, interval_us: float | None = None, *, gpu: bool = False) -> None:
        self._interval_us = check_interval(interval_us)
        self._gpu = gpu
        self._store = Store()
        self._unused = threading.Lock()

    def __enter__(self) -> Self:
        """Raises ValueError if a profile with another interval is running."""
        if not self._unused.acquire(blocking=False):
            raise Closed("a Profile runs once. Make a new one.")
        try:
            sampler.start(self._store.add, self._interval_us, gpu=self._gpu)
            sampler.flush()
        except BaseException:
            sampler.stop(self._store.add)
            self._unused.release()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        sampler.stop(self._store.add)
        sampler.flush()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what has been seen so far as a trace, for Perfetto and `framelane report`.

        It replaces a file at `path`, as `numpy.save` does, but only with a whole trace.
        """
        from framelane._output import OutputFile
        from framelane.profile import report

        with OutputFile(Path(path), overwrite=True, allow_pipe=True) as file:
            report.save(self._chunks(), file)

    def summary(self) -> str:
        """The finding, then the hottest functions, kernels and stall reasons, so far."""
        from framelane.profile import report

        return report.summarize(self._chunks())

    def _chunks(self) -> list[Chunk]:
        if not self._unused.locked():
            raise ValueError("this Profile has not run. Use it in a `with` statement first.")
        sampler.flush()
        return self._store.chunks()
