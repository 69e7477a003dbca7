"""A thread that runs batches: copy in, call the function, copy out, reply."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from framelane import _native
from framelane.serving.server.backends.base import Backend, Pending
from framelane.serving.server.backends.host import HostBackend
from framelane.serving.server.request import Request
from framelane.serving.server.results import CheckedForms, arrays_in, form_of, replies_for
from framelane.serving.server.scheduler import Scheduler
from framelane.serving.snapshot import snapshot
from framelane.serving.stats import Tally


@dataclass(frozen=True)
class Task:
    """What every worker does."""

    server: str
    function: Callable[..., Any]
    max_batch: int | None
    with_meta: bool
    checked: CheckedForms = field(default_factory=CheckedForms)

    @functools.cached_property
    def batches(self) -> bool:
        return self.max_batch is not None


class Worker:
    def __init__(self, task: Task, scheduler: Scheduler, backend: Backend, tally: Tally) -> None:
        self._task = task
        self._scheduler = scheduler
        self._backend = backend
        self._tally = tally
        self._is_on_host = isinstance(backend, HostBackend)
        # The next batch, whose inputs travel to the device while this one is computed.
        self._ahead: tuple[list[Request], Pending[list[Any]] | None] = [], None

    def run(self) -> None:
        """Returns when the server stops. Raises when the device is lost."""
        try:
            while not self._scheduler.is_stopping:
                self._serve_next()
        finally:
            batch, inputs = self._ahead
            for request in batch:
                request.client.fail(request.tag, None)
            if inputs is not None:
                with contextlib.suppress(Exception):  # A lost device copies no more.
                    inputs()

    def _serve_next(self) -> None:
        (batch, inputs), self._ahead = self._ahead, ([], None)
        batch = batch or self._scheduler.next_batch(self, self._backend.anticipate)
        if not batch:
            return
        start_ns = time.monotonic_ns()
        tally = self._tally
        tally.calls += len(batch)
        tally.bytes_received += len(batch) * batch[0].layout.nbytes
        for request in batch:
            if request.sent_ns < start_ns:
                tally.queue_ns += start_ns - request.sent_ns
        self._serve(batch, inputs)

    def _serve(self, batch: list[Request], inputs: Pending[list[Any]] | None) -> None:
        try:
            self._run(batch, inputs)
            return
        except BaseException as error:  # Even sys.exit in the function concerns only its call.
            if len(batch) == 1:
                self._fail(batch[0], error)
        self._backend.require_working()
        if len(batch) > 1:
            # Halving finds the requests at fault, and the others never see their error.
            self._serve(batch[: len(batch) // 2], None)
            self._serve(batch[len(batch) // 2 :], None)

    def _run(self, batch: list[Request], inputs: Pending[list[Any]] | None) -> None:
        task, backend, clock = self._task, self._backend, time.monotonic_ns
        size = len(batch) if task.batches else None
        began = clock()
        arrays = (inputs or backend.stage(batch, task.batches))()
        if backend.copies_asynchronously and not self._ahead[0]:
            self._stage_ahead()
        arguments = self._arguments(batch, arrays)
        self._tally.batch_sizes[len(batch)] += 1

        called = clock()
        result = task.function(*arguments)
        del arguments, arrays  # Freeing them now overlaps the device's work.
        is_ready = size is None and type(result) is np.ndarray and self._is_on_host
        fetched = None if is_ready else self._fetch(result, size)
        computed = clock()

        self._tally.compute_ns += computed - called
        self._scheduler.expect_again(batch, computed - began)  # While the results are on their way.
        replies = fetched() if fetched else [result]
        trial_ns = 0
        if size and task.max_batch != 1:
            form = form_of(batch[0].layout.specs, result, replies)
            if task.checked.needs_trial(form, size):
                # The function and the back end may both reuse the memory of the replies.
                replies, tried = [snapshot(reply) for reply in replies], clock()
                self._try_other_size(batch)
                task.checked.add(form)
                trial_ns = clock() - tried
                self._tally.compute_ns += trial_ns
        for request, reply in zip(batch, replies, strict=True):
            try:
                request.client.reply(request.tag, reply)
            except Exception as error:
                self._fail(request, error)
        replied = clock()
        self._tally.copy_ns += called - began + replied - computed - trial_ns
        if _native.is_tracing():
            sent = tuple(request.sent_ns for request in batch)
            _native.trace_batch((task.server, sent), (began, called, computed, replied))

    def _fetch(self, result: Any, size: int | None) -> Pending[list[Any]]:
        return self._backend.fetch(arrays_in(result, size), lambda a: replies_for(result, a, size))

    def _arguments(self, batch: list[Request], arrays: list[Any]) -> list[Any]:
        task, layout = self._task, batch[0].layout
        arguments = [
            dict(zip(layout.indices, arrays, strict=True)) if layout.is_dict else arrays[0]
        ]
        if task.with_meta:
            arguments.append([request.meta for request in batch] if task.batches else batch[0].meta)
        return arguments

    def _try_other_size(self, batch: list[Request]) -> None:
        """Runs the first request alone, or a lone one twice over. Raises if that does not fit."""
        task, backend = self._task, self._backend
        trial = batch[:1] if len(batch) > 1 else batch * 2
        size = len(trial)
        try:
            result = task.function(*self._arguments(trial, backend.stage(trial, True)()))
        except Exception:
            if len(batch) > 1:
                raise
            backend.require_working()
            return  # Two may be too many, and a lone request's result holds nobody else's data.
        replies = self._fetch(result, size)()
        task.checked.add(form_of(trial[0].layout.specs, result, replies))

    def _stage_ahead(self) -> None:
        batch = self._scheduler.full_batch()
        self._ahead = batch, None
        # If this fails it does so again in that batch's own turn, where it is reported.
        with contextlib.suppress(Exception):
            self._ahead = batch, self._backend.stage(batch, self._task.batches) if batch else None

    def _fail(self, request: Request, error: BaseException) -> None:
        self._tally.failures += 1
        request.client.fail(request.tag, error)
