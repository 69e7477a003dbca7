"""The CUDA driver, loaded on first use, and its devices."""

import atexit
import functools
import os
from typing import Any

from framelane import _native
from framelane.errors import DeviceError
from framelane.memory.cuda.errors import check

_loaded_by: int | None = None


@functools.cache
def api() -> Any:
    """The `cuda.bindings.driver` module, initialized."""
    global _loaded_by
    if _loaded_by is not None and _loaded_by != os.getpid():
        raise DeviceError(
            'CUDA cannot be used in a fork of a process that used it. Use the "spawn" start method.'
        )
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError(
            'device="cuda" needs an NVIDIA GPU and the cuda extra: pip install "framelane[cuda]"'
        ) from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise DeviceError(
            'no NVIDIA driver was found (libcuda.so.1). Install one, or use device="cpu".'
        ) from None
    if status:
        raise DeviceError(
            f"CUDA found no usable GPU ({status.name}). Check nvidia-smi and "
            'CUDA_VISIBLE_DEVICES, or use device="cpu".'
        )
    _loaded_by = os.getpid()
    return driver


class Gpu:
    """One device. `with gpu:` makes its primary context, which torch and CuPy share, current.

    Calls within it leave other threads' graph captures intact.
    """

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.name = f"cuda:{ordinal}"
        api()
        self.context, self.uuid = _native.open_gpu(ordinal)
        self.device = check(api().cuDeviceGet(ordinal))

    def __enter__(self) -> Any:
        cuda = api()
        if status := _native.enter_context(self.context):
            raise _native.gpu_error(status)
        return cuda

    def __exit__(self, *exc_info: object) -> None:
        _native.leave_context()

    @functools.cached_property
    def own_stream(self) -> int:
        """For copies that the caller waits for. It is ordered behind no other stream."""
        return _native.create_stream(self.context)

    def attribute(self, name: str) -> int:
        key = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(api().cuDeviceGetAttribute(key, self.device)))


_gpus: dict[int, Gpu] = {}


def _forget_gpus() -> None:
    api.cache_clear()
    _gpus.clear()


os.register_at_fork(after_in_child=_forget_gpus)


@atexit.register
def _leave_the_driver() -> None:
    """Sooner than the core would, since libraries free their streams as Python ends."""
    _native.explain_fault()
    _native.leave_the_driver()


def gpu_count() -> int:
    return int(check(api().cuDeviceGetCount()))


def gpu_by_ordinal(ordinal: int) -> Gpu:
    if ordinal not in _gpus:
        _gpus.setdefault(ordinal, Gpu(ordinal))
    return _gpus[ordinal]


_native.find_gpus_with(gpu_by_ordinal)


def gpu_by_uuid(uuid: bytes) -> Gpu:
    return gpu_by_ordinal(_native.ordinal_of(uuid))


def current_gpu() -> Gpu:
    """The device that this thread has chosen, as with torch.cuda.set_device, or the first."""
    status, device = api().cuCtxGetDevice()
    return gpu_by_ordinal(0 if status else int(device))


def gpu_holding(address: int) -> Gpu:
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, ordinal = api().cuPointerGetAttribute(attribute, address)
    if status:
        raise ValueError(f"{address:#x} is not an address in GPU memory")
    return gpu_by_ordinal(int(ordinal))
