"""One client, as the server sees it: its two lanes, and the blocks that it has shared."""

import contextlib
import functools
import math
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from framelane._native import Channel, Descriptor, Lease, Region
from framelane._text import storable
from framelane.errors import (
    AccessDenied,
    Closed,
    EndOfStream,
    Error,
    LimitExceeded,
    PeerDied,
    ProtocolError,
    Timeout,
)
from framelane.lane.address import Address
from framelane.lane.internal import PrivateReader, PrivateWriter
from framelane.memory.block import Block
from framelane.memory.cuda.driver import gpu_by_uuid
from framelane.serving import wire
from framelane.serving.control_thread import ControlThread, log
from framelane.serving.server.request import Request
from framelane.serving.wire import (
    FLAG,
    MAX_IN_FLIGHT,
    MAX_SHARED_BLOCKS,
    NUMBER,
    REQUEST_DEPTH,
    WRAPPED,
    Accepted,
    DropBlock,
    Failure,
    Message,
    Profile,
    ShareBlock,
    Stopping,
    is_scalar,
)

_MAX_TEXT = 1 << 15


def failure_for(error: BaseException) -> Failure:
    summary = "".join(traceback.format_exception_only(error)).strip()[:_MAX_TEXT]
    details = "".join(traceback.format_exception(error))[-_MAX_TEXT:]
    texts = summary, details, type(error).__name__[:_MAX_TEXT]
    return Failure("RemoteError", *map(storable, texts))


