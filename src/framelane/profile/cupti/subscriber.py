"""CUPTI's one subscription for a profiler. The callback is in native/profile/cupti.cpp."""

import contextlib
import ctypes
import functools
import itertools
import re
from collections.abc import Iterator, Sequence

from framelane import _native
from framelane.errors import DeviceError
from framelane.profile.cupti import abi, driver
from framelane.profile.cupti.library import Cupti

# A function of CUPTI or of the core, and its arguments.
Call = tuple[str, Sequence["int | ctypes.Structure | ctypes.Array[ctypes.c_uint32]"]]

# Copies and the loading of code may launch kernels of the driver's own.
_MAY_LAUNCH = re.compile(rb"Launch|Memcpy|Memset|^cuModule|^cuLibrary|^cuStream(Begin|End)Capture")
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
def _driver_calls(cupti: Cupti) -> dict[int, bytes]:
    """By CUPTI's numbers."""
    calls, name, name_of = {}, ctypes.c_char_p(), cupti.quick.cuptiGetCallbackName
    for number in range(_MAX_DRIVER_CALLS):
        if not name_of(abi.CB_DOMAIN_DRIVER_API, number, ctypes.byref(name)) and name.value:
            calls[number] = name.value
    return calls


def launching_calls(cupti: Cupti) -> dict[int, bytes]:
    return {n: name for n, name in _driver_calls(cupti).items() if _MAY_LAUNCH.search(name)}


def call_alone(
    cupti: Cupti, calls: Sequence[Call], undo: Call | None = None, *, first: Sequence[Call] = ()
) -> None:
    """Make `first` and then the calls, while the subscriber holds back launches.

    `undo` takes back `calls[0]`, if a later one fails.
    """
    calls = [*first, *calls]
    table, status = (ctypes.c_size_t * 5 * len(calls))(), ctypes.c_int()
    for row, (name, arguments) in zip(table, calls, strict=True):
        function = (cupti.api if name.startswith("cupti") else _core)[name]
        words = [a if isinstance(a, int) else ctypes.addressof(a) for a in arguments]
        row[: 1 + len(words)] = [_address(function), *words]
    done = _core_without_gil.framelane_cupti_call_alone(table, len(calls), ctypes.byref(status))
    if done < len(calls):
        if done > len(first) and undo:
            with contextlib.suppress(DeviceError):
                call_alone(cupti, [undo])
        raise cupti.error(status.value, calls[done][0])


def _address(function: "ctypes._NamedFuncPointer") -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


class _Subscription(ctypes.Structure):
    _fields_ = (("functions", ctypes.c_void_p * 4), ("handle", ctypes.c_void_p))


class Subscriber:
    """Is not subscribed until its calls are made."""

    def __init__(self, cupti: Cupti) -> None:
        self._cupti = cupti
        functions = (
            *(cupti.api.cuptiSubscribe, cupti.api.cuptiEnableCallback),
            *(ctypes.pythonapi.PyGILState_Ensure, ctypes.pythonapi.PyGILState_Release),
        )
        self._subscription = _Subscription(tuple(map(_address, functions)))
        _core.framelane_cupti_reset()

    def call_that_subscribes(self) -> Call:
        """To go just before the enabling."""
        events = [(abi.CB_DOMAIN_DRIVER_API, number) for number in launching_calls(self._cupti)]
        events.append((abi.CB_DOMAIN_STATE, abi.CBID_STATE_FATAL_ERROR))
        return self._call("framelane_cupti_subscribe", events)

    def call_that_watches_modules(self) -> Call:
        """To follow the enabling. A module that ran while watched, before that, gets no samples."""
        ids = abi.CBID_RESOURCE_MODULE_LOADED, abi.CBID_RESOURCE_MODULE_PROFILED
        return self._call("framelane_cupti_listen", [(abi.CB_DOMAIN_RESOURCE, i) for i in ids])

    def fatal_error(self) -> int:
        """CUPTI may find a lack of rights only at a kernel's launch, and then shuts itself down."""
        return int(_core.framelane_cupti_fatal_error())

    def close(self) -> None:
        handle = ctypes.c_void_p(self._subscription.handle)
        if handle and not self.fatal_error() and not self._detach(handle):
            self._cupti.api.cuptiUnsubscribe(handle)

    def _detach(self, handle: ctypes.c_void_p) -> bool:
        """Left in the driver, CUPTI slows each launch, and never names a graph that is new."""
        cupti, trigger = self._cupti, driver.harmless_call()
        if cupti.version < abi.OLDEST_DETACHABLE_VERSION:
            return False
        cupti.api.cuptiEnableAllDomains(0, handle)
        for number, name in _driver_calls(cupti).items():
            if name == trigger.__name__.encode():
                cupti.api.cuptiEnableCallback(1, handle, abi.CB_DOMAIN_DRIVER_API, number)
        return bool(_core_without_gil.framelane_cupti_detach(cupti.api.cuptiFinalize, trigger))

    def _call(self, name: str, events: list[tuple[int, int]]) -> Call:
        words = (ctypes.c_uint32 * (2 * len(events)))(*itertools.chain.from_iterable(events))
        return name, (self._subscription, words, len(events))
