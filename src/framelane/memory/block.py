"""Memory: a block that other processes can map through its descriptor."""

import fcntl
import operator
import os
import stat
import weakref
from typing import Any, Self

from framelane import _native
from framelane._native import Descriptor, Region
from framelane.errors import AccessDenied, Closed, LimitExceeded
from framelane.memory.cuda.driver import Gpu
from framelane.memory.device import device_name, ordinal_of, resolve_device
from framelane.memory.layout import Shape, as_shape, layout_for
from framelane.memory.view import array_at

_MAX_SIZE = 1 << 62


class Block:
    """A descriptor, and its mapping once somebody needs it. Both go with the last reference."""

    def __init__(
        self, file: Descriptor, size: int, gpu: Gpu | None, *, offset: int = 0, writable: bool
    ) -> None:
        self.file = file
        self.size = size
        self.gpu = gpu
        self.offset = offset
        self.writable = writable
        self._region: Region | None = None

    @classmethod
    def create(cls, size: int, gpu: Gpu | None) -> Self:
        if size > _MAX_SIZE:
            raise LimitExceeded(f"{size} bytes of memory are needed, which no machine has")
        file, region = _native.create_block(size, ordinal_of(gpu))
        block = cls(file, size, gpu, writable=True)
        block._region = region
        return block

    def region(self) -> Region:
        if self._region is None:
            place = self.file, self.size, self.offset, ordinal_of(self.gpu)
            self._region = _native.map_block(*place, self.writable)
        return self._region


# The blocks of which a Memory has given out arrays. Each reference removes itself.
_in_use: set[weakref.ref[Block]] = set()


def any_memory_in_use() -> bool:
    return bool(_in_use)


def block_holding(start: int, end: int) -> Block | None:
    """The block of an open Memory in which these addresses lie."""
    for reference in list(_in_use):
        if (block := reference()) is not None:
            address = block.region().address
            if address <= start and end <= address + block.size:
                return block
    return None


class Memory:
    """A shareable block of host or GPU memory. Make one with `create` or `from_fd`."""

    def __init__(self, block: Block) -> None:
        if not isinstance(block, Block):
            raise TypeError("use Memory.create(size) or Memory.from_fd(fd, size)")
        self._block: Block | None = block
        self._lease: _native.Lease | None = None  # It knows the GPU users of all the arrays.
        self._size = block.size
        self._device = device_name(block.gpu)

    @classmethod
    def create(cls, size: int, *, device: str = "cpu") -> Self:
        """Allocate `size` writable bytes. Their number is sealed, and they are reserved now.

        Raises:
            LimitExceeded: that much memory is not available.
            DeviceError: `device` is a GPU that is missing.
        """
        return cls(Block.create(_positive(size), resolve_device(device)))

    @classmethod
    def from_fd(
        cls, fd: int, size: int, *, offset: int = 0, writable: bool = False, device: str = "cpu"
    ) -> Self:
        """Refer to `size` bytes of `fd`, from any `offset`. The caller still owns `fd`.

        Raises:
            ValueError: the range lies outside the file.
            AccessDenied: `writable` is asked of a descriptor that is not.
        """
        size, offset = _positive(size), operator.index(offset)
        if offset < 0:
            raise ValueError(f"offset must be 0 or more, not {offset}")
        gpu = resolve_device(device)
        try:
            file = Descriptor.duplicate(max(min(operator.index(fd), (1 << 31) - 1), -1))
        except OSError:
            raise ValueError(f"{fd} is not an open file descriptor") from None
        block = Block(file, size, gpu, offset=offset, writable=bool(writable))
        if gpu is not None:
            _require_within(offset, size, _MAX_SIZE, "largest block")
            block.region()  # Only mapping it tells how large a GPU block is.
            return cls(block)
        status = os.fstat(file.fileno())
        if stat.S_ISDIR(status.st_mode):
            raise ValueError(f"descriptor {fd} is a folder, not a file")
        _require_within(offset, size, status.st_size, "file")
        if fcntl.fcntl(file, fcntl.F_GETFL) & (os.O_WRONLY | os.O_PATH):
            raise AccessDenied(f"descriptor {fd} is not open for reading")
        if writable and not file.is_writable:
            raise AccessDenied(f"descriptor {fd} is read-only or sealed. Pass writable=False.")
        return cls(block)

    @property
    def size(self) -> int:
        """In bytes."""
        return self._size

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._device

    def fileno(self) -> int:
        """The descriptor to pass to another process. It is valid until `close()`."""
        return self._open().file.fileno()

    def array(self, shape: Shape, dtype: Any, *, offset: int = 0) -> Any:
        """A dense array at `offset`, with no copy: NumPy on the host, a View on a GPU.

        Raises:
            ValueError: the array would lie outside the block.
        """
        block, offset = self._open(), operator.index(offset)
        try:
            layout = layout_for(as_shape(shape), dtype)
        except LimitExceeded as error:
            raise ValueError(str(error)) from None
        _require_within(offset, layout.size, self._size, "block")
        region = block.region()
        _in_use.add(weakref.ref(block, _in_use.discard))
        whole = self._lease = self._lease or _native.lend(region, region.address, None)
        # The array keeps this object, so that it can go to a server by reference.
        lease = _native.lend_part(whole, region.address + offset, self)
        return array_at(lease, layout, 0, writable=block.writable)

    def close(self) -> None:
        """Close the descriptor. Arrays taken from the block stay valid."""
        self._block = self._lease = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "" if self._block else ", closed"
        return f"<Memory of {self._size} bytes on {self._device}{state}>"

    def __reduce__(self) -> str:
        raise TypeError("Memory cannot be pickled. Send fileno(), and use Memory.from_fd there.")

    def _open(self) -> Block:
        if self._block is None:
            raise Closed("this Memory is closed")
        return self._block


def _positive(size: int) -> int:
    size = operator.index(size)
    if size < 1:
        raise ValueError(f"size must be 1 or more, not {size}")
    return size


def _require_within(offset: int, size: int, limit: int, what: str) -> None:
    if offset < 0 or offset + size > limit:
        raise ValueError(f"{size} bytes at offset {offset} lie outside the {what} of {limit} bytes")
