"""Copies into and out of leased memory, between any two devices."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane import _native
from framelane.memory.cuda import copies, scratch, streams
from framelane.memory.cuda.driver import Gpu
from framelane.memory.layout import Layout
from framelane.memory.source import GpuSource, HostSource, Source


def staging_is_forced() -> bool:
    """Whether frames for a GPU go through the host even where a shorter route exists."""
    route = os.environ.get("FRAMELANE_GPU_ROUTE") or "auto"
    if route not in ("auto", "staged"):
        raise ValueError(f'FRAMELANE_GPU_ROUTE is "auto" or "staged", not {route!r}')
    return route == "staged"


def fill(lease: _native.Lease, offset: int, source: Source) -> None:
    """Copy `source` to `offset`. A GPU source's copy is queued on a stream that `lease` knows."""
    if 0 in source.shape:
        return
    if isinstance(source, HostSource):
        _fill_from_host(lease, lease.address + offset, source)
    else:
        _fill_from_gpu(lease, lease.address + offset, source)


def _fill_from_host(lease: _native.Lease, address: int, source: HostSource) -> None:
    array, storage = source.array, source.element.storage
    if lease.gpu is not None:
        dense = np.ascontiguousarray(array, storage)
        copies.upload(lease.gpu, address, dense.ctypes.data, dense.nbytes)
    elif array.flags.c_contiguous and array.dtype == storage:
        _native.copy(address, array.ctypes.data, array.nbytes)
    else:
        np.copyto(_native.numpy_view(lease, address, storage, array.shape, (), True), array)


def _fill_from_gpu(lease: _native.Lease, address: int, source: GpuSource) -> None:
    gpu, target, stream = source.gpu, lease.gpu, source.stream.handle
    if staging_is_forced() or target not in (None, gpu):
        direct = 0
    else:  # A PCI device's memory, for one, cannot be pinned.
        direct = address if target else lease.region.pinned_address(gpu.ordinal, address)
    if direct:
        streams.queue_on(lease, gpu, source.stream)
        copies.pack(gpu, direct, source.array, stream, to_host=target is None)
        if source.guard == "context":
            streams.hold_back(gpu, stream)
        elif source.guard == "host":
            copies.wait_for(gpu, stream)
    elif target is None:
        buffer = copies.staging_buffer(gpu, source.array.nbytes)
        copies.fetch(gpu, buffer.address, source.array, stream)
        _native.copy(address, buffer.address, source.array.nbytes)
    else:
        copies.stage(target, address, gpu, source.array, stream)


def on_host(source: Source) -> HostSource:
    if isinstance(source, HostSource):
        return source
    array = np.empty(source.shape, source.element.storage)
    if array.size:
        copies.fetch(source.gpu, array.ctypes.data, source.array, source.stream.handle)
    return HostSource(source.element, source.shape, array)


def to_numpy(lease: _native.Lease, layout: Layout, index: int) -> NDArray[Any]:
    spec = layout.specs[index]
    array = np.empty(spec.shape, spec.element.require_numpy())
    address = lease.address + layout.offsets[index]
    _copy_to_host(array.ctypes.data, lease, address, spec.nbytes)
    return array


def relocate(lease: _native.Lease, layout: Layout, gpu: Gpu | None) -> _native.Lease:
    """A finished, private copy of all the arrays, on `gpu` or the host."""
    source, size = lease.region, layout.size
    if gpu is None:
        copy = _native.lend_private(size)
        _copy_to_host(copy.address, lease, lease.address, size)
        return copy
    if source.gpu is None:
        return scratch.upload(gpu, lease, size, may_queue=False)

    copy = scratch.lend(gpu, size)
    if size == 0:
        return copy
    _native.follow_users(lease, source.gpu.own_stream, False)
    if source.gpu is not gpu:
        copies.wait_for(source.gpu, source.gpu.own_stream)
    if not staging_is_forced() and (source.gpu is gpu or source.share_with(gpu.ordinal)):
        copies.duplicate(gpu, copy.address, lease.address, size)
    else:
        everything = copies.StridedArray.of(lease.address, 1, [size], None)
        copies.stage(gpu, copy.address, source.gpu, everything, source.gpu.own_stream)
    return copy


def queue_upload(
    lease: _native.Lease, layout: Layout, gpu: Gpu, user: streams.Stream
) -> _native.Lease:
    """Like `relocate` for host bytes that cannot change, but `user` waits, and not the caller.

    The copy has a stream of its own, so that it overlaps with what `user` has queued.
    """
    copy = scratch.upload(gpu, lease, layout.size, may_queue=True)
    streams.order_after(gpu, user.handle, gpu.own_stream)
    return copy


def _copy_to_host(to: int, lease: _native.Lease, address: int, size: int) -> None:
    if (gpu := lease.gpu) is None:
        _native.copy(to, address, size)
    elif size > 0:
        _native.follow_users(lease, gpu.own_stream, False)
        copies.download(gpu, to, address, size)