class ClientConnection:
    """Opens and ends on the control thread. Workers take its requests and send its replies."""

    def __init__(
        self,
        control: ControlThread,
        address: Address,
        channel: Channel,
        on_end: Callable[["ClientConnection"], None],
        *,
        batches: bool,
        calls_to_keep_busy: int,
    ) -> None:
        self.is_gone = True  # Until it is whole.
        self.replied_ns = 0  # When it was last answered, if it has not called since.
        self.turnaround_ns = math.inf  # How soon after a reply it last called again.
        self.has_cancelled = False  # Since the scheduler last looked.
        self._unanswered: dict[int, Request] = {}
        self._batches = batches
        self._control = control
        self._address = address
        self._channel = channel
        self._on_end = on_end
        # A block is mapped by the first worker that needs it, which closes its descriptor.
        self._blocks: dict[int, tuple[ShareBlock, Descriptor] | Region] = {}
        self._regions: set[Region] = set()
        with contextlib.ExitStack() as on_failure:
            # Made here, since whoever makes a socket could later make it block.
            (requests, their_requests), (replies, their_replies) = (
                Channel.create_pair() for _ in range(2)
            )
            # Answered requests are held a little longer, and copy=False lets a function keep some.
            self.requests = on_failure.enter_context(
                PrivateReader(
                    address,
                    requests,
                    self._post_review,
                    depth=REQUEST_DEPTH,
                    max_held=4 * MAX_IN_FLIGHT,
                )
            )
            self._replies = on_failure.enter_context(
                PrivateWriter(address, replies, self._post_review)
            )
            answer = Accepted(time.monotonic_ns(), calls_to_keep_busy)
            if not wire.send(channel, answer, [their_requests.fileno(), their_replies.fileno()]):
                raise BlockingIOError
            on_failure.pop_all()
        self.is_gone = False
        control.watch(channel.fileno(), self._hear)

    @property
    def pool_bytes(self) -> int:
        return self._replies.stats().pool_bytes

    def region_of(self, lease: Lease) -> Region:
        """The same object while its block is in use, so that a back end can cache by it."""
        if (region := lease.region) not in self._regions:
            self._regions = {region, *(old for old in self._regions if not old.is_only_here)}
        return region

    def take_requests(self) -> list[Request]:
        requests: list[Request] = []
        try:
            for _ in range(REQUEST_DEPTH):
                if not self.requests.is_ready():
                    break
                if (frame := self.requests.read(0)).timestamp_ns < 0:
                    self._cancel(-frame.timestamp_ns)
                    continue
                request = Request(self, frame)
                if not (self._batches and request.layout.is_nested) or self._prepare(request):
                    self._unanswered[request.tag] = request
                    requests.append(request)
        except (Closed, EndOfStream, PeerDied):
            self.dismiss(None)
        except Timeout:
            self.dismiss(ProtocolError("a request lies in a block that was never sent"))
        except Error as error:
            self.dismiss(error)
        if requests and self.replied_ns:
            self.turnaround_ns, self.replied_ns = requests[0].sent_ns - self.replied_ns, 0
        return requests

    def _cancel(self, tag: int) -> None:
        if (request := self._unanswered.get(tag)) is not None:
            request.is_cancelled = self.has_cancelled = True

    def _prepare(self, request: Request) -> bool:
        try:
            request.prepare_for_batching()
        except LimitExceeded as error:
            error.args = (f"in a batch each number is an array, and {error}",)
            self.fail(request.tag, error)
            return False
        return True

    def reply(self, tag: int, result: Any, failure: Failure | None = None) -> None:
        """Raises what `write` raises for a result that cannot be sent."""
        self._unanswered.pop(tag & NUMBER, None)
        if type(result) is not np.ndarray and is_scalar(result):
            result, tag = (result,), tag | WRAPPED
        try:
            self._replies.write(result, meta=failure, timestamp_ns=tag, timeout=0)
        except Timeout:
            self.dismiss(ProtocolError(f"the client has over {MAX_IN_FLIGHT} calls in flight"))
        except Closed:
            if not self._replies.is_closed:
                raise

    def fail(self, tag: int, error: BaseException | Failure) -> None:
        failure = error if isinstance(error, Failure) else failure_for(error)
        try:
            self.reply(tag | FLAG, {}, failure)
        except Error as cause:  # Hanging up is the only answer left.
            self.dismiss(cause)

    def shared_region(self, block_id: int) -> Region:
        if block_id not in self._blocks:
            self._control.call(self._hear)
        entry = self._blocks.get(block_id)
        if entry is None:
            raise ProtocolError("a request refers to a block that the client has not shared")
        if isinstance(entry, Region):
            return entry
        message, file = entry
        gpu = None if message.gpu_uuid is None else gpu_by_uuid(message.gpu_uuid)
        block = Block(file, message.size, gpu, offset=message.offset, writable=False)
        region = block.region()
        self._control.call(functools.partial(self._keep_mapped, block_id, region))
        return region

    def dismiss(self, cause: Error | None) -> None:
        """From any thread."""
        self._control.call(functools.partial(self._dismiss, cause))

    def _post_review(self) -> None:
        self._control.post(self._review)

    # The rest is for the control thread only.

    def announce_stop(self) -> None:
        wire.send(self._channel, Stopping())

    def close(self, *, failed: bool) -> None:
        if self.is_gone:
            return
        self.is_gone = True
        self._on_end(self)
        self._replies.close_at_once("the server dropped this client" if failed else None)
        self.requests.close()
        self._control.hang_up(self._channel)
        self._blocks.clear()
        self._unanswered.clear()
        self._regions = set()

    def _dismiss(self, cause: Error | None) -> None:
        if cause is not None and not self.is_gone:
            pid = self._channel.pid
            log.warning("server %s dropped client pid %d: %s", self._address, pid, str(cause))
            wire.refuse(self._channel, ProtocolError(f"it dropped this client: {cause}"))
        self.close(failed=True)

    def _keep_mapped(self, block_id: int, region: Region) -> None:
        if block_id in self._blocks:
            self._blocks[block_id] = region

    def _review(self) -> None:
        """One of the lanes has been joined, or has broken."""
        if not self.is_gone and ((ending := self.requests.ending()) or self._replies.is_closed):
            self._dismiss(ending if isinstance(ending, ProtocolError) else None)

    def _hear(self) -> None:
        try:
            for _ in range(2 * MAX_SHARED_BLOCKS):
                if self.is_gone or (received := wire.receive(self._channel)) is None:
                    break
                self._handle(*received)
        except EOFError:
            self._dismiss(None)
        except Error as error:
            self._dismiss(error)

    def _handle(self, message: Message | None, files: list[Descriptor]) -> None:
        match message:
            case ShareBlock() if len(files) == 1 and len(self._blocks) < MAX_SHARED_BLOCKS:
                end = message.offset + message.size
                if message.gpu_uuid is None and not files[0].is_safe_to_map(end):
                    raise ProtocolError("the client shared a block that is short, or not sealed")
                self._blocks[message.id] = message, files[0]
            case DropBlock():
                self._blocks.pop(message.id, None)
            case Profile() if len(files) == 1:
                with contextlib.suppress(AccessDenied):
                    self._channel.admit_profiler(message.interval_us, message.gpu, files[0])
            case _:
                raise ProtocolError("the client sent a message out of turn")
