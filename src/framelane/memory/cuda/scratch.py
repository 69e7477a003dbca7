"""Private GPU memory for frames that were moved there. It is freed in stream order."""

import functools
from typing import Any

from framelane import _native
from framelane.errors import LimitExceeded
from framelane.memory.cuda.driver import Gpu
from framelane.memory.cuda.errors import OUT_OF_MEMORY, check

_KEPT_BYTES = 256 << 20  # Kept for the next frames, not given back to the driver.


@functools.cache
def _pool(gpu: Gpu) -> Any:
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
    return pool


def allocate(gpu: Gpu, size: int, stream: int) -> int:
    """Pairs with cuMemFreeAsync."""
    with gpu as cuda:
        result = cuda.cuMemAllocFromPoolAsync(max(size, 1), _pool(gpu), stream)
    if result[0] == OUT_OF_MEMORY:
        raise LimitExceeded(
            f"{size} bytes of memory are needed, but {gpu.name} is full. Hold fewer frames."
        )
    return int(check(result))


def lend(gpu: Gpu, size: int) -> _native.Lease:
    """Usable on `gpu.own_stream`. It is freed behind the work of its users."""
    address = allocate(gpu, size, gpu.own_stream)
    return _native.lend_scratch(address, size, gpu.ordinal, gpu.own_stream)
