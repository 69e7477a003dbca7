"""GPU memory behind a file descriptor. It lives until its last mapping goes, in any process."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from framelane.errors import DeviceError, LimitExceeded
from framelane.memory.cuda import reaper
from framelane.memory.cuda.driver import Gpu, api
from framelane.memory.cuda.errors import OUT_OF_MEMORY, check
from framelane.memory.descriptor import Descriptor
from framelane.memory.layout import round_up
from framelane.memory.limits import naming_limits
from framelane.memory.region import Region

_GUESSES = 512  # So many sizes share a reservation of addresses, which is the slow part of a guess.


class _Extent(NamedTuple):
    base: int
    mapped: int
    reserved: int


class SharedGpuRegion(Region):
    """Takes over a mapping."""

    gpu: Gpu

    def __init__(
        self, gpu: Gpu, extent: _Extent, offset: int, size: int, *, writable: bool
    ) -> None:
        super().__init__(extent.base + offset, size, gpu)
        self._extent = extent.base, extent.mapped
        self._peers: dict[Gpu, bool] = {}

        def unmap(cuda: Any) -> None:
            cuda.cuMemUnmap(extent.base, extent.mapped)
            cuda.cuMemAddressFree(extent.base, extent.reserved)

        reaper.release_after(self, gpu, unmap)
        check(self._grant(gpu, writable=writable))

    def share_with(self, peer: Gpu) -> bool:
        """Let another GPU read the region directly. False where the driver does not allow it."""
        if peer not in self._peers:
            reachable = check(api().cuDeviceCanAccessPeer(peer.device, self.gpu.device))
            self._peers[peer] = bool(reachable) and not self._grant(peer, writable=False)[0]
        return self._peers[peer]

    def _grant(self, gpu: Gpu, *, writable: bool) -> Any:
        with self.gpu as cuda:
            access = cuda.CUmemAccessDesc()
            access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            access.location.id = gpu.ordinal
            flags = cuda.CUmemAccess_flags
            access.flags = (
                flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                if writable
                else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
            )
            return cuda.cuMemSetAccess(*self._extent, [access], 1)


def _fd_type() -> Any:
    return api().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _properties(gpu: Gpu) -> Any:
    properties = api().CUmemAllocationProp()
    properties.type = api().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = api().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu.ordinal
    properties.requestedHandleTypes = _fd_type()
    return properties


@functools.cache
def granularity(gpu: Gpu) -> int:
    if not gpu.attribute("HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED"):
        raise DeviceError(
            f"{gpu.name} cannot share its memory between processes. Write to a host lane, and "
            'read it with device="cuda".'
        )
    minimum = api().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return int(check(api().cuMemGetAllocationGranularity(_properties(gpu), minimum)))


def create(gpu: Gpu, size: int) -> tuple[Descriptor, SharedGpuRegion]:
    whole = round_up(size, granularity(gpu))
    with gpu as cuda:
        handle = _allocate(cuda, gpu, whole)
        try:
            status, fd = cuda.cuMemExportToShareableHandle(handle, _fd_type(), 0)
            if status:
                with naming_limits():  # The driver's status does not say that none was left.
                    os.close(os.eventfd(0))
            file = Descriptor(int(check((status, fd))))
            os.set_inheritable(file.fileno(), False)
            extent = _map(cuda, handle, [whole])
        finally:
            cuda.cuMemRelease(handle)  # The mapping and the descriptor each keep the memory.
    if extent is None:
        raise DeviceError(f"{gpu.name} could not map {whole} bytes of its own memory")
    return file, SharedGpuRegion(gpu, extent, 0, size, writable=True)


def _allocate(cuda: Any, gpu: Gpu, size: int) -> Any:
    if size <= check(cuda.cuDeviceTotalMem(gpu.device)):
        result = cuda.cuMemCreate(size, _properties(gpu), 0)
        if result[0] == OUT_OF_MEMORY:
            reaper.catch_up(gpu)
            result = cuda.cuMemCreate(size, _properties(gpu), 0)
        if result[0] != OUT_OF_MEMORY:
            return check(result)
    raise LimitExceeded(
        f"{size} bytes of memory are needed, but only {check(cuda.cuMemGetInfo())} are left on "
        f"{gpu.name}. Use smaller frames, or hold fewer."
    )


def open_range(
    gpu: Gpu, file: Descriptor, size: int, offset: int, *, writable: bool
) -> SharedGpuRegion:
    """Raises ValueError unless `file` is a block of `gpu` that holds the range."""
    step = granularity(gpu)
    with gpu as cuda:
        status, handle = cuda.cuMemImportFromShareableHandle(file.fileno(), _fd_type())
        if status:
            raise ValueError(f"the descriptor is not a block of GPU memory ({status.name})")
        try:
            owner = check(cuda.cuMemGetAllocationPropertiesFromHandle(handle)).location.id
            if owner != gpu.ordinal:
                raise ValueError(f"the block is on cuda:{owner}, not on {gpu.name}")
            # A block maps only whole, and no call tells its size. The first guess is right unless
            # the caller wants only a part of it.
            total = check(cuda.cuDeviceTotalMem(gpu.device))
            sizes = range(round_up(offset + size, step), total + 1, step)
            count = 1
            while sizes:
                if (extent := _map(cuda, handle, sizes[:count])) is not None:
                    return SharedGpuRegion(gpu, extent, offset, size, writable=writable)
                sizes, count = sizes[count:], _GUESSES
        finally:
            cuda.cuMemRelease(handle)
    raise ValueError(f"{size} bytes at offset {offset} lie outside the block")


def _map(cuda: Any, handle: Any, sizes: Sequence[int]) -> _Extent | None:
    """None when the block is of none of these sizes, which ascend."""
    size = sizes[-1]
    result = cuda.cuMemAddressReserve(size, 0, 0, 0)
    if result[0] == OUT_OF_MEMORY:
        raise LimitExceeded(
            f"{size} bytes of address space are needed for GPU memory. Raise it with ulimit -v."
        )
    base = int(check(result))
    for guess in sizes:
        if not cuda.cuMemMap(base, guess, 0, handle, 0)[0]:
            return _Extent(base, guess, size)
    cuda.cuMemAddressFree(base, size)
    return None
