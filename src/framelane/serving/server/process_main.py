"""What a server's worker process runs."""

import contextlib
import multiprocessing
import multiprocessing.spawn
import os
import pickle
import signal
import socket
import sys
import traceback
from typing import Any

from framelane._lifeline import die_with
from framelane._native import Channel, Descriptor
from framelane._signals import ignore
from framelane.errors import RemoteError
from framelane.memory.block import Memory
from framelane.serving.server.backends.choice import choose
from framelane.serving.server.function import adapted, built
from framelane.serving.server.processes import Recipe
from framelane.serving.server.scheduler import Scheduler
from framelane.serving.server.state import ServerState
from framelane.serving.server.worker import Task


def main() -> None:
    setup_fd, lifeline_fd, channel_fd, memory_fd = fds = list(map(int, sys.argv[1:5]))
    for fd in fds:
        os.set_inheritable(fd, False)
    die_with(socket.socket(fileno=lifeline_fd))
    # A terminal or systemd signals the whole group, and the server lets running calls finish.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, ignore)
    channel = Channel(Descriptor(channel_fd))
    with socket.socket(fileno=setup_fd) as setup, setup.makefile("rb") as orders:
        recipe = pickle.load(orders)
        try:
            state = _open(recipe, memory_fd)
        except BaseException as error:
            setup.sendall(pickle.dumps((recipe.device, _for_the_server(error))))
            sys.exit(1)
        setup.sendall(pickle.dumps((state.stats().devices[0], None)))
    state.serve_only(channel)
    state.alarm.wait()
    state.close()
    sys.exit(state.failure is not None)


def _open(recipe: Recipe, memory_fd: int) -> ServerState:
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # So that a script with no guard fails, and starts no server.
    multiprocessing.spawn.prepare(recipe.main)
    given = pickle.loads(recipe.pickled)
    del process._inheriting
    original = built(*given)
    function = original if recipe.with_meta else adapted(original)
    begun = Memory.from_fd(memory_fd, 8 * recipe.workers, writable=True).array(
        recipe.workers, "int64"
    )

    def call(value: Any, marks: tuple[int, int, Any]) -> Any:
        thread, number, meta = marks
        begun[thread] = number
        return function(value, meta) if recipe.with_meta else function(value)

    (choice,) = choose([recipe.device], recipe.arrays, original, None, copy=recipe.copy)
    state = ServerState(recipe.address, Scheduler(None, None, None))
    state.start_workers([(Task(None, call, None, True), choice)] * recipe.workers)
    return state


def _for_the_server(error: BaseException) -> BaseException:
    """Only an exception of Python's or ours is sure to unpickle there."""
    details = "".join(traceback.format_exception(error))
    if isinstance(error, Exception) and type(error).__module__ in ("builtins", "framelane.errors"):
        with contextlib.suppress(Exception):
            copy: BaseException = pickle.loads(pickle.dumps(error))
            copy.add_note(f"In a worker process:\n{details}".rstrip())
            return copy
    summary = "".join(traceback.format_exception_only(error)).strip()
    return RemoteError(
        f"a worker process could not start: {summary}", details, type(error).__name__
    )
