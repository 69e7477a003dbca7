"""Shared host memory as OpenCL buffers, each small enough for one allocation."""

import ctypes
import mmap
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane._native import Region
from framelane.memory.opencl.driver import api

# A discrete GPU mirrors a whole zone in its own memory, however little of it is read.
LARGEST_ZONE = 512 << 20


class Uploader:
    """Copies from the host to one device, for any number of threads.

    All copies share one in-order queue, since a zone must not be read while any of it is mapped.
    """

    def __init__(self, device: Any, allocation_cap: int) -> None:
        cl = self._cl = api()
        self.allocation_cap = allocation_cap
        self.context = cl.Context([device])
        self._queue = cl.CommandQueue(self.context)
        self._zone_size = min(allocation_cap, LARGEST_ZONE) // mmap.PAGESIZE * mmap.PAGESIZE
        self._zones = weakref.WeakKeyDictionary[Region, dict[int, Any]]()
        self._lock = threading.Lock()

    def copy_shared(self, to: Any, offset: int, region: Region, address: int, size: int) -> None:
        """Queue a copy into the buffer `to`. Keep `region` until the copy has finished."""
        first_page = region.address - region.address % mmap.PAGESIZE
        while size:
            within = (address - first_page) % self._zone_size
            count = min(size, self._zone_size - within)
            with self._lock:
                zone = self._zone(region, address - within)
                self._refresh(zone, within, count)
                self._cl.enqueue_copy(
                    self._queue, to, zone, byte_count=count, src_offset=within, dst_offset=offset
                )
            address, offset, size = address + count, offset + count, size - count

    def copy_array(self, to: Any, offset: int, array: NDArray[Any]) -> None:
        """Copy an array with any strides into the buffer `to`, and wait for that."""
        self._cl.enqueue_copy(self._queue, to, np.ascontiguousarray(array), dst_offset=offset)

    def submit(self) -> Any:
        """Start the queued copies. Returns the event of their end."""
        event = self._cl.enqueue_marker(self._queue)
        self._queue.flush()
        return event

    def _zone(self, region: Region, start: int) -> Any:
        zones = self._zones.setdefault(region, {})
        if start not in zones:
            size = min(self._zone_size, region.address + region.size - start)
            # It must not refer to the region, whose end is what releases the zone.
            pages = (ctypes.c_char * size).from_address(start)
            flags = self._cl.mem_flags
            access = flags.READ_ONLY | flags.HOST_WRITE_ONLY | flags.USE_HOST_PTR
            zones[start] = self._cl.Buffer(self.context, access, hostbuf=pages)
        return zones[start]

    def _refresh(self, zone: Any, offset: int, size: int) -> None:
        """A discrete GPU learns of new host content only from a map for writing, and its unmap.

        A plain WRITE would first copy the stale mirror over these pages, which are read-only.
        """
        flags = self._cl.map_flags.WRITE_INVALIDATE_REGION
        mapped, _ = self._cl.enqueue_map_buffer(
            self._queue, zone, flags, offset, (size,), np.uint8, is_blocking=False
        )
        mapped.base.release(self._queue)
