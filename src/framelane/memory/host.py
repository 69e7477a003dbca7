"""Host memory: anonymous files, which need no /dev/shm and vanish with their last user."""

import fcntl
import mmap
import os
import threading
from typing import Literal

from framelane import _native
from framelane.memory.cuda.driver import Gpu
from framelane.memory.cuda.pinning import pin
from framelane.memory.descriptor import Descriptor
from framelane.memory.limits import naming_limits, require_headroom
from framelane.memory.region import Region

# The kernel's numbers. A Python built against an old libc, as conda's are, has no names for them.
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW, _SEAL_WRITE, _SEAL_FUTURE_WRITE = 1, 2, 4, 8, 16

# A write goes to a private copy, or ends the process with a message. None is where there is none.
Edits = Literal["private", "fatal"] | None


def create_file(size: int, purpose: str) -> Descriptor:
    """A file of fixed size whose pages all exist, so that touching it never raises SIGBUS."""
    require_headroom(size)  # First, since it needs a descriptor, and the file may take the last.
    with naming_limits(size):
        file = Descriptor(_native.create_sealable_file(f"framelane-{purpose}"))
        try:
            os.posix_fallocate(file.fileno(), 0, size)
            fcntl.fcntl(file, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW)
        except BaseException:
            file.close()  # The traceback would keep its pages.
            raise
    return file


def forbid_new_writers(file: Descriptor) -> None:
    """From now on only the mappings that exist can change the file."""
    fcntl.fcntl(file, _ADD_SEALS, _SEAL_FUTURE_WRITE | _SEAL_SEAL)


def _seals(file: Descriptor) -> int:
    try:
        return fcntl.fcntl(file, _GET_SEALS)
    except OSError:  # Only anonymous files have seals.
        return 0


def is_safe_to_map(file: Descriptor, size: int) -> bool:
    """Whether `size` bytes exist, and no peer can take them away."""
    return bool(_seals(file) & _SEAL_SHRINK) and os.fstat(file.fileno()).st_size >= size


def is_readable(file: Descriptor) -> bool:
    return not fcntl.fcntl(file, fcntl.F_GETFL) & (os.O_WRONLY | os.O_PATH)


def is_writable(file: Descriptor) -> bool:
    opened_to_write = fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR
    return opened_to_write and not _seals(file) & (_SEAL_WRITE | _SEAL_FUTURE_WRITE)


class HostRegion(Region):
    """`edits` is for writes through views that are flagged read-only, which torch allows."""

    def __init__(
        self,
        file: Descriptor,
        size: int,
        offset: int,
        *,
        writable: bool,
        populate: bool = False,
        edits: Edits = None,
    ) -> None:
        lead = offset % mmap.PAGESIZE
        place = file.fileno(), lead + size, offset - lead
        with naming_limits(size):
            self._mapping = _native.Mapping(*place, writable, populate)
            super().__init__(self._mapping.address + lead, size, None)
            if edits == "private":
                self.editable = _native.EditableMapping(*place, self._mapping)
            elif edits == "fatal":
                self._notice = _native.ReadOnlyNotice(self._mapping, lead + size)
        self._writable = writable
        self._unpinned = threading.Lock()
        self._pinned_distance: int | None = None

    def pinned_address(self, gpu: Gpu, address: int) -> int | None:
        if (shared := self.shared_address(address)) is None:
            return None
        if self._unpinned.acquire(blocking=False):
            size = self.address + self.size - self._mapping.address
            if pinned := pin(gpu, self, self._mapping, size, writable=self._writable):
                self._pinned_distance = pinned - self._mapping.address
        return None if self._pinned_distance is None else shared + self._pinned_distance
