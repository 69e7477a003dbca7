"""All that the Writer of an ivshmem lane owns."""

from collections.abc import Callable

from framelane import _native
from framelane.errors import Error, NameInUse
from framelane.lane.publication import Publication
from framelane.lane.vm.pool import BarPool
from framelane.lane.vm.seating import Seating
from framelane.link.messages import Join
from framelane.link.vm.address import VmAddress
from framelane.link.vm.bar import Bar, new_token
from framelane.link.vm.heartbeat import allowed_silence, next_beat_s
from framelane.link.vm.window import Window
from framelane.memory.cuda.driver import Gpu
from framelane.memory.limits import naming_limits


class BarPublication(Publication):
    def __init__(self, address: VmAddress, gpu: Gpu | None, max_bytes: int | None) -> None:
        super().__init__(address, gpu, max_bytes)
        silence_s, window = allowed_silence(), Window(address, writable=True)
        self._bar, self._epoch = Bar(window), new_token()
        self._bar.holds_lane(NameInUse)  # Before anything is done to another's region.
        self._lock = window.lock()
        try:
            window.reserve()
            self._bar.take_over(self._epoch, silence_s)
            with naming_limits():
                self.core = _native.WriterCore.create_in_bar(window.file.fileno(), self._epoch)
        except BaseException:
            self._lock.close()  # The traceback would keep it.
            raise
        self.pool = BarPool(self.reactor, self.core, window, max_bytes)
        self._seating = Seating(self._bar, self.core, self._epoch, silence_s)

    def readers(self) -> dict[int, Join]:
        return self._seating.readers()

    def failure(self) -> Error:
        if not self.core.was_replaced:
            return super().failure()
        return NameInUse(
            f"another writer took lane {self.address} while this one was silent. Stop one of "
            "them. If this machine is paused at times, raise FRAMELANE_SILENCE_S."
        )

    def _welcome_readers(self, group: int | None) -> None:
        self._beat()

    def _beat(self) -> None:
        if self.closed:
            return
        if self._bar.header["owner"] == self._epoch:
            self.reactor.after(next_beat_s(), self._beat)
            self._seating.beat()

    def _part_with_readers(self, close_core: Callable[[], None]) -> None:
        close_core()
        self._lock.close()
