"""The worker processes of a server, from its side: starting, calling and replacing them.

The server keeps the clients, the queue and the batching. Each process is a server of its own, with
no address and no batching, whose only client is a thread or a few of the real one.
"""

import contextlib
import functools
import itertools
import math
import multiprocessing
import multiprocessing.spawn
import os
import pickle
import queue
import select
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from framelane._lifeline import describe_exit, socket_pair
from framelane._native import Channel, Descriptor
from framelane.errors import Error, PeerDied, RemoteError
from framelane.lane.address import Address
from framelane.memory.block import Memory
from framelane.serving import wire
from framelane.serving.client.connection import ServerConnection
from framelane.serving.client.pending_calls import Call
from framelane.serving.control_thread import ControlThread, log
from framelane.serving.server.worker import FailedElsewhere

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.1, 10.0
_STEADY_S = 10.0  # A process that lived so long, or answered a call, is replaced at once.
_PATIENCE_S = 5.0
_DEATH_CHECK_MS = 100
_START = (  # After four descriptors comes the server's sys.path, where it found framelane.
    "import sys; sys.path[:] = sys.argv[5:]; "
    "from framelane.serving.server.process_main import main; main()"
)


class Recipe(NamedTuple):
    """What a process needs in order to serve."""

    address: Address
    main: dict[str, Any]  # From `describe_main`.
    pickled: bytes  # The function and `setup`, of which one is None.
    device: str
    arrays: str | None
    workers: int
    copy: bool
    with_meta: bool


def describe_main() -> dict[str, Any]:
    """What lets a process import the main script as `multiprocessing` would."""
    method = multiprocessing.get_start_method(allow_none=True)
    data = multiprocessing.spawn.get_preparation_data("framelane-worker")
    multiprocessing.set_start_method(method, force=True)  # Asking for the data has chosen one.
    del data["authkey"], data["start_method"]
    if not os.path.isfile(data.get("init_main_from_path", "")):  # It came from stdin or a pipe.
        data.pop("init_main_from_path", None)
    return data


def pickle_function(function: object, setup: object) -> bytes:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise RuntimeError(
            "each worker process imports the main script, and so would start a server too. Start "
            'it under `if __name__ == "__main__":`.'
        )
    try:
        return pickle.dumps((function, setup))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"with processes, {'fn' if setup is None else 'setup'} must be importable ({error}). "
            "Pass fn=None, and as setup a function of a module that returns it."
        ) from None


