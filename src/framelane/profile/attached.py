"""Runs in a process that `framelane profile --lane` has reached, until the profiler hangs up."""

import contextlib
import os
import socket
from typing import get_args

from framelane._native import Descriptor
from framelane.errors import Error
from framelane.profile import sampler
from framelane.profile.methods import DEFAULT_INTERVAL_US, check_interval
from framelane.profile.recorder import new_chunk
from framelane.profile.records import Method
from framelane.profile.sender import Sender

_profilers: dict[int, tuple[socket.socket, Sender]] = {}


def start(profiler: int, file: Descriptor, interval_us: float | None, gpu: bool) -> None:
    connection = socket.socket(fileno=file.detach())
    connection.setblocking(False)
    sender = Sender(lambda: contextlib.nullcontext(connection))
    _profilers[profiler] = connection, sender
    try:
        sampler.start(sender, check_interval(interval_us), gpu=gpu)
    except (ValueError, Error) as error:
        excuse = new_chunk(DEFAULT_INTERVAL_US)
        excuse.unavailable = dict.fromkeys(get_args(Method), str(error))
        sender(excuse)


def stop(profiler: int) -> None:
    if profiler in _profilers:
        sampler.stop(_profilers[profiler][1], lambda: _profilers.pop(profiler)[0].close())


def _close_inherited_sockets() -> None:
    while _profilers:
        _profilers.popitem()[1][0].close()


os.register_at_fork(after_in_child=_close_inherited_sockets)
