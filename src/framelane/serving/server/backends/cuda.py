"""An NVIDIA GPU as a device. Inputs go by DMA straight from the clients' memory."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from framelane import _native
from framelane.errors import DeviceError, LimitExceeded
from framelane.memory import transfer
from framelane.memory.cuda import copies, scratch, streams
from framelane.memory.cuda.driver import Gpu, api
from framelane.memory.cuda.errors import check
from framelane.memory.cuda.streams import DEFAULT, Stream
from framelane.memory.layout import ALIGNMENT, ArraySpec, layout_of, round_up
from framelane.memory.source import GpuSource, HostSource, describe_at
from framelane.memory.view import View
from framelane.serving.server.backends.base import Fetch, Pending
from framelane.serving.server.request import Request
from framelane.serving.server.results import Result

_WORTH_PINNING = 32 << 10  # The driver carries anything smaller within the command itself.

# Kept for good, since arrays that a function kept are freed behind its stream.
_given_streams: list[Stream] = []

_BatchShape = tuple[tuple[ArraySpec, ...], tuple[int, ...]]  # A request's, and the axis before it.


class _Inputs(NamedTuple):
    shape: _BatchShape
    lease: _native.Lease
    arrays: list[Any]
    first_rows: list[tuple[int, int]]  # The offset and size of each array's first request.


@dataclass
class _Download:
    computed: Any
    ended: Any
    buffer: _native.Region | None = None


class CudaBackend:
    """Inputs travel on the GPU's own stream, so they overlap the work on the worker's."""

    copies_asynchronously = True

    def __init__(self, gpu: Gpu, library: Any, stream: Stream | None) -> None:
        self._gpu = gpu
        self._library = library
        self._last_shape: _BatchShape | None = None
        self._spare: _Inputs | None = None
        self._early: list[Request] = []  # Those whose rows are on their way into the spare.
        cuda = self._cuda = api()
        check(cuda.cuCtxSetCurrent(gpu.context))  # For good: the thread is the worker's.
        # Or its waits would ruin the graph captures of other threads.
        cuda.cuThreadExchangeStreamCaptureMode(
            cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        if stream is None:
            self._stream = check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        else:
            self._stream = cuda.CUstream(stream.handle)
            _given_streams.append(stream)
        untimed = cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._events = [check(cuda.cuEventCreate(untimed)) for _ in range(5)]
        self._uploaded = self._events[0]
        # Two, since a batch may be launched before the last is answered.
        self._downloads = [_Download(*self._events[1:3]), _Download(*self._events[3:])]
        self._make_current(int(self._stream))
        _native.wait_for_context(gpu.context)  # The model's weights may still be on their way.

    def anticipate(self, requests: Sequence[Request]) -> None:
        if (spare := self._spare) is None:
            return
        specs, (rows,) = spare.shape
        done = self._take_early(requests)
        if len(requests) <= rows and all(r.layout.specs == specs for r in requests[done:]):
            with contextlib.suppress(Exception):  # It fails again in `stage`, where it is reported.
                self._upload(requests, done, spare)
                self._early = list(requests)

    def stage(self, requests: Sequence[Request], batched: bool) -> Pending[list[Any]]:
        self._last_shape = shape = requests[0].layout.specs, (len(requests),) if batched else ()
        spare, self._spare, done = self._spare, None, self._take_early(requests)
        # Both are freed on the worker's stream, so they are kept until that follows the GPU's own.
        try:
            inputs = spare if spare is not None and spare.shape == shape else self._allocate(shape)
            self._upload(requests, done if inputs is spare else 0, inputs)
        except BaseException:
            self._cuda.cuStreamSynchronize(self._gpu.own_stream)
            raise

        def uploaded(kept: object = spare) -> list[Any]:
            if self._library is None:  # Its consumer may use any stream.
                check(self._cuda.cuEventSynchronize(self._uploaded))
            else:
                check(self._cuda.cuStreamWaitEvent(self._stream, self._uploaded, 0))
            return inputs.arrays

        return uploaded

    def fetch(self, result: Result) -> Fetch:
        cuda, handle = self._cuda, int(self._stream)
        self._downloads.reverse()
        download = self._downloads[0]
        check(cuda.cuEventRecord(download.computed, self._stream))
        parts = zip(result.paths, result.arrays, strict=True)
        sources = [describe_at(*part, handle) for part in parts]
        sizes = [self._bytes_to_download(source) for source in sources]
        staging = download.buffer = copies.pinned_buffer(self._gpu, sum(sizes), download.buffer)
        fetched, address, is_in_order = [], staging.address, self._library is not None
        for source, size in zip(sources, sizes, strict=True):
            if size and isinstance(source, GpuSource):
                copies.pack(self._gpu, address, source.array, source.stream.handle, to_host=True)
                storage = source.element.storage
                array = _native.numpy_view(staging, address, storage, source.shape, (), False)
                fetched.append(HostSource(source.element, source.shape, array))
                address += size
                is_in_order &= source.stream.handle == handle
            else:
                fetched.append(transfer.on_host(source))
                is_in_order = False
        check(cuda.cuEventRecord(download.ended, self._stream))
        replies = result.divide(fetched)
        # The host is idle now, and the next batch will most likely be like the last.
        if self._spare is None and self._last_shape is not None:
            with contextlib.suppress(LimitExceeded):
                self._spare = self._allocate(self._last_shape)

        def downloaded(being_read: object = sources) -> list[Any]:
            check(cuda.cuEventSynchronize(download.ended))
            return replies

        def is_computing() -> bool:
            return bool(
                cuda.cuEventQuery(download.computed)[0] == cuda.CUresult.CUDA_ERROR_NOT_READY
            )

        def wait() -> None:
            check(cuda.cuEventSynchronize(download.computed))

        return Fetch(downloaded, wait, is_computing if is_in_order else None)

    def require_working(self) -> None:
        (status,) = self._cuda.cuStreamSynchronize(self._stream)
        if status:
            raise DeviceError(
                f"a kernel broke {self._gpu.name} for this process ({status.name}), so the server "
                "has stopped. Only restarting the process makes the GPU usable again."
            )

    def close(self) -> None:
        """The stream stays, since arrays that the function kept are freed behind it."""
        self._cuda.cuStreamSynchronize(self._gpu.own_stream)
        self._spare, self._early = None, []
        for event in self._events:
            self._cuda.cuEventDestroy(event)

    def _allocate(self, shape: _BatchShape) -> _Inputs:
        specs, rows = shape
        layout = layout_of(tuple(spec._replace(shape=(*rows, *spec.shape)) for spec in specs))
        lease = scratch.lend(self._gpu, layout.size)
        arrays: list[Any] = [View(lease, layout, i, True) for i in range(len(specs))]
        if self._library is not None:  # All that the function does joins the worker's stream.
            streams.name(lease, self._gpu, Stream(int(self._stream)))
            arrays = [self._library.from_dlpack(view) for view in arrays]
        first_rows = [(at, spec.nbytes) for at, spec in zip(layout.offsets, specs, strict=True)]
        return _Inputs(shape, lease, arrays, first_rows)

    def _take_early(self, requests: Sequence[Request]) -> int:
        """How many of the first requests are in the spare already."""
        early, self._early = self._early, []
        return len(early) if requests[: len(early)] == early else 0

    def _upload(self, requests: Sequence[Request], first_row: int, inputs: _Inputs) -> None:
        for index, (offset, size) in enumerate(inputs.first_rows):
            start = offset + first_row * size
            self._upload_array(requests[first_row:], index, inputs.lease, start, size)

    def _upload_array(
        self, requests: Sequence[Request], index: int, lease: _native.Lease, offset: int, size: int
    ) -> None:
        targets, addresses, base, gpu = [], [], lease.address, self._gpu
        pinned = pins = size >= _WORTH_PINNING
        for request in requests if size else ():
            region, address, strides, _ = request.place(index)
            if region.gpu is not None or strides is not None:
                transfer.fill(lease, offset, request.source(index))
            else:
                direct = region.pinned_address(gpu.ordinal, address) if pins else 0
                pinned = pinned and direct != 0
                targets.append(base + offset)
                addresses.append(direct or address)
            offset += size
        sizes = [size] * len(targets)
        if status := _native.queue_uploads(targets, addresses, sizes, pinned, gpu.own_stream):
            raise _native.gpu_error(status)
        check(self._cuda.cuEventRecord(self._uploaded, gpu.own_stream))

    def _bytes_to_download(self, source: HostSource | GpuSource) -> int:
        is_here = isinstance(source, GpuSource) and source.gpu is self._gpu
        return round_up(source.array.nbytes, ALIGNMENT) if is_here else 0

    def _make_current(self, stream: int) -> None:
        """In each library that the function might use."""
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        if torch is not None and (torch is self._library or torch.cuda.is_available()):
            if not torch.cuda.is_available():
                raise DeviceError('this torch was built without CUDA. Pass another arrays="...".')
            torch.cuda.set_device(self._gpu.ordinal)
            if stream != DEFAULT:  # On which a new thread starts.
                torch.cuda.set_stream(torch.cuda.ExternalStream(stream, self._gpu.ordinal))
            torch.set_grad_enabled(False)
        if cupy is not None:
            cupy.cuda.Device(self._gpu.ordinal).use()
        if cupy is not None and stream != DEFAULT:
            if hasattr(cupy.cuda.Stream, "from_external"):
                current = cupy.cuda.Stream.from_external(Stream(stream))
            else:  # Before CuPy 14, which deprecates this.
                current = cupy.cuda.ExternalStream(stream)
            # Entered for good. After use(), the function's first `with stream:` would undo it.
            current.__enter__()
