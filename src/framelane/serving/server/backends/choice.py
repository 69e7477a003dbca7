"""Picks a back end from a Server's `device` and `arrays`."""

import functools
import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from framelane.errors import DeviceError
from framelane.memory.cuda.streams import as_stream
from framelane.memory.device import device_name, resolve_device
from framelane.memory.opencl import driver as opencl
from framelane.memory.opencl.zones import Uploader
from framelane.serving.server.backends.base import Backend
from framelane.serving.server.backends.cuda import CudaBackend
from framelane.serving.server.backends.host import HostBackend
from framelane.serving.server.backends.opencl import OpenClBackend
from framelane.serving.server.function import is_torch_module

DEVICE_NAME = re.compile(r"cpu|(?P<kind>cuda|opencl)(?::(?P<ordinal>[0-9]{1,4}))?")


class Choice(NamedTuple):
    device: str
    make_backend: Callable[[], Backend]


def choose(
    devices: Sequence[object], arrays: str | None, function: object, stream: object, *, copy: bool
) -> list[Choice]:
    ordinals = [_opencl_ordinal(device) for device in devices]
    on_opencl = _choose_opencl({n for n in ordinals if n is not None}, arrays)
    return [
        _choose(device, arrays, function, stream, copy) if ordinal is None else on_opencl[ordinal]
        for device, ordinal in zip(devices, ordinals, strict=True)
    ]


def _opencl_ordinal(device: object) -> int | None:
    match = DEVICE_NAME.fullmatch(str(device))
    if match is None:
        raise ValueError(f'a device is "cpu", "cuda[:N]" or "opencl[:N]", not {device!r}')
    return int(match["ordinal"] or 0) if match["kind"] == "opencl" else None


def _choose_opencl(ordinals: set[int], arrays: str | None) -> dict[int, Choice]:
    """All of them keep to the smallest cap, since any worker may take any call."""
    if ordinals and arrays not in (None, "pyopencl"):
        raise ValueError(f"on opencl, arrays is pyopencl, not {arrays!r}")
    devices = {ordinal: opencl.device_by_ordinal(ordinal) for ordinal in ordinals}
    cap = min((device.max_mem_alloc_size for device in devices.values()), default=0)
    choices = {}
    for ordinal, device in devices.items():
        name = f"opencl:{ordinal}"
        try:
            uploader = Uploader(device, cap)
        except opencl.api().Error as error:
            raise DeviceError(f"{name} cannot be used ({error}). Check its driver.") from None
        choices[ordinal] = Choice(name, functools.partial(OpenClBackend, name, uploader))
    return choices


def _choose(
    device: object, arrays: str | None, function: object, stream: object, copy: bool
) -> Choice:
    gpu = resolve_device(device)
    if gpu is None:
        default = "torch" if is_torch_module(function) else "numpy"
        library = _library(device, arrays or default, ("numpy", "torch", "dlpack"))
        return Choice("cpu", functools.partial(HostBackend, library, copy=copy))
    library = _library(device, arrays or "torch", ("torch", "cupy", "dlpack"))
    given = None if stream is None else as_stream(stream)
    return Choice(device_name(gpu), functools.partial(CudaBackend, gpu, library, given))


def _library(device: object, arrays: str, allowed: tuple[str, ...]) -> Any:
    """The module whose from_dlpack makes the function's arrays, or None to leave them as is."""
    if arrays not in allowed:
        raise ValueError(f"on {device}, arrays is one of {', '.join(allowed)}, not {arrays!r}")
    if arrays in ("numpy", "dlpack"):
        return None
    try:
        return importlib.import_module(arrays)
    except ImportError:
        raise DeviceError(
            f'arrays="{arrays}" needs {arrays}. Install it, or choose one of {", ".join(allowed)}.'
        ) from None
