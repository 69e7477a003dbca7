"""Samples each GPU that this process uses, from when it has a context there."""

import contextlib
import os
from typing import TYPE_CHECKING

from framelane.errors import DeviceError
from framelane.profile.cupti import driver
from framelane.profile.cupti.availability import why_unavailable
from framelane.profile.records import PcCount

if TYPE_CHECKING:
    from framelane.profile.cupti.session import Session


class PcSampler:
    """For one run, and one thread at a time. A fork's copy does nothing.

    Each method may raise DeviceError, with the reason and the remedy. Sampling has then stopped.
    """

    def __init__(self, interval_us: float) -> None:
        self._interval_us = interval_us
        self._running_in: int | None = None
        self._session: Session | None = None

    def start(self) -> None:
        """A program that has yet to start CUDA is left alone until a `drain` finds that it has."""
        if reason := why_unavailable():
            raise DeviceError(reason)
        self._running_in = os.getpid()
        self._poll()

    def has_gpu(self) -> bool:
        return self._session is not None and self._session.has_gpu()

    def drain(self) -> tuple[list[PcCount], int]:
        """The samples since the last call, and how many were lost."""
        if self._running_in == os.getpid():
            self._poll()
        return self._session.take() if self._session else ([], 0)

    def stop(self) -> None:
        """One more `drain` gives the rest."""
        running_in, self._running_in = self._running_in, None
        if self._session and running_in == os.getpid():
            self._session.close()

    def _poll(self) -> None:
        try:
            if devices := driver.started_devices():
                # Not sooner: it imports NumPy, which the program may want to set up first.
                from framelane.profile.cupti.session import Session

                self._session = self._session or Session(self._interval_us)
                self._session.poll(devices)
        except DeviceError:
            with contextlib.suppress(DeviceError):
                self.stop()
            raise
