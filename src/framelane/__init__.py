"""Frames and tensors between processes with no copy, in host or GPU memory.

The names in `__all__` are the public API. The subpackages are private.
"""

import atexit
import importlib
from typing import TYPE_CHECKING

from framelane import _native
from framelane.errors import (
    AccessDenied,
    Closed,
    DeviceError,
    EndOfStream,
    Error,
    LimitExceeded,
    NameInUse,
    PeerDied,
    ProtocolError,
    RemoteError,
    ServerStopped,
    Timeout,
)

if TYPE_CHECKING:
    from framelane import profile
    from framelane.lane.align import align
    from framelane.lane.discovery import lanes
    from framelane.lane.frame import Draft, Frame
    from framelane.lane.reader import Reader
    from framelane.lane.ready import wait
    from framelane.lane.stats import LaneInfo, ReaderStats, SenderStats, ShareStats, WriterStats
    from framelane.lane.writer import Writer
    from framelane.memory.block import Memory
    from framelane.memory.discovery import DeviceInfo, devices
    from framelane.memory.view import View
    from framelane.recording.opening import open_recording
    from framelane.serving.client.client import Client
    from framelane.serving.discovery import servers
    from framelane.serving.server.server import Server
    from framelane.serving.stats import ServerStats

__version__ = "0.2.0"

__all__ = [
    "AccessDenied",
    "Client",
    "Closed",
    "DeviceError",
    "DeviceInfo",
    "Draft",
    "EndOfStream",
    "Error",
    "Frame",
    "LaneInfo",
    "LimitExceeded",
    "Memory",
    "NameInUse",
    "PeerDied",
    "ProtocolError",
    "Reader",
    "ReaderStats",
    "RemoteError",
    "SenderStats",
    "Server",
    "ServerStats",
    "ServerStopped",
    "ShareStats",
    "Timeout",
    "View",
    "Writer",
    "WriterStats",
    "align",
    "devices",
    "lanes",
    "open_recording",
    "profile",
    "servers",
    "wait",
]

# Loaded on first use, so that a command starts without NumPy and a reader without the server.
_MODULES = {
    "Client": "serving.client.client",
    "DeviceInfo": "memory.discovery",
    "Draft": "lane.frame",
    "Frame": "lane.frame",
    "LaneInfo": "lane.stats",
    "Memory": "memory.block",
    "Reader": "lane.reader",
    "ReaderStats": "lane.stats",
    "Server": "serving.server.server",
    "ServerStats": "serving.stats",
    "View": "memory.view",
    "Writer": "lane.writer",
    "SenderStats": "lane.stats",
    "ShareStats": "lane.stats",
    "WriterStats": "lane.stats",
    "align": "lane.align",
    "devices": "memory.discovery",
    "lanes": "lane.discovery",
    "open_recording": "recording.opening",
    "servers": "serving.discovery",
    "wait": "lane.ready",
}


# A profiler may reach this process through any lane. Most never load what answers it.
def _start_sampling(
    profiler: int, file: _native.Descriptor, interval_us: float | None, gpu: bool
) -> None:
    from framelane.profile import attached

    attached.start(profiler, file, interval_us, gpu)


def _stop_sampling(profiler: int) -> None:
    from framelane.profile import attached

    attached.stop(profiler)


_native.sample_with(_start_sampling, _stop_sampling)
atexit.register(_native.stop_callbacks)

if not TYPE_CHECKING:  # Type checkers would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "profile":
            return importlib.import_module("framelane.profile")
        if name not in _MODULES:
            raise AttributeError(f"module 'framelane' has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"framelane.{_MODULES[name]}"), name
        )
        return value

    def __dir__() -> list[str]:
        return __all__
