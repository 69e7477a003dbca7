"""Private GPU memory for frames that were moved there. It is freed in stream order."""

import functools

from framelane import _native
from framelane.memory.cuda.driver import Gpu
from framelane.memory.cuda.errors import check

_KEPT_BYTES = 256 << 20  # Kept for the next frames, not given back to the driver.


@functools.cache
def _pool(gpu: Gpu) -> int:
    with gpu as cuda:
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = gpu.ordinal
        pool = check(cuda.cuMemPoolCreate(properties))
        names = cuda.CUmemPool_attribute
        threshold = cuda.cuuint64_t(_KEPT_BYTES)
        check(cuda.cuMemPoolSetAttribute(pool, names.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, threshold))
        # Otherwise a read could wait for the consumer's kernels, only to reuse their memory.
        waits = names.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES
        check(cuda.cuMemPoolSetAttribute(pool, waits, 0))
    return int(pool)


def allocate(gpu: Gpu, size: int, stream: int) -> int:
    """Pairs with cuMemFreeAsync."""
    return _native.allocate_scratch(size, gpu.ordinal, _pool(gpu), stream)


def lend(gpu: Gpu, size: int) -> _native.Lease:
    """Usable on `gpu.own_stream`. It is freed behind the work of its users."""
    return _native.lend_scratch(size, gpu.ordinal, _pool(gpu), gpu.own_stream)


def upload(gpu: Gpu, source: _native.Lease, size: int, *, may_queue: bool) -> _native.Lease:
    """A copy of host bytes. With `may_queue` it may still be running on `gpu.own_stream`."""
    return _native.upload(source, size, gpu.ordinal, _pool(gpu), gpu.own_stream, may_queue)
