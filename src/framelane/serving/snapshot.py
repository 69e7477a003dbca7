"""Copies of requests and replies that have to wait before they are sent."""

from typing import Any

from framelane.lane.frame import Frame
from framelane.lane.values import build, take_apart
from framelane.memory.layout import Path
from framelane.memory.source import HostSource, describe_at
from framelane.memory.transfer import on_host


def snapshot(data: Any) -> Any:
    """What `write` would send for `data`, safe from later changes to it."""
    if isinstance(data, Frame):
        return data
    template, arrays, paths = take_apart(data)
    return build(template, lambda index: _host_copy(paths[index], arrays[index]))


def _host_copy(path: Path, array: Any) -> HostSource:
    source = describe_at(path, array, None)
    if isinstance(source, HostSource):
        return HostSource(source.element, source.shape, source.array.copy())
    return on_host(source)
