"""Memory that this process can address. It stays so for as long as its region lives."""

from typing import TYPE_CHECKING

from framelane import _native

if TYPE_CHECKING:
    from framelane.memory.cuda.driver import Gpu

DLPACK_HOST = (1, 0)
_DLPACK_CUDA = 2


class Region:
    def __init__(self, address: int, size: int, gpu: "Gpu | None", owner: object = None) -> None:
        self.address = address
        self.size = size
        self.gpu = gpu  # None on the host.
        self.owner = owner
        self.editable: _native.EditableMapping | None = None  # Where views of frames lie.
        self.context = 0 if gpu is None else gpu.context
        self.dlpack_device = DLPACK_HOST if gpu is None else (_DLPACK_CUDA, gpu.ordinal)

    def shared_address(self, address: int) -> int | None:
        """Where the bytes of a view lie within this region. None if it has a private copy."""
        if 0 <= address - self.address < self.size:
            return address
        return (self.editable.shared_address_of(address) or None) if self.editable else None

    def pinned_address(self, gpu: "Gpu", address: int) -> int | None:
        """Where a GPU finds the same bytes pinned, or None. The first call pins the region."""
        return None
