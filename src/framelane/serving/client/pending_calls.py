"""A client's calls in flight on one server, and the receiving of their replies."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

import msgspec

from framelane._signals import Wakeup
from framelane.errors import (
    Error,
    LimitExceeded,
    ProtocolError,
    RemoteError,
    ServerStopped,
    Timeout,
)
from framelane.lane.frame import Frame
from framelane.lane.internal import PrivateReader, encoded_meta_of, layout_of_frame
from framelane.serving.wire import FLAG, MAX_IN_FLIGHT, NUMBER, WRAPPED, Failure, afresh

_LONGEST_SLEEP_S = 3600
_LOST_SUMMONS_S = 0.5  # Ctrl-C may keep a thread from summoning the receiver.
_STAND_IN_SLEEP_S = 0.02  # What a callback waits for may come with no reply.


class Call:
    """Its outcome, a result or an exception, goes to `future` if it has one, or else `outcome`."""

    __slots__ = (
        "__weakref__",
        "as_frame",
        "blocks",
        "cancel",
        "copy",
        "deadline",
        "delivered",
        "expires_on_server",
        "future",
        "outcome",
        "tag",
        "timeout",
        "wanted",
    )

    def __init__(
        self, timeout: float, future: Future[Any] | None, as_frame: bool, copy: bool | None
    ) -> None:
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.future = future
        self.as_frame = as_frame
        self.copy = copy  # Of arrays in a Memory. None copies only for another user's server.
        self.outcome: Any = None
        self.delivered = Wakeup()
        self.wanted = True
        self.tag = 0
        self.cancel: Callable[[Call], None] | None = None  # Tells the server that has it.
        self.expires_on_server = math.inf
        self.blocks: object = None  # Shared memory that must live until the reply.

    def time_left(self) -> float | None:
        return None if self.timeout == math.inf else max(self.deadline - time.monotonic(), 0)

    def give_up(self) -> None:
        cancel, self.cancel = self.cancel, None
        if cancel is not None:
            cancel(self)

    def deliver(self, outcome: Any) -> None:
        if self.future is None:
            self.outcome = outcome
            self.delivered.set()
            return
        with contextlib.suppress(InvalidStateError):  # It was cancelled, or has timed out.
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


class PendingCalls:
    """A thread that waits for its reply reads the lane itself, which spares it a hand-over. When
    none does, or it has left others' calls behind, a receiver thread takes over.

    A call that timed out stays in flight until its reply has come and been thrown away.

    Ctrl-C may strike between any two steps. So a reply is put in its next place before it is taken
    from the last, every step may be repeated, and the receiver thread finishes what was left.
    """

    def __init__(
        self,
        replies: PrivateReader,
        server: str,
        explain_end: Callable[[Error], Exception],
        on_vacancy: Callable[[], None],
    ) -> None:
        self.in_flight: dict[int, Call] = {}
        self._replies = replies
        self._server = server
        self._explain_end = explain_end
        self._on_vacancy = on_vacancy
        self._tags = itertools.count(2, 2)
        self._admitting = threading.RLock()
        self._receiving = threading.RLock()  # Unlike a Lock, only its holder can release it.
        self._arrived: list[Frame] = []  # At most one.
        self._settled: dict[Call, Any] = {}
        self._receiver: threading.Thread | None = None
        self._no_receiver = threading.Lock()
        self._next_expiry = math.inf  # Only the receiver thread sets it.
        self._has_earlier_deadline = False
        self._is_open = True
        self._summons = Wakeup()

    @property
    def frames_held(self) -> int:
        return self._replies.held - len(self._arrived)

    def admit(self, call: Call) -> bool:
        """False while too many are in flight. Pairs with a reply, or with `withdraw`."""
        try:  # Since Python 3.14, Ctrl-C at the start of a `with` can leave its lock held.
            self._admitting.acquire()
            if len(self.in_flight) >= MAX_IN_FLIGHT:
                return False
            while (tag := next(self._tags) & NUMBER) in self.in_flight or tag == 0:
                pass
            call.tag = tag
            self.in_flight[call.tag] = call
        finally:
            try:  # noqa: SIM105  # Ctrl-C could strike within suppress().
                self._admitting.release()
            except RuntimeError:
                pass
        return True

    def withdraw(self, call: Call) -> None:
        if self.in_flight.get(call.tag) is call:
            self.in_flight.pop(call.tag, None)
            self._on_vacancy()

    def wait_for(self, call: Call) -> Any:
        try:
            while self._receive_for(call):
                pass
            if call.tag in self.in_flight:
                self.summon_receiver()
                self.stand_in_until(lambda: call.tag not in self.in_flight, call)
            if not call.delivered.wait(call.time_left()):
                raise self.timed_out(call)
            outcome, call.outcome = call.outcome, None
        finally:
            call.wanted = False
            if self.in_flight or self._settled:
                self.summon_receiver()
                if call.tag in self.in_flight:
                    call.give_up()
        if not isinstance(outcome, Exception):
            return outcome
        try:
            raise outcome
        finally:
            del outcome  # Or the traceback and this frame would keep each other.

    def is_receiver(self) -> bool:
        return threading.current_thread() is self._receiver

    def stand_in_until(self, is_done: Callable[[], bool], call: Call) -> None:
        """A future's callback that waits on the receiver thread must do that thread's work."""
        if self.is_receiver():
            while not is_done() and call.time_left() != 0:
                self._take_turn(_STAND_IN_SLEEP_S)

    def timed_out(self, call: Call) -> Timeout:
        return Timeout(f"server {self._server} did not answer within {call.timeout:g} s")

    def summon_receiver(self, deadline: float = math.inf) -> None:
        """`deadline` is that of a future that has just been put in flight."""
        if deadline < self._next_expiry:
            self._has_earlier_deadline = True
        if self._has_earlier_deadline or self._settled:
            self._replies.wake()
        self._summons.set()
        if self._receiver is None:
            threading.Thread(
                target=self._receive_all, name="framelane-replies", daemon=True
            ).start()

    def close(self) -> None:
        """After the reply lane has been closed, which is what fails the calls that are left."""
        self._is_open = False
        self._summons.set()

    def _receive_for(self, call: Call) -> bool:
        """Whether `call` is still in flight, and this thread should go on receiving."""
        try:
            if not self._receiving.acquire(blocking=False):
                return False
            if call.tag in self.in_flight:
                self._receive(call.time_left())
        finally:
            try:  # noqa: SIM105  # Ctrl-C could strike within suppress().
                self._receiving.release()
            except RuntimeError:
                pass
        self._deliver()
        return call.tag in self.in_flight and call.time_left() != 0

    def _receive_all(self) -> None:
        if not self._no_receiver.acquire(blocking=False):
            return
        self._receiver = threading.current_thread()
        while self._is_open or self.in_flight or self._settled:
            if self.in_flight or self._settled:
                self._take_turn(_LONGEST_SLEEP_S)
            else:
                self._summons.wait()

    def _take_turn(self, longest_s: float) -> None:
        """Sleeps until there is work: many clients that polled would starve their server."""
        if self._has_earlier_deadline or time.monotonic() >= self._next_expiry:
            self._expire()
        seconds = min(max(self._next_expiry - time.monotonic(), 0), longest_s)
        if self._receiving.acquire(blocking=False):
            try:
                if self._has_reply():
                    self._receive(0)
                else:
                    self._sleep(seconds)
            finally:
                self._receiving.release()
        elif not self._settled and not self._has_earlier_deadline:
            self._summons.wait(min(seconds, _LOST_SUMMONS_S))  # The holder summons as it leaves.
        self._deliver()

    def _has_reply(self) -> bool:
        return bool(self._arrived) or self._replies.is_ready()

    def _sleep(self, seconds: float) -> None:
        def has_work() -> object:
            return (
                not self.in_flight
                or self._settled
                or self._has_earlier_deadline
                or self._has_reply()
            )

        self._replies.sleep(seconds, has_work)

    def _expire(self) -> None:
        self._has_earlier_deadline, self._next_expiry = False, math.inf
        now = time.monotonic()
        waiting = [c for c in list(self.in_flight.values()) if c.future is not None and c.wanted]
        self._next_expiry = min((c.deadline for c in waiting if c.deadline > now), default=math.inf)
        for call in waiting:
            if call.deadline <= now:
                call.deliver(self.timed_out(call))
                call.wanted = False  # Only now, or its future could get None as a result.
                call.give_up()

    def _deliver(self) -> None:
        """Outside the lock, since a future's callback may make a call of its own."""
        if settled := self._settled.copy():
            self._on_vacancy()
        for call, outcome in settled.items():
            call.blocks = call.cancel = None
            call.deliver(outcome)
            self._settled.pop(call, None)

    def _receive(self, timeout: float | None) -> None:
        try:
            if not self._arrived:  # Through map, no signal handler runs before it is stored.
                self._arrived.extend(map(self._replies.read, (timeout,)))
        except Timeout:
            return
        except Error as error:
            ending = self._explain_end(error)
            for stranded in list(self.in_flight.values()):
                self._settled[stranded] = afresh(ending)
                self.in_flight.pop(stranded.tag, None)
            return
        if (call := self.in_flight.get(self._arrived[0].timestamp_ns & NUMBER)) is not None:
            try:
                self._settled[call] = self._outcome(call, self._arrived[0]) if call.wanted else None
            except Exception as error:
                self._settled[call] = error.with_traceback(None)
            self.in_flight.pop(call.tag, None)
        self._arrived.clear()

    def _outcome(self, call: Call, frame: Frame) -> Any:
        if frame.timestamp_ns & FLAG:
            return self._failure(call, frame)
        if call.as_frame:
            return frame
        if layout_of_frame(frame).is_one_numpy_array:
            return frame.array.copy()
        return frame.copy()[0] if frame.timestamp_ns & WRAPPED else frame.copy()

    def _failure(self, call: Call, frame: Frame) -> Error:
        try:
            failure = msgspec.msgpack.decode(encoded_meta_of(frame) or b"", type=Failure)
        except (msgspec.DecodeError, UnicodeError):
            return ProtocolError(f"server {self._server} sent a malformed reply")
        if failure.error == "ServerStopped":
            return ServerStopped(f"server {self._server} stopped before it ran this call")
        if failure.error == "Timeout":
            return self.timed_out(call)
        if failure.error == "LimitExceeded":
            return LimitExceeded(
                f"server {self._server} has {failure.message} calls waiting, which is its "
                "max_queue. Call again later."
            )
        message = f"on server {self._server}: {failure.message}"
        return RemoteError(message, failure.traceback, failure.type_name)
