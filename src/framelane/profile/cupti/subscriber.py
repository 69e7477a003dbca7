"""CUPTI's one seat for a profiler. The callback is in native/python/cupti.cpp."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator, Sequence

from framelane import _native
from framelane.errors import DeviceError
from framelane.profile.cupti import abi
from framelane.profile.cupti.library import Cupti

Call = tuple[str, Sequence[int | ctypes.Structure]]  # A function of CUPTI, and its arguments.

# Copies and the loading of code may launch kernels of the driver's own.
_MAY_LAUNCH = re.compile(rb"Launch|Memcpy|Memset|^cuModule|^cuLibrary")
_MAX_DRIVER_CALLS = 2048

_core = ctypes.PyDLL(_native.__file__)
_core_without_gil = ctypes.CDLL(_native.__file__)


def kept_cubins(first: int) -> Iterator[tuple[int, int]]:
    """The address and size of each cubin with source lines that CUPTI has shown so far."""
    cubin_at, size = _core.framelane_cupti_cubin, ctypes.c_size_t()
    cubin_at.restype = ctypes.c_void_p
    while address := cubin_at(ctypes.c_size_t(first), ctypes.byref(size)):
        yield address, size.value
        first += 1


@functools.cache
def launching_calls(cupti: Cupti) -> dict[int, bytes]:
    """The driver's calls that may launch a kernel, by CUPTI's numbers."""
    calls, name, name_of = {}, ctypes.c_char_p(), cupti.quick.cuptiGetCallbackName
    for number in range(_MAX_DRIVER_CALLS):
        is_known = not name_of(abi.CB_DOMAIN_DRIVER_API, number, ctypes.byref(name))
        if is_known and name.value and _MAY_LAUNCH.search(name.value):
            calls[number] = name.value
    return calls


def call_alone(cupti: Cupti, calls: Sequence[Call], undo: Call | None = None) -> None:
    """Make the calls while the subscriber holds back launches.

    `undo` takes back the first, if a later one fails.
    """
    table, status = (ctypes.c_size_t * 5 * len(calls))(), ctypes.c_int()
    for row, (name, arguments) in zip(table, calls, strict=True):
        words = [a if isinstance(a, int) else ctypes.addressof(a) for a in arguments]
        row[: 1 + len(words)] = [ctypes.cast(cupti.api[name], ctypes.c_void_p).value, *words]
    done = _core_without_gil.framelane_cupti_call_alone(table, len(calls), ctypes.byref(status))
    if done < len(calls):
        if done and undo:
            with contextlib.suppress(DeviceError):
                call_alone(cupti, [undo])
        raise cupti.error(status.value, calls[done][0])


class Subscriber:
    def __init__(self, cupti: Cupti) -> None:
        self._cupti = cupti
        self._handle = ctypes.c_void_p()
        _core.framelane_cupti_reset()
        callback = _core.framelane_cupti_callback
        cupti.call("cuptiSubscribe", ctypes.byref(self._handle), callback, None)
        launches = [(abi.CB_DOMAIN_DRIVER_API, number) for number in launching_calls(cupti)]
        for domain, event in ((abi.CB_DOMAIN_STATE, abi.CBID_STATE_FATAL_ERROR), *launches):
            if status := cupti.quick.cuptiEnableCallback(1, self._handle, domain, event):
                self.close()
                raise cupti.error(status, "cuptiEnableCallback")

    def calls_that_watch_modules(self) -> list[Call]:
        """To follow the enabling. A module that ran while watched, before that, gets no samples."""
        return [
            ("cuptiEnableCallback", (1, self._handle.value or 0, abi.CB_DOMAIN_RESOURCE, event))
            for event in (abi.CBID_RESOURCE_MODULE_LOADED, abi.CBID_RESOURCE_MODULE_PROFILED)
        ]

    def fatal_error(self) -> int:
        """CUPTI may find a lack of rights only at a kernel's launch, and then shuts itself down."""
        return int(_core.framelane_cupti_fatal_error())

    def close(self) -> None:
        if not self.fatal_error():
            self._cupti.api.cuptiUnsubscribe(self._handle)
