"""An OpenCL device. Inputs are copied from zones that wrap the clients' memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from framelane.errors import DeviceError, LimitExceeded
from framelane.memory.cuda.copies import StridedArray
from framelane.memory.opencl.driver import api
from framelane.memory.opencl.zones import Uploader
from framelane.memory.source import describe_at
from framelane.memory.transfer import on_host
from framelane.serving.server.backends.base import Fetch, Pending
from framelane.serving.server.request import Request
from framelane.serving.server.results import Result


class OpenClBackend:
    """Inputs travel on the uploader's queue, so they overlap the work on the worker's."""

    copies_asynchronously = True

    def __init__(self, name: str, uploader: Uploader) -> None:
        self._name = name
        self._uploader = uploader
        self._cl = api()
        self._queue = self._cl.CommandQueue(uploader.context)

    def anticipate(self, requests: Sequence[Request]) -> None:
        """Its inputs are made once the batch is known."""

    def stage(self, requests: Sequence[Request], batched: bool) -> Pending[list[Any]]:
        indices = range(len(requests[0].layout.specs))
        try:
            arrays = [self._upload(requests, index, batched) for index in indices]
        except BaseException:
            self._uploader.submit().wait()
            raise
        end = self._uploader.submit()

        def uploaded() -> list[Any]:
            end.wait()
            return arrays

        return uploaded

    def fetch(self, result: Result) -> Fetch:
        def downloaded() -> list[Any]:
            ours = self._cl.array.Array
            arrays = [self._download(a) if isinstance(a, ours) else a for a in result.arrays]
            parts = zip(result.paths, arrays, strict=True)
            return result.divide([on_host(describe_at(*part, None)) for part in parts])

        return Fetch(downloaded, self._queue.finish)

    def require_working(self) -> None:
        try:
            self._queue.finish()
        except self._cl.Error as error:
            raise DeviceError(
                f"a kernel broke {self._name} ({error}), so the server has stopped. Restart it."
            ) from None

    def close(self) -> None:
        """pyopencl releases the queue with the last array on it."""

    def _upload(self, requests: Sequence[Request], index: int, batched: bool) -> Any:
        spec, cap = requests[0].layout.specs[index], self._uploader.allocation_cap
        size = spec.nbytes
        # The worker then halves the batch, until it fits or only the request at fault is left.
        if size * len(requests) > cap:
            raise LimitExceeded(
                f"an input of {size * len(requests)} bytes is larger than the {cap} that this "
                "server's OpenCL devices can allocate at once. Send it in parts."
            )
        shape = (len(requests), *spec.shape) if batched else spec.shape
        array = self._cl.array.Array(self._queue, shape, spec.element.require_numpy())
        for row, request in enumerate(requests if size else ()):
            region, address, strides, _ = request.place(index)
            if (
                region.gpu is None
                and strides is None
                and (shared := region.shared_address(address))
            ):
                self._uploader.copy_shared(array.base_data, row * size, region, shared, size)
            else:
                self._uploader.copy_array(array.base_data, row * size, request.host_array(index))
        return array

    def _download(self, array: Any) -> NDArray[Any]:
        """Unlike pyopencl's `get`, this takes any strides."""
        if array.size == 0:
            return np.empty(array.shape, array.dtype)
        start, end = StridedArray(
            array.offset, array.dtype.itemsize, array.shape, array.strides
        ).extent()
        raw = np.empty(end - start, np.uint8)
        queue = array.queue or self._queue
        array.finish()  # A wait list would not flush the queues of its events, and could hang.
        self._cl.enqueue_copy(queue, raw, array.base_data, src_offset=start)
        return np.ndarray(array.shape, array.dtype, raw, array.offset - start, array.strides)
