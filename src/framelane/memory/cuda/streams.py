"""CUDA streams: those that callers name, and those that a lease must outlast."""

import operator
import sys
from typing import Any, NamedTuple

from framelane import _native
from framelane.memory.cuda.driver import Gpu, current_gpu

DEFAULT = 1  # The legacy default stream, to the driver and to DLPack.
_PER_THREAD = 2
WHOLE_CONTEXT = 0  # To `_native.order_streams`.


class Stream(NamedTuple):
    handle: int
    owner: object = None  # The object whose death would destroy the stream.

    @property
    def is_per_thread(self) -> bool:
        return self.handle == _PER_THREAD

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def as_stream(stream: Any) -> Stream:
    """Takes a stream of torch, CuPy or cuda.core, or a raw handle."""
    if type(stream) is int:
        handle = stream
    elif hasattr(stream, "cuda_stream"):
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif hasattr(stream, "ptr"):
        handle = stream.ptr
    elif hasattr(stream, "stream_id") and stream.device.type == "cuda":  # A torch.Stream.
        keys = {key: getattr(stream, key) for key in ("stream_id", "device_index", "device_type")}
        handle = sys.modules["torch"].cuda.Stream(**keys).cuda_stream
    elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
        handle = int(stream)
    elif hasattr(stream, "__index__"):
        handle = operator.index(stream)
    else:
        raise TypeError(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}")
    if not 0 <= handle < 1 << 64:
        raise ValueError(f"{handle} is not the handle of a CUDA stream")
    return Stream(handle or DEFAULT, stream)


def library_of(array: Any) -> str | None:
    """Of torch, CuPy and JAX, the one that made `array`."""
    for base in type(array).__mro__:
        package = base.__module__.partition(".")[0]
        if package in ("torch", "cupy", "jax", "jaxlib"):
            return package.removesuffix("lib")
    return None


def current_of(library: str | None) -> Stream | None:
    """A library that this process has not imported is left alone."""
    cuda = getattr(sys.modules.get(library or ""), "cuda", None) if library != "jax" else None
    if cuda is None or (library == "torch" and not cuda.is_initialized()):
        return None
    return as_stream(cuda.current_stream() if library == "torch" else cuda.get_current_stream())


def name(lease: _native.Lease, gpu: Gpu | None, stream: Stream) -> None:
    """The user's promise to use the memory on named streams only. No other is waited for."""
    _native.name_stream(lease, (gpu or current_gpu()).context, *stream)


def queue_on(lease: _native.Lease, gpu: Gpu, stream: Stream) -> None:
    """Keep the memory until the work that we are about to queue on `stream` has finished."""
    _native.add_own_stream(lease, gpu.context, *stream)


def borrow(lease: _native.Lease, gpu: Gpu, stream: object) -> tuple[Stream, bool]:
    """Like `queue_on`, behind the memory's earlier users. `stream` is the caller's, or None.

    Also returns whether any stream may go on to use the memory, which calls for `hold_back`.
    """
    on = as_stream(DEFAULT if stream is None else stream)
    is_open_to_all = _native.follow_users(lease, on.handle, stream is not None)
    queue_on(lease, gpu, on)
    return on, is_open_to_all


def add_current_consumers(lease: _native.Lease, gpu: Gpu) -> None:
    """For __cuda_array_interface__, whose consumers do not say which stream they use."""
    with gpu:
        current = [stream.handle for stream in map(current_of, ("torch", "cupy")) if stream]
        for handle in {DEFAULT, *current}:
            _native.add_consumer(lease, handle)


def order_after(gpu: Gpu, stream: int, earlier: int) -> None:
    """Make what is queued on `stream` from now on wait for what `earlier` holds now."""
    _native.order_streams(gpu.context, earlier or DEFAULT, stream or DEFAULT)


def hold_back(gpu: Gpu, earlier: int) -> None:
    """Like `order_after`, for every stream of the context. It ruins any graph capture."""
    _native.order_streams(gpu.context, earlier or DEFAULT, WHOLE_CONTEXT)
