"""Other libraries' arrays, described well enough to copy from."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from framelane import _native
from framelane.memory.cuda import streams
from framelane.memory.cuda.copies import StridedArray
from framelane.memory.cuda.driver import Gpu, gpu_by_ordinal, gpu_holding
from framelane.memory.dtypes import ElementType, dlpack_element_type, element_type
from framelane.memory.layout import Path, naming

_DLPACK_HOST = {1, 3}  # Pageable and pinned.
_DLPACK_GPU = {2, 13}  # Plain and managed.


@dataclass
class HostSource:
    element: ElementType
    shape: tuple[int, ...]
    array: NDArray[Any]


@dataclass
class GpuSource:
    element: ElementType
    shape: tuple[int, ...]
    array: StridedArray
    gpu: Gpu
    stream: streams.Stream  # The content is ready in this stream's order.
    owner: object
    # What keeps the array unchanged until it is copied: the order of `stream`, making the whole
    # context wait for the copy, or waiting for it ourselves.
    guard: Literal["stream", "context", "host"] = "stream"


Source = HostSource | GpuSource


def describe(data: Any, stream: object) -> Source:
    """`stream` is the caller's CUDA stream, or None for the current one of `data`'s library."""
    if isinstance(data, (np.ndarray, np.generic)):
        return _from_numpy(data)
    if isinstance(data, Source):
        return data
    if isinstance(data, _native.ViewBase) and (gpu := data._lease.gpu) is not None:
        return _from_gpu_view(data, gpu, stream)
    if hasattr(data, "__dlpack__"):
        return _from_dlpack(data, stream)
    if hasattr(data, "__cuda_array_interface__"):
        return _from_cuda_interface(data, stream)
    if hasattr(data, "__array__") or hasattr(data, "__array_interface__"):
        return _from_numpy(np.asarray(data))
    try:
        buffer = memoryview(data)
    except TypeError:
        raise TypeError(
            f"expected an array, not {type(data).__name__}. Convert it with numpy.asarray. A lane "
            "also takes dicts, lists and tuples of arrays, numbers, text, bool and None."
        ) from None
    return _from_numpy(np.asarray(buffer))


def describe_at(path: Path, data: Any, stream: object) -> Source:
    """Like `describe`, for a part of a value. Errors name its path."""
    try:
        return describe(data, stream)
    except Exception:
        with naming(path):
            raise


def for_native_copy(data: Any) -> Any:
    """A DLPack capsule for a plain torch tensor on the host, and any other `data` as it is.

    Native code takes the capsule in a microsecond, where `describe` needs twenty.
    """
    return _torch_capsule(data, on_host=True) or data


def _torch_capsule(data: Any, *, on_host: bool) -> object | None:
    """Quicker than torch's __dlpack__, and orders no streams. None unless `data` is plain."""
    kind: type = type(data)
    export = _torch_exporter(kind)
    if not export or data.is_cpu != on_host:
        return None
    if data.is_conj() or data.is_neg() or data._is_zerotensor():
        return None
    try:
        return export(data)
    except (RuntimeError, BufferError):  # Sparse, for one. __dlpack__ says what is wrong.
        return None


@functools.lru_cache(maxsize=64)
def _torch_exporter(kind: type) -> Callable[[Any], object] | None:
    """None for subclasses, which may keep their content elsewhere."""
    if kind.__module__.partition(".")[0] != "torch":
        return None
    torch = sys.modules["torch"]
    return torch.utils.dlpack.to_dlpack if kind in (torch.Tensor, torch.nn.Parameter) else None


def _from_numpy(data: Any) -> HostSource:
    if type(data) is not np.ndarray and np.ma.is_masked(data):
        raise TypeError('the mask would be lost. Write {"data": a.data, "mask": a.mask} instead.')
    array = np.asarray(data)
    element = element_type(array.dtype)
    return HostSource(
        element, array.shape, array.view(element.storage) if element.numpy is None else array
    )


