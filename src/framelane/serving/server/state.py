"""All that a Server owns: its address, its clients and its worker threads."""

import atexit
import collections
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import msgspec

from framelane._native import IS_FREE_THREADED, Acceptor, Channel, Descriptor, allow_descriptors
from framelane._signals import Wakeup
from framelane.errors import LimitExceeded, ProtocolError
from framelane.lane import garbage
from framelane.lane.address import Address
from framelane.serving import wire
from framelane.serving.control_thread import endpoints, get_control_thread, log
from framelane.serving.server.backends.choice import Choice
from framelane.serving.server.connection import ClientConnection
from framelane.serving.server.processes import Recipe, WorkerProcess
from framelane.serving.server.scheduler import Scheduler
from framelane.serving.server.worker import Task, Worker
from framelane.serving.stats import ServerStats, Tally

MAX_CLIENTS = 1024
_PATIENCE_AT_EXIT_S = 5
_FREEING_S = 2


class ServerState:
    def __init__(self, address: Address, scheduler: Scheduler) -> None:
        self.address = address
        self.control = get_control_thread()
        self.failure: BaseException | None = None  # What stopped it, if not a request to.
        # Set once it is stopping. Unlike an Event, it is safe in a signal handler.
        self.alarm = Wakeup()
        self._scheduler = scheduler
        self._acceptor: Acceptor | None = None
        self._clients: set[ClientConnection] = set()
        self._threads: list[threading.Thread] = []
        self._processes: list[WorkerProcess] = []
        self._working = 0
        self._is_shut = False  # To newcomers.
        self._ends_with_client = False
        self._is_freeing_due = False
        self._shortage: str | None = None  # The last that was logged.
        self._tallies: list[Tally] = []
        self._devices: tuple[str, ...] = ()
        self._max_batch: int | None = None
        self.control.call(lambda: self.control.endpoints.add(self))

    def start_processes(self, recipes: list[Recipe]) -> list[WorkerProcess]:
        """Side by side. It returns once all of them serve."""
        for recipe in recipes:
            self._processes.append(WorkerProcess(self.control, recipe))
            self._processes[-1].start()
        for process in self._processes:
            process.wait_for_start()
        return self._processes

    def start_workers(self, workers: list[tuple[Task, Choice]]) -> None:
        """It returns once all of them run."""
        names = [p.device for p in self._processes] or [choice.device for _, choice in workers]
        self._devices, self._max_batch = tuple(dict.fromkeys(names)), workers[0][0].max_batch
        started: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        for number, (task, choice) in enumerate(workers):
            self._tallies.append(Tally())
            arguments = task, choice, self._tallies[-1], len(workers) == 1, started
            title = f"worker {number + 1} of {len(workers)}"
            self._start_thread(f"worker-{number}", title, self._work, *arguments)
            if (failure := started.get()) is not None:
                raise failure
        if self._scheduler.max_queue is not None:
            self._start_thread("queue", "the queue's thread", self._scheduler.guard_queue)

    def listen(self, group: int | None) -> None:
        allow_descriptors()
        acceptor = Acceptor.open(self.address, group, self._post_greeting, self._post_profiler)
        self.control.call(lambda: self._keep(acceptor))

    def serve_only(self, channel: Channel) -> None:
        """In place of `listen`. The alarm rings when that client has gone."""
        self._ends_with_client = True
        self.control.call(lambda: self._admit(channel))

    def close(self, timeout: float | None = None) -> None:
        """Returns once the running calls have finished, unless one of them is the caller."""
        if self.control.inherited:
            return
        self._stop()
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join(timeout)
            self.control.call(self._shut)
            for process in self._processes:
                process.join()

    def abandon(self) -> None:
        self._shut()

    def stats(self) -> ServerStats:
        self.control.call(self._scheduler.catch_up)
        tallies = self._tallies
        sizes = sum((t.batch_sizes.copy() for t in tallies), collections.Counter[int]())
        clients = list(self._clients)
        return ServerStats(
            name=self.address.name,
            pid=os.getpid(),
            devices=self._devices,
            workers=len(tallies),
            clients=len(clients),
            calls=sum(t.calls for t in tallies),
            failures=sum(t.failures for t in tallies),
            bytes_received=sum(t.bytes_received for t in tallies),
            pool_bytes=sum(client.pool_bytes for client in clients),
            queued=self._scheduler.queued,
            batch_sizes=dict(sorted(sizes.items())),
            queue_s=sum(t.queue_ns for t in tallies) / 1e9,
            copy_s=sum(t.copy_ns for t in tallies) / 1e9,
            compute_s=sum(t.compute_ns for t in tallies) / 1e9,
            expired=self._scheduler.expired,
            cancelled=self._scheduler.cancelled,
            refused=self._scheduler.refused,
            processes=tuple(pid for process in self._processes if (pid := process.pid)),
            restarts=sum(process.restarts for process in self._processes),
        )

    def _start_thread(
        self, name: str, title: str, target: Callable[..., None], *arguments: object
    ) -> None:
        thread = threading.Thread(None, target, f"framelane-{name}", arguments, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise LimitExceeded(
                f"{title} could not start ({error}). Use fewer, or check ulimit -u and ulimit -v."
            ) from None
        self._threads.append(thread)

    def _work(
        self,
        task: Task,
        choice: Choice,
        tally: Tally,
        is_alone: bool,
        started: queue.SimpleQueue[BaseException | None],
    ) -> None:
        try:
            backend = choice.make_backend()
        except BaseException as error:
            started.put(error)
            return
        worker = Worker(task, self._scheduler, backend, tally, overlaps=is_alone)
        self.control.call(lambda: self._count_workers(+1))
        started.put(None)
        try:
            worker.run()
        except BaseException as error:
            log.error("server %s stops: %s", self.address, str(error))
            self.failure = self.failure or error
            self._stop()
        finally:
            backend.close()
            self.control.call(lambda: self._count_workers(-1))

    def _post_greeting(self, channel: Channel, message: object, files: list[Descriptor]) -> None:
        self.control.post(lambda: self._greet(channel, message))

    def _post_profiler(self, _: int, socket: Descriptor, *request: Any) -> None:
        def pass_on() -> None:
            for process in self._processes:
                process.pass_on(wire.Profile(*request), socket)

        self.control.post(pass_on)

    def _stop(self) -> None:
        self.control.call(self._stop_accepting)
        self._scheduler.stop()
        for process in self._processes:
            process.stop()
        self.alarm.set()

    # The rest is for the control thread only.

    def _count_workers(self, change: int) -> None:
        self._working += change
        if self._working == 0:
            self._shut()

    def _keep(self, acceptor: Acceptor) -> None:
        self._acceptor = acceptor
        if self._is_shut:
            self._stop_accepting()

    def _greet(self, channel: Channel, message: object) -> None:
        try:
            if self._is_shut:
                pass
            elif message == "Inquiry":
                channel.send(msgspec.msgpack.encode(self.stats()), [])
            elif not isinstance(wire.decode(message), wire.Connect):
                raise ProtocolError("this is a server. Call it with a Client.")
            elif len(self._clients) >= MAX_CLIENTS:
                limit = (
                    f"a server has at most {MAX_CLIENTS} clients. Threads and tasks can share one."
                )
                wire.refuse(channel, LimitExceeded(limit))
            else:
                return self._admit(channel)
        except ProtocolError as error:
            log.warning("%s dropped pid %d: %s", self.address, channel.pid, str(error))
            wire.refuse(channel, error)
        except LimitExceeded as error:  # It is ours, so the client is left to connect again.
            if str(error) != self._shortage:
                log.warning("%s cannot let a newcomer in: %s", self.address, str(error))
            self._shortage = str(error)
        except BlockingIOError:
            pass
        return channel.close()

    def _admit(self, channel: Channel) -> None:
        workers, max_queue = len(self._tallies), self._scheduler.max_queue
        # Some more than can run, so that a slow call holds up no worker.
        busy = 4 * workers * (self._max_batch or 1)
        if max_queue is not None:
            busy = min(busy, max(max_queue, workers))
        client = ClientConnection(
            self.control,
            self.address,
            channel,
            self._forget,
            batches=self._max_batch is not None,
            calls_to_keep_busy=min(busy, wire.MAX_IN_FLIGHT),
        )
        self._clients.add(client)
        self._shortage = None
        try:
            self._scheduler.readers.add(client.requests, client)
        except LimitExceeded as error:
            client.dismiss(error)

    def _forget(self, client: ClientConnection) -> None:
        self._clients.discard(client)
        self._scheduler.readers.remove(client.requests)
        self._scheduler.note_departure()
        if IS_FREE_THREADED and not self._is_freeing_due:
            self._is_freeing_due = True
            self.control.after(_FREEING_S, self._free_departed)
        if self._ends_with_client:
            self.alarm.set()

    def _free_departed(self) -> None:
        """Without a GIL, what a worker made for a client would stay until that worker wakes."""
        self._is_freeing_due = False
        garbage.collect(2)

    def _stop_accepting(self) -> None:
        self._is_shut = True
        acceptor, self._acceptor = self._acceptor, None
        if acceptor is not None:
            acceptor.close()
            for client in [] if self.control.inherited else self._clients:
                client.announce_stop()

    def _shut(self) -> None:
        self.control.endpoints.discard(self)
        self._stop_accepting()
        for client in list(self._clients):
            client.close(failed=self.failure is not None)
        self._scheduler.readers.close()
        for process in self._processes:
            process.close()


@atexit.register
def _close_open_servers() -> None:
    for endpoint in endpoints():
        if isinstance(endpoint, ServerState):
            endpoint.close(_PATIENCE_AT_EXIT_S)
