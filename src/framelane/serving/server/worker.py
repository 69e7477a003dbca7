"""A thread that runs batches: copy in, call the function, copy out, reply."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from framelane import _native
from framelane.serving.server.backends.base import Backend, Fetch, Pending
from framelane.serving.server.backends.host import HostBackend
from framelane.serving.server.request import Request, value_for
from framelane.serving.server.results import CheckedForms, Result
from framelane.serving.server.scheduler import STOPPED, Scheduler
from framelane.serving.snapshot import snapshot
from framelane.serving.stats import Tally
from framelane.serving.wire import Failure

_MOST_TRIES = 5  # A request that kills each process before it begins must not go round for ever.


class FailedElsewhere(Exception):
    """The function is in another process, which failed with this, or died."""

    def __init__(
        self, failure: Failure, died: Literal["earlier", "before the call", "during it"] | None
    ) -> None:
        self.failure, self.died = failure, died


class Process(Protocol):
    """The worker process that runs the function."""

    def is_usable(self) -> bool: ...
    def wait_until_usable(self) -> None: ...


@dataclass(frozen=True)
class Task:
    """What a worker does."""

    server: str | None  # What a profile calls it. None for one that serves another server.
    function: Callable[..., Any]
    max_batch: int | None
    with_meta: bool
    checked: CheckedForms = field(default_factory=CheckedForms)
    process: Process | None = None


class _Launched(NamedTuple):
    """A batch for which the function has returned."""

    batch: list[Request]
    result: Result
    fetch: Fetch
    began_ns: int
    called_ns: int
    returned_ns: int


class Worker:
    """The only worker of a server `overlaps`: it may launch a batch before it answers the last."""

    def __init__(
        self, task: Task, scheduler: Scheduler, backend: Backend, tally: Tally, *, overlaps: bool
    ) -> None:
        self._task = task
        self._scheduler = scheduler
        self._backend = backend
        self._tally = tally
        self._batches = task.max_batch is not None
        self._sends_arrays_as_they_are = isinstance(backend, HostBackend) and not self._batches
        self._overlaps = overlaps and backend.copies_asynchronously
        # The next batch, whose inputs travel to the device while this one is computed.
        self._ahead: tuple[list[Request], Pending[list[Any]] | None] = [], None
        self._unanswered: _Launched | None = None
        self._would_overlap_pay = False
        self._computed_ns = 0
        scheduler.on_their_way.add(self)

    def run(self) -> None:
        """Returns when the server stops. Raises when the device is lost."""
        try:
            while not self._scheduler.is_stopping:
                self._serve_next()
            self._answer_last()
        finally:
            for request in self._give_up_ahead():
                request.client.fail(request.tag, STOPPED)

    def _serve_next(self) -> None:
        if self._ahead[0] and not self._scheduler.are_all_wanted(self._ahead[0]):
            self._scheduler.give_back(self._give_up_ahead())
            self._answer_last()
        batch, inputs = self._ahead
        if batch:
            self._ahead = [], None
        if (process := self._task.process) is not None and not process.is_usable():
            self._scheduler.on_their_way.discard(self)
            process.wait_until_usable()
        batch = batch or self._scheduler.next_batch(self, self._backend.anticipate)
        if batch:
            self._count(batch, time.monotonic_ns(), +1)
            self._serve(batch, inputs, may_overlap=self._would_overlap_pay)

    def _count(self, batch: list[Request], start_ns: int, sign: int) -> None:
        tally = self._tally
        tally.calls += sign * len(batch)
        tally.bytes_received += sign * len(batch) * batch[0].layout.nbytes
        for request in batch:
            if request.sent_ns < start_ns:
                tally.queue_ns += sign * (start_ns - request.sent_ns)

    def _serve(
        self, batch: list[Request], inputs: Pending[list[Any]] | None, *, may_overlap: bool = False
    ) -> None:
        try:
            if (launched := self._launch(batch, inputs)) is None:
                return
            if self._unanswered is not None:
                self._answer_last()
                self._scheduler.on_their_way.discard(self)
            if may_overlap and self._finds_next_in_time(launched):
                self._unanswered = launched
            else:
                self._reply(launched, may_try=True)
            return
        except BaseException as error:  # Even sys.exit in the function concerns only its call.
            self._answer_last()
            if isinstance(error, FailedElsewhere) and error.died:
                self._recover_from_death(batch, error)
                return
            if len(batch) == 1:
                self._fail(batch[0], error)
        self._backend.require_working()
        if len(batch) > 1:
            # Halving finds the requests at fault, and the others never see their error.
            self._serve(batch[: len(batch) // 2], None)
            self._serve(batch[len(batch) // 2 :], None)

    def _launch(self, batch: list[Request], inputs: Pending[list[Any]] | None) -> _Launched | None:
        """None if it has been answered already."""
        task, backend, clock = self._task, self._backend, time.monotonic_ns
        self._scheduler.on_their_way.discard(self)
        began = clock()
        arrays = (inputs or backend.stage(batch, self._batches))()
        if backend.copies_asynchronously and not self._ahead[0] and self._unanswered is None:
            self._stage_ahead()
        arguments = self._arguments(batch, arrays)
        self._tally.batch_sizes[len(batch)] += 1
        called = clock()
        value = task.function(*arguments)
        del arguments, arrays  # Freeing them now overlaps the device's work.
        returned = clock()
        if self._sends_arrays_as_they_are and type(value) is np.ndarray:
            self._tally.compute_ns += returned - called
            self._scheduler.expect_again(batch, returned - began)
            self._send(batch, [value], began, called, returned)
            return None
        result = Result(value, len(batch) if self._batches else None)
        return _Launched(batch, result, backend.fetch(result), began, called, returned)

    def _finds_next_in_time(self, launched: _Launched) -> bool:
        """Whether a full batch is there before the device has finished this one."""
        if (is_computing := launched.fetch.is_computing) is None or self._needs_trial(launched):
            return False
        while not self._ahead[0] and is_computing() and not self._scheduler.is_stopping:
            self._stage_ahead()
        return bool(self._ahead[0]) and is_computing()

    def _answer_last(self) -> None:
        """It must not run again: a later batch has the buffers. Only a lost device fails it."""
        launched, self._unanswered = self._unanswered, None
        if launched is not None:
            try:
                self._reply(launched, may_try=False)
            except Exception as error:
                for request in launched.batch:
                    self._fail(request, error)

    def _reply(self, launched: _Launched, *, may_try: bool) -> None:
        batch, _, fetch, began, called, returned = launched
        clock, tally = time.monotonic_ns, self._tally
        fetch.wait_until_computed()
        computed, last_computed = clock(), self._computed_ns
        self._computed_ns = computed
        tally.compute_ns += computed - max(called, last_computed)
        # These two go on while the results are on their way.
        self._scheduler.expect_again(batch, computed - max(began, last_computed))
        if self._overlaps:  # Launching the next holds up these replies, so it must be the quicker.
            is_backlogged = (
                last_computed > called or self._ahead[0] or self._scheduler.has_requests()
            )
            self._would_overlap_pay = (
                bool(is_backlogged) and computed - returned > returned - called
            )
        replies = fetch.replies()
        if may_try and self._needs_trial(launched):
            # The function and the back end may both reuse the memory of the replies.
            replies, tried = [snapshot(reply) for reply in replies], clock()
            self._try_other_size(batch)
            self._task.checked.add(launched.result.form(batch[0].kind))
            trial_ns = clock() - tried
            tally.compute_ns += trial_ns
            tally.copy_ns -= trial_ns
        self._send(batch, replies, began, called, computed)

    def _send(
        self, batch: list[Request], replies: list[Any], began: int, called: int, computed: int
    ) -> None:
        self._scheduler.on_their_way.add(self)
        for row, request in enumerate(batch):
            try:
                request.client.reply(request.tag, replies[row])
            except Exception as error:
                self._fail(request, error)
        replied = time.monotonic_ns()
        self._tally.copy_ns += called - began + replied - computed
        if _native.is_tracing() and self._task.server is not None:
            sent = tuple(request.sent_ns for request in batch)
            _native.trace_batch((self._task.server, sent), (began, called, computed, replied))

    def _recover_from_death(self, batch: list[Request], error: FailedElsewhere) -> None:
        for request in batch:
            request.tries += error.died == "before the call"
        if error.died == "during it" or max(request.tries for request in batch) >= _MOST_TRIES:
            for request in batch:
                self._fail(request, error)
            return
        self._count(batch, time.monotonic_ns(), -1)
        self._tally.batch_sizes -= {len(batch): 1}
        self._scheduler.give_back(batch)

    def _arguments(self, batch: list[Request], arrays: list[Any]) -> list[Any]:
        task = self._task
        arguments = [value_for(batch, arrays, batched=self._batches)]
        if task.with_meta:
            arguments.append(
                [request.meta for request in batch] if self._batches else batch[0].meta
            )
        return arguments

    def _needs_trial(self, launched: _Launched) -> bool:
        task, batch = self._task, launched.batch
        if (task.max_batch or 1) == 1:
            return False
        return task.checked.needs_trial(launched.result.form(batch[0].kind), len(batch))

    def _try_other_size(self, batch: list[Request]) -> None:
        """Runs the first request alone, or a lone one twice over. Raises if that does not fit."""
        task, backend = self._task, self._backend
        trial = batch[:1] if len(batch) > 1 else batch * 2
        try:
            value = task.function(*self._arguments(trial, backend.stage(trial, True)()))
        except Exception:
            if len(batch) > 1:
                raise
            backend.require_working()
            return  # Two may be too many, and a lone request's result holds nobody else's data.
        fetch = backend.fetch(result := Result(value, len(trial)))
        fetch.wait_until_computed()
        fetch.replies()
        task.checked.add(result.form(trial[0].kind))

    def _stage_ahead(self) -> None:
        batch = self._scheduler.full_batch()
        self._ahead = batch, None
        # If this fails it does so again in that batch's own turn, where it is reported.
        with contextlib.suppress(Exception):
            self._ahead = batch, self._backend.stage(batch, self._batches) if batch else None

    def _give_up_ahead(self) -> list[Request]:
        (batch, inputs), self._ahead = self._ahead, ([], None)
        if inputs is not None:
            with contextlib.suppress(Exception):  # A lost device copies no more.
                inputs()
        return batch

    def _fail(self, request: Request, error: BaseException) -> None:
        self._tally.failures += 1
        self._scheduler.on_their_way.add(self)
        failure = error.failure if isinstance(error, FailedElsewhere) else error
        request.client.fail(request.tag, failure)
