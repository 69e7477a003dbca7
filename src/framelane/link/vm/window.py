"""This process's window on a region that a guest shares with its host."""

import ctypes
import errno
import fcntl
import os
import stat

from framelane import _native
from framelane.errors import (
    AccessDenied,
    DeviceError,
    Error,
    LimitExceeded,
    NameInUse,
    ProtocolError,
)
from framelane.link.vm.address import VmAddress
from framelane.memory.descriptor import Descriptor
from framelane.memory.host import Edits, HostRegion
from framelane.memory.limits import naming_limits

START = _native.BAR_OFFSET  # What lies before it is another protocol's, and never mapped to write.
FMVK_MAGIC = b"FMVK"
_LANE_MAGIC = _native.BAR_MAGIC.to_bytes(8, "little")
_LOOKING_GLASS_OFFSETS = (0, 8064)  # Up to its release B7, and since.
_SMALLEST_FMVK, _SMALLEST_LANE = START + 64, 4 << 20


class NoRegion(DeviceError):
    """The backing file is missing or empty, as it is until QEMU starts."""


class Window:
    """`memory` is the region from START on."""

    def __init__(self, address: VmAddress, *, writable: bool) -> None:
        self.address = address
        self.file = self._open(os.O_RDWR if writable else os.O_RDONLY)
        self._status = os.fstat(self.file.fileno())
        self.size = self._status.st_size
        if not stat.S_ISREG(self._status.st_mode):
            raise DeviceError(f"{address.path} is not a file. Name the one in QEMU's mem-path.")
        if self.size == 0:
            raise NoRegion(f"{address.path} is empty. Start the guest, or size it with truncate.")
        if self.size < (smallest := _SMALLEST_FMVK if address.is_fmvk else _SMALLEST_LANE):
            raise LimitExceeded(
                f"{address.path} has {self.size} bytes, but at least {smallest} are needed. "
                "Give the ivshmem device a larger size."
            )
        self._first_mib = self.map(0, START, writable=False)
        self.memory = self.map(START, self.size - START, writable=writable)

    def map(self, offset: int, size: int, *, writable: bool, edits: Edits = None) -> HostRegion:
        try:
            return HostRegion(self.file, size, offset, writable=writable, edits=edits)
        except OSError as error:
            raise self._explain(error) from None

    def read(self, offset: int, size: int) -> bytes:
        """A private copy. A BAR answers read() with an error, so it is made from the mapping."""
        region, base = (self._first_mib, 0) if offset < START else (self.memory, START)
        return ctypes.string_at(region.address + offset - base, size)

    def word_at(self, offset: int) -> int:
        """The address of a word at or after START, for as long as this window lives."""
        return self.memory.address + offset - START

    def is_in_use(self, refusal: type[Error]) -> bool:
        """Whether the address's own format is there. Raises `refusal` if another one is."""
        magic, path = self.read(START, 8), self.address.path
        if any(self.read(offset, 4) == b"LGMP" for offset in _LOOKING_GLASS_OFFSETS):
            raise refusal(
                f"{path} is in use by Looking Glass, which takes all of it. Give framelane an "
                "ivshmem device of its own."
            )
        if magic.startswith(FMVK_MAGIC) or magic == _LANE_MAGIC:
            if magic.startswith(FMVK_MAGIC) == self.address.is_fmvk:
                return True
            user, scheme = ("FMVK", "fmvk") if magic != _LANE_MAGIC else ("framelane", "ivshmem")
            raise refusal(
                f'{path} is in use by {user}. Open it with "{scheme}:", or use another ivshmem '
                "device. If nothing uses it any more, fill it with zeros."
            )
        if any(magic[:4]):
            raise ProtocolError(
                f"{path} has the unknown magic {magic.hex()} at offset {START:#x}. Check the "
                "address. If nothing uses this region any more, fill it with zeros."
            )
        return False

    def is_replaced(self) -> bool:
        """Whether the path leads elsewhere by now, as after a guest's restart with a new file."""
        try:
            return not os.path.samestat(self._status, os.stat(self.address.path))
        except OSError:
            return True

    def lock(self) -> Descriptor:
        """Keep out other writers under this kernel, even while paused, until the result closes."""
        lock = self._open(os.O_RDWR)  # Its own, since a mapping would keep the lock alive.
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise self.taken() from None
        return lock

    def reserve(self) -> None:
        """Give a sparse backing file its pages, so that a full /dev/shm raises no SIGBUS later."""
        if self._status.st_blocks * 512 >= self.size or self.address.path.is_relative_to("/sys"):
            return
        try:
            os.posix_fallocate(self.file.fileno(), START, self.size - START)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                raise LimitExceeded(
                    f"{self.address.path} needs {self.size} bytes, which its file system lacks. "
                    "Free some, or mount it with a larger size."
                ) from None

    def taken(self) -> NameInUse:
        return NameInUse(
            f"lane {self.address} already has a live writer. Stop it, or use another ivshmem "
            "device: a region holds one lane."
        )

    def _open(self, access: int) -> Descriptor:
        try:
            with naming_limits():
                return Descriptor(os.open(self.address.path, access | os.O_CLOEXEC | os.O_NONBLOCK))
        except OSError as error:
            raise self._explain(error) from None

    def _explain(self, error: OSError) -> Error:
        path = self.address.path
        if isinstance(error, FileNotFoundError):
            return NoRegion(f"there is no {path}. Start the guest, or make the file with truncate.")
        if isinstance(error, PermissionError):
            return AccessDenied(
                f"this user may not map {path}. Change its owner or mode. In a guest it is root's, "
                "and a kernel in lockdown (Secure Boot) refuses it to everyone."
            )
        return DeviceError(f"{path} cannot be mapped ({error.strerror}). Check the address.")
