"""Server: runs one function for many client processes, on one or more devices."""

import contextlib
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, Self

from framelane._signals import StopHandler, ignore
from framelane.errors import Closed
from framelane.lane.address import parse_socket_address, resolve_group
from framelane.serving.server.backends.choice import choose
from framelane.serving.server.function import adapted, built
from framelane.serving.server.processes import Recipe, describe_main, pickle_function
from framelane.serving.server.results import CheckedForms
from framelane.serving.server.scheduler import Scheduler
from framelane.serving.server.state import ServerState
from framelane.serving.server.worker import Task
from framelane.serving.stats import ServerStats
from framelane.serving.wire import MAX_IN_FLIGHT

_MAX_WORKERS = 1024


class Server:
    """Serves `fn` under `address`, on threads of its own, from now until it is closed.

    `fn` gets the value that was sent, with its arrays on `device` and its worker's stream current.
    It returns any value that a lane can carry. What it raises becomes a RemoteError in the client
    at fault.

    Args:
        processes: runs `fn` in so many processes, and replaces those that die. It must be
            importable then.
        setup: with `fn` None, builds it, in each process.
        max_queue: how many calls may wait. Further ones fail at once with LimitExceeded.
        device: "cpu", "cuda[:N]" or "opencl[:N]", or a list, which the workers share out.
        arrays: the type that `fn` gets: "numpy", "torch", "cupy", "pyopencl" or "dlpack". By
            default torch on CUDA or for a torch module, pyopencl on OpenCL, and otherwise NumPy.
        max_batch: stacks up to so many waiting requests of equal shape and type along a new first
            axis. The result has that axis too, or is a list with one result for each request.
            To check that, or after a failure, `fn` may be given a request again.
        max_wait_us: how long a request may wait for its batch to fill. None waits only for clients
            that were just answered and tend to call right back, so a lone client never waits.
        workers: how many threads call `fn`, in each process, and at least one for each device. 0
            means one for each usable CPU. A result is copied after `fn` returns, so threads must
            not share its buffer.
        copy: whether inputs are private and writable. False allows read-only views of the client's
            memory.
        with_meta: whether `fn` also gets the call's meta, or with `max_batch` a list of them.
        group: the name or id of a Unix group whose members may call too.
        stream: a CUDA stream for the only worker, in place of one of its own.

    Raises:
        NameInUse: a live process has this address.
        DeviceError: a device is missing, or a worker could not start on it.
    """

    def __init__(
        self,
        address: str | os.PathLike[str],
        fn: Callable[..., Any] | None = None,
        *,
        device: str | Sequence[str] = "cpu",
        arrays: Literal["numpy", "torch", "cupy", "pyopencl", "dlpack"] | None = None,
        max_batch: int | None = None,
        max_wait_us: float | None = None,
        workers: int = 1,
        copy: bool = True,
        with_meta: bool = False,
        group: str | int | None = None,
        stream: Any = None,
        processes: int | None = None,
        setup: Callable[[], Callable[..., Any]] | None = None,
        max_queue: int | None = None,
    ) -> None:
        self._address, gid = parse_socket_address(address), resolve_group(group)
        if setup is None:
            built(fn, None)
        elif fn is not None or not callable(setup):
            raise TypeError("setup is a function that returns fn, which is then left out")
        if processes is not None and not 1 <= operator.index(processes) <= _MAX_WORKERS:
            raise ValueError(f"processes must be 1 to {_MAX_WORKERS}, or None, not {processes}")
        if max_queue is not None and operator.index(max_queue) < 0:
            raise ValueError(f"max_queue must be 0 or more, or None, not {max_queue}")
        if max_batch is not None and operator.index(max_batch) < 1:
            raise ValueError(f"max_batch must be 1 or more, or None, not {max_batch}")
        if max_wait_us is not None and (max_batch is None or not 0 <= max_wait_us <= 1e12):
            raise ValueError("max_wait_us must be 0 or more, and needs max_batch")
        if not 0 <= operator.index(workers) <= _MAX_WORKERS:
            raise ValueError(f"workers must be 0 to {_MAX_WORKERS}, not {workers}")
        devices: list[Any] = list(device) if isinstance(device, list | tuple) else [device]
        if not devices:
            raise ValueError("device is an empty list")
        is_one_gpu = [str(d)[:4] for d in devices] == ["cuda"]
        if stream is not None and (workers != 1 or processes or not is_one_gpu):
            raise ValueError("stream is for one worker of this process, on one CUDA device")
        cpus = len(os.sched_getaffinity(0))
        if processes is None:
            function = built(fn, setup)
            choices = choose(devices, arrays, function, stream, copy=copy)
            function = function if with_meta else adapted(function)
            task = Task(self._address.name, function, max_batch, with_meta)
            count = max(workers or cpus, len(choices))
            team = [(task, choices[n % len(choices)]) for n in range(count)]
        else:
            count, pickled = max(processes, len(devices)), pickle_function(fn, setup)
            threads = min(workers or max(cpus // count, 1), MAX_IN_FLIGHT)
            main, options = describe_main(), (arrays, threads, copy, with_meta)
            recipes = [
                Recipe(self._address, main, pickled, devices[n % len(devices)], *options)
                for n in range(count)
            ]

        state = self._state = ServerState(
            self._address, Scheduler(max_batch, max_wait_us, max_queue)
        )
        try:
            if processes is not None:
                # Its workers only pass arrays on, so they need no copy of them.
                (host,), checked = choose(["cpu"], None, None, None, copy=False), CheckedForms()
                shared = max_batch, with_meta, checked
                team = [
                    (Task(self._address.name, p.function_for(n), *shared, p), host)
                    for p in state.start_processes(recipes)
                    for n in range(threads)
                ]
            state.start_workers(team)
            state.listen(gid)
        except BaseException:
            self.close()
            raise

    def serve_forever(self) -> None:
        """Wait for SIGTERM, SIGINT or `close()`, and then close. SIGHUP is ignored meanwhile.

        Signals are handled only on the main thread. Another, over a second later, has its usual
        effect, in case a running call never ends.

        Raises:
            DeviceError: a kernel left the GPU unusable, which stops the server.
        """
        state = self._state
        if state.control.inherited:
            raise Closed(f"server {self._address} belongs to the process that this one forked from")
        stopping = [signal.SIGTERM, signal.SIGINT]
        stop = StopHandler(state.alarm.set)
        stop.insist = {number: signal.getsignal(number) for number in stopping}
        with _handling([signal.SIGHUP], ignore), _handling(stopping, stop):
            # In slices, since a signal that another thread receives does not end this sleep.
            while not state.alarm.wait(0.2):
                pass
            self.close()
        if state.failure is not None:
            raise state.failure

    def stats(self) -> ServerStats:
        """The calls and batches so far, and where their time went."""
        if self._state.control.inherited:
            raise Closed(f"server {self._address} belongs to the process that this one forked from")
        return self._state.stats()

    def close(self) -> None:
        """Stop. Queued calls get ServerStopped at once, and this waits for the running ones."""
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Server {self._address}>"

    def __reduce__(self) -> str:
        raise TypeError("a Server cannot be pickled. Start it in the process that will serve.")


@contextlib.contextmanager
def _handling(signals: list[signal.Signals], handler: Callable[..., None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in signals if is_main}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)
