"""All that a Writer owns. The link thread refers only to this, so a Writer can be collected."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from framelane import _native
from framelane.errors import DeviceError, Error
from framelane.lane.draft import Draft
from framelane.lane.pool import Pool
from framelane.lane.stats import ReaderStats, WriterStats
from framelane.link.address import Address
from framelane.link.lobby import outlasting_handover
from framelane.link.messages import Join
from framelane.link.reactor import Timer, get_reactor
from framelane.memory import host
from framelane.memory.cuda.driver import Gpu
from framelane.memory.cuda.errors import RESTART_ADVICE
from framelane.memory.descriptor import Descriptor
from framelane.memory.device import device_name
from framelane.memory.layout import Layout
from framelane.memory.limits import naming_limits

MAX_READERS = 256
_TIDY_EVERY_S = 1.0
_UNATTENDED_GPU_WAIT_S = 10.0


class Publication(ABC):
    """What all kinds of lane have in common. `sockets` and `vm` hold the kinds."""

    draft_type: type[Draft] = Draft
    carries_meta = True
    core: _native.WriterCore
    pool: Pool

    def __init__(self, address: Address, gpu: Gpu | None, max_bytes: int | None) -> None:
        """Each kind goes on to make `core` and `pool`."""
        self.address = address
        self.device = device_name(gpu)
        self.closed = False
        self.reactor = get_reactor()
        self._epoch = time.time_ns()
        self._tidying: Timer | None = None
        self._sources: dict[int, object] = {}

    @property
    def shortage(self) -> str | None:
        """Why new readers cannot be let in at present."""
        return None

    def readers(self) -> dict[int, Join]:
        """Those that are attached, by their ids in the core. Safe from any thread."""
        return {}

    def has_readers(self, count: int) -> bool:
        return len(self.readers()) >= count

    def reader_stats(self) -> tuple[ReaderStats, ...]:
        readers = self.readers()
        return tuple(
            _reader_stats(readers[report.id], report)
            for report in self.core.report_readers()
            if report.id in readers and not report.faulty
        )

    def check(self, layout: Layout) -> Layout:
        """Raises if this kind of lane cannot carry such a frame."""
        return layout

    def failure(self) -> Error:
        """Why the lane has ended without being closed."""
        return DeviceError(
            f"the GPU work behind a frame of lane {self.address} failed, so the lane has ended. "
            f"{RESTART_ADVICE}"
        )

    def open(self, group: int | None) -> None:
        outlasting_handover(self.reactor, lambda: self._listen(group))

    def close(self, failure: str | None = None) -> None:
        """Readers get the frames that the GPU is still finishing, then the end or `failure`."""
        if self.closed:
            return
        try:
            self._await_gpu(None)
        finally:
            self.reactor.call(lambda: self.shut(failure))

    def close_unattended(self, failure: str | None) -> None:
        self._finalize(lambda: self.shut(failure))

    def close_until_exit(self, patience_s: float, failure_if_late: str | None) -> None:
        """Leave the ending to the exit status, unless Python still runs after `patience_s`."""

        def shut() -> None:
            self._shut(self.core.close_until_exit)
            self.reactor.after(patience_s, lambda: self.core.decide_ending(failure_if_late))

        self._finalize(shut)

    def abandon(self) -> None:
        self.shut()

    def keep_until_copied(self, seq: int, sources: object) -> None:
        """GPU arrays must outlive the queued copies that read them."""
        self._sources[seq] = sources
        self._drop_copied_sources()

    def stats(self) -> WriterStats:
        totals = self.core.totals()
        return WriterStats(
            name=self.address.name,
            pid=os.getpid(),
            device=self.device,
            epoch=self._epoch,
            frames=totals.frames,
            bytes_published=totals.bytes,
            bytes_copied=totals.bytes_copied,
            drafts_copied=totals.drafts_copied,
            pool_bytes=self.pool.nbytes,
            slots=self.pool.slot_count,
            waited_s=totals.waited_ns / 1e9,
            readers=self.reader_stats(),
        )

    def _finalize(self, shut: Callable[[], None]) -> None:
        if not self.closed:
            self._await_gpu(_UNATTENDED_GPU_WAIT_S)
            self.reactor.finalize(shut)

    def _await_gpu(self, timeout: float | None) -> None:
        self.core.wait_until(lambda: self.core.totals().unfinished == 0, timeout)

    def _drop_copied_sources(self) -> None:
        totals = self.core.totals()
        for seq in list(self._sources):
            if seq <= totals.frames - totals.unfinished:
                self._sources.pop(seq, None)

    def _listen(self, group: int | None) -> None:
        if self.closed:
            return
        self._welcome_readers(group)
        self.reactor.residents.add(self)
        self._tidy()

    def _tidy(self) -> None:
        self._tidying = self.reactor.after(_TIDY_EVERY_S, self._tidy)
        self.pool.tidy()
        self._drop_copied_sources()

    def shut(self, failure: str | None = None) -> None:
        """Close at once, on the link thread."""
        self._shut(lambda: self.core.close(failure))

    def _shut(self, close_core: Callable[[], None]) -> None:
        if self.closed:
            return
        self.closed = True
        self.reactor.residents.discard(self)
        if self._tidying is not None:
            self._tidying.cancel()
        self._part_with_readers(close_core)
        self.pool.clear()
        self._sources.clear()

    @abstractmethod
    def _welcome_readers(self, group: int | None) -> None:
        """Start letting readers in."""

    @abstractmethod
    def _part_with_readers(self, close_core: Callable[[], None]) -> None:
        """Give up the address, and close the core."""


def create_core(epoch: int, max_bytes: int | None) -> tuple[_native.WriterCore, Descriptor]:
    """A core with a control block of its own, which nobody else can write."""
    control = host.create_file(_native.CONTROL_SIZE, "control")
    with naming_limits(_native.CONTROL_SIZE):
        core = _native.WriterCore.create(control.fileno(), epoch, max_bytes is not None)
    host.forbid_new_writers(control)
    return core, control


def _reader_stats(join: Join, report: _native.ReaderReport) -> ReaderStats:
    return ReaderStats(
        name=join.name,
        pid=join.pid,
        mode=join.mode,
        depth=join.depth,
        max_held=join.max_held,
        latency_us=join.latency_us,
        attached=True,
        received=report.received,
        dropped=report.dropped,
        unread=report.unread,
        held=report.held,
        behind_s=report.behind_ns / 1e9,
        latency_s=report.latency_ns / 1e9,
        stalled_s=report.stalled_ns / 1e9,
    )
