"""The few driver calls that sampling needs. Unlike memory.cuda.driver, this never starts CUDA."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p

from framelane.errors import DeviceError
from framelane.memory.cuda.errors import check

DEVICE_ATTRIBUTE_CLOCK_RATE = 13
STREAM_CAPTURE_MODE_RELAXED = 2
_NO_DRIVER = (
    "no NVIDIA driver was found (libcuda.so.1). GPU sampling needs an NVIDIA GPU and its driver, "
    "and a container needs --gpus."
)


@functools.cache
def _api() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError(_NO_DRIVER) from None


def _call(name: str, *arguments: object) -> None:
    check((getattr(_api(), name)(*arguments),))


def cuda_version() -> int:
    """The newest CUDA that the driver runs, as 12090 for 12.9."""
    version = c_int()
    if _api().cuDriverGetVersion(byref(version)):  # As in the toolkit's stub of the driver.
        raise DeviceError(_NO_DRIVER)
    return version.value


def harmless_call() -> "ctypes._NamedFuncPointer":
    return _api().cuDeviceGetCount


def started_devices() -> list[int]:
    """Empty until the program has started CUDA, and in its forks after that."""
    count, device, devices = c_int(), c_int(), []
    if _api().cuDeviceGetCount(byref(count)):
        return []
    for ordinal in range(count.value):
        _call("cuDeviceGet", byref(device), ordinal)
        devices.append(device.value)
    return devices


def has_context(device: int) -> bool:
    flags, active = c_uint(), c_int()
    failed = _api().cuDevicePrimaryCtxGetState(device, byref(flags), byref(active))
    return not failed and bool(active)


def clock_khz(device: int) -> int:
    rate = c_int()
    _call("cuDeviceGetAttribute", byref(rate), DEVICE_ATTRIBUTE_CLOCK_RATE, device)
    return rate.value


class Context:
    """A hold on the primary context of a device that has one. Only a reset can then destroy it."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.handle = c_void_p()
        _call("cuDevicePrimaryCtxRetain", byref(self.handle), device)
        self._first_id = self._id()

    def was_reset(self) -> bool:
        """The context that follows a reset has the same handle."""
        return not has_context(self.device) or self._id() != self._first_id

    def release(self) -> None:
        _api().cuDevicePrimaryCtxRelease_v2(self.device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Also lets this thread allocate without ending another's capture of a CUDA graph."""
        _call("cuCtxPushCurrent_v2", self.handle)
        mode = c_int(STREAM_CAPTURE_MODE_RELAXED)
        _api().cuThreadExchangeStreamCaptureMode(byref(mode))
        try:
            yield
        finally:
            _api().cuThreadExchangeStreamCaptureMode(byref(mode))
            _api().cuCtxPopCurrent_v2(byref(c_void_p()))

    def _id(self) -> int | None:
        number = c_uint64()
        return None if _api().cuCtxGetId(self.handle, byref(number)) else number.value
