"""Kernels' names and source lines.

These calls are many and short, so they keep the GIL: winning it back can take 5 ms each time.
"""

import ctypes
import functools
import os
from ctypes import byref, c_void_p

from framelane.profile.cupti import abi
from framelane.profile.cupti.library import Cupti
from framelane.profile.cupti.subscriber import kept_cubins

Place = tuple[str, int | None]
NOWHERE: Place = ("", None)


def _take_string(address: int | None) -> bytes:
    if not address:
        return b""
    text = ctypes.string_at(address)
    _runtime().free(c_void_p(address))
    return text


@functools.cache
def _runtime() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


@functools.cache
def _demangler() -> "ctypes._NamedFuncPointer":
    function = ctypes.PyDLL("libstdc++.so.6")["__cxa_demangle"]
    function.restype = c_void_p
    return function


@functools.lru_cache(4096)
def demangle(symbol: bytes) -> str:
    # Without the check, a kernel named f would be read as the type float.
    if symbol.startswith(b"_Z"):
        symbol = _take_string(_demangler()(symbol, None, None, None)) or symbol
    return symbol.decode(errors="replace")


class SourceLines:
    def __init__(self, cupti: Cupti) -> None:
        self._cupti = cupti
        self._correlate = cupti.quick.cuptiGetSassToSourceCorrelation
        self._cubins: dict[int, tuple[int, int]] = {}
        self._cubins_read = 0
        self._cached = functools.lru_cache(1 << 16)(self._look_up)

    def catch_up(self) -> None:
        """Learn of the modules that were loaded since the last call."""
        for address, size in kept_cubins(self._cubins_read):
            self._cubins_read += 1
            request = abi.GetCubinCrcParams(cubin=address, cubinSize=size)
            self._cupti.call("cuptiGetCubinCrc", byref(request))
            self._cubins[request.cubinCrc] = address, size

    def find(self, crc: int, symbol: bytes, offset: int) -> Place:
        return self._cached(crc, symbol, offset) if crc in self._cubins else NOWHERE

    def _look_up(self, crc: int, symbol: bytes, offset: int) -> Place:
        address, size = self._cubins[crc]
        request = abi.GetSassToSourceCorrelationParams(
            cubin=address, cubinSize=size, functionName=symbol, pcOffset=offset
        )
        if self._correlate(byref(request)):
            return NOWHERE
        folder, file = _take_string(request.dirName), _take_string(request.fileName)
        if not file or not request.lineNumber:
            return NOWHERE
        return os.path.join(folder, file).decode(errors="replace"), request.lineNumber