def _from_gpu_view(view: _native.ViewBase, gpu: Gpu, stream: object) -> GpuSource:
    """Quicker than DLPack, while the GPU may be idle until the copy is queued."""
    spec = view._layout.specs[view._index]
    on, is_open_to_all = streams.borrow(view._lease, gpu, stream)
    array = StridedArray.of(view._address, spec.element.itemsize, spec.shape, None)
    guard: Any = "context" if is_open_to_all else "stream"
    return GpuSource(spec.element, spec.shape, array, gpu, on, view, guard)


def _from_dlpack(data: Any, stream: object) -> Source:
    if getattr(data, "requires_grad", False):
        data = data.detach()
    if hasattr(data, "resolve_conj"):  # torch defers these signs, and DLPack cannot carry them.
        data = data.resolve_conj().resolve_neg()
    if hasattr(data, "_is_zerotensor") and data._is_zerotensor():  # Autograd's have no memory.
        data = data.clone()
    device_type, ordinal = data.__dlpack_device__()
    if device_type in _DLPACK_HOST:
        capsule = _capsule(data)
        element, array = _unpack(capsule)
        view = _native.numpy_view(
            capsule, array.address, element.storage, array.shape, array.strides, False
        )
        return HostSource(element, array.shape, view)
    if device_type not in _DLPACK_GPU:
        raise TypeError(f"arrays on {device_type!r} are not supported. Move it to the host first.")
    gpu = gpu_by_ordinal(ordinal)
    library = streams.library_of(data)
    with gpu:
        known = streams.current_of(library) if stream is None else streams.as_stream(stream)
        on = known or streams.Stream(streams.DEFAULT)
        # torch refuses a per-thread stream. That one follows the default stream anyway.
        handle = streams.DEFAULT if on.is_per_thread else on.handle
        quick = _torch_capsule(data, on_host=False) if stream is None else None
        capsule = quick or _capsule(data, stream=handle)
    element, array = _unpack(capsule)
    source = GpuSource(element, array.shape, array, gpu, on, capsule)
    if known is None:
        source.guard = "context"
    elif library == "jax":  # It overwrites a donated array on a stream that nobody can name.
        source.guard = "host"
    return source


def _capsule(data: Any, **stream: int) -> object:
    try:
        return data.__dlpack__(max_version=(1, 1), **stream)
    except TypeError:  # The way that DLPack prescribes to meet a producer from before version 1.
        return data.__dlpack__(**stream)


def _unpack(capsule: object) -> tuple[ElementType, StridedArray]:
    address, code, bits, lanes, shape, strides = _native.describe_dlpack(capsule)
    if address == 0 and all(shape):
        raise TypeError("this array has no memory of its own, as within a transform or a trace")
    element = dlpack_element_type(code, bits, lanes)
    in_bytes = [stride * element.itemsize for stride in strides]
    return element, StridedArray.of(address, element.itemsize, shape, in_bytes)


def _from_cuda_interface(data: Any, stream: object) -> Source:
    interface = data.__cuda_array_interface__
    dtype = np.dtype(interface["typestr"])
    if interface.get("mask") is not None or not dtype.isnative:
        raise TypeError("masked and byte-swapped GPU arrays are not supported")
    element = element_type(dtype)
    array = StridedArray.of(
        interface["data"][0], element.itemsize, interface["shape"], interface.get("strides")
    )
    if array.nbytes == 0:  # It has no address, and so no device.
        return _from_numpy(np.empty(array.shape, dtype))
    gpu = gpu_holding(array.address)
    produced_on = interface.get("stream")
    on = streams.as_stream((produced_on or 0) if stream is None else stream)
    if produced_on is not None:
        streams.order_after(gpu, on.handle, produced_on)
    is_known = stream is not None or produced_on is not None
    return GpuSource(
        element, array.shape, array, gpu, on, data, "stream" if is_known else "context"
    )