class WorkerProcess:
    """One place for a process. A thread keeps it filled."""

    def __init__(self, control: ControlThread, recipe: Recipe) -> None:
        self.restarts = 0
        self.device = recipe.device
        self._control = control
        self._recipe = recipe
        # For each thread that calls it, the last call that the function has begun.
        self._memory = Memory.create(8 * recipe.workers)
        self._begun = self._memory.array(recipe.workers, "int64")
        self._numbers = itertools.count(1)
        self._changed = threading.Condition()
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: ServerConnection | None = None
        self._is_stopping = self._is_closing = self._has_answered = False
        self._started: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._keep, name="framelane-process", daemon=True)

    @property
    def pid(self) -> int | None:
        """None unless it is ready."""
        process = self._process
        return process.pid if process and self.is_usable() else None

    def start(self) -> None:
        self._thread.start()

    def wait_for_start(self) -> None:
        """Raises what kept the first process from serving."""
        if (failure := self._started.get()) is not None:
            raise failure

    def wait_until_usable(self) -> None:
        """Or until the server stops."""
        if not self.is_usable():
            with self._changed:
                self._changed.wait_for(lambda: self._is_stopping or self.is_usable())

    def function_for(self, thread: int) -> Callable[..., Any]:
        return functools.partial(self._call, thread)

    def pass_on(self, profile: wire.Profile, socket: Descriptor) -> None:
        if (connection := self._connection) is not None and connection.ending is None:
            connection.pass_on(profile, socket)

    def stop(self) -> None:
        """Running calls go on, and no process is started any more."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()

    def close(self) -> None:
        """On the control thread. Hanging up ends the process, and `join` waits for that."""
        if not self._control.inherited:
            with self._changed:
                self._is_stopping = self._is_closing = True
                self._changed.notify_all()
                if self._process is not None and self._connection is None:
                    self._process.kill()  # It is still starting.
        if self._connection is not None:
            self._connection.close(PeerDied())

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()
        self._begun = self._begun.copy()  # The view would keep the block.
        self._memory.close()

    def is_usable(self) -> bool:
        connection = self._connection
        return connection is not None and connection.is_established and connection.ending is None

    def _call(self, thread: int, value: Any, meta: Any = None) -> Any:
        connection, process, number = self._connection, self._process, next(self._numbers)
        call = Call(math.inf, None, as_frame=True, copy=True)
        is_sent = connection is not None and connection.send(call, value, (thread, number, meta))
        if connection is not None and is_sent:
            try:
                frame = connection.calls.wait_for(call)
            except RemoteError as error:
                summary = error._message.removeprefix(f"on server {self._recipe.address}: ")
                failure = wire.Failure("RemoteError", summary, error.traceback, error.type_name)
                raise FailedElsewhere(failure, None) from None
            except Error:
                if connection.ending is None:
                    raise
            else:
                self._has_answered = True
                return frame.value[0] if frame.timestamp_ns & wire.WRAPPED else frame.value
        has_begun = bool(self._begun[thread] == number)
        ending = ""
        if has_begun and process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                ending = f": pid {process.pid} {describe_exit(process.wait(1))}"
        message = f"PeerDied: the worker process died during this call{ending}. Another starts."
        failure = wire.Failure("RemoteError", message, "", "PeerDied")
        if has_begun:
            raise FailedElsewhere(failure, "during it")
        raise FailedElsewhere(failure, "before the call" if is_sent else "earlier")

    def _keep(self) -> None:
        has_started, delay_s = False, 0.0
        while not self._is_stopping:
            began, self._has_answered = time.monotonic(), False
            try:
                with self._running() as process:
                    if not has_started:
                        has_started = True
                        self._started.put(None)
                    with self._changed:
                        self._changed.wait_for(lambda: not self.is_usable() or self._is_closing)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_PATIENCE_S)
                news = f"its process {process.pid} {describe_exit(process.returncode)}"
            except BaseException as error:
                if not has_started:
                    self._started.put(error)
                    return
                news = f"a new process could not start: {error}"
            if self._is_stopping:
                break
            is_steady = self._has_answered or time.monotonic() - began > _STEADY_S
            delay_s = 0 if is_steady else min(max(2 * delay_s, _FIRST_DELAY_S), _LONGEST_DELAY_S)
            self.restarts += 1
            log.warning(
                "server %s: %s. The next starts in %g s.", self._recipe.address, news, delay_s
            )
            with self._changed:
                self._changed.wait_for(lambda: self._is_stopping, delay_s)
        self._started.put(None)

    @contextlib.contextmanager
    def _running(self) -> Iterator["subprocess.Popen[bytes]"]:
        """A process that is ready. It is dead when the block ends."""
        with contextlib.ExitStack() as stack:
            (setup, their_setup), (lifeline, their_lifeline) = socket_pair(), socket_pair()
            channel, their_channel = Channel.create_pair()
            theirs: list[Any] = [their_setup, their_lifeline, their_channel]
            for end in [*theirs, setup, lifeline, channel]:
                stack.callback(end.close)
            fds = [end.fileno() for end in [*theirs, self._memory]]
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            arguments = map(str, [*fds, *self._recipe.main["sys_path"]])
            command = [sys.executable, *flags, "-c", _START, *arguments]
            with self._changed:
                if self._is_stopping:
                    raise Error("the server is stopping")
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=fds)
                self._process = process
            stack.callback(self._control.call, self._disconnect)
            stack.callback(process.wait)
            stack.callback(process.kill)
            for end in theirs:
                end.close()
            try:
                setup.sendall(pickle.dumps(self._recipe))
                _await_input(setup, process)
                with setup.makefile("rb") as answers:
                    self.device, failure = pickle.load(answers)
                if failure is not None:
                    raise failure
                self._connect(channel, process)
            except (ConnectionError, EOFError):
                ending = describe_exit(process.wait(_PATIENCE_S))
                raise PeerDied(f"a worker process {ending} as it started") from None
            yield process

    def _connect(self, channel: Channel, process: "subprocess.Popen[bytes]") -> None:
        while (received := wire.receive(channel)) is None:
            _await_input(channel, process)
        arguments = self._control, self._recipe.address, channel, *received

        def connect() -> None:
            self._connection = ServerConnection(*arguments, 0, self._note_change, lambda: None)
            if self._is_closing:
                self.close()

        self._control.call(connect)
        with self._changed:
            self._changed.wait_for(lambda: self.is_usable() or self._has_ended())

    def _has_ended(self) -> bool:
        return self._connection is None or self._connection.ending is not None

    def _disconnect(self) -> None:
        if (connection := self._connection) is not None:
            connection.close(PeerDied())
            self._connection = None

    def _note_change(self, connection: ServerConnection) -> None:
        if not self._control.inherited:
            with self._changed:
                self._changed.notify_all()


def _await_input(end: Any, process: "subprocess.Popen[bytes]") -> None:
    """A process that the model forked as it loaded keeps `end` open when `process` dies."""
    poll = select.poll()
    poll.register(end, select.POLLIN)
    while not poll.poll(_DEATH_CHECK_MS):
        if process.poll() is not None and not poll.poll(0):
            raise EOFError
